"""A router's auxiliary loss as a term of the GRPO loss."""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.arguments.requests import Request
from grpo_jax.semantics.result import GRPOLossResult
from grpo_jax.semantics.tree.rows import TextRows
from grpo_torch.distributed.ranks import ProcessGroup


def with_router_loss(
    result: GRPOLossResult[Tensor],
    aux_loss: Tensor,
    coefficient: float,
    request: Request[Tensor],
    rows: TextRows,
    dp_group: ProcessGroup,
) -> GRPOLossResult[Tensor]:
    """Every active token adds its own rank's `aux_loss`, and the sum is normalised like the other terms."""
    counts = rows.scored_counts
    count = int((counts > 0).sum() if request.objective.variant().sequence_mean else counts.sum())
    own = aux_loss.float().to(result.loss.device).reshape(())
    reported, total, counted = own.detach(), own.detach() * count, torch.full_like(own, count)
    if dp_group is not None:
        sums = torch.stack([total, counted])
        dist.all_reduce(sums, group=dp_group)
        total, counted = sums
        reported = total / counted.clamp(min=1)
    given = request.coefficients.denominator
    term = (total + (own - own.detach()) * count) / torch.where(counted > 0, counted if given is None else given, 1.0)
    return dataclasses.replace(result, loss=result.loss + coefficient * term, aux_loss=reported)
