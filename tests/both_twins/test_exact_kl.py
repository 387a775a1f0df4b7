"""The KL over the whole vocabulary, from reference logits or from a second head."""

import numpy as np
import pytest
from batches import (
    assert_same_bits,
    batch,
    check,
    expected,
    flat_supports,
    packed,
    random_supports,
    relative_error,
    with_advantages,
    without,
)
from heads import BFLOAT16, HEAD, check_head, logits_of, make_case, make_head, rounded_once, second_head
from twins import numpy

BOTH_WAYS = pytest.mark.parametrize("estimator", ["exact", "exact_forward"])
EACH = np.linspace(0.6, 1.5, 12, dtype=np.float32).reshape(4, 3)


def distilling(logits, ref_logits, estimator, **options):
    """Each row is a sequence of one token, so `per_sequence_kl` has each token's KL."""
    ids = np.nan_to_num(logits.astype(np.float32), neginf=-1e30).argmax(-1)[:, None].astype(np.int32)
    given = {"policy_logits": logits[:, None], "ref_logits": ref_logits[:, None], "action_ids": ids}
    return {**given, "beta": 1.0, "kl_estimator": estimator, **options}


def cap_for(twin):
    """None in Pallas's interpreter, where XLA compiles the same tanh differently in each place that uses it."""
    return None if twin.kernels.interpreted else 9.0


@BOTH_WAYS
def test_beside_every_option(twin, estimator):
    options = {"softcap": 6.0, "vocab_size": 290, "logit_scale": 0.8, "temperature": EACH, "entropy_coef": 0.1}
    options |= {"normalizer": "per_sequence_then_mean", "ratio_level": "sequence", "token_weights": EACH}
    case = batch((4, 3, 301), kl_estimator=estimator, beta=2.0, single_pass=True, **options)
    for name in ("policy_logits", "ref_logits"):
        case[name][~case["completion_mask"]], case[name][..., 290:] = np.nan, np.nan
    assert check(twin, case).provenance["passes"] == 2


@pytest.mark.parametrize("estimator, width", [("exact", 4500), ("exact_forward", 25000)])
def test_rows_of_several_steps_keep_the_policy_s_bits(twin, estimator, width):
    case = batch((2, 1, width), dtype=BFLOAT16, beta=5.0, return_entropy=True)
    exact = check(twin, {**case, "kl_estimator": estimator})
    assert_same_bits(exact, twin.loss(**case), ("logps", "per_sequence_policy", "per_sequence_entropy"))


def test_packed_and_clamped(twin):
    case = packed(with_advantages(batch(kl_estimator="exact", beta=2.0, normalizer="per_sequence_then_mean")))
    clamped = {**case, "kl_clamp": 0.1}
    assert 0.1 * expected(case).kl < expected(clamped).kl < 0.95 * expected(case).kl
    check(twin, clamped)


def test_an_offset_and_a_reference_of_another_dtype(twin):
    case = batch(kl_estimator="exact_forward", beta=2.0, **({"inplace_backward": True} if twin.is_torch else {}))
    padded = {name: np.pad(case[name], [(0, 0), (1, 1), (0, 0)]) for name in ("policy_logits", "ref_logits")}
    check(twin, {**case, **padded, "ref_logits": padded["ref_logits"].astype(np.float16), "logits_offset": 1})


@BOTH_WAYS
@pytest.mark.parametrize("layout", [dict, flat_supports], ids=["padded", "flat"])
def test_over_supports(twin, estimator, layout):
    supports = {"support_ids": random_supports((4, 3), 37), "softcap": 5.0, "temperature": EACH}
    check(twin, layout(batch(kl_estimator=estimator, beta=2.0, **supports)))


@BOTH_WAYS
def test_a_small_kl_keeps_its_digits(twin, estimator):
    """From flat to nearly certain, with a reference whose logits are shifted."""
    rng = np.random.default_rng(0)
    logits = (np.float32([0.1, 1, 3, 6, 10, 3])[:, None] * rng.standard_normal((6, 5000))).astype(np.float32)
    noise = rng.standard_normal(logits.shape)
    at_first = expected(distilling(logits, logits + 0.01 * noise, estimator)).per_sequence_kl
    shift = np.float32([0, 0, 0, 0, 0, 100])[:, None]
    case = distilling(
        logits, (logits + 0.01 * noise * (1e-4 / at_first[:, None]) ** 0.5 + shift).astype(np.float32), estimator
    )
    actual, wanted = twin.loss(**case), expected(case)
    np.testing.assert_allclose(wanted.per_sequence_kl, 1e-4, rtol=0.3)
    np.testing.assert_allclose(actual.per_sequence_kl, wanted.per_sequence_kl, rtol=3e-3)
    assert max(map(relative_error, actual.grad, wanted.grad)) < 1e-3


@BOTH_WAYS
@pytest.mark.parametrize("more", [{}, {"support_ids": random_supports((4, 1), 1500)}], ids=["whole", "supports"])
def test_equal_logits_give_exactly_nothing(twin, estimator, more):
    logits = 4 * np.random.default_rng(0).standard_normal((4, 1500), np.float32)
    logits[0, 5::7] = -np.inf
    result = twin.loss(**distilling(logits, logits, estimator, temperature=0.7, softcap=cap_for(twin), **more))
    assert result.loss == 0 and not result.per_sequence_kl.any() and not result.grad.any()


@BOTH_WAYS
def test_logits_that_rule_ids_out(twin, estimator):
    rng, lowest = np.random.default_rng(0), np.finfo(np.float32).min
    lead, other = rng.standard_normal((2, 8, 3000), np.float32)
    lead[0, 100:], other[0, 100:] = -np.inf, -np.inf
    lead[1, 3:] = -np.inf  # which only the other has
    lead[2, 100:], other[2, 100:] = lowest, lowest
    lead[3, 3:], other[3, 1500:] = lowest, lowest
    other[4, 2999] = -np.inf
    lead[5, 7], other[5, 7] = -500, -np.inf  # a probability that float32 cannot hold is still not 0
    other[6, 3:] = -np.inf
    other[7, 9] = np.nan
    case = distilling(*((other, lead) if estimator == "exact_forward" else (lead, other)), estimator)
    case["action_ids"][:] = 0
    actual = twin.loss(**case)
    finite = {**case, **{name: case[name][:4] for name in ("policy_logits", "ref_logits", "action_ids")}}
    wanted = expected({**finite, "denominator": 8})
    np.testing.assert_allclose(actual.per_sequence_kl[:4], wanted.per_sequence_kl, rtol=1e-5)
    assert relative_error(actual.grad[:4], wanted.grad) < 2e-5
    np.testing.assert_array_equal(actual.per_sequence_kl[4:], [np.inf, np.inf, np.inf, np.nan])


def test_an_infinite_kl_that_is_clamped_or_unweighted_leaves_the_gradient_alone(twin):
    case = batch(kl_estimator="exact")
    case["ref_logits"][0, 0, (case["action_ids"][0, 0] + 1) % 37] = -np.inf
    check(twin, {**case, "kl_clamp": 5.0})
    assert check(twin, {**case, "beta": 0.0}).kl == np.inf


@pytest.mark.parametrize("columns", [34, 41])
@pytest.mark.parametrize("estimator", ["exact", "k3"])
def test_vocabularies_that_differ_in_padding(portable, columns, estimator):
    case = batch(kl_estimator=estimator, vocab_size=33)
    ref_logits = np.pad(case["ref_logits"], [(0, 0), (0, 0), (0, 9)], constant_values=np.nan)[..., :columns]
    assert_same_bits(portable.loss(**{**case, "ref_logits": ref_logits}), check(portable, case))
    with pytest.raises(ValueError, match=rf"ref_logits covers {columns} ids, and the policy 37.*vocab_size"):
        portable.loss(**{**without(case, "vocab_size"), "ref_logits": ref_logits})


GSPO = {"ratio_level": "sequence", "chunk_tokens": 5}
ROUTES = {  # the options, the trained inputs and the matmuls
    "single pass": ({"chunk_tokens": 5, "softcap": 8.0, "vocab_size": 290, "temperature": EACH}, HEAD, 4),
    "frozen, forward": ({"kl_estimator": "exact_forward", "normalizer": "per_sequence_then_mean"}, HEAD[:1], 3),
    "recomputed": ({**GSPO, "entropy_coef": 0.2}, HEAD[:2], 6),
    "only logged": ({"beta": 0.0, "advantages": np.float32([1, 0, -1, 0])}, HEAD[:2], 4),
    "supports": ({"support_ids": random_supports((4, 3), 300, 12)}, HEAD, 0),
    "an estimator": ({"kl_estimator": "k3", "softcap": 8.0, "chunk_tokens": 5}, HEAD[:2], 4),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_second_head(twin, route):
    (options, wrt, matmuls), head = ROUTES[route], rounded_once(twin, make_head())
    case = make_case(logits_of(head), **{"kl_estimator": "exact", "beta": 0.5, **options})
    result = check_head(
        twin, head, {**without(case, "ref_logps"), **rounded_once(twin, second_head())}, [x for x in wrt if x in head]
    )
    assert result.provenance["matmuls"] == matmuls or (wrt == HEAD[:1] and not twin.is_torch)


@pytest.mark.parametrize("estimator", ["exact", "k2"])
def test_a_second_head_with_its_own_dtype_padding_scale_and_cap(twin, estimator):
    head, tail = make_head(), {"ref_logit_scale": 0.5, "ref_softcap": 3.0}
    case = make_case(logits_of(head), kl_estimator=estimator, beta=0.5, vocab_size=280, logit_scale=0.8)
    second = {name: x.astype(np.float32) for name, x in second_head(vocab=288).items()}
    check_head(twin, head, {**without(case, "ref_logps"), **second, **tail}, float32_logits=True)


@BOTH_WAYS
def test_an_equal_head_gives_exactly_nothing(twin, estimator):
    head = {name: (x * np.float32(1.37)).astype(BFLOAT16) for name, x in make_head().items()}
    given = {"action_ids": np.ones((4, 3), np.int32), "beta": 1.0, "kl_estimator": estimator, "softcap": cap_for(twin)}
    result = twin.loss("linear_grpo_loss", HEAD, **head, **{f"ref_{name}": x for name, x in head.items()}, **given)
    assert result.loss == 0 and not any(gradient.any() for gradient in result.grads)


def test_the_reference_gets_no_gradient_and_no_token_is_needed(portable):
    head, second = make_head(), second_head()
    given = {**head, **second, "action_ids": np.ones((4, 3), np.int32), "beta": 1.0, "kl_estimator": "exact"}
    if portable.is_torch:
        tensors = portable.convert(given)
        tensors["hidden"].requires_grad_(), tensors["ref_weight"].requires_grad_()
        portable.call("linear_grpo_loss", **tensors).loss.backward()
        assert tensors["ref_weight"].grad is None and numpy(tensors["hidden"].grad).any()
    else:
        of_policy, of_reference = portable.loss("linear_grpo_loss", ("hidden", "ref_weight"), **given).grads
        assert of_policy.any() and not of_reference.any()
    empty = {name: x[:, :0] if x.ndim > 1 and len(x) == 4 else x for name, x in given.items() if np.ndim(x)}
    assert portable.loss("linear_grpo_loss", HEAD, **{**given, **empty}).loss == 0


BAD = {
    "ref_logps": ({"ref_logps": EACH, "ref_hidden": None, "ref_weight": None, "ref_bias": None}, "Pass ref_hidden and"),
    "both": ({"ref_logps": EACH}, "both ref_hidden and ref_logps"),
    "no weight": ({"ref_weight": None}, "needs ref_weight too"),
    "width": ({"ref_weight": np.zeros((300, 7), np.float32)}, r"ref_weight must have shape \[V, 40\]"),
    "tokens": ({"ref_hidden": np.zeros((4, 2, 40), np.float32)}, r"ref_hidden must have shape \[4, 3, 40\]"),
    "vocabulary": (second_head(vocab=320), "ref_weight covers 320 ids, and the policy 300.*vocab_size"),
    "too few ids": ({**second_head(vocab=280), "vocab_size": 290}, "at most 280, as vocab_size"),
    "ratio": ({"kl_times_ratio": True}, "kl_times_ratio cannot go with kl_estimator='exact'"),
    "no signal": ({"beta": 0.0}, "got neither. To distil without them, pass beta"),
    "groups": ({"samples_per_prompt": 2}, "samples_per_prompt groups rewards, and there are none"),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input(portable, fault):
    given = {**make_head(), **second_head(), "action_ids": np.ones((4, 3), np.int32), "beta": 1.0}
    with pytest.raises(ValueError, match=BAD[fault][1]):
        portable.call("linear_grpo_loss", **{**given, "kl_estimator": "exact", **BAD[fault][0]})
