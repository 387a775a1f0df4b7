"""Surrogate functions that run on NumPy's, PyTorch's and JAX's arrays alike."""

import math


def damped(logp, old_logp, advantage, pull=0.3):
    """It has a slope where the advantage is 0, and on-policy too."""
    log_ratio = logp - old_logp
    return -advantage * math.e**log_ratio + pull * (log_ratio + 0.5) ** 2


def quadratic(logp, old_logp, advantage, pull):
    """Its bits do not depend on the array's shape, as those of PyTorch's `pow` do on a CPU."""
    gap = logp - old_logp + 0.5
    return (pull * gap - advantage) * gap


def gated(logp, old_logp, advantage, keep, weight, power):
    return -advantage * logp * keep * weight**power


def matching(logp, old_logp, advantage, score_logps, target):
    """With slopes of both signs at the score ids, and a term that ties them to the action."""
    gaps = score_logps - target
    return quadratic(logp, old_logp, advantage, 0.3) + (gaps * gaps).sum(-1) * (0.05 - 0.002 * logp)


def contrast(logp, old_logp, advantage, score_logps):
    """Its slopes cancel exactly, so the gradient is only at the first two score ids."""
    return advantage * (score_logps[..., 0] - score_logps[..., 1])
