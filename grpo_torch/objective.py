"""The objective alone, from log-probabilities."""

from typing import Unpack

from torch import Tensor

from grpo_jax.semantics.arguments import BatchKeywords, parse_logps_loss
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch import arrays
from grpo_torch.autograd import differentiable_loss
from grpo_torch.engine import engine_for


def grpo_loss_from_logps(
    logps: Tensor,
    *,
    entropy: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    **keywords: Unpack[BatchKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` from `[B, T]` or packed `[N]` log-probabilities; differentiable in them and in `entropy`."""
    given = {"old_logps": old_logps, "rewards": rewards, "completion_mask": completion_mask, **keywords}
    request, inputs = parse_logps_loss(arrays, logps, entropy, given)
    return differentiable_loss(engine_for(keywords.get("backend"), "logps", inputs), inputs, request, False)
