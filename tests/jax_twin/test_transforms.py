"""The loss under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from batches import assert_matches, batch, expected, packed, relative_error, with_ref_logps, without
from twins import pretend_a_gpu

import grpo_jax


def loss_of(twin, case):
    rest = without(case, "policy_logits")
    return lambda logits, **more: twin.call("grpo_loss", policy_logits=logits, **{**rest, **more}).loss


def test_jit_traces_coefficients_and_offsets_once(jax_twin):
    case, traces = packed(batch(), spare=0), []
    jax_twin.loss(**batch())  # the interpreter's first run imports a module that changes jit's cache key

    @jax.jit
    def step(logits, cu_seqlens, beta):
        traces.append(None)
        return jax.grad(loss_of(jax_twin, case))(logits, cu_seqlens=cu_seqlens, beta=beta)

    for offsets, beta in ((case["cu_seqlens"], 0.1), (np.int32([0, 1, 1, 4, 6]), 0.5)):
        wanted = expected({**case, "cu_seqlens": offsets, "beta": beta}).grad
        assert relative_error(np.asarray(step(case["policy_logits"], offsets, beta)), wanted) < 2e-5
    assert len(traces) == 1


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize("transform", ["vmap of grad", "grad of vmap", "grad of scan"])
def test_over_a_stack_of_logits(jax_twin, transform, single_pass):
    """Rows that need no padding, so that a kernel reads and writes slices of the stacks directly."""
    case, scales = batch((2, 2, 256), single_pass=single_pass), jnp.array([1.0, 2.0])
    stack, loss = jnp.stack([case["policy_logits"], case["ref_logits"]]), loss_of(jax_twin, case)

    def scanned(xs):
        return jax.lax.scan(lambda total, x: (total + x[1] * loss(x[0]), None), 0.0, (xs, scales))[0]

    if transform == "vmap of grad":
        grads = jax.vmap(jax.grad(lambda x, scale: scale * loss(x)))(stack, scales)
    else:
        grads = jax.jit(jax.grad(scanned if transform == "grad of scan" else lambda xs: jax.vmap(loss)(xs) @ scales))(
            stack
        )
    wanted = np.stack([scale * expected({**case, "policy_logits": stack[scale - 1]}).grad for scale in (1, 2)])
    assert relative_error(np.asarray(grads), wanted) < 2e-5


@pytest.mark.parametrize("single_pass", [False, True])
def test_checkpoint(jax_twin, single_pass, monkeypatch):
    case = batch(single_pass=single_pass)
    step = jax.jit(jax.grad(jax.checkpoint(loss_of(jax_twin, case))))
    if jax_twin.backend == "pallas" and jax.default_backend() == "cpu":  # remat refuses the interpreter's effects
        pretend_a_gpu(monkeypatch)
        assert "mosaic_gpu" in step.trace(case["policy_logits"]).lower(lowering_platforms=("cuda",)).as_text()
    else:
        assert relative_error(np.asarray(step(case["policy_logits"])), expected(case).grad) < 2e-5


def test_a_result_leaves_jit_whole():
    case = batch(return_entropy=True)
    result = jax.jit(lambda x: grpo_jax.grpo_loss(x, **without(case, "policy_logits")))(case["policy_logits"])
    assert result.entropy == pytest.approx(expected(case).entropy, rel=1e-5) and result.provenance["passes"] == 2


def test_x64_mode_keeps_float32_results(jax_twin):
    case = batch(single_pass=True, normalizer="per_sequence_then_mean")
    case["rewards"] = 1e9 + np.float64([0, 1, 5, 3])
    with jax.enable_x64():
        result = jax_twin.loss(**packed(case))
    assert result.advantages.tolist() == [-1, 1, 1, -1] and result.loss.dtype == np.float32
    assert relative_error(result.grad, expected(packed(case)).grad) < 2e-5


def test_refusals(jax_twin):
    case = batch()
    loss, logits = loss_of(jax_twin, case), jnp.asarray(case["policy_logits"])
    with pytest.raises(ValueError, match="check=True"):
        jax.jit(lambda x: loss(x, check=True))(logits)
    with pytest.raises(TypeError, match="inplace_backward"):
        loss(logits, inplace_backward=True)
    with pytest.raises(NotImplementedError, match="no second"):
        jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())(logits)


def test_jax_s_strictest_promotion_rules(jax_twin):
    case = with_ref_logps(batch((4, 3, 48), entropy_coef=0.1, normalizer="per_sequence_then_mean"))
    case["rewards"], case["completion_mask"] = np.int32([0, 3, 2, 1]), case["completion_mask"].astype(np.int32)
    rest, logits, ids = without(case, "policy_logits"), case["policy_logits"], case["action_ids"]
    flat = {**packed(case), "single_pass": True, "samples_per_prompt": None, "group_boundaries": np.int32([0, 1, 4])}
    mesh = {"mesh": jax.sharding.Mesh(np.array(jax.devices()[:1]), "x"), "logits_spec": jax.P(), "num_vocab_tiles": 2}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = [
            jax_twin.loss(**case),
            jax_twin.loss("distributed_grpo_loss", **case, **mesh),
            jax_twin.loss(
                "linear_grpo_loss",
                ["hidden"],
                hidden=logits,
                weight=np.eye(48, dtype="f"),
                bias=np.ones(48, "f"),
                **rest,
            ),
        ]
        assert_matches(jax_twin.loss(**flat, check=False), expected(flat))
        scoring = {
            "policy_logits": logits,
            "ref_logits": logits[::-1],
            "action_ids": ids,
            "old_logps": case["old_logps"],
        }
        _, (strict,) = jax_twin.pull("ratio_kl", ["policy_logits"], np.ones((2, 4, 3)), **scoring)
        grouping = {"rewards": case["rewards"], "group_ids": [1, 0, 1, 0], "nan_policy": "omit", "leave_one_out": True}
        assert jax_twin.values("group_advantages", **grouping).tolist() == [-2, 2, 2, -2]
    for result in results:
        assert_matches(result, expected(case))
    assert (
        strict.any()
        and (strict == jax_twin.pull("ratio_kl", ["policy_logits"], np.ones((2, 4, 3)), **scoring)[1][0]).all()
    )
