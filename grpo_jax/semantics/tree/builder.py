"""Rows of tokens as a tree of their distinct prefixes, built on the host.

Sorted as in a dictionary, each row shares a prefix with the row before it and adds one unbranched run of tokens, which
is its **branch**. The branches, end to end, are the tree in depth-first order.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.semantics.namespace import A, Framework

Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


def offsets_of(lengths: ArrayLike) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def _common_prefix(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return first if length and differs[first := int(differs.argmax())] else length


class Branches(NamedTuple):
    """One entry for each row, in sorted order."""

    rows: Ints
    shared: Ints  # how many of its tokens are on earlier branches
    lengths: Ints  # with those

    @classmethod
    def of(cls, rows: Sequence[Ints]) -> "Branches":
        keys = [row.astype(">i8").tobytes() for row in rows]
        order = sorted(range(len(rows)), key=keys.__getitem__)
        shared = [0, *(_common_prefix(rows[a], rows[b]) for a, b in pairwise(order))][: len(rows)]
        return cls(*(np.array(x, np.int64) for x in (order, shared, [len(rows[row]) for row in order])))

    @property
    def own(self) -> Ints:
        return self.lengths - self.shared

    def only(self, rows: Ints) -> "Branches":
        """Those of a tree of fewer rows. Two rows share the least of what all rows between them share."""
        kept = np.flatnonzero(np.isin(self.rows, rows))
        shared = np.minimum.reduceat(np.append(self.shared, 0), np.append(0, kept + 1))[:-1]
        return Branches(self.rows[kept], shared, self.lengths[kept])

    def with_attention(self, attended_per_token: float) -> "Branches":
        """Counted in work, where a row of `attended_per_token` tokens has twice as much as without attention."""
        work = ((x + x * x / attended_per_token).astype(np.int64) for x in (self.shared, self.lengths))
        return Branches(self.rows, *work)

    def paths(self) -> list[Ints]:
        """Where each row's tokens are in the tree."""
        paths, starts = [np.zeros(0, np.int64)], offsets_of(self.own)
        for shared, start, stop in zip(self.shared, starts, starts[1:], strict=False):
            paths.append(np.concatenate([paths[-1][:shared], np.arange(start, stop)]))
        return paths[1:]


class HostTree(NamedTuple):
    """The first three fields are those of `TokenTree`."""

    ids: Ints
    positions: Ints
    ends: Ints
    places: Ints  # of each token of the rows, which lie end to end
    branches: Branches
    paths: list[Ints]  # of the branches' rows


def build_tree(rows: Sequence[Ints]) -> HostTree:
    branches, none = Branches.of(rows), [np.zeros(0, np.int64)]
    paths, stops = branches.paths(), branches.own.cumsum()
    places = np.concatenate(none + [paths[rank] for rank in np.argsort(branches.rows)])
    ids, ends = np.zeros((2, branches.own.sum()), np.int64)
    ids[places] = np.concatenate([*none, *rows])
    for path, stop in zip(paths, stops, strict=True):
        ends[path] = stop
    return HostTree(ids, ranges(branches.shared, branches.own), ends, places, branches, paths)


def read_flags(xp: Framework[A], name: str, mask: A) -> Flags:
    """A mask on the host, which must hold only 0 and 1."""
    values = xp.to_numpy(mask)
    if len(wrong := np.argwhere((values != 0) & (values != 1))):
        raise ValueError(f"{name} must hold only 0 and 1, got {values[tuple(wrong[0])]} at {wrong[0].tolist()}.")
    return values != 0
