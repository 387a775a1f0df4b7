"""As a script: one of two `jax.distributed` processes, each with two CPU devices."""

import sys

import jax
import numpy as np
import pytest
from batches import batch
from processes import LIMIT_SECONDS

import grpo_jax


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
    print("all scenarios passed")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
