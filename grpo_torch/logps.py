"""Per-token quantities from logits."""

from typing import Unpack

from torch import Tensor

from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.requests import parse_scoring
from grpo_torch.arrays import xp
from grpo_torch.autodiff import differentiable_logps, differentiable_ratio_kl
from grpo_torch.keywords import ScoringKeywords
from grpo_torch.sources.operands import may_overwrite


def token_logps(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> Tensor:
    """log softmax(logits)[action_ids] in float32, differentiable, and 0 where masked.

    Logits are `[B, T, V]` or `[N, V]`. The values have the bits that `grpo_loss` computes, in any batch. Ids with a
    last axis K, `[B, T, K]` or `[N, K]`, give K log-probabilities for each token. They may repeat, and -1 gives 0.

    >>> import torch
    >>> token_logps(torch.zeros(2, 4), torch.tensor([3, 0]), torch.tensor([1, 0])).exp().tolist()
    [0.25, 1.0]
    """
    scoring = parse_scoring(xp, operands.from_logits(xp, "logits", logits), action_ids, mask, keywords)
    return differentiable_logps(scoring, may_overwrite("logits", logits, inplace_backward))[0]


def token_logps_and_entropy(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """`token_logps` and each row's entropy, both differentiable, from one read of the logits."""
    given = operands.from_logits(xp, "logits", logits)
    scoring = parse_scoring(xp, given, action_ids, mask, keywords, entropy=True)
    logps, entropy = differentiable_logps(scoring, may_overwrite("logits", logits, inplace_backward))
    return logps, entropy


def ratio_kl(
    policy_logits: Tensor,
    ref_logits: Tensor | None,
    action_ids: Tensor,
    mask: Tensor | None = None,
    old_logps: Tensor | None = None,
    *,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """exp(logp - old) and the k3 estimate of the KL for each token, differentiable; 1 and 0 where masked."""
    given = operands.from_logits(xp, "policy_logits", policy_logits)
    scoring = parse_scoring(
        xp, given, action_ids, mask, keywords, ref_logits=ref_logits, old_logps=old_logps, one_id=True
    )
    return differentiable_ratio_kl(scoring, may_overwrite("policy_logits", policy_logits, inplace_backward))
