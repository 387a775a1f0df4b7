"""Rows of tokens as a tree of their distinct prefixes, built on the host.

Sorted as in a dictionary, each row shares a prefix with the row before it and adds one unbranched run of tokens, which
is its **branch**. The branches, end to end, are the tree in depth-first order.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import integer
from grpo_jax.semantics.namespace import A, Framework

ArrayT = TypeVar("ArrayT")
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


class TokenTree(NamedTuple, Generic[ArrayT]):
    """Each distinct prefix of a batch's rows, once and in depth-first order."""

    ids: ArrayT
    """`[N]`: the prefix's last token."""
    positions: ArrayT
    """`[N]`: that token's position in its rows, which does not count padding."""
    ends: ArrayT
    """`[N]`: token j is token i, or precedes it in its rows, if and only if j <= i < ends[j]."""
    index: ArrayT  # type: ignore[assignment]  # it hides tuple.index
    """`[B, L]`: where each input token is in the tree, and -1 at padding."""


def offsets_of(lengths: ArrayLike) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def _common_prefix(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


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


def _padded_to(size: int | None, tree: HostTree, present: Flags) -> TokenTree[Ints]:
    count, index = len(tree.ids), np.full(present.shape, -1)
    if size is not None and size < count:
        raise ValueError(f"size={size} is too small for the {count} tokens of this tree. Raise it, or pass fewer rows.")
    index[present], spare = tree.places, np.arange(count, size or count)
    ids, positions = (np.pad(x, (0, len(spare))) for x in (tree.ids, tree.positions))
    return TokenTree(ids, positions, np.append(tree.ends, spare + 1), index)


def read_flags(xp: Framework[A], name: str, mask: A) -> Flags:
    """A mask on the host, which must hold only 0 and 1."""
    values = xp.to_numpy(mask)
    if len(wrong := np.argwhere((values != 0) & (values != 1))):
        raise ValueError(f"{name} must hold only 0 and 1, got {values[tuple(wrong[0])]} at {wrong[0].tolist()}.")
    return values != 0


def token_tree(
    xp: Framework[A], upload: Callable[[Ints], A], input_ids: object, attention_mask: object, size: object
) -> TokenTree[A]:
    """Both twins' public function."""
    ids = checks.array(xp, "input_ids", input_ids, "integer")
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have shape [B, L], got {list(ids.shape)}.")
    if xp.is_traced([ids, attention_mask]):
        raise ValueError("token_tree reads input_ids on the host. Call it outside compiled code, and pass the tree in.")
    present = np.ones(ids.shape, bool)
    if attention_mask is not None:
        mask = checks.array(xp, "attention_mask", attention_mask, "real")
        checks.require_shape("attention_mask", mask, tuple(ids.shape), "like input_ids")
        present = read_flags(xp, "attention_mask", mask)
    tree = build_tree([row[flags] for row, flags in zip(xp.to_numpy(ids).astype(np.int64), present, strict=True)])
    return TokenTree(*map(upload, _padded_to(None if size is None else integer("size", size, 0), tree, present)))
