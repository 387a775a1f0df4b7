"""The loss and log-probabilities from hidden states and the head's weight, without the full logits."""

from typing import Unpack

from jax import Array

from grpo_jax.arrays import xp
from grpo_jax.autodiff import differentiable_logps, differentiable_loss
from grpo_jax.keywords import ArrayLike, LinearLossKeywords, LinearScoringKeywords
from grpo_jax.semantics import operands
from grpo_jax.semantics.arguments import parse_loss, parse_scoring
from grpo_jax.semantics.result import GRPOLossResult


def linear_grpo_loss(
    hidden: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    action_ids: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    completion_mask: ArrayLike | None = None,
    **keywords: Unpack[LinearLossKeywords],
) -> GRPOLossResult[Array]:
    """`grpo_loss` of `hidden @ weight.T + bias`, a chunk of rows at a time. The reference is `ref_logps`.

    `hidden` is `[B, T, H]`, or `[N, H]` with `cu_seqlens`, and may be sharded along its token axes; `weight`
    is `[V, H]`. The matmuls run in `hidden`'s dtype, and masked tokens cost none.

    `single_pass` is on by default: the forward pass computes the gradients, with three matmuls in all.
    Without it, with float16, or with a sequence-level ratio, the backward pass recomputes the logits.
    """
    given = {
        "action_ids": action_ids,
        "old_logps": old_logps,
        "rewards": rewards,
        "completion_mask": completion_mask,
        "single_pass": True,
        **keywords,
    }
    return differentiable_loss(parse_loss(xp, operands.from_head(xp, hidden, weight, bias), given))


def linear_token_logps(
    hidden: ArrayLike,
    weight: ArrayLike,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    **keywords: Unpack[LinearScoringKeywords],
) -> Array:
    """`token_logps` of `hidden @ weight.T + bias`. The backward pass recomputes the logits."""
    head = operands.from_head(xp, hidden, weight, bias)
    return differentiable_logps(parse_scoring(xp, head, action_ids, mask, keywords))[0]


def linear_token_logps_and_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    entropy_bonus: bool = False,
    **keywords: Unpack[LinearScoringKeywords],
) -> tuple[Array, Array]:
    """`linear_token_logps` and each row's entropy, both differentiable."""
    head = operands.from_head(xp, hidden, weight, bias)
    return differentiable_logps(
        parse_scoring(xp, head, action_ids, mask, keywords, entropy=True, entropy_bonus=entropy_bonus)
    )
