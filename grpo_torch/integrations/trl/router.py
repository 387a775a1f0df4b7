"""TRL's load-balancing loss, which is Mixtral's, from sums over each row.

The loss is a product of two means over a micro-batch. Kept by row, they can be had from any passes that cover it.
"""

import torch
from torch import Tensor

from grpo_torch.models import Scored


def router_load(router_logits: tuple[Tensor, ...], chosen: int, scored: Scored[object]) -> Tensor:
    """`[B, 2, experts]`: each expert's share of the picks, and its probability, summed over tokens and layers."""
    device = router_logits[0].device
    counts = shares = torch.zeros(router_logits[0].shape, dtype=torch.float32, device=device)
    for logits in router_logits:
        probabilities = logits.to(device).softmax(-1)
        picks = probabilities.topk(chosen).indices
        counts, shares = counts.scatter_add(1, picks, torch.ones_like(counts)), shares + probabilities
    return scored.sum_by_row(torch.stack([counts / chosen, shares], 1))


def balance_loss(load: Tensor, chosen: int) -> Tensor:
    picks, shares = load.sum(0)
    return chosen * len(picks) * (picks * shares).sum() / picks.detach().sum().clamp(min=1) ** 2
