"""The loss and log-probabilities from hidden states and the head's weight, without the full logits."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax import arrays
from grpo_jax.autodiff import differentiable_logps, differentiable_loss, engine_for
from grpo_jax.semantics.arguments import LossKeywords, ScoringKeywords, head_source, parse_loss, parse_scoring
from grpo_jax.semantics.result import GRPOLossResult


def linear_grpo_loss(
    hidden: Array,
    weight: Array,
    *,
    bias: Array | None = None,
    action_ids: Array | None = None,
    old_logps: Array | None = None,
    rewards: Array | None = None,
    completion_mask: Array | None = None,
    **keywords: Unpack[LossKeywords],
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
    }
    request = parse_loss(arrays, head_source(arrays, hidden, weight, bias), {**given, "single_pass": True, **keywords})
    inputs = jax.tree.map(jnp.asarray, (request.scores, weight, bias))
    # A float16 gradient needs the loss scale before it is rounded, and only the backward pass knows that.
    single_pass = request.plan.single_pass and hidden.dtype != jnp.float16
    return differentiable_loss(engine_for(keywords.get("backend"), "head", inputs), inputs, request, single_pass)


def _score(
    head: tuple[Array, Array, Array | None],
    ids: Array,
    mask: Array | None,
    keywords: ScoringKeywords,
    entropy: bool,
) -> tuple[Array, Array]:
    scoring = parse_scoring(arrays, head_source(arrays, *head), ids, mask, keywords, entropy)
    inputs = jax.tree.map(jnp.asarray, (scoring.scores, *head[1:]))
    return differentiable_logps(engine_for(keywords.get("backend"), "head", inputs), inputs, scoring)


def linear_token_logps(
    hidden: Array,
    weight: Array,
    action_ids: Array,
    mask: Array | None = None,
    *,
    bias: Array | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> Array:
    """`token_logps` of `hidden @ weight.T + bias`. The backward pass recomputes the logits."""
    return _score((hidden, weight, bias), action_ids, mask, keywords, False)[0]


def linear_token_logps_and_entropy(
    hidden: Array,
    weight: Array,
    action_ids: Array,
    mask: Array | None = None,
    *,
    bias: Array | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Array, Array]:
    """`linear_token_logps` and each row's entropy, both differentiable."""
    return _score((hidden, weight, bias), action_ids, mask, keywords, True)
