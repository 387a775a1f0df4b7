"""The axes of a TP × DP grid of ranks. Apart from a sharded head's hidden gradient, only all-gathers cross ranks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.axes import Axes, Axis

T = TypeVar("T")


class Group(NamedTuple):
    """A process group and this rank's place in it."""

    handle: "dist.ProcessGroup | None" = None
    rank: int = 0
    size: int = 1

    @property
    def alone(self) -> bool:
        return self.size == 1

    def gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        if not self.alone:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def concatenate(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Every rank's `x`, of `sizes[rank]` leading entries, in rank order."""
        longest = max(sizes)
        if len(x) < longest:  # collectives want equal sizes
            x = torch.cat([x, x.new_zeros((longest - len(x), *x.shape[1:]))])
        gathered = x.new_empty((self.size, *x.shape))
        if x.numel():
            dist.all_gather(list(gathered.unbind()), x.contiguous(), group=self.handle)
        if min(sizes) == longest:
            return gathered.flatten(0, 1)
        return torch.cat([part[:size] for part, size in zip(gathered, sizes, strict=True)])


class Split(NamedTuple):
    """A group, and how many sequences or tiles each of its ranks holds. An axis that is whole has no sizes."""

    group: Group = Group()
    sizes: tuple[int, ...] = ()

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.group.rank])


class RankAxes(Axes[Tensor]):
    """The batch split over DP ranks and the vocabulary's tiles over TP ranks, either of them unevenly."""

    def __init__(
        self,
        batch: Split,
        vocabulary: Split,
        first: int,
        device: torch.device,
        fixed_tiles: bool = True,
        reduce_hidden_grad: bool = True,
    ) -> None:
        self.first, self.device, self._fixed_tiles, self._reduces = first, device, fixed_tiles, reduce_hidden_grad
        self.splits: dict[Axis, Split] = {"batch": batch, "token": Split(), "vocabulary": vocabulary}

    @property
    def tiles(self) -> int:
        group, sizes = self.splits["vocabulary"]
        return sizes[group.rank] if sizes else 0

    def degree(self, axis: Axis) -> int:
        return self.splits[axis].group.size

    def first_column(self, columns: int) -> int:
        return self.first

    @property
    def fixed_tiles(self) -> bool:
        return self._fixed_tiles

    @property
    def sums_hidden(self) -> bool:
        return self._reduces and not self.splits["vocabulary"].group.alone

    def over_columns(self, gradient: Tensor) -> Tensor:
        if self.sums_hidden and gradient.numel():
            dist.all_reduce(gradient, group=self.splits["vocabulary"].group.handle)
        return gradient

    def gather(self, arrays: Sequence[Tensor], axis: Axis, dim: int) -> Sequence[Tensor]:
        group, sizes = self.splits[axis]
        if group.alone:
            return arrays
        if len(arrays) == 1:
            return [group.concatenate(arrays[0].movedim(dim, 0), sizes).movedim(0, dim)]
        # Arrays of one shape and 32-bit elements share a collective.
        (words,) = self.gather([torch.stack([x.view(torch.int32) for x in arrays])], axis, dim + 1)
        return [part.view(x.dtype) for part, x in zip(words.contiguous(), arrays, strict=True)]

    def own(self, x: Tensor, axis: Axis, dim: int) -> Tensor:
        split = self.splits[axis]
        return x if split.group.size == 1 else x.narrow(dim, split.start, split.sizes[split.group.rank])

    def total(self, count: Tensor | float, axis: Axis) -> Tensor | float:
        group = self.splits[axis].group
        if group.alone:
            return count
        return group.concatenate(torch.as_tensor(count, device=self.device).long()[None], [1] * group.size).sum()
