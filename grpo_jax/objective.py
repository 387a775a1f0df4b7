"""The objective alone: its options, and its loss from log-probabilities."""

from typing import Unpack

from jax import Array

from grpo_jax.arrays import xp
from grpo_jax.autodiff import differentiable_loss
from grpo_jax.keywords import ArrayLike, BatchKeywords
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.options import Objective, TokenNormalizer
from grpo_jax.semantics.arguments.requests import parse_loss
from grpo_jax.semantics.result import GRPOLossResult

__all__ = ["Objective", "TokenNormalizer", "grpo_loss_from_logps"]


def grpo_loss_from_logps(
    logps: ArrayLike,
    *,
    entropy: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    completion_mask: ArrayLike | None = None,
    **keywords: Unpack[BatchKeywords],
) -> GRPOLossResult[Array]:
    """`grpo_loss` from log-probabilities that you computed; differentiable in them and in `entropy`.

    Args:
        logps: `[B, T]`, or packed `[N]` with `cu_seqlens`.
        entropy: Shaped like `logps`. `entropy_coef` and `return_entropy` need it.
        **keywords: Like the other arguments, as in `grpo_loss`, less those that concern logits.
    """
    given = {"old_logps": old_logps, "rewards": rewards, "completion_mask": completion_mask, **keywords}
    return differentiable_loss(parse_loss(xp, operands.from_logps(xp, logps, entropy), given))
