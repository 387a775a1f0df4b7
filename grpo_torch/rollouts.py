"""Importance weights for tokens that another engine, or an older policy, sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_jax.semantics import rollouts as shared
from grpo_torch.arrays import xp


def _compute(rollout: shared.Rollout[Tensor], level: str, mode: str) -> Tensor:
    if torch.compiler.is_compiling():
        from grpo_torch.custom_ops import weigh_rollout

        return weigh_rollout(rollout, level, mode)
    return shared.weigh(xp, rollout, level, mode)


def rollout_weights(
    logps: Tensor,
    sampler_logps: Tensor,
    mask: Tensor | None = None,
    *,
    bounds: tuple[float | Tensor | None, float | Tensor | None],
    level: shared.Level = "token",
    mode: shared.Mode = "truncate",
    cu_seqlens: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """Importance weights that correct for a sampler whose probabilities differ from the trainer's.

    The ratio is exp(logps - sampler_logps). The result has the shape of `logps`, is float32, is 0 where masked and
    carries no gradient: pass it to a loss as `token_weights`. Masked values never matter, an active NaN gives NaN,
    and -inf on both sides counts as agreement.

    Args:
        logps: The trainer's log-probabilities of the sampled tokens, usually the loss's `old_logps`. `[B, T]`, or
            packed `[N]` or `[1, N]`.
        sampler_logps: The sampler's, in the same shape.
        mask: 1 for active tokens. None is all active.
        bounds: The lowest and highest ratio, both included. Each is a number, a scalar array, or None for no bound.
            Without an upper bound, a ratio that overflows float32 is inf.
        level: `"token"` gives each token its own ratio. `"sequence"` gives it the product of the ratios of its
            sequence's active tokens, and `"sequence_mean"` their geometric mean.
        mode: Outside `bounds`, `"truncate"` gives the nearer bound and `"mask"` gives 0.
        cu_seqlens: `[B + 1]` offsets of packed sequences. Tokens after the last are masked. Wrong offsets raise if
            they can be read without a sync, and give NaN otherwise.

    >>> logps, sampler_logps = torch.tensor([[-1.0, -1.0, -1.0]]), torch.tensor([[-1.0, -4.0, -1.0]])
    >>> rollout_weights(logps, sampler_logps, torch.tensor([[1, 1, 0]]), bounds=(None, 2.0)).tolist()
    [[1.0, 2.0, 0.0]]
    >>> rollout_weights(logps, sampler_logps, bounds=(0.5, 2.0), mode="mask").tolist()
    [[1.0, 0.0, 1.0]]
    """
    return shared.rollout_weights(xp, _compute, logps, sampler_logps, mask, bounds, level, mode, cu_seqlens)
