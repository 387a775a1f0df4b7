"""Dealing rows into trees that each have a fixed amount of room.

The **stem** is the prefix that all the rows share, which every tree has to hold. A **group** is a run of sorted rows
that share more than that, as a prompt's samples do.
"""

import heapq
from collections.abc import Sequence
from itertools import count, pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from grpo_jax.semantics.tree.builder import Branches, Ints

_BY_CHANCE = 0.02  # rows that share less than this part of their tokens past the stem are of different groups


class Room(NamedTuple):
    """What a tree can hold, or what some rows take."""

    tokens: int
    rows: int
    scored: int  # a shared token counts once for each row that scores it

    def less(self, taken: "Room") -> "Room":
        return Room(self.tokens - taken.tokens, self.rows - taken.rows, self.scored - taken.scored)


class _Row(NamedTuple):
    number: int
    shared: int  # with the row before it in its group, past the stem
    length: int  # past the stem
    scored: int


def _taken_by(group: list[_Row]) -> Room:
    return Room(sum(row.length - row.shared for row in group), len(group), sum(row.scored for row in group))


def _split(group: list[_Row], free: Room) -> tuple[list[_Row], list[_Row]]:
    """Each row that still fits, and the others. Two rows share the least of what all rows between them share."""
    parts: tuple[list[_Row], list[_Row]] = [], []
    shared = [0.0, 0.0]  # with the last row of each part
    for row in group:
        shared = [min(x, row.shared) for x in shared]
        left = free.less(Room(row.length - int(shared[0]), 1, row.scored))
        part = int(min(left) < 0)
        parts[part].append(row._replace(shared=int(shared[part])))
        shared[part], free = inf, free if part else left
    return parts


class Groups:
    """`scored` has a count for each row of the batch."""

    def __init__(self, branches: Branches, scored: Ints) -> None:
        self.stem = int(branches.shared[1:].min()) if len(branches.rows) > 1 else 0
        shared, lengths = branches.shared - self.stem, branches.lengths - self.stem
        shared[shared <= _BY_CHANCE * lengths] = 0
        columns = np.stack([branches.rows, shared, lengths, scored[branches.rows]], 1)
        rows, cuts = list(map(_Row._make, columns.tolist())), [*np.flatnonzero(shared == 0), len(shared)]
        self._groups = [(_taken_by(rows[start:stop]), rows[start:stop]) for start, stop in pairwise(cuts)]
        self.total = Room(int(branches.own.sum()), len(rows), int(columns[:, 3].sum()))

    def deal(self, rooms: Sequence[Room]) -> list[Ints] | None:
        """The ascending rows of each tree, or None if they do not fit.

        The largest group goes to the emptiest tree, which evens the trees out. It is split only if it overflows there.
        """
        free, trees, order = [room.less(Room(self.stem, 0, 0)) for room in rooms], [list[int]() for _ in rooms], count()
        emptiest = sorted((-room.tokens, tree) for tree, room in enumerate(free))
        largest = sorted((-taken.tokens, next(order), taken, group) for taken, group in self._groups)
        while largest:
            if not emptiest:
                return None
            (*_, taken, group), (_, tree) = heapq.heappop(largest), heapq.heappop(emptiest)
            if min(free[tree].less(taken)) < 0:
                group, rest = _split(group, free[tree])
                taken, waiting = _taken_by(group), _taken_by(rest)
                heapq.heappush(largest, (-waiting.tokens, next(order), waiting, rest))
            if group:  # or else this tree is full
                trees[tree] += [row.number for row in group]
                free[tree] = free[tree].less(taken)
                heapq.heappush(emptiest, (-free[tree].tokens, tree))
        return [np.array(sorted(rows), np.int64) for rows in trees]
