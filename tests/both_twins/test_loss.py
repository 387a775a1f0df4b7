"""`grpo_loss` on every backend, against the reference."""

import jax
import numpy as np
import pytest
import torch
from batches import assert_same_bits, batch, check, expected, packed, relative_error, with_advantages, without
from twins import BFLOAT16, numpy

from grpo_jax import TokenNormalizer


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_dtypes(twin, dtype):
    result = check(twin, batch(dtype=dtype))
    assert result.loss.dtype == result.logps.dtype == result.advantages.dtype == np.float32


@pytest.mark.parametrize("vocab", [2, 130, 5000, 25001])
def test_vocabulary_sizes(twin, vocab):
    """Under a warpgroup, an overlapping last block, several steps, and several parts of odd rows."""
    check(twin, batch((2, 1, vocab), dtype=np.float32))


def test_only_the_required_arguments(twin):
    case = without(with_advantages(batch()), "ref_logits", "old_logps", "completion_mask", "beta")
    result = check(twin, case)
    assert result.kl == result.approx_kl == 0 and result.entropy is None


@pytest.mark.parametrize("normalizer", list(TokenNormalizer)[1:])
def test_normalizers_with_a_dead_sequence_and_uneven_groups(twin, normalizer):
    case = batch((5, 3, 37), normalizer=normalizer, samples_per_prompt=None, group_boundaries=[0, 2, 5])
    case["completion_mask"][3] = False
    check(twin, {**case, "denominator": 20} if normalizer == "fixed_constant" else case)


def test_logits_offset_scores_a_window_and_zeroes_the_rest(twin):
    case = batch()
    frame = [(0, 0), (2, 1), (0, 0)]
    wide = {name: np.pad(case[name], frame, constant_values=np.nan) for name in ("policy_logits", "ref_logits")}
    result = twin.loss(**{**case, **wide}, logits_offset=2)
    plain = twin.loss(**case)
    plain.grad = np.pad(plain.grad, frame)
    assert_same_bits(result, plain)


def test_packed_sequences_may_be_empty_or_longer_than_a_block(twin):
    rng, lengths = np.random.default_rng(0), [0, 1, 300, 0, 7, 2]
    logps = -rng.random(sum(lengths) + 3, np.float32)
    case = {
        "old_logps": logps + 0.3 * rng.standard_normal(len(logps), np.float32),
        "rewards": rng.random(6, np.float32),
        "cu_seqlens": np.cumsum([0, *lengths]),
        "samples_per_prompt": 3,
        "ratio_level": "sequence",
        "normalizer": "per_sequence_then_mean",
    }
    result = twin.loss("grpo_loss_from_logps", ("logps",), logps=logps, **case)
    logits = np.stack([logps, np.log(-np.expm1(logps.astype(np.float64)))], -1)
    wanted = expected({**case, "policy_logits": logits, "action_ids": np.zeros(len(logps), int)})
    np.testing.assert_allclose(result.per_sequence_policy, wanted.per_sequence_policy, rtol=1e-5)
    assert result.per_sequence_active_tokens.tolist() == lengths
    assert relative_error(result.grad * -np.expm1(logps), wanted.grad[:, 0]) < 2e-5


def test_packed_with_a_mask(twin):
    case = packed(batch())
    check(twin, {**case, "completion_mask": np.arange(len(case["action_ids"])) != 1})


@pytest.mark.parametrize("normalizer", ["global_active_tokens", "per_sequence_then_mean"])
def test_four_micro_batches_give_the_full_gradient(twin, normalizer):
    case = with_advantages(batch((8, 2, 37), normalizer=normalizer))
    case["denominator"] = int(case["completion_mask"].sum()) if normalizer == "global_active_tokens" else 8
    parts = [
        twin.loss(**{k: v[at : at + 2] if isinstance(v, np.ndarray) else v for k, v in case.items()})
        for at in range(0, 8, 2)
    ]
    whole = expected(without(case, "denominator"))
    assert relative_error(np.concatenate([part.grad for part in parts]), whole.grad) < 2e-5
    assert sum(part.loss for part in parts) == pytest.approx(whole.loss, abs=1e-6)


def test_coefficients_may_be_device_scalars(twin):
    case = batch(entropy_coef=0.05, denominator=7.0)
    scalars = {name: np.asarray(case[name], np.float32) for name in ("beta", "entropy_coef", "denominator")}
    bounds = tuple(twin.array(np.asarray(eps, np.float32)) for eps in (0.1, 0.3))
    assert_same_bits(twin.loss(**{**case, **scalars}, clip_eps=bounds), check(twin, {**case, "clip_eps": (0.1, 0.3)}))


def test_from_logps_composes_to_the_same_loss(twin):
    case = batch(entropy_coef=0.05)
    rows = {"action_ids": case["action_ids"], "mask": case["completion_mask"]}
    logps, entropy = twin.values("token_logps_and_entropy", logits=case["policy_logits"], **rows)
    rest = without(case, "policy_logits", "ref_logits", "action_ids")
    rest["ref_logps"] = twin.values("token_logps", logits=case["ref_logits"], **rows)
    result = twin.loss("grpo_loss_from_logps", ("logps", "entropy"), logps=logps, entropy=entropy, **rest)
    _, (result.grad,) = twin.pull(
        "token_logps_and_entropy", ["logits"], result.grads, logits=case["policy_logits"], **rows
    )
    fused = check(twin, case)
    assert_same_bits(result, fused, ("logps", "per_sequence_policy", "per_sequence_kl", "per_sequence_entropy"))
    assert relative_error(result.grad, fused.grad) < 1e-6


def test_an_sgd_step_lowers_the_loss(twin):
    case = batch()
    before = twin.loss(**case)
    after = twin.loss(**{**case, "policy_logits": case["policy_logits"] - 0.1 * before.grad})
    assert before.loss - after.loss == pytest.approx(0.1 * (before.grad**2).sum(), rel=0.1)


def test_the_result_is_three_values_and_a_pytree(portable):
    result = portable.call("grpo_loss", **batch())
    loss, policy_loss, kl = result
    assert len(result) == 3 and result[0] is loss and result[-1] is kl and result[:2] == (loss, policy_loss)
    assert numpy(loss) == pytest.approx(numpy(policy_loss) + 0.1 * numpy(kl))
    tree_map = torch.utils._pytree.tree_map if portable.is_torch else jax.tree.map
    doubled = tree_map(lambda x: 2 * x, result)
    assert numpy(doubled.approx_kl) == 2 * numpy(result.approx_kl) != 0
    assert doubled.provenance == result.provenance and doubled.entropy is None
