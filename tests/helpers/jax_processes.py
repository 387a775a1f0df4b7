"""As a script: one of two `jax.distributed` processes, each with two CPU devices."""

import functools
import sys

import jax
import jax_lm
import numpy as np
import pytest
from batches import batch
from jax.experimental import multihost_utils
from processes import LIMIT_SECONDS

import grpo_jax


def check_the_loss(index):
    case = batch((4, 256, 64), vocab_size=61, samples_per_prompt=4)
    logits = case.pop("policy_logits")

    def step(mesh, spec, **change):
        def loss(x):
            result = grpo_jax.distributed_grpo_loss(x, **{**case, **change}, mesh=mesh, logits_spec=spec)
            return result.loss, result

        placed = jax.make_array_from_callback(logits.shape, jax.NamedSharding(mesh, spec), logits.__getitem__)
        return jax.jit(jax.grad(loss, has_aux=True))(placed)

    whole_grad, whole = step(jax.sharding.Mesh(np.array(jax.local_devices()[:1]), "one"), jax.P(), preflight=False)
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("across", "within"))
    for spec in (jax.P("across", None, "within"), jax.P("within", None, "across")):
        grad, result = step(mesh, spec)
        for name in ("loss", "per_sequence_policy", "per_sequence_kl"):
            np.testing.assert_array_equal(getattr(result, name), getattr(whole, name))
        for piece in grad.addressable_shards:
            assert np.any(piece.data)
            np.testing.assert_array_equal(piece.data, np.asarray(whole_grad)[piece.index])
    for words, change in (
        ("disagree on beta", {"beta": 0.2}),
        ("process 1 has bad input.*rewards", {"rewards": np.ones(3)}),
        ("process 1 has bad input.*preflight must be True or False", {"preflight": 1}),
        ("checksum of rewards", {"rewards": case["rewards"][::-1]}),
        ("checksum of old_logps", {"old_logps": case["old_logps"] - 1}),
    ):
        with jax.set_mesh(mesh), pytest.raises(grpo_jax.LossContractError, match=words):
            step(mesh, spec, **(change if index else {}))
    with pytest.raises(grpo_jax.LossContractError, match="value of denominator"):
        step(mesh, spec, denominator=jax.numpy.float32(9 + index))


def check_a_model(index):
    rng, mesh = np.random.default_rng(0), jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("fsdp", "tp"))
    rows, options, weights = jax_lm.make_batch(rng), jax_lm.half_silent(rng), jax_lm.weights()
    params = jax.device_put(weights, jax.NamedSharding(mesh, jax.P()))
    params["head"] = jax.device_put(weights["head"], jax.NamedSharding(mesh, jax.P("tp", "fsdp")))
    step = functools.partial(grpo_jax.model_grpo_loss_and_grad, jax_lm.forward, params, **options)
    own = {name: np.split(x, 2)[index] for name, x in {**rows, "rewards": options["rewards"]}.items()}

    for words, change in (
        ("checksum of rewards", {"rewards": -options["rewards"]}),
        ("checksum of input_ids", {"input_ids": rows["input_ids"] // 2}),
        ("checksum of completion_mask", {"completion_mask": rows["completion_mask"][::-1]}),
        ("disagree on temperature", {"temperature": 0.5}),
        ("disagree on clip_eps", {"clip_eps": (0.2, 0.3)}),
        ("disagree on normalizer", {"normalizer": "per_sequence_then_mean"}),
        ("disagree on max_tokens", {"max_tokens": 64}),
    ):
        with pytest.raises(grpo_jax.LossContractError, match=words):
            step(**(rows | change if index else rows))
    with pytest.raises(grpo_jax.LossContractError, match="make_array_from_process_local_data"):
        step(**own)
    with pytest.raises(grpo_jax.LossContractError, match="checksum of input_ids"):
        grpo_jax.model_token_logps(jax_lm.forward, params, **{name: own[name] for name in rows})

    by_row, wanted = jax.NamedSharding(mesh, jax.P("fsdp")), jax_lm.in_float64(weights, rows, **options)
    other_padding = {**rows, "input_ids": np.where(rows["attention_mask"], rows["input_ids"], index)}
    for given in (other_padding, jax.make_array_from_process_local_data(by_row, own)):
        result, gradients = step(**given)
        jax_lm.assert_right((result, multihost_utils.process_allgather(gradients, tiled=True)), wanted)
    if index:  # a mesh within one process waits for no other
        within = jax.sharding.Mesh(np.array(jax.local_devices()), "dp")
        found = grpo_jax.model_token_logps(jax_lm.forward, weights, **rows, mesh=within)
        np.testing.assert_allclose(found, wanted[0].logps, atol=3e-5)


def main(address, index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=LIMIT_SECONDS,
    )
    check_the_loss(index)
    check_a_model(index)
    print("all scenarios passed")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
