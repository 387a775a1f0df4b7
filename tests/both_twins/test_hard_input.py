"""Input that has broken other GRPO and cross-entropy kernels. `test_gpu` has the very large sizes."""

import jax
import numpy as np
import pytest
import torch
from batches import assert_same_bits, batch, check, expected, logps_of, packed, relative_error, with_advantages, without
from twins import BFLOAT16, DEVICE, numpy

from grpo_jax.semantics.records import Batch

both_passes = pytest.mark.parametrize("single_pass", [False, True])


def from_logps(twin, logps, advantages, **arguments):
    """One token for each sequence."""
    column = {k: np.float32(v)[:, None] if isinstance(v, list) else v for k, v in {"logps": logps, **arguments}.items()}
    return twin.loss("grpo_loss_from_logps", ("logps",), advantages=np.float32(advantages), **column)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_excluded_blocks_and_a_row_of_the_lowest_value(twin, dtype):
    case = batch((2, 2, 9000), dtype=dtype, entropy_coef=0.1, completion_mask=None)
    logits, lowest = case["policy_logits"], jax.numpy.finfo(dtype).min
    case["action_ids"] = 8500 + case["action_ids"] % 500
    logits[0, 0, :8500], logits[0, 1], logits[1, 0, :8500] = -np.inf, lowest, lowest
    case["old_logps"] = logps_of(logits, case["action_ids"], {}) + np.float32(0.1)
    assert not check(twin, case).grad[0, 0, :8500].any()


def test_an_impossible_action_has_no_gradient(twin):
    case = without(batch(), "ref_logits", "beta", "old_logps")
    case["policy_logits"][0, 0, case["action_ids"][0, 0]] = -np.inf
    assert not check(twin, case).grad[0, 0].any()


def test_a_shift_of_ten_thousand_changes_nothing(twin):
    case = batch()
    names = ("policy_logits", "ref_logits")
    shifted = {**case, **{name: case[name] + np.float32(1e4) for name in names}}
    assert_same_bits(check(twin, shifted), twin.loss(**{**case, **{n: shifted[n] - np.float32(1e4) for n in names}}))


@both_passes
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_in_masked_positions_changes_no_bit(twin, junk, single_pass):
    rng = np.random.default_rng(0)
    clean = batch(entropy_coef=0.1, single_pass=single_pass, token_weights=rng.random((4, 3), np.float32))
    clean = with_advantages(clean, rng.standard_normal((4, 3), np.float32))
    dirty, masked = dict(clean), ~clean["completion_mask"]
    for name in ("policy_logits", "ref_logits", "old_logps", "advantages", "token_weights", "action_ids"):
        dirty[name] = clean[name].copy()
        dirty[name][masked] = -100 if name == "action_ids" else junk
    wanted = twin.loss(**clean)
    for _ in range(8):  # leaves NaN in blocks that the allocator will hand out again
        torch.full((4, 3, 37), torch.nan, device=DEVICE)
    actual = twin.loss(**dirty)
    assert_same_bits(actual, wanted)
    assert masked.any() and not actual.grad[masked].any() and actual.invalid_actions == 0


@both_passes
def test_everything_masked(twin, single_pass):
    result = twin.loss(**batch(completion_mask=np.zeros((4, 3), bool), single_pass=single_pass), upstream=np.inf)
    assert result.loss == result.kl == result.approx_kl == 0 and not result.grad.any()


@pytest.mark.parametrize("shape", [(0, 3, 37), (4, 0, 37)])
def test_empty_batches(twin, shape):
    result = twin.loss(**batch(shape, single_pass=True))
    assert result.loss == 0 and result.grad.shape == shape and result.per_sequence_kl.shape == shape[:1]


def test_a_vocabulary_of_one(twin):
    case = batch((2, 2, 1))
    result = twin.loss(**case)
    assert result.loss == pytest.approx(expected(case).loss, abs=1e-6) and result.loss != 0
    assert not result.logps.any() and not result.grad.any()


@pytest.mark.parametrize("surrogate", ["clip", "cispo", "sapo"])
def test_a_log_ratio_of_100(twin, surrogate):
    weights = [1, 1, 0, 1]
    result = from_logps(
        twin, [-1] * 4, [1, 0, -1, 1], old_logps=[-101, -101, -101, -1], token_weights=weights, surrogate=surrogate
    )
    gain, slope = {"clip": (2.2, 0), "cispo": (-2.2, 1.2), "sapo": (6, 0)}[surrogate]
    assert result.loss == pytest.approx(-gain / 4)
    np.testing.assert_allclose(result.grad[:, 0], [-slope / 4, 0, 0, -1 / 4], rtol=1e-6)


def test_an_infinite_kl_without_beta(twin):
    result = from_logps(twin, [-1, -200], [1, 2], ref_logps=[-np.inf, -1], beta=0.0)
    assert result.kl == np.inf and result.loss == -1.5 and result.grad[:, 0].tolist() == [-0.5, -1]


def test_k3_near_zero(twin):
    gaps = np.float32([1e-4, -1e-4, 3e-6, -1e-7, 0.49, -0.51, 2e-2, 0])
    result = from_logps(twin, [0] * 8, [1] * 8, ref_logps=gaps.tolist(), beta=1.0)
    np.testing.assert_allclose(result.per_sequence_kl, np.expm1(gaps.astype(np.float64)) - gaps, rtol=1e-5)


def test_the_gradient_passes_on_a_clip_bound(twin):
    result = from_logps(twin, [-1, -1], [1, -1], old_logps=[-1, -1], clip_eps=0.0)
    assert result.grad[:, 0].tolist() == [-0.5, 0.5]
    assert result.clip_fraction_low == result.clip_fraction_high == 0


def test_only_the_policy_has_a_gradient_and_only_from_the_loss(twin):
    case = with_advantages(batch(token_weights=np.ones(4, np.float32)))
    constants = ("old_logps", "ref_logits", "advantages", "token_weights")
    if twin.is_torch:
        leaves = {name: twin.array(case[name]).requires_grad_() for name in ("policy_logits", *constants)}
        result = twin.call("grpo_loss", **{**case, **leaves})
        result.loss.backward()
        assert [name for name, leaf in leaves.items() if leaf.grad is not None] == ["policy_logits"]
        assert sum(x.requires_grad for x in torch.utils._pytree.tree_leaves(result)) == 1
        return
    assert not any(grad.any() for grad in twin.loss(wrt=constants, **case).grads)
    others = twin.pull("grpo_loss", ["policy_logits"], [1], lambda r: r.kl + r.policy_loss + r.logps.sum(), **case)
    assert not others[1][0].any()


@both_passes
def test_the_identity_is_exact(twin, single_pass):
    case = batch((4, 3, 1001), temperature=0.7, single_pass=single_pass, clip_eps=0.0, return_entropy=True)
    logits, ids = case["policy_logits"], case["action_ids"]
    old = twin.values("token_logps", logits=logits.reshape(12, -1)[::-1], action_ids=ids.ravel()[::-1], temperature=0.7)
    result = twin.loss(**{**case, "ref_logits": logits, "old_logps": old[::-1].reshape(4, 3)})
    assert result.kl == result.approx_kl == result.clip_fraction_low == result.clip_fraction_high == 0
    assert relative_error(result.grad, expected(without(case, "old_logps", "ref_logits", "beta")).grad) < 2e-5


@both_passes
def test_float16_with_a_loss_scale(twin, single_pass):
    case = batch(dtype=np.float16, denominator=1e6, single_pass=single_pass)
    assert relative_error(twin.loss(**case, upstream=65536.0).grad, 65536 * expected(case).grad) < 2**-11


@both_passes
@pytest.mark.parametrize("bad", [-1, 35, 2**31 - 1])
def test_an_active_id_outside_the_vocabulary(twin, bad, single_pass):
    case = batch(vocab_size=35, single_pass=single_pass)
    case["rewards"][:2] = 1  # an advantage of 0 must not hide it
    case["action_ids"][1, 0] = bad
    with pytest.raises(ValueError, match=rf"action_ids\[1, 0\] is {bad}"):
        twin.call("grpo_loss", **case, check=True)
    result = twin.loss(**case, check=False)
    assert np.isnan(result.loss) and result.invalid_actions == 1
    assert np.isnan(result.grad[1, 0, :35]).all() and np.isnan(result.grad).any(-1).sum() == 1


def test_an_id_is_not_wrapped_to_32_bits(twin):
    case = batch()
    case["action_ids"] = case["action_ids"].astype(np.int64)
    case["action_ids"][0, 0] = 2**32 + 5
    given = twin.convert(case) if twin.is_torch else case  # jnp.asarray would wrap it before the call
    assert numpy(twin.package.grpo_loss(**given, backend=twin.backend, check=False).invalid_actions) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("policy_logits", np.nan), ("policy_logits", np.inf), ("ref_logits", np.nan), ("rewards", np.nan)],
)
def test_nan_is_never_hidden(twin, name, value):
    case = batch()
    case["rewards"][:2] = 1
    case[name][(0, 0, (case["action_ids"][0, 0] + 1) % 37)[: case[name].ndim]] = value
    result = twin.loss(**case)
    assert np.isnan(result.loss) and np.isnan(result.grad[0, 0]).any()


@pytest.mark.parametrize("offsets", [[0, 5, 3, 7, 9], [1, 3, 5, 7, 9], [0, 3, 5, 7, 99], [0, 3, 5, 7, 0]])
def test_wrong_offsets_raise_or_give_nan(twin, offsets):
    case = {**packed(batch(), spare=0), "cu_seqlens": np.int32(offsets)}
    with pytest.raises(ValueError, match="cu_seqlens"):
        twin.call("grpo_loss", **case, check=True)
    assert np.isnan(numpy(twin.call("grpo_loss", **case, check=False).loss))


@pytest.mark.parametrize(("ids", "mask"), [(np.uint8, np.float32), (np.int16, np.int64), (np.uint32, np.uint8)])
def test_any_integer_ids_and_any_mask_dtype(twin, ids, mask):
    case = batch()
    other = {"action_ids": case["action_ids"].astype(ids), "completion_mask": case["completion_mask"].astype(mask)}
    assert_same_bits(twin.loss(**{**case, **other}), twin.loss(**case))


@both_passes
@pytest.mark.parametrize("count", [2, 64])
def test_several_nans_in_a_row_do_not_cancel(twin, count, single_pass):
    """Triton adds the threads' sums as integers, where an even number of NaNs would wrap round to nothing."""
    case = batch((2, 1, 2048), single_pass=single_pass)
    case["action_ids"][0, 0] = 1
    case["policy_logits"][0, 0, : 8 * count : 8] = np.nan
    result = twin.loss(**case)
    assert np.isnan(result.loss) and np.isnan(result.logps[0, 0]) and np.isnan(result.grad[0, 0]).all()
    assert np.isfinite(result.grad[1]).all() and result.grad[1].any()


@both_passes
def test_a_row_where_only_the_action_is_finite(twin, single_pass):
    case = batch((2, 2, 1500), entropy_coef=0.1, softcap=30.0, single_pass=single_pass)
    for name in ("policy_logits", "ref_logits"):
        case[name][0, 0, np.arange(1500) != case["action_ids"][0, 0]] = -np.inf
    case["old_logps"][0, 0] = 0
    result = check(twin, case)
    assert result.logps[0, 0] == 0 and not result.grad[0, 0].any()


@pytest.mark.parametrize(("policy", "frozen"), [(BFLOAT16, np.float32), (np.float32, np.float16)])
def test_policy_and_reference_logits_of_different_dtypes(twin, policy, frozen):
    case = batch((2, 2, 264), dtype=policy)
    check(twin, {**case, "ref_logits": case["ref_logits"].astype(frozen)})


def with_an_impossible_action(**options):
    """The policy, the old policy and the reference all rule out the first action."""
    case = batch(**options)
    for name in ("policy_logits", "ref_logits"):
        case[name][0, 0, case["action_ids"][0, 0]] = -np.inf
    case["old_logps"][0, 0] = -np.inf
    return case


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"single_pass": True, "kl_estimator": "k1+", "kl_times_ratio": True, "surrogate": "sapo"},
        {"ratio_level": "sequence", "kl_estimator": "k2", "softcap": 30.0},
    ],
    ids=["plain", "single pass", "by sequence"],
)
def test_two_log_probabilities_of_minus_infinity_differ_by_zero(twin, options):
    case = with_an_impossible_action(**options)
    result = check(twin, case)
    assert np.isfinite(result.loss) and not result.grad[0, 0].any()
    # The same as a token that all three policies give one finite value, and that has no gradient.
    finite = {name: case[name].copy() for name in ("policy_logits", "ref_logits", "old_logps")}
    finite["policy_logits"][0, 0] = finite["ref_logits"][0, 0] = 0
    finite["old_logps"][0, 0] = -np.log(37)
    wanted = expected({**case, **finite})
    wanted.grad[0, 0] = 0
    assert result.loss == pytest.approx(wanted.loss, abs=1e-6) and relative_error(result.grad, wanted.grad) < 2e-5


def test_minus_infinity_in_the_other_functions(twin):
    case = with_an_impossible_action()
    given = {name: case[name] for name in ("policy_logits", "ref_logits", "action_ids", "old_logps")}
    (ratio, kl), (grad,) = twin.pull("ratio_kl", ["policy_logits"], np.ones((2, 4, 3)), **given)
    assert (numpy(ratio)[0, 0], numpy(kl)[0, 0]) == (1, 0)
    assert not grad[0, 0].any() and np.isfinite(grad).all() and grad[0, 1].any()
    result = from_logps(twin, [-np.inf, -1], [1, 2], old_logps=[-np.inf, -1], ref_logps=[-np.inf, -1], beta=0.5)
    assert (result.loss, result.kl, result.approx_kl, result.grad[:, 0].tolist()) == (-1.5, 0, 0, [0, -1])


@both_passes
@pytest.mark.parametrize("column", [0, 1], ids=["the action", "another"])
def test_a_cap_does_not_hide_an_infinite_logit(twin, column, single_pass):
    case = batch(softcap=30.0, single_pass=single_pass)
    case["policy_logits"][0, 0, (case["action_ids"][0, 0] + column) % 37] = np.inf
    result = twin.loss(**case)
    assert np.isnan(result.loss) and np.isnan(result.grad[0, 0]).any() and np.isfinite(result.grad[1:]).all()


def test_offsets_are_checked_on_the_device_however_many_there_are(tuned):
    """On the backend itself, as the interpreters would take minutes over the objective of so many sequences."""
    offsets, tokens = np.arange(2501, dtype=np.int32) // 2, 1300
    kernels = tuned.kernels

    def delimit(offsets):
        given = Batch(cu_seqlens=tuned.array(offsets), rewards=tuned.array(np.ones(2500, np.float32)))
        return jax.tree.map(numpy, kernels.delimit(given, tokens))

    right, wrong = delimit(offsets), delimit(np.where(np.arange(2501) == 2048, 0, offsets))
    assert (right.cu_seqlens == offsets).all() and (right.rewards == 1).all()
    assert (right.mask == (np.arange(tokens) < 1250)).all()
    assert np.isnan(wrong.rewards).all() and wrong.cu_seqlens.tolist() == [0] + [tokens] * 2500
