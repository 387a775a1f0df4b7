"""Tokens that another engine, or an older policy, sampled: their importance weights, and how far off they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_jax.semantics.functions import rollouts as shared
from grpo_torch.arrays import xp


def _weigh(rollout: shared.Rollout[Tensor], low: Tensor, high: Tensor, level: str, mode: str) -> Tensor:
    if torch.compiler.is_compiling():
        from grpo_torch.compile.custom_ops import weigh_rollout

        return weigh_rollout(rollout, low, high, level, mode)
    return shared.weigh(xp, rollout, low, high, level, mode)


def _measure(rollout: shared.Rollout[Tensor], weights: Tensor | None) -> dict[str, Tensor]:
    return shared.measure(xp, rollout, weights)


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
    carries no gradient: pass it to a loss as `token_weights`. Masked values never matter. A token's ratio is 1 where
    the sampler's value is NaN, which stands for a missing one, and where both values are -inf.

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
    return shared.rollout_weights(xp, _weigh, logps, sampler_logps, mask, bounds, level, mode, cu_seqlens)


def rollout_metrics(
    logps: Tensor,
    sampler_logps: Tensor,
    mask: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
) -> dict[str, Tensor]:
    """How far the sampler is from the trainer, as float32 scalars for a log. Nothing waits for the device.

    Args:
        logps: The trainer's log-probabilities. It, `sampler_logps`, `mask` and `cu_seqlens` are as in
            `rollout_weights`.
        weights: The tokens' importance weights w, in the shape of `logps`. None is exp(d).

    Returns:
        Figures over the active tokens, with d = logps - sampler_logps. Without an active token, all are 0.

        - `"kl"`: the mean of exp(d) - d - 1, which estimates KL(sampler ‖ trainer).
        - `"mean_abs_log_ratio"` and `"max_abs_log_ratio"`: of d.
        - `"effective_sample_size"`: mean(w)² / mean(w²). It is 1 if the weights are equal, and 0 if all are 0.
        - `"dropped_fraction"`: the share whose weight is 0.
        - `"missing_fraction"`: the share whose sampler value is NaN. There d counts as 0.

    >>> logps, sampler_logps = torch.tensor([[-1.0, -1.0]]), torch.tensor([[-4.0, float("nan")]])
    >>> metrics = rollout_metrics(logps, sampler_logps, weights=torch.tensor([[0.0, 1.0]]))
    >>> [metrics[name].item() for name in ("mean_abs_log_ratio", "effective_sample_size", "missing_fraction")]
    [1.5, 0.5, 0.5]
    """
    return shared.rollout_metrics(xp, _measure, logps, sampler_logps, mask, weights, cu_seqlens)
