"""The caller's own function as the surrogate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from batches import assert_matches, batch, check, expected, packed, relative_error, with_ref_logps, without
from heads import HEAD, check_head, logits_of, make_case, make_head
from surrogates import damped, gated
from twins import Twin, fields, numpy

import grpo_jax
import grpo_torch

PULL = np.linspace(0.1, 1.2, 12, dtype=np.float32).reshape(4, 3)


def library_of(twin):
    return torch if twin.is_torch else jnp


def test_everything_else_applies_as_before(twin):
    options = {"entropy_coef": 0.1, "kl_times_ratio": True, "normalizer": "per_sequence_then_mean", "single_pass": True}
    case = batch(surrogate=damped, token_weights=PULL[::-1].copy(), **options)
    case["old_logps"][~case["completion_mask"]] = np.nan
    result = check(twin, {**case, "extras": {"pull": np.where(case["completion_mask"], PULL, np.float32(np.nan))}})
    assert result.provenance["passes"] == 2 and "surrogate function" in result.provenance["reason"]


@pytest.mark.parametrize("layout", [dict, packed], ids=["padded", "packed"])
def test_extras_of_each_shape_and_dtype(portable, layout):
    extras = {"keep": np.int32([1, 0, 1, 1]) > 0, "weight": PULL.astype(np.float16), "power": 2}
    check(portable, layout(batch(surrogate=gated, extras=extras)))


def test_on_policy_the_old_logp_is_a_constant(portable):
    check(portable, without(batch(surrogate=damped), "old_logps"))


def test_the_built_in_clip_as_a_function(portable):
    xp = library_of(portable)

    def clipped(logp, old_logp, advantage):
        ratio = xp.exp(logp - old_logp)
        return -xp.minimum(ratio * advantage, xp.clip(ratio, 0.8, 1.2) * advantage)

    assert_matches(portable.loss(**batch(surrogate=clipped)), expected(batch()))


def test_the_head_takes_three_matmuls_and_skips_no_token_for_its_advantage(twin):
    head = without(make_head(), "bias")
    case = make_case(logits_of(head), surrogate=damped, extras={"pull": PULL[:, 0].copy()}, chunk_tokens=8)
    case["advantages"][1], case["token_weights"] = 0, np.float32([1, 2, 0, 1])
    assert check_head(twin, head, case, HEAD[:2]).provenance["matmuls"] == 3


def test_from_log_probabilities(portable):
    case = with_ref_logps(batch(surrogate=damped))
    wanted, given = expected(case), without(case, "policy_logits", "action_ids")
    result = portable.call("grpo_loss_from_logps", logps=wanted.logps.astype(np.float32), **given)
    assert numpy(result.loss) == pytest.approx(wanted.loss, rel=1e-5)


def test_it_cannot_see_another_token(portable):
    result = portable.loss(**batch(surrogate=lambda logp, old_logp, advantage: -advantage * logp.mean()))
    assert_matches(result, expected(batch(surrogate=lambda logp, old_logp, advantage: -advantage * logp)))


def test_a_value_that_it_closes_over_may_change(portable):
    pulls = []
    case = batch(surrogate=lambda *token: damped(*token, pulls[-1]))
    for pull in (0.1, 0.9):
        pulls.append(pull)
        check(portable, case)


@pytest.mark.parametrize("hiding_place", ["a NumPy array", "a custom derivative", "an inner jit"])
def test_in_jax_no_change_to_what_it_closes_over_is_missed(hiding_place):
    table, scales = np.ones(2, np.float32), [1.0]

    def steeper(logp):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda primals, tangents: (primals[0], scales[-1] * tangents[0]))
        return function(logp)

    def inner(logp):
        scale = jnp.float32(scales[-1])
        return jax.jit(lambda x: x * scale)(logp)

    scaled = {
        "a NumPy array": lambda x: x * jnp.array(table)[(x < 0).astype(int)],
        "a custom derivative": steeper,
        "an inner jit": inner,
    }
    given = {"advantages": np.ones(1, np.float32), "surrogate": lambda logp, *_: scaled[hiding_place](logp)}
    for scale in (1.0, 2.0):
        table[:], scales[0] = scale, scale
        assert jax.grad(lambda x: grpo_jax.grpo_loss_from_logps(x, **given).loss)(-jnp.ones((1, 1))) == scale


def test_scalar_extras_keep_their_kind(portable):
    xp = library_of(portable)

    def surrogate(logp, old_logp, advantage, on, odd, also):
        return xp.where(on & also & ((odd & 1) == 1), damped(logp, old_logp, advantage), 0.0)

    extras = {"on": np.array(True), "odd": np.array(3, np.int32), "also": True}
    assert_matches(portable.loss(**batch(surrogate=surrogate, extras=extras)), expected(batch(surrogate=damped)))


def test_in_jax_it_may_close_over_a_traced_scalar():
    case = with_ref_logps(batch())
    wanted, logits = expected({**case, "surrogate": damped}).grad, case.pop("policy_logits")

    def loss(logits, pull):
        return grpo_jax.grpo_loss(logits, **case, surrogate=lambda *token: damped(*token, pull.sum())).loss

    assert relative_error(np.asarray(jax.grad(jax.jit(loss))(logits, 0.3)), wanted) < 2e-5
    with pytest.raises(ValueError, match="closes over a traced array that is not a scalar"):
        jax.jit(loss)(logits, PULL)


def test_one_that_ignores_logp_has_no_slope(portable):
    result = portable.loss(**batch(surrogate=lambda logp, old_logp, advantage: advantage**2, beta=0.0))
    assert result.loss > 0 and not result.grad.any()


def test_it_cannot_hide_an_invalid_action(portable):
    xp = library_of(portable)
    case = batch(surrogate=lambda logp, old_logp, advantage: xp.where(logp < 0, logp, 0.0), beta=0.0, check=False)
    case["action_ids"][0, 0] = 37
    result = portable.loss(**case)
    assert np.isnan(result.loss) and np.isnan(result.grad[0, 0]).all()


def test_pytorch_s_modes_and_a_function_that_writes_to_its_arguments():
    def rough(logp, old_logp, advantage):
        with torch.no_grad():
            weight = (logp - old_logp).exp()
        return advantage.neg_() * weight * logp + 0 * old_logp.zero_()

    twin, case = Twin("native"), batch(surrogate=rough, clip_eps=np.inf)
    given, wanted = twin.convert(case), expected({**case, "surrogate": "cispo"})
    logits = given.pop("policy_logits").requires_grad_()
    result = torch.utils.checkpoint.checkpoint(grpo_torch.grpo_loss, logits, use_reentrant=False, **given)
    assert_matches(fields(result, grad=numpy(torch.autograd.grad(result.loss, logits)[0])), wanted)
    with torch.inference_mode():
        assert grpo_torch.grpo_loss(**twin.convert(case)).loss == result.loss
    np.testing.assert_array_equal(numpy(given["old_logps"]), case["old_logps"])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"surrogate": lambda logp, *_: logp[None]}, ValueError, r"surrogate must return a scalar.*shape \[1\]"),
        ({"surrogate": lambda logp, *_: (logp, logp)}, TypeError, "surrogate must return .* got tuple"),
        ({"surrogate": lambda logp, *_: logp > 0}, TypeError, "floating-point array, got an array of bool"),
        ({"surrogate": lambda logp, *_: logp if logp > 0 else -logp}, Exception, "Select with where, not if"),
        ({"surrogate": damped, "extras": {"push": 1.0}}, TypeError, "push"),
        ({"surrogate": damped, "extras": {"pull": PULL[:, :2]}}, ValueError, r"extras\['pull'\] must have shape"),
        ({"surrogate": damped, "extras": [PULL]}, TypeError, "extras must be a dict"),
        ({"surrogate": damped, "ratio_level": "sequence"}, ValueError, "ratio_level='sequence' cannot go with"),
        ({"surrogate": damped, "dual_clip": 3.0}, ValueError, "dual_clip has no effect"),
        ({"extras": {"pull": 1.0}}, ValueError, "extras has no effect with surrogate='clip'"),
    ],
)
def test_misuse(portable, change, error, words):
    with pytest.raises(error, match=words):
        portable.call("grpo_loss", **{**batch(), **change})
