"""A whole model's loss with data, FSDP and tensor parallelism."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from jax_lm import assert_gradients, assert_right, forward, half_silent, in_float64, make_batch, weights
from meshes import eight_devices

from grpo_jax import model_grpo_loss_and_grad, model_token_logps

pytestmark = eight_devices

BATCH = make_batch(np.random.default_rng(0), groups=8)
OPTIONS = {**half_silent(np.random.default_rng(0), 8), "return_entropy": True, "normalizer": "per_sequence_then_mean"}
SPECS = {
    "ids": P("tp", "fsdp"),
    "positions": P(),
    "head": P("tp", "fsdp"),
    "bias": P("tp"),
    "layers": {
        "q": P(None, "fsdp", "tp"),
        "k": P(None, "fsdp"),
        "v": P(None, "fsdp"),
        "o": P(None, "tp"),
        "sinks": P(),
    },
}


def mesh_of(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("replica", "fsdp", "tp"), (kind,) * 3, devices=jax.devices()[: np.prod(shape)])


def sharded(mesh):
    return jax.device_put(weights(), jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS))


@functools.cache
def on_one_device():
    return model_grpo_loss_and_grad(forward, weights(), **BATCH, **OPTIONS)


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((4, 1, 1), AxisType.Auto),
        ((1, 4, 1), AxisType.Auto),
        ((1, 1, 4), AxisType.Auto),  # more than the key heads
        ((2, 2, 2), AxisType.Auto),
        ((2, 2, 2), AxisType.Explicit),
    ],
)
def test_a_mesh_gives_one_devices_result(shape, kind):
    mesh, shards = mesh_of(shape, kind), set()

    def model(params, ids, *inputs):
        shards.add(len(ids))
        return forward(params, ids, *inputs, sharding=P(("replica", "fsdp")) if mesh.explicit_axes else None)

    params = sharded(mesh)
    with jax.set_mesh(mesh if mesh.explicit_axes else None):
        result, gradients = model_grpo_loss_and_grad(model, params, **BATCH, **OPTIONS, max_tokens=32)
        np.testing.assert_allclose(model_token_logps(model, params, **BATCH), result.logps, atol=1e-5)
    assert shards == {shape[0] * shape[1]}
    assert_right((result, gradients), jax.device_get(on_one_device()))
    assert_right((result, gradients), in_float64(weights(), BATCH, **OPTIONS))
    assert jax.tree.map(lambda x: x.sharding, gradients) == jax.tree.map(lambda x: x.sharding, params)


@pytest.mark.parametrize("told_by", ["keywords", "input_ids"])
def test_groups_stay_whole_and_shards_are_even(told_by):
    batch, trees = make_batch(np.random.default_rng(1), 16, 4, (15, 20), 16, ragged=False), []

    def model(params, ids, positions, attend):
        jax.debug.callback(lambda *x: trees.extend(np.stack(x, 1)), ids, positions)
        return forward(params, ids, positions, attend)

    mesh, order = mesh_of((2, 1, 4)), np.random.default_rng(0).permutation(64)
    given = {**{name: x[order] for name, x in batch.items()}, "advantages": np.ones(64)}
    if told_by == "keywords":
        given |= {"mesh": mesh, "data_axes": "tp"}
    else:
        given["input_ids"] = jax.device_put(given["input_ids"], NamedSharding(mesh, P("tp")))
    model_token_logps(model, weights(), **{k: x for k, x in given.items() if k != "advantages"})  # which probes it
    jax.effects_barrier()
    trees.clear()
    _, gradients = model_grpo_loss_and_grad(model, weights(), **given)
    jax.effects_barrier()
    positions = [tree[1] for tree in trees]
    assert sum((x == 10).sum() for x in positions) == 16  # each prompt is in one tree
    loads = np.reshape([np.count_nonzero(x) for x in positions], (-1, 4)).sum(0)
    assert loads.max() < 1.1 * loads.mean()
    assert_gradients(gradients, in_float64(weights(), batch, advantages=np.ones(64))[1])
