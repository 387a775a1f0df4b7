"""Each hand-written slope against autodiff, and the reference's gradient against its own loss."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batches import batch, expected

from grpo_jax.semantics.arguments.options import Objective
from grpo_jax.semantics.formulas import softmax, terms
from grpo_jax.semantics.objective import Coefficients
from grpo_torch import arrays


def leaf(low, high):
    return torch.linspace(low, high, 400, dtype=torch.float64, requires_grad=True)


def slope(value, x):
    return torch.autograd.grad(value.sum() + 0 * x.sum(), x, retain_graph=True)[0]


@pytest.mark.parametrize("name", terms.SURROGATES)
@pytest.mark.parametrize("advantage", [-1.0, 1.0])
def test_surrogate_slopes(name, advantage):
    c = Coefficients(*(torch.tensor(x or 0.0) for x in Objective(dual_clip=2.0).coefficients()))
    log_ratio, logp = leaf(-2, 2), leaf(-5, -0.1)
    ratio = log_ratio.exp().detach() if name == "cispo" else log_ratio.exp()
    value, by_ratio, by_logp = terms.SURROGATES[name](arrays, ratio, logp, torch.full_like(logp, advantage), c)
    torch.testing.assert_close(by_ratio, slope(value, log_ratio))
    torch.testing.assert_close(by_logp, slope(value, logp))
    assert (by_ratio + by_logp).abs().max() > 0.5


@pytest.mark.parametrize("name", terms.KL_ESTIMATORS)
def test_estimator_slopes(name):
    logp = leaf(-4, 0)
    value, by_logp = terms.KL_ESTIMATORS[name](arrays, -2 - logp)
    torch.testing.assert_close(by_logp, slope(value, logp), rtol=1e-6, atol=1e-7)


def test_tanh_is_accurate_in_float32():
    u = np.concatenate([np.geomspace(1e-20, 40, 20000), -np.linspace(0, 2, 20000)]).astype(np.float32)
    xp = SimpleNamespace(abs=np.abs, exp2=np.exp2, where=np.where, fma=lambda a, b, c: a * b + c)
    value, derivative = softmax.tanh_and_slope(xp, u)
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, np.tanh(u.astype(np.float64)), rtol=4e-7)
    np.testing.assert_allclose(derivative, np.cosh(u.astype(np.float64)) ** -2, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"dual_clip": 1.1, "entropy_coef": 0.1, "softcap": 3.0, "temperature": 0.7, "vocab_size": 5},
        {"surrogate": "sapo", "ratio_level": "sequence", "kl_times_ratio": True, "kl_estimator": "k2"},
        {"normalizer": "per_sequence_then_mean", "kl_estimator": "k1", "kl_clamp": 0.3},
    ],
)
def test_the_reference_gradient_is_its_loss_s_derivative(options):
    case = batch((4, 3, 6), **options)
    logits, numeric = case["policy_logits"].astype(np.float64), np.zeros((4, 3, 6))
    for at in np.ndindex(numeric.shape):
        step = np.zeros_like(numeric)
        step[at] = 1e-6
        up, down = (expected({**case, "policy_logits": logits + sign * step}).loss for sign in (1, -1))
        numeric[at] = (up - down) / 2e-6
    assert abs(numeric).max() > 0.01
    np.testing.assert_allclose(expected(case).grad, numeric, atol=1e-8)
