"""Sending rows to the rank that computes their group, and their results back."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.tree.builder import Ints, offsets_of, ranges
from grpo_jax.semantics.tree.ranks import LEAST_GAIN, Sketches, deal_to_ranks
from grpo_torch.arrays import from_host
from grpo_torch.models.model import Model

T = TypeVar("T")


def _exchanged(parcels: list[list[T]], group: "dist.ProcessGroup", device: torch.device) -> list[list[T]]:
    """Parcel r goes to rank r. A rank's own stays as it is."""
    rank = group.rank()
    sent = [
        pickle.dumps([] if other == rank else parcel, pickle.HIGHEST_PROTOCOL) for other, parcel in enumerate(parcels)
    ]
    sizes = torch.tensor(list(map(len, sent)), device=device)
    dist.all_to_all_single(theirs := torch.empty_like(sizes), sizes, group=group)
    expected, given = theirs.tolist(), torch.frombuffer(bytearray().join(sent), dtype=torch.uint8).to(device)
    dist.all_to_all_single(received := given.new_empty(sum(expected)), given, expected, list(map(len, sent)), group)
    parts = np.split(received.cpu().numpy(), offsets_of(expected)[1:-1])
    return [parcels[rank] if other == rank else pickle.loads(part.data) for other, part in enumerate(parts)]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], expected: list[int], group: "dist.ProcessGroup") -> Tensor:
        ctx.way_back, received = (expected, sent, group), x.new_empty(sum(expected), *x.shape[1:])
        dist.all_to_all_single(received, x.contiguous(), expected, sent, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


class Regrouping(NamedTuple):
    """All ranks of the group call each method together. Items must be on the host."""

    group: "dist.ProcessGroup"
    device: torch.device
    owners: Ints  # of each row of all ranks
    workers: Ints
    busiest: float  # the slowest rank's cost, in tokens

    @classmethod
    def of(
        cls,
        model: Model,
        of_ranks: Sequence[Sketches],
        group: "dist.ProcessGroup",
        device: torch.device,
        least_gain: float = LEAST_GAIN,
    ) -> "Regrouping":
        owners = np.arange(len(of_ranks)).repeat([len(own.lengths) for own in of_ranks])
        dealt = deal_to_ranks(of_ranks, model.attended_per_token, least_gain)
        return cls(group, device, owners, *dealt)

    def _moved(self, items: Sequence[T], sources: Ints, targets: Ints) -> list[T]:
        """Each rank holds its rows in the order of all."""
        if (sources == targets).all():
            return list(items)
        rank, parcels = self.group.rank(), [list[T]() for _ in range(self.group.size())]
        for item, target in zip(items, targets[sources == rank], strict=True):
            parcels[target].append(item)
        arrived = list(map(iter, _exchanged(parcels, self.group, self.device)))
        return [next(arrived[source]) for source in sources[targets == rank]]

    def to_workers(self, items: Sequence[T]) -> list[T]:
        """From one item for each of this rank's own rows, to one for each row that it computes."""
        return self._moved(items, self.owners, self.workers)

    def to_owners(self, items: Sequence[T]) -> list[T]:
        return self._moved(items, self.workers, self.owners)

    def states_to_owners(self, states: Tensor, computed_counts: Ints, own_counts: Ints) -> Tensor:
        """Differentiable. The counts are the states of each row that this rank computes, and of each of its own."""
        rank, size = self.group.rank(), self.group.size()
        owners, workers = self.owners[self.workers == rank], self.workers[self.owners == rank]
        sent, expected = (
            np.bincount(ranks.repeat(counts[: len(ranks)]), minlength=size).tolist()
            for ranks, counts in ((owners, computed_counts), (workers, own_counts))
        )
        arrived = _AllToAll.apply(states.to(self.device), sent, expected, self.group).to(states.device)
        by_worker = np.argsort(workers, kind="stable")
        starts = offsets_of(own_counts[by_worker])[np.argsort(by_worker)]
        return cast(Tensor, arrived).index_select(0, from_host(ranges(starts, own_counts), states.device))
