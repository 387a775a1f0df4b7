"""The loss and log-probabilities from hidden states and the head's weight, without the full logits."""

from typing import Unpack

import torch
from torch import Tensor

from grpo_jax.semantics import operands
from grpo_jax.semantics.arguments import parse_loss, parse_scoring
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.arrays import xp
from grpo_torch.autodiff import differentiable_logps, differentiable_loss
from grpo_torch.keywords import LinearLossKeywords, LinearScoringKeywords


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> operands.Operands[Tensor]:
    head = operands.from_head(xp, hidden, weight, bias)
    if not torch.is_autocast_enabled(hidden.device.type):
        return head
    return head._replace(inputs=head.inputs._replace(scores=hidden.to(torch.get_autocast_dtype(hidden.device.type))))


def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    action_ids: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    **keywords: Unpack[LinearLossKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` of `hidden @ weight.T + bias`, a chunk of rows at a time. The reference is `ref_logps`.

    `hidden` is `[B, T, H]`, or `[N, H]` with `cu_seqlens`, and `weight` is `[V, H]`. The matmuls run in
    `hidden`'s dtype, or autocast's. Masked tokens cost none, at the price of one host sync for their count.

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
    return differentiable_loss(parse_loss(xp, _head(hidden, weight, bias), given))


def linear_token_logps(
    hidden: Tensor,
    weight: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    **keywords: Unpack[LinearScoringKeywords],
) -> Tensor:
    """`token_logps` of `hidden @ weight.T + bias`. The backward pass recomputes the logits."""
    return differentiable_logps(parse_scoring(xp, _head(hidden, weight, bias), action_ids, mask, keywords))[0]


def linear_token_logps_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    entropy_bonus: bool = False,
    **keywords: Unpack[LinearScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """`linear_token_logps` and each row's entropy, both differentiable."""
    scoring = parse_scoring(
        xp, _head(hidden, weight, bias), action_ids, mask, keywords, entropy=True, entropy_bonus=entropy_bonus
    )
    logps, entropy = differentiable_logps(scoring)
    return logps, entropy
