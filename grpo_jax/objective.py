"""The objective alone, from log-probabilities."""

from typing import Unpack

from jax import Array

from grpo_jax import arrays
from grpo_jax.autodiff import differentiable_loss, engine_for
from grpo_jax.semantics.arguments import BatchKeywords, parse_logps_loss
from grpo_jax.semantics.result import GRPOLossResult


def grpo_loss_from_logps(
    logps: Array,
    *,
    entropy: Array | None = None,
    old_logps: Array | None = None,
    rewards: Array | None = None,
    completion_mask: Array | None = None,
    **keywords: Unpack[BatchKeywords],
) -> GRPOLossResult[Array]:
    """`grpo_loss` from `[B, T]` or packed `[N]` log-probabilities; differentiable in them and in `entropy`."""
    given = {"old_logps": old_logps, "rewards": rewards, "completion_mask": completion_mask, **keywords}
    request, inputs = parse_logps_loss(arrays, logps, entropy, given)
    return differentiable_loss(engine_for(keywords.get("backend"), "logps", inputs), inputs, request, False)
