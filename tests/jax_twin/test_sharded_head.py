"""A linear head whose weight is split along the vocabulary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from batches import assert_logps, assert_same_bits, expected, relative_error, without
from heads import (
    GRADIENT_BOUND,
    HEAD,
    chain,
    logits_of,
    make_case,
    make_head,
    score_id_routes,
    sharded_routes,
    walking,
    with_ref_logits,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, eight_devices, mesh_of
from twins import fields, require
from xla_options import usual_emitters

import grpo_jax

pytestmark = eight_devices
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SHAPE, HIDDEN, VOCAB = (4, 2), 8, 512
SPECS = {"hidden": P("dp"), "weight": P("tp"), "bias": P("tp")}
ROUTES = sharded_routes(SHAPE, VOCAB) | score_id_routes(SHAPE, HIDDEN, VOCAB)


def small(options=None, dtype=None):
    head = {name: x.astype(dtype or x.dtype) for name, x in make_head(SHAPE, HIDDEN, VOCAB).items()}
    case = make_case(logits_of(head, False), **(options or {}))
    case["advantages"][1], case["completion_mask"][2:] = (
        0,
        [[False, False], [True, False]],
    )  # replicas count differently
    wanted = expected({**with_ref_logits(case, False), "policy_logits": logits_of(head, False)})
    return head, {**case, "logits_dtype": jnp.float32}, wanted, dict(zip(HEAD, chain(head, wanted.grad), strict=True))


def placed(arrays, mesh, specs):
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in arrays.items()}


def step(head, case, mesh, specs=SPECS, trained=3):
    """The result with its `grads`, and the program."""

    def loss(leaves, others):
        result = grpo_jax.linear_grpo_loss(**leaves, **others, **without(case, *second))
        return result.loss, result

    second = {f"ref_{name}": spec for name, spec in specs.items() if f"ref_{name}" in case}
    head = placed({**head, **{name: case[name] for name in second}}, mesh, specs | second)
    arguments = without(head, *HEAD[trained:], *second), without(head, *HEAD[:trained])
    with jax.set_mesh(mesh):
        program = jax.jit(jax.grad(loss, has_aux=True)).lower(*arguments).compile()
        grads, result = program(*arguments)
    return fields(result, grads=grads), program


def assert_right(result, wanted, exact, bound):
    assert_logps(result.logps, wanted.logps)
    assert result.loss == pytest.approx(wanted.loss, abs=1e-5, rel=1e-6)
    for name, grad in result.grads.items():
        assert relative_error(np.asarray(grad), exact[name]) < bound, name


def assert_nothing_whole_crosses(program, shards):
    """A shard of the weight's gradient, summed over replicas, is the largest thing that may."""
    assert max(size for _, _, size in collectives(program)) <= VOCAB * HIDDEN // shards
    assert f"[{VOCAB},{HIDDEN}]" not in program.as_text().split("\n", 1)[1]


@pytest.mark.parametrize("route", ROUTES)
def test_each_route(route):
    index, (options, trained) = list(ROUTES).index(route), ROUTES[route]
    head, case, wanted, exact = small(options, np.float32)
    case["num_vocab_tiles"] = (None, 8)[index // 2 % 2]
    result, program = step(head, case, mesh_of(2, 1, 4, (AUTO, EXPLICIT)[index % 2]), trained=trained)
    assert_right(result, wanted, exact, 2e-5)
    assert_nothing_whole_crosses(program, 4)


@pytest.mark.parametrize(("kind", "tiles"), [(AUTO, None), (EXPLICIT, 4)])
def test_each_shard_walks_its_own_ids(kind, tiles):
    options = {**ROUTES["recomputed"][0], "entropy_coef": 0.3, "vocab_size": VOCAB - 50, "chunk_tokens": 2}
    head, case, wanted, exact = small(options, np.float32)
    with walking(grpo_jax):
        result, program = step(head, {**case, "num_vocab_tiles": tiles}, mesh_of(2, 1, 2, kind))
    assert_right(result, wanted, exact, 2e-5)
    assert_nothing_whole_crosses(program, 2)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_only_statistics_and_one_hidden_gradient_cross_the_vocabulary_s_axis(kind):
    head, case, wanted, exact = small({"chunk_tokens": 3})
    result, program = step(head, case, mesh_of(1, 1, 4, kind))
    assert_right(result, wanted, exact, GRADIENT_BOUND)
    found = collectives(program)
    assert [x for x in found if x[0] != "all-gather"] == [("all-reduce", "f32", head["hidden"].size)]
    assert max(size for operation, _, size in found if operation == "all-gather") <= 4 * 3 * 8  # shards, fields, tokens
    assert result.grads["weight"].sharding.shard_shape((VOCAB, HIDDEN)) == (VOCAB // 4, HIDDEN)


@pytest.mark.parametrize("route", ["single pass", "one chunk", "exact KL and score ids"])
def test_the_fused_matmul_gives_the_bits_of_one_device(route, monkeypatch):
    require("pallas")
    # When one device's kernel ends, the interpreter asserts that no barrier is left, while others still use theirs.
    memory = pytest.importorskip("jax._src.pallas.mosaic_gpu.interpret.shared_memory").GPUSharedMemory
    monkeypatch.setattr(memory, "assert_no_barriers_allocated", lambda self: None)
    head, case, wanted, exact = small({**ROUTES[route][0], "chunk_tokens": None})
    head["hidden"] *= head["hidden"].dtype.type(1.0078125)  # so that the sums round
    wanted = expected(
        {**with_ref_logits(without(case, "logits_dtype"), False), "policy_logits": logits_of(head, False)}
    )
    exact, case = (
        dict(zip(HEAD, chain(head, wanted.grad), strict=True)),
        {**case, "backend": "pallas", "num_vocab_tiles": 4},
    )
    split, _ = step(head, case, mesh_of(2, 1, 2, EXPLICIT))
    assert_right(split, wanted, exact, GRADIENT_BOUND)
    if route != "one chunk":
        whole = grpo_jax.linear_grpo_loss(**head, **case)
        assert_same_bits(split, fields(whole), ("loss", "logps", "per_sequence_policy", "per_sequence_kl"))


LAYOUTS = {
    "FSDP beside TP": ({"hidden": P(("dp", "sp")), "weight": P("tp", "sp")}, AUTO),
    "FSDP beside TP, Explicit": ({"hidden": P(("dp", "sp")), "weight": P("tp", "sp")}, EXPLICIT),
    "FSDP on the vocabulary": ({"hidden": P(("dp", "sp")), "weight": P("sp")}, AUTO),
    "sequence parallelism": ({"hidden": P("dp", "tp"), "weight": P("tp")}, EXPLICIT),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    (specs, kind), (head, case, wanted, exact) = LAYOUTS[layout], small(dtype=np.float32)
    result, program = step(head, case, mesh_of(2, 2, 2, kind), {**specs, "bias": P(specs["weight"][0])})
    assert_right(result, wanted, exact, 2e-5)
    assert_nothing_whole_crosses(program, 2)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_tied_transposed_kernel_under_scan(kind):
    head, case, _, _ = small(dtype=np.float32)
    table, mesh = head["weight"].astype(np.float64), mesh_of(2, 1, 4, kind)
    inputs = np.random.default_rng(0).integers(VOCAB, size=(2, *SHAPE))
    exact = np.zeros_like(table)
    for ids in inputs:
        of_logits = expected({**without(case, "logits_dtype"), "policy_logits": table[ids] @ table.T}).grad
        of_hidden, of_weight, _ = chain({"hidden": table[ids], "weight": table}, of_logits)
        exact += of_weight
        np.add.at(exact, ids, of_hidden)

    def loss(kernel, one_hot):
        rows = {"out_sharding": P("dp")} if kind == EXPLICIT else {}
        return grpo_jax.linear_grpo_loss(jnp.einsum("btv,hv->bth", one_hot, kernel, **rows), kernel.T, **case).loss

    def accumulated(kernel, one_hots):
        return jax.lax.scan(lambda total, x: (total + jax.grad(loss)(kernel, x), None), 0 * kernel, one_hots)[0]

    arrays = {"kernel": head["weight"].T, "one_hots": np.eye(VOCAB, dtype=np.float32)[inputs]}
    arrays = placed(arrays, mesh, {"kernel": P(None, "tp"), "one_hots": P(None, "dp", None, "tp")})
    with jax.set_mesh(mesh):
        program = jax.jit(accumulated).lower(**arrays).compile()
        assert relative_error(np.asarray(program(**arrays)).T, exact) < 2e-5
    assert_nothing_whole_crosses(program, 4)


def test_eager_scoring_follows_the_weight_s_buffers():
    head, case, wanted, _ = small(dtype=np.float32)
    head = {**head, **placed(without(head, "hidden"), mesh_of(1, 1, 4), SPECS)}
    given = {"action_ids": case["action_ids"], "mask": case["completion_mask"]}
    assert_logps(np.asarray(grpo_jax.linear_token_logps(**head, **given)), wanted.logps)
    for tiles, words in ((2, "a multiple of 4"), (5, "Pad them to 515")):
        with pytest.raises(grpo_jax.LossContractError, match=words):
            grpo_jax.linear_token_logps(**head, **given, num_vocab_tiles=tiles)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_it_takes_less_memory_than_sharded_logits(kind):
    mesh = mesh_of(2, 1, 4, kind)
    shapes = {"hidden": ((8, 1024, 4096), P("dp")), "weight": ((151936, 4096), P("tp"))}
    arguments = [
        jax.ShapeDtypeStruct(x, jnp.float32, sharding=NamedSharding(mesh, spec)) for x, spec in shapes.values()
    ]
    given = {"action_ids": np.zeros((8, 1024), np.int32), "advantages": np.ones(8, np.float32)}
    loss = jax.grad(lambda hidden, weight: grpo_jax.linear_grpo_loss(hidden, weight, **given).loss, (0, 1))
    with jax.set_mesh(mesh):
        memory = jax.jit(loss).lower(*arguments).compile(usual_emitters()).memory_analysis()
    assert memory.temp_size_in_bytes < 2.5 * 2**30
