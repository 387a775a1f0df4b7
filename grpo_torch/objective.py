"""The objective alone: its options, and its loss from log-probabilities."""

from typing import Unpack

from torch import Tensor

from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.options import Objective, TokenNormalizer
from grpo_jax.semantics.arguments.requests import parse_loss
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.arrays import xp
from grpo_torch.autodiff import differentiable_loss
from grpo_torch.keywords import BatchKeywords

__all__ = ["Objective", "TokenNormalizer", "grpo_loss_from_logps"]


def grpo_loss_from_logps(
    logps: Tensor,
    *,
    entropy: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    **keywords: Unpack[BatchKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` from log-probabilities that you computed; differentiable in them and in `entropy`.

    Args:
        logps: `[B, T]`, or packed `[N]` with `cu_seqlens`.
        entropy: Shaped like `logps`. `entropy_coef` and `return_entropy` need it.
        **keywords: Like the other arguments, as in `grpo_loss`, less those that concern logits.
    """
    given = {"old_logps": old_logps, "rewards": rewards, "completion_mask": completion_mask, **keywords}
    return differentiable_loss(parse_loss(xp, operands.from_logps(xp, logps, entropy), given))
