"""Log-probabilities at K score ids: in the scoring functions, and as `score_ids` for a surrogate function."""

import contextlib

import numpy as np
import pytest
from batches import (
    assert_logps,
    batch,
    check,
    matching_score_ids,
    packed,
    random_score_ids,
    relative_error,
    with_advantages,
    without,
)
from heads import (
    BFLOAT16,
    HEAD,
    bound_of,
    chain,
    check_head,
    logits_of,
    make_case,
    make_head,
    rounded_once,
    second_head,
    walking,
)
from surrogates import contrast
from twins import numpy

from grpo_jax.semantics.reference import Distribution

EACH = np.linspace(0.6, 1.5, 12, dtype=np.float32).reshape(4, 3)
MASK = np.arange(12).reshape(4, 3) % 5 != 3


def seeds_for(ids):
    return np.random.default_rng(1).standard_normal(ids.shape).astype(np.float32)


def with_score_ids(case, vocab):
    further = matching_score_ids((4, 3), vocab)
    further["score_ids"][1, :, 2] = case["action_ids"][1]
    return {**case, **further}


@pytest.mark.parametrize("count", [1, 5, 300])
def test_from_logits(twin, count):
    logits, ids = batch((4, 4, 141))["policy_logits"], random_score_ids((4, 3), 130, count)
    softmax, seeds = {"temperature": EACH, "softcap": 6.0, "vocab_size": 130, "logit_scale": 0.8}, seeds_for(ids)
    wanted, given = Distribution(logits[:, 1:], **softmax), {"mask": MASK, "logits_offset": 1, **softmax}
    dirty = np.where(np.pad(MASK, [(0, 0), (1, 0)])[..., None], logits, np.float32(np.nan))
    (logps, entropy), (gradient,) = twin.pull(
        "token_logps_and_entropy",
        ["logits"],
        [seeds, EACH],
        logits=dirty,
        action_ids=np.where(MASK[..., None], ids, -100),
        **given,
    )
    assert_logps(numpy(logps), wanted.score_logps(ids) * MASK[..., None])
    assert_logps(numpy(entropy), wanted.entropy * MASK)
    exact = wanted.score_id_pullback(ids, seeds * MASK[..., None]) + wanted.pullback(0 * MASK, 0.0, EACH * MASK)
    assert relative_error(gradient[:, 1:], exact) < 2e-5 and not gradient[:, 0].any()


def test_flat_rows_and_the_first_id_keeps_its_usual_bits(twin):
    logits, ids = batch((1, 6, 37))["policy_logits"][0], np.abs(random_score_ids((6,), 37, 3))
    logps = twin.values("token_logps", logits=logits, action_ids=ids)
    assert_logps(logps, Distribution(logits).score_logps(ids))
    np.testing.assert_array_equal(logps[:, 0], twin.values("token_logps", logits=logits, action_ids=ids[:, 0]))


def test_slopes_that_nearly_cancel_the_softmax_are_rounded_once(twin):
    """Top-k distillation from a teacher that the policy has almost reached. Its gradient is p - q."""
    logits = (6 * np.random.default_rng(0).standard_normal((6, 40))).astype(BFLOAT16)
    ids, wanted = np.tile(np.arange(40, dtype=np.int32), (6, 1)), Distribution(logits)
    seeds = -Distribution(logits + 0.01 * seeds_for(ids)).p.astype(np.float32)
    _, (gradient,) = twin.pull("token_logps", ["logits"], [seeds], logits=logits, action_ids=ids)
    assert relative_error(gradient, wanted.score_id_pullback(ids, seeds)) < twin.rounding(BFLOAT16)


def test_an_impossible_id_and_an_invalid_one(twin):
    logits, ids = batch((1, 3, 37))["policy_logits"][0], np.int32([[3, 4, -1], [3, 37, -1], [-2, 4, 5]])
    logits[0, 3] = -np.inf
    logps, (gradient,) = twin.pull(
        "token_logps", ["logits"], [np.ones((3, 3))], logits=logits, action_ids=ids, check=False
    )
    wanted = Distribution(logits[:1])
    assert_logps(numpy(logps), [wanted.score_logps(ids[:1])[0], [np.nan, np.nan, 0], [np.nan] * 3])
    assert relative_error(gradient[:1], wanted.score_id_pullback(ids[:1], np.ones((1, 3)))) < 2e-5
    assert np.isnan(gradient[1:]).all()


ROUTES = {"held": ({}, HEAD), "chunks": ({"chunk_tokens": 5}, HEAD[:1]), "walk": ({"chunk_tokens": 5}, HEAD)}


@pytest.mark.parametrize("route", ROUTES)
def test_from_a_head(twin, route):
    (options, wrt), head, ids = ROUTES[route], rounded_once(twin, make_head()), random_score_ids((4, 3), 290, 7)
    softmax, seeds = {"temperature": EACH, "softcap": 8.0, "vocab_size": 290}, seeds_for(ids)
    seeds[0, 0] = 0
    wanted, given = Distribution(logits_of(head), **softmax), {"action_ids": ids, "mask": MASK, **softmax, **options}
    with walking(twin.package) if route == "walk" else contextlib.nullcontext():
        logps, gradients = twin.pull("linear_token_logps", [x for x in wrt if x in head], [seeds], **head, **given)
    assert_logps(numpy(logps), wanted.score_logps(ids) * MASK[..., None])
    for actual, exact in zip(
        gradients, chain(head, wanted.score_id_pullback(ids, seeds * MASK[..., None])), strict=False
    ):
        assert relative_error(actual, exact) < bound_of(twin)


def test_a_head_s_log_probabilities_come_from_the_logits_that_it_summed(twin):
    """A second dot product would round some of them differently."""
    head = {name: (x * np.float32(2.37)).astype(BFLOAT16) for name, x in make_head(vocab=40).items()}
    logps = twin.values("linear_token_logps", **head, action_ids=np.tile(np.arange(40, dtype=np.int32), (4, 3, 1)))
    np.testing.assert_allclose(np.exp(logps).sum(-1), 1, atol=1e-6)


def test_scoring_a_head_with_an_offset_and_no_gradient(twin):
    head, ids = rounded_once(twin, make_head((4, 5))), random_score_ids((4, 3), 300, 7)
    logps = twin.values("linear_token_logps", **head, action_ids=ids, mask=MASK, logits_offset=1, chunk_tokens=7)
    assert_logps(logps, Distribution(logits_of(head)[:, 1:4]).score_logps(ids) * MASK[..., None])


@pytest.mark.parametrize("layout", [dict, packed], ids=["padded", "packed"])
def test_score_ids_from_logits(twin, layout):
    options = {"normalizer": "per_sequence_then_mean", "token_weights": EACH[:, 0] - 0.6, "entropy_coef": 0.1}
    more = {"kl_estimator": "exact", "beta": 2.0} if layout is dict else {"kl_times_ratio": True}
    check(twin, layout(with_score_ids(with_advantages(batch(**options, **more)), 37)))


LOSSES = {  # the options, and the matmuls
    "single pass": ({"chunk_tokens": 5, "normalizer": "per_sequence_then_mean", "token_weights": EACH - 0.6}, 3),
    "one chunk": ({"temperature": EACH}, 3),
    "recomputed": ({"single_pass": False, "chunk_tokens": 5, "entropy_coef": 0.2}, 4),
    "beside an exact KL": ({"kl_estimator": "exact_forward", "beta": 0.5, "ref_logps": None, **second_head()}, 4),
}


@pytest.mark.parametrize("route", LOSSES)
def test_score_ids_from_a_head(twin, route):
    (options, matmuls), head = LOSSES[route], rounded_once(twin, make_head())
    case = with_score_ids(make_case(logits_of(head), softcap=8.0, **options), 300)
    assert check_head(twin, head, rounded_once(twin, case), list(head)).provenance["matmuls"] == matmuls


def test_slopes_that_cancel_leave_only_the_sparse_terms(twin):
    head, ids = without(make_head(), "bias"), np.arange(24, dtype=np.int32).reshape(4, 3, 2) % 7
    case = make_case(logits_of(head), surrogate=contrast, score_ids=ids, chunk_tokens=5)
    of_weight = check_head(twin, head, case, HEAD[:2]).grads[1]
    assert of_weight[:7].any() and not of_weight[7:].any()


def test_a_function_needs_no_rewards(portable):
    check(portable, without(with_score_ids(batch(), 37), "rewards", "samples_per_prompt", "ref_logits", "beta"))


IDS = np.zeros((4, 3, 5), np.int32)
BAD = {
    "a name": ({"surrogate": "clip", "extras": None}, "score_ids has no effect with surrogate='clip'"),
    "no last axis": ({"score_ids": IDS[..., 0]}, r"score_ids must have shape \[4, 3, K\]"),
    "no ids": ({"score_ids": IDS[..., :0]}, "with K > 0"),
    "outside": ({"score_ids": IDS + 37, "check": True}, r"score_ids\[0, 0, 0\] is 37, outside the vocabulary"),
    "another K": ({"extras": {"target": IDS[..., :4]}}, r"extras\['target'\] has three axes.*like score_ids"),
    "a taken name": ({"extras": {"score_logps": 1.0}}, "extras cannot hold 'score_logps'"),
    "supports": ({"support_ids": IDS}, "score_ids cannot go with support_ids"),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input(portable, fault):
    with pytest.raises(ValueError, match=BAD[fault][1]):
        portable.call("grpo_loss", **{**with_score_ids(batch(), 37), **BAD[fault][0]})
