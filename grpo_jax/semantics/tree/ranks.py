"""Which rank computes each row, so that rows with a prefix in common meet, and the ranks' trees take as long.

The ranks do not exchange their ids to decide that. Each row has a **sketch**: a hash of its prefix at every few tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grpo_jax.semantics.tree.builder import Branches, Flags, Ints, offsets_of, ranges
from grpo_jax.semantics.tree.dealing import Groups, Room
from grpo_jax.semantics.tree.scheduler import FORWARD_SHARE

_FIRST_MARKS, _STEP = np.array([0, 1, 2, 4, 8, 16]), 32  # the lengths of the prefixes that are hashed
_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)
_PRECISION = 1.01  # of the search for the least room
LEAST_GAIN = 0.98


class Sketches(NamedTuple):
    hashes: Ints  # of all rows, end to end
    counts: Ints  # of those in each row
    lengths: Ints
    silent: Flags

    @classmethod
    def of(cls, rows: Sequence[Ints], salts: Ints, silent: Flags) -> "Sketches":
        """Rows with different `salts`, which stand for their pictures, share nothing."""
        lengths = np.array([len(row) for row in rows], np.int64)
        marks = _marks(int(lengths.max(initial=0)))[1:]
        counts, starts = np.searchsorted(marks, lengths, "right"), offsets_of(lengths)[:-1]
        weights = np.full(lengths.max(initial=0), _MULTIPLIER).cumprod()[ranges(0 * lengths, lengths)]
        sums = offsets_of(np.concatenate([lengths[:0], *rows]) * weights)  # which wrap around
        firsts = starts.repeat(counts)
        return cls(
            sums[firsts + marks[ranges(0 * counts, counts)]] - sums[firsts] + salts.repeat(counts),
            counts,
            lengths,
            silent,
        )


def _marks(longest: int) -> Ints:
    return np.append(_FIRST_MARKS, np.arange(_STEP, longest + 1, _STEP))


class Dealt(NamedTuple):
    ranks: Ints  # of each row
    busiest: float  # the cost of the slowest rank's trees, in tokens with a gradient


def _evenly(branches: Branches, rows: int, ranks: int) -> list[Ints]:
    """In the least room that holds them. A group is split only where it overflows that."""
    groups = Groups(branches, np.zeros(rows, np.int64))
    low = high = max(groups.total.tokens // ranks, int(branches.lengths.max(initial=1)))
    while (best := groups.deal([Room(high, rows, 0)] * ranks)) is None:
        low, high = high, high + high // 8 + 1
    while high > _PRECISION * low + 1:
        trees = groups.deal([Room(middle := (low + high) // 2, rows, 0)] * ranks)
        low, high, best = (middle, high, best) if trees is None else (low, middle, trees)
    return best


def deal_to_ranks(of_ranks: Sequence[Sketches], attended_per_token: float, least_gain: float = LEAST_GAIN) -> Dealt:
    """For the rows of all ranks, end to end. They stay where they are unless moving spares the slowest rank.

    All ranks first run their silent rows and then the others, so each kind is evened out by itself.

    Args:
        attended_per_token: At this length, a row's attention costs as much as all else.
        least_gain: The share of the slowest rank's cost below which rows move.
    """
    hashes, counts, lengths, silent = map(np.concatenate, zip(*of_ranks, strict=True))
    order, marks, _ = Branches.of(np.split(hashes, offsets_of(counts)[1:-1]))
    costs = ((x + x * x / attended_per_token).astype(np.int64) for x in (_marks(lengths.max())[marks], lengths[order]))
    branches = Branches(order, *costs)
    kinds = [
        (branches.only(np.flatnonzero(silent == kind)), share) for kind, share in ((False, 1), (True, FORWARD_SHARE))
    ]

    def dealt(ranks: Ints) -> Dealt:
        each = [np.flatnonzero(ranks == rank) for rank in range(len(of_ranks))]
        return Dealt(
            ranks, float(sum(share * max(kind.only(rows).own.sum() for rows in each) for kind, share in kinds))
        )

    owners = np.arange(len(of_ranks)).repeat([len(own.lengths) for own in of_ranks])
    ranks = owners.copy()
    for kind, _ in kinds:
        for rank, rows in enumerate(_evenly(kind, len(ranks), len(of_ranks)) if len(kind.rows) else ()):
            ranks[rows] = rank
    staying, moving = dealt(owners), dealt(ranks)
    return moving if moving.busiest < least_gain * staying.busiest else staying
