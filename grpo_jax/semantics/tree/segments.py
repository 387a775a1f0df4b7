"""A tree laid out again for a convolution or a recurrence, which reads each token's predecessors in order.

A **leaf** is a row that is no other row's prefix, and a **segment** is a run of a leaf's tokens. The segments lie end
to end, each after its **lead**: the few tokens that precede it in its row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from grpo_jax.semantics.tree.builder import Branches, Ints, offsets_of, ranges
from grpo_jax.semantics.tree.packers import round_up

BLANK = -1  # the lead of a row's first token, and the parent of its first segment
_WASTE = 1.25  # how much padding may enlarge a call
_ALIGNMENT = 8  # a convolution takes the tokens as its last axis, and a matmul is twice as slow if that is ragged
_GROWTH = 1.5  # how much repeated tokens may enlarge the layout, to save calls


class Unrolled(NamedTuple):
    sources: Ints  # `[R, W]`: the tree's token at each place, or `BLANK`
    homes: Ints  # of each token of the tree, among those places


class Call(NamedTuple):
    """Segments that one call of a recurrence takes. Each begins with the state in which its parent ended."""

    lengths: Ints
    widths: Ints  # with their padding
    parents: Ints  # among the segments of all calls
    hands_on: bool


def _aligned(widths: Ints, lead: int) -> Ints:
    """The last segment is padded, which hands no state on."""
    return np.append(widths[:-1], widths[-1] + -(widths + lead).sum() % _ALIGNMENT)


class Leaves:
    def __init__(self, branches: Branches, paths: list[Ints]) -> None:
        kept = np.flatnonzero(np.append(branches.shared[1:], 0) < branches.lengths)
        self.branches, self._size = branches.only(branches.rows[kept]), int(branches.own.sum())
        self._paths = np.concatenate([paths[rank] for rank in kept])

    def _unrolled(self, leaves: Ints, starts: Ints, stops: Ints, widths: Ints, lead: int) -> Unrolled:
        """Padding repeats a segment's last token, so that not even a NaN can pass between rows."""
        positions = ranges(starts - lead, widths + lead)
        leaf, start, stop = (np.repeat(x, widths + lead) for x in (leaves, starts, stops))
        sources = self._paths[offsets_of(self.branches.lengths)[leaf] + np.clip(positions, 0, stop - 1)]
        at_home = np.flatnonzero((positions >= np.maximum(start, self.branches.shared[leaf])) & (positions < stop))
        homes = np.zeros(self._size, np.int64)
        homes[sources[at_home]] = at_home
        return Unrolled(np.where(positions < 0, BLANK, sources)[None], homes)

    def as_rows(self) -> Unrolled:
        """Each leaf whole, padded on the right."""
        lengths, leaves = self.branches.lengths, np.arange(len(self.branches.rows))
        width = round_up(lengths.max(keepdims=True), 16, _ALIGNMENT, 64).repeat(len(leaves))
        sources, homes = self._unrolled(leaves, np.zeros_like(leaves), lengths, width, 0)
        return Unrolled(sources.reshape(len(leaves), -1), homes)

    def after_leads(self, lead: int) -> Unrolled:
        """Each leaf's own branch, for a layer that looks back no further than `lead`."""
        _, shared, lengths = self.branches
        return self._unrolled(np.arange(len(shared)), shared, lengths, _aligned(lengths - shared, lead), lead)

    def _cut(self, grid: int) -> Ints:
        """The leaf, start, stop, parent and level of each segment. A leaf begins at the multiple before its fork."""
        starts, lengths = (self.branches.shared // grid * grid).tolist(), self.branches.lengths.tolist()
        cuts, owners, above = [{start} for start in starts], [], list[int]()
        for leaf, start in enumerate(starts):
            while above and starts[above[-1]] >= start:
                above.pop()
            owners.append(above[-1] if above else BLANK)  # whose segment ends at this start
            cuts[owners[-1] if above else leaf].add(start)
            above.append(leaf)
        segments, ending = list[tuple[int, ...]](), dict[tuple[int, int], int]()
        for leaf, own in enumerate(map(sorted, cuts)):
            parent = ending.get((owners[leaf], own[0]), BLANK)
            for start, stop in zip(own, [*own[1:], lengths[leaf]], strict=True):
                segments.append((leaf, start, stop, parent, 0 if parent == BLANK else segments[parent][-1] + 1))
                parent = ending[leaf, stop] = len(segments) - 1
        table = np.array(segments, np.int64).T
        table[-1, table[2] == self.branches.lengths[table[0]]] = table[-1].max()  # no segment waits for a leaf's last
        return table

    def _best_cut(self, chunk: int, call_tokens: float) -> Ints:
        """Coarser cuts repeat more tokens, but need fewer levels."""
        tables = [self._cut(chunk)]
        while tables[-1][-1].any():
            tables.append(self._cut(chunk << len(tables)))
        sizes = np.array([(stops - starts).sum() for _, starts, stops, *_ in tables])
        costs = sizes + call_tokens * np.array([table[-1].max() for table in tables])
        return tables[np.where(sizes <= _GROWTH * sizes[0], costs, np.inf).argmin()]

    def with_states(self, lead: int, chunk: int, packed: bool, call_tokens: float) -> tuple[Unrolled, list[Call]]:
        """Segments for a recurrence that works in chunks. They begin at multiples, so a row's chunks are its own.

        Args:
            packed: Whether one call can take segments of different lengths without padding.
            call_tokens: How many tokens take as long as one more call.
        """
        table = self._best_cut(chunk, call_tokens)
        order = np.lexsort((table[1] - table[2], table[-1]))
        leaves, starts, stops, parents, levels = table[:, order]
        parents, lengths, calls = np.append(order.argsort(), BLANK)[parents], stops - starts, []
        packed_widths = _aligned(lengths, lead)
        for level in np.split(np.arange(len(levels)), np.flatnonzero(np.diff(levels)) + 1):
            for own in [level] if packed else _of_similar_lengths(level, lengths):
                widths = packed_widths[own] if packed else lengths[own[:1]].repeat(len(own))
                calls.append(Call(lengths[own], widths, parents[own], bool(levels[own[0]] < levels[-1])))
        return self._unrolled(leaves, starts, stops, np.concatenate([x.widths for x in calls]), lead), calls


def _of_similar_lengths(segments: Ints, lengths: Ints) -> Iterator[Ints]:
    """The longest come first."""
    while len(own := lengths[segments]):
        count = np.count_nonzero(own[0] * np.arange(1, len(own) + 1) <= _WASTE * own.cumsum())
        yield segments[:count]
        segments = segments[count:]
