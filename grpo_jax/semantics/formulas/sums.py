"""Sums whose order is spelled out.

A library sum picks its order from the whole array's shape, so a row's bits would depend on the
batch, or the shard, that it came in. Here they depend on the row alone.
"""

from collections.abc import Callable
from operator import add
from typing import Generic, TypeAlias

from grpo_jax.semantics.namespace import A, Ops


def fold(x: A) -> A:
    """Sums the last axis by folding it in half."""
    if x.shape[-1] == 0:
        return x.sum(-1)
    leftovers = []
    while (size := x.shape[-1]) > 1:
        half = size // 2
        if size % 2:
            leftovers.append(x[..., -1])
        x = x[..., :half] + x[..., half : 2 * half]
    return sum(leftovers, x[..., 0])


def tree_sum(xp: Ops[A], x: A) -> A:
    """`fold`, held apart from its neighbours if it is long: a compiler would repeat their code for each term."""
    return fold(x) if x.shape[-1] <= 16 else xp.materialize(fold(xp.materialize(x)))


class Rows(Generic[A]):
    """Segments of equal length: the rows of a 2-D array."""

    def __init__(self, xp: Ops[A]) -> None:
        self.xp = xp

    def total(self, x: A) -> A:
        return tree_sum(self.xp, x)

    def largest(self, x: A) -> A:
        return self.xp.amax(x, -1)

    def first(self, x: A) -> A:
        return x[:, 0]

    def size(self, x: A) -> A:
        return self.xp.zeros_like(self.xp.float32(x[:, 0])) + x.shape[1]

    def spread(self, per_segment: A) -> A:
        return self.xp.stored(per_segment)[:, None]


class Ragged(Generic[A]):
    """Segments of a `[1, N]` array between ascending offsets, which may be traced.

    If none is longer than `longest`, saying so saves work and changes no bit.
    """

    def __init__(self, xp: Ops[A], offsets: A, size: int, longest: int | None = None) -> None:
        self.xp = xp
        self.longest = size if longest is None else min(longest, size)
        self.offsets = offsets
        self.index = xp.arange(size, offsets)
        self.segment = xp.searchsorted(offsets[1:-1], self.index, "right")

    def total(self, x: A) -> A:
        return self._reduce(x, add)

    def largest(self, x: A) -> A:
        return self._reduce(x, self.xp.maximum)

    def first(self, x: A) -> A:
        starts = self.offsets[:-1]
        return x[0, self.xp.where(self.offsets[1:] > starts, starts, 0)]

    def size(self, x: A) -> A:
        return self.xp.float32(self.offsets[1:] - self.offsets[:-1])

    def spread(self, per_segment: A) -> A:
        return self.xp.stored(per_segment)[self.segment][None]

    def _reduce(self, x: A, combine: Callable[[A, A], A]) -> A:
        """A doubling scan that stops at each segment's start. An empty segment gives 0."""
        xp, starts, ends = self.xp, self.offsets[:-1], self.offsets[1:]
        if x.shape[-1] == 0:
            return xp.broadcast_to(x.sum(-1), (*x.shape[:-2], starts.shape[0]))
        x = xp.materialize(x[..., 0, :])
        position = self.index - starts[self.segment]
        reach = 1
        while reach < self.longest:
            x = xp.where(position >= reach, combine(x, xp.roll(x, reach, -1)), x)
            reach *= 2
        return xp.where(ends > starts, x[..., xp.maximum(ends - 1, 0)], 0)


Segments: TypeAlias = Rows[A] | Ragged[A]
