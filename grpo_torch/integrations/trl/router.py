"""TRL's load-balancing loss, which is Mixtral's, from sums over each row.

The loss is a product of two means over a micro-batch. Kept by row, they can be had from any passes that cover it.
"""

import numpy as np
import torch
from torch import Tensor

from grpo_torch.arrays import from_host
from grpo_torch.models import Pass, TextRows


def router_load(router_logits: tuple[Tensor, ...], chosen: int, rows: TextRows, one: Pass) -> Tensor:
    """`[B, 2, experts]`: each expert's share of the picks, and its probability, summed over tokens and layers."""
    device = router_logits[0].device
    counts = shares = torch.zeros(router_logits[0].shape, dtype=torch.float32, device=device)
    for logits in router_logits:
        probabilities = logits.to(device).softmax(-1)
        picks = probabilities.topk(chosen).indices
        counts, shares = counts.scatter_add(1, picks, torch.ones_like(counts)), shares + probabilities
    by_token = torch.stack([counts / chosen, shares], 1).unflatten(0, (one.shape[0], -1))
    virtual, own = by_token.split([by_token.shape[1] - one.shape[1], one.shape[1]], 1)  # prompt tuning adds tokens
    owners = np.searchsorted(rows.offsets, one.tokens, "right") - 1
    places, owners_on_device = (from_host(x, device) for x in (one.places, owners))
    load = own.new_zeros(len(rows.lengths), *own.shape[2:]).index_add(0, owners_on_device, own.flatten(0, 1)[places])
    return load.index_add(0, from_host(np.unique(owners), device), virtual.sum(1)) if virtual.shape[1] else load


def balance_loss(load: Tensor, chosen: int) -> Tensor:
    picks, shares = load.sum(0)
    return chosen * len(picks) * (picks * shares).sum() / picks.detach().sum().clamp(min=1) ** 2
