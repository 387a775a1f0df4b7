"""The linear head in bfloat16, where the tuned backends run their fused matmul, and the others must agree."""

import numpy as np
import pytest
from batches import assert_logps, relative_error, without
from heads import HEAD, bound_of, chain, check_head, float32_of, logits_of, make_case, make_head
from twins import BFLOAT16, numpy

from grpo_jax.semantics.reference import Distribution


def is_fused(twin):
    return twin.backend in ("triton", "pallas")


def head_for(twin, **sizes):
    """The portable JAX backend rounds a product before it adds a bias, and the others after."""
    head = make_head(**sizes)
    return without(head, "bias") if twin.backend == "xla" else head


# (options, the inputs that are trained, float32 logits, matmuls)
ROUTES = {
    "single pass": ({"beta": 0.1, "chunk_tokens": 8, "softcap": 8.0, "temperature": 0.7, "vocab_size": 290}, 3, 0, 3),
    "entropy bonus": ({"entropy_coef": 0.3, "normalizer": "per_sequence_then_mean"}, 3, 1, 3),
    "recomputed": ({"ratio_level": "sequence", "chunk_tokens": 8, "return_entropy": True}, 2, 1, 4),
    "one chunk": ({"ratio_level": "sequence", "surrogate": "sapo"}, 3, 0, 3),
    "one chunk, entropy bonus": ({"single_pass": False, "entropy_coef": 0.3, "softcap": 8.0}, 2, 0, 3),
    "frozen": ({"ratio_level": "sequence", "surrogate": "sapo", "chunk_tokens": 8, "temperature": 0.7}, 1, 0, 2),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_to_the_gradient(twin, route):
    options, trained, float32_logits, matmuls = ROUTES[route]
    head = make_head() if float32_logits else head_for(twin)
    case = make_case(logits_of(head), **options)
    case["advantages"][1] = 0
    result = check_head(twin, head, case, [name for name in HEAD[:trained] if name in head], float32_logits)
    assert result.provenance["first_matmul"] == ("fused" if is_fused(twin) else "library")
    if twin.is_torch or trained > 1:  # JAX's provenance cannot know that the head is frozen
        assert result.provenance["matmuls"] == matmuls


@pytest.mark.parametrize(("shape", "hidden_size", "vocab"), [((1, 1), 1, 2), ((2, 70), 331, 515)])
def test_any_size(tuned, shape, hidden_size, vocab):
    head = make_head(shape, hidden_size, vocab)
    check_head(tuned, head, make_case(logits_of(head), beta=0.1, clip_eps=9.0))


def test_a_token_has_the_same_bits_in_any_batch_and_from_any_function(tuned):
    rng = np.random.default_rng(0)
    head = {k: rng.standard_normal(v.shape).astype(BFLOAT16) / BFLOAT16(2) for k, v in make_head().items()}
    case, options = make_case(logits_of(head)), {"logits_dtype": float32_of(tuned), "temperature": 0.9}
    ids, mask = case["action_ids"], case["completion_mask"]
    whole = tuned.values("linear_token_logps", **head, action_ids=ids, **options)
    alone = {**head, "hidden": head["hidden"][3, ::-1], "action_ids": ids[3, ::-1]}
    np.testing.assert_array_equal(tuned.values("linear_token_logps_and_entropy", **alone, **options)[0], whole[3, ::-1])
    for more in ({"chunk_tokens": 5}, {"entropy_coef": 0.1}):
        result = tuned.loss("linear_grpo_loss", HEAD, **head, **{**case, "old_logps": whole}, **options, **more)
        np.testing.assert_array_equal(result.logps, whole * mask)
        assert result.approx_kl == 0


def with_given_logits(logits):
    """A head that gives these `[n, V]` logits."""
    return {"hidden": np.eye(len(logits), dtype=BFLOAT16)[None], "weight": logits.T.astype(BFLOAT16)}


@pytest.mark.parametrize("softmax", [{}, {"temperature": 0.5, "softcap": 300.0}], ids=["plain", "capped"])
def test_each_row_is_right_from_hopeless_to_certain(twin, softmax):
    logits, ids = np.random.default_rng(0).standard_normal((9, 600)), np.arange(9) * 70
    logits[np.arange(9), ids] = -200, -90, -34, -30, 0, 20, 25, 40, 0
    logits[0, 300], logits[1, 3], logits[8] = 30, 12, 64 * logits[8] + (0 if softmax else 1e4)
    head = with_given_logits(logits)
    policy = Distribution(logits_of(head), **softmax)
    given = {**head, "action_ids": ids[None].astype(np.int32), **softmax}
    logps, (of_weight,) = twin.pull("linear_token_logps", ["weight"], [np.ones((1, 9))], **given)
    np.testing.assert_allclose(numpy(logps), policy.logps(ids[None]), rtol=1e-4)
    for actual, wanted in zip(of_weight.T, policy.pullback(ids[None], 1.0)[0], strict=True):
        assert relative_error(actual, wanted) < bound_of(twin)


def test_columns_that_a_bias_rules_out(tuned):
    head = make_head()
    head["bias"][:256] = -np.inf
    ids = np.int32([[3, 260, 299]] * 4)
    policy, seeds = Distribution(logits_of(head)), np.random.default_rng(0).random((1, 4, 3))
    logps, grads = tuned.pull("linear_token_logps", HEAD, seeds, **head, action_ids=ids)
    assert_logps(numpy(logps), policy.logps(ids))
    for actual, exact in zip(grads, chain(head, policy.pullback(ids, seeds[0])), strict=True):
        assert relative_error(actual, exact) < bound_of(tuned)


def test_a_steep_bias_beside_masked_tokens(tuned):
    """A masked token that fills a chunk has the bias for its logits."""
    head = make_head()
    head["bias"][[0, 280]] = -200, 200
    head["hidden"][..., 0], head["weight"][:, 0], head["weight"][280, 0] = 1, 0, -200
    check_head(tuned, head, make_case(logits_of(head), clip_eps=9.0), HEAD[1:])


def test_a_held_token_that_gets_no_slope_may_be_junk(twin):
    """As when the caller masks the log-probabilities afterwards."""
    head = head_for(twin)
    ids, seeds = make_case(logits_of(head))["action_ids"], np.random.default_rng(0).random((1, 4, 3))
    seeds[0, 0] = 0
    exact = chain(head, Distribution(logits_of(head)).pullback(ids, seeds[0]))
    head["hidden"][0, 0], head["hidden"][0, 1, 0], ids[0, 2] = np.nan, np.inf, -100
    logps, grads = twin.pull("linear_token_logps", HEAD[:2], seeds, **head, action_ids=ids, check=False)
    assert np.isnan(numpy(logps)[0]).all()
    assert all(relative_error(*pair) < bound_of(twin) for pair in zip(grads, exact, strict=False))


def test_an_invalid_action_reaches_the_gradient_even_without_an_advantage(tuned):
    head = make_head()
    case = make_case(logits_of(head), check=False)
    case["advantages"][0], case["action_ids"][0, 0] = 0, 300
    result = tuned.loss("linear_grpo_loss", HEAD, **head, **case)
    assert result.invalid_actions == 1 and np.isnan(result.loss) and np.isnan(result.grad[0, 0].astype(float)).all()


@pytest.mark.parametrize("seeded", [1, 2], ids=["logged", "bonus"])
@pytest.mark.parametrize("chunk_tokens", [8, None])
def test_entropy_from_a_frozen_head(twin, seeded, chunk_tokens):
    head = head_for(twin)
    case, policy = make_case(logits_of(head)), Distribution(logits_of(head))
    ids, mask, seeds = case["action_ids"], case["completion_mask"], np.random.default_rng(0).random((seeded, 4, 3))
    wide = {**head, "hidden": np.pad(head["hidden"], [(0, 0), (1, 0), (0, 0)]), "logits_offset": 1}
    given = {**wide, "action_ids": ids, "mask": mask, "chunk_tokens": chunk_tokens}
    (_, entropy), (grad,) = twin.pull("linear_token_logps_and_entropy", HEAD[:1], seeds, lambda x: x[:seeded], **given)
    assert_logps(numpy(entropy), policy.entropy * mask)
    assert relative_error(grad[:, 1:], chain(head, policy.pullback(ids, *(seeds * mask)))[0]) < bound_of(twin)
    assert not grad[:, 0].any()


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"logits_dtype": "float64"}, ValueError, "logits_dtype must be None.*float32"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens must be at least 1"),
        ({"chunk_tokens": 2.5}, TypeError, "chunk_tokens must be a Python int"),
    ],
)
def test_bad_options(portable, keywords, error, words):
    head = make_head()
    case = make_case(logits_of(head))
    with pytest.raises(error, match=words):
        portable.call("linear_grpo_loss", **head, **case, **keywords)
    with pytest.raises(TypeError, match="Only the linear functions"):
        portable.call("token_logps", logits=head["hidden"], action_ids=case["action_ids"] * 0, **keywords)


@pytest.mark.parametrize("active", [0, 5, 6, 10, 11, 20])
def test_one_chunk_in_jax_takes_the_least_size_that_has_room(jax_twin, monkeypatch, active):
    monkeypatch.setattr("grpo_jax.sources.head.SMALL_CHUNK_TOKENS", 2)  # so the sizes are 5, 10 and 20
    head = make_head((4, 5), 24, 130)
    head["bias"] *= jax_twin.backend != "xla"  # XLA rounds before it adds one
    case = make_case(logits_of(head), completion_mask=np.arange(20).reshape(4, 5) * 7 % 20 < active)
    if active:
        check_head(jax_twin, head, case)
    else:
        assert not any(grad.any() for grad in jax_twin.loss("linear_grpo_loss", HEAD, **head, **case).grads)
