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
    tokens = Branches(order, _marks(lengths.max())[marks], lengths[order])
    work, kinds = tokens.with_attention(attended_per_token), [np.flatnonzero(~silent), np.flatnonzero(silent)]

    def busiest(measure: Branches, ranks: Ints) -> float:
        live, quiet = (
            max(measure.only(rows[ranks[rows] == rank]).own.sum() for rank in range(len(of_ranks))) for rows in kinds
        )
        return float(live + FORWARD_SHARE * quiet)

    owners = np.arange(len(of_ranks)).repeat([len(own.lengths) for own in of_ranks])
    ranks = owners.copy()
    for kind in filter(len, kinds):
        for rank, rows in enumerate(_evenly(work.only(kind), len(ranks), len(of_ranks))):
            ranks[rows] = rank
    staying, moving = (Dealt(x, busiest(work, x)) for x in (owners, ranks))
    # Many short rows can be as little work as a long one, but they take more passes, which all ranks must make.
    gains = moving.busiest < least_gain * staying.busiest and busiest(tokens, ranks) <= busiest(tokens, owners)
    return moving if gains else staying
