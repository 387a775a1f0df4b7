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
    """`grpo_loss` of `hidden @ weight.T + bias`, without ever holding all the logits.

    A token takes three matmuls, or two if the head is frozen. A token that is known to have no gradient takes one,
    and a masked token none. Counting them costs a host sync.

    Args:
        hidden: `[B, T, H]`, or `[N, H]` with `cu_seqlens`. The matmuls run in its dtype, or autocast's.
        weight: `[V, H]`, and `bias` is `[V]`.
        **keywords: Those of `grpo_loss`, with the reference as `ref_logps`, and these:

            logits_dtype: None rounds the logits to the matmuls' dtype, as `hidden @ weight.T` does. `torch.float32`
                keeps the matmul's accumulators.
            chunk_tokens: How many tokens' logits are held at once. More is faster and takes more memory.
            single_pass: On by default, and then the forward pass computes the gradients. Without it, with float16,
                or with a sequence-level ratio, the backward pass multiplies out the logits again, unless the head
                is frozen or the batch is one chunk.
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
    """`token_logps` of `hidden @ weight.T + bias`, with `linear_grpo_loss`'s `logits_dtype` and `chunk_tokens`.

    The backward pass multiplies out the logits again, unless the head is frozen or the batch is one chunk.
    """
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
    """`linear_token_logps` and each row's entropy, both differentiable.

    `entropy_bonus=True` says that the entropy will get a gradient. It changes no result. Without it, a frozen head's
    forward pass prepares a gradient for the log-probabilities alone, and that matmul would be wasted.
    """
    scoring = parse_scoring(
        xp, _head(hidden, weight, bias), action_ids, mask, keywords, entropy=True, entropy_bonus=entropy_bonus
    )
    logps, entropy = differentiable_logps(scoring)
    return logps, entropy
