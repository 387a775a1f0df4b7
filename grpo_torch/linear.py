"""The loss and log-probabilities from hidden states and the head's weight, without the full logits."""

from typing import Unpack

import torch
from torch import Tensor

from grpo_jax.semantics.arguments import LossKeywords, ScoringKeywords, head_source, parse_loss, parse_scoring
from grpo_jax.semantics.pipeline import Inputs
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch import arrays
from grpo_torch.autograd import differentiable_logps, differentiable_loss
from grpo_torch.engine import engine_for


def _inputs(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Inputs:
    if torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    return hidden, weight, bias


def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    action_ids: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    **keywords: Unpack[LossKeywords],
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
    }
    request = parse_loss(arrays, head_source(arrays, hidden, weight, bias), {**given, "single_pass": True, **keywords})
    inputs = _inputs(request.scores, weight, bias)
    # A float16 gradient needs the loss scale before it is rounded, and only the backward pass knows that.
    single_pass = request.plan.single_pass and getattr(inputs[0], "dtype", None) != torch.float16
    return differentiable_loss(engine_for(keywords.get("backend"), "head", inputs), inputs, request, single_pass)


def _score(
    head: Inputs, action_ids: Tensor, mask: Tensor | None, keywords: ScoringKeywords, entropy: bool
) -> tuple[Tensor, Tensor]:
    scoring = parse_scoring(arrays, head_source(arrays, *head), action_ids, mask, keywords, entropy)
    inputs = _inputs(scoring.scores, *head[1:])
    return differentiable_logps(engine_for(keywords.get("backend"), "head", inputs), inputs, scoring)


def linear_token_logps(
    hidden: Tensor,
    weight: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> Tensor:
    """`token_logps` of `hidden @ weight.T + bias`. The backward pass recomputes the logits."""
    return _score((hidden, weight, bias), action_ids, mask, keywords, False)[0]


def linear_token_logps_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """`linear_token_logps` and each row's entropy, both differentiable."""
    return _score((hidden, weight, bias), action_ids, mask, keywords, True)
