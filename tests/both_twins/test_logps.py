"""The per-token functions."""

import numpy as np
import pytest
from batches import assert_logps, batch, relative_error
from twins import numpy

from grpo_jax.semantics.reference import Distribution


@pytest.mark.parametrize("softmax", [{}, {"temperature": 0.7, "softcap": 4.0, "vocab_size": 1490}])
def test_logps_and_entropy_with_excluded_logits(twin, softmax):
    case, rng = batch((2, 2, 1500), **softmax), np.random.default_rng(1)
    logits, ids, mask = case["policy_logits"].reshape(4, -1), 1100 + case["action_ids"].ravel() % 300, np.arange(4) != 2
    logits[0, :1100] = -np.inf
    logits[:, softmax.get("vocab_size", 1500) :] = np.nan
    seeds, policy = rng.standard_normal((2, 4)), Distribution(logits, **softmax)
    rows = {"logits": logits, "action_ids": ids, "mask": mask, **softmax}
    (logps, entropy), (grad,) = twin.pull("token_logps_and_entropy", ["logits"], np.where(mask, seeds, np.nan), **rows)
    assert_logps(numpy(logps), policy.logps(ids) * mask)
    assert_logps(numpy(entropy), policy.entropy * mask)
    assert relative_error(grad, policy.pullback(ids, *(seeds * mask))) < 2e-5
    assert not grad[~policy.allowed].any() and not grad[2].any()
    np.testing.assert_array_equal(twin.values("token_logps", **rows), numpy(logps))


def test_ratio_kl(twin):
    case, seeds = batch(), np.random.default_rng(1).standard_normal((2, 4, 3))
    given = {name: case[name] for name in ("policy_logits", "ref_logits", "action_ids")}
    ids, mask, policy = case["action_ids"], case["completion_mask"], Distribution(case["policy_logits"])
    old = np.where(mask, case["old_logps"], np.nan).astype(np.float32)
    (ratio, kl), (grad,) = twin.pull("ratio_kl", ["policy_logits"], seeds, **given, mask=mask, old_logps=old)
    r = np.where(mask, np.exp(policy.logps(ids) - old), 1)
    d = (Distribution(case["ref_logits"]).logps(ids) - policy.logps(ids)) * mask
    np.testing.assert_allclose(numpy(ratio), r, rtol=1e-5)
    np.testing.assert_allclose(numpy(kl), np.expm1(d) - d, rtol=1e-4, atol=1e-7)
    assert (numpy(ratio)[~mask] == 1).all() and not numpy(kl)[~mask].any()
    assert relative_error(grad, policy.pullback(ids, mask * (seeds[0] * r - seeds[1] * np.expm1(d)))) < 2e-5


@pytest.mark.parametrize("vocab", [1001, 4104])
def test_a_row_has_the_same_bits_in_any_batch(twin, vocab):
    case = batch((4, 3, vocab))
    logits, ids = case["policy_logits"], case["action_ids"]
    whole = twin.values("token_logps", logits=logits, action_ids=ids).ravel()
    rows = [7, 0, 11, 2, 5]
    some = twin.values("token_logps", logits=logits.reshape(12, -1)[rows], action_ids=ids.ravel()[rows])
    np.testing.assert_array_equal(some, whole[rows])
