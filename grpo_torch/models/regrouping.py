"""Sending rows to the rank that computes their group, and their results back."""

import pickle
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from grpo_jax.semantics.tree.builder import Ints, offsets_of
from grpo_jax.semantics.tree.ranks import Sketches, deal_to_ranks
from grpo_torch.models.model import Model

T = TypeVar("T")

_ATTENDED_PER_WIDTH = 12  # a layer has 24·width² operations for each token, and 2·width for each pair of a row's tokens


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


class Regrouping(NamedTuple):
    """All ranks of the group call each method together. What they send must be on the host."""

    group: "dist.ProcessGroup"
    device: torch.device
    owners: Ints  # of each row of all ranks
    workers: Ints
    busiest: float  # the slowest rank's cost, in tokens

    @classmethod
    def of(
        cls, model: Model, of_ranks: Sequence[Sketches], group: "dist.ProcessGroup", device: torch.device
    ) -> "Regrouping":
        owners = np.arange(len(of_ranks)).repeat([len(own.lengths) for own in of_ranks])
        return cls(group, device, owners, *deal_to_ranks(of_ranks, _ATTENDED_PER_WIDTH * (model.width or 1024)))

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
