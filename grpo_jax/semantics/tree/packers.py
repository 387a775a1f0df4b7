"""Filling passes: trees by the prefixes that rows share, and padded rows by their lengths."""

import dataclasses
import functools
import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.semantics.tree.builder import Branches, Ints, offsets_of
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import NO_ROWS, Budget, Cost

_KEYS_PER_TOKEN = 16  # this many gathered keys and values take at most the memory of one token's activations
_IMBALANCE = 0.25  # what a token of imbalance between passes is worth, beside a token that is computed twice


def round_up(sizes: Ints, per_doubling: int, least_step: int = 1, greatest_step: float = math.inf) -> Ints:
    """To one of `per_doubling` sizes from each power of two to the next. Libraries plan each shape that is new."""
    steps = np.clip(2 ** (np.frexp(sizes)[1] - 1.0) / per_doubling, least_step, greatest_step).astype(np.int64)
    return -(-sizes // steps) * steps


def _filled(passes: list[Ints], least: int) -> list[Ints]:
    return [NO_ROWS] * (least - len(passes)) + [np.sort(rows) for rows in passes]


def _cuts(size: Callable[[int, int], float], shared: Ints, room: float, least: int) -> list[int]:
    """Into the fewest runs that fit, but at least `least`: evenly, and where little is shared across the cut."""
    count = len(shared)
    earliest = [count]  # the first row of an end that fits in so many passes
    while (stop := earliest[-1]) > 0:
        earliest.append(bisect_left(range(stop - 1), True, key=lambda start: size(start, stop) <= room))
    cuts = [0]
    for later in range(max(len(earliest) - 1, least) - 1, 0, -1):
        if (start := cuts[-1]) == count:
            break
        first = max(earliest[min(later, len(earliest) - 1)], start + 1)
        last = first + bisect_right(range(first + 1, count + 1), room, key=lambda stop: size(start, stop))
        even = size(start, count) / (later + 1)
        costs = [shared[stop % count] + _IMBALANCE * abs(size(start, stop) - even) for stop in range(first, last + 1)]
        cuts.append(first + int(np.argmin(costs)))
    return cuts[1:]


def _evenly(sizes: NDArray[np.float64], room: float, counts: range) -> list[Ints] | None:
    """Into the least of these counts that fits. The largest goes first, and each goes where there is most room."""

    def dealt(count: int) -> list[tuple[float, list[int]]]:
        parts = [(0.0, list[int]()) for _ in range(count)]
        for place in np.argsort(-sizes, kind="stable").tolist():
            size, places = parts[0]
            heapq.heapreplace(parts, (size + min(sizes[place], room), [*places, place]))
        return parts

    best = bisect_left(counts, True, key=lambda count: max(dealt(count))[0] <= room)
    return [np.array(places) for _, places in dealt(counts[best]) if places] if best < len(counts) else None


@dataclasses.dataclass
class TreePacker:
    """Its passes ascend in work, so that those which ranks make together are alike.

    Some layers compute `repeated` tokens of each row's shared prefix again. If that is all of it, they also pad the
    rows. Attention that `gathers_keys` holds a copy of that prefix's keys and values for each row.
    """

    rows: TextRows
    lengths: Ints
    budget: Budget
    cost: Cost
    repeated: float = 0
    gathers_keys: bool = True

    @functools.cached_property
    def _sorted(self) -> Branches:
        return Branches.of(self.rows.cut(np.arange(len(self.lengths)), self.lengths))

    @property
    def _tokens_per_logit(self) -> float:
        tokens, scored = self.budget.tokens, self.budget.scored_tokens
        return 0 if math.inf in (tokens, scored) else tokens / max(scored, 1)

    def size(self, rows: Ints) -> int:
        return int(self._sorted.only(rows).own.sum())

    def time(self, rows: Ints, cost: Cost) -> float:
        return float(cost.of(self.size(rows)))

    def _by_prefix(self, chosen: Ints, least: int) -> list[Ints]:
        """In sorted order, a prompt's samples are neighbours, and so are prompts that begin alike."""
        branches, tokens_per_logit = self._sorted.only(chosen), self._tokens_per_logit
        for_keys = branches.shared // _KEYS_PER_TOKEN if self.gathers_keys else 0
        again = np.maximum(for_keys, np.minimum(branches.shared, self.repeated))
        taken = offsets_of(branches.own + again.astype(np.int64))
        scored = offsets_of(self.rows.scored_counts[branches.rows])

        def size(start: int, stop: int) -> float:
            tokens = branches.lengths[start] + taken[stop] - taken[start + 1]
            padded = (stop - start) * branches.lengths[start:stop].max() if self.repeated == math.inf else 0
            return float(max(tokens, padded, tokens_per_logit * (scored[stop] - scored[start])))

        return np.split(branches.rows, _cuts(size, branches.shared, self.budget.tokens, least))

    def _by_length(self, chosen: Ints, least: int, most: int) -> list[Ints] | None:
        """Rows that are long beside the budget fit it badly in sorted order, and their prompts matter little."""
        room = self.budget.tokens
        sizes = np.maximum(self.lengths, self._tokens_per_logit * self.rows.scored_counts)[chosen]
        fewest = max(math.ceil(sizes.clip(max=room).sum() / room), least, 2)
        parts = None if self.repeated == math.inf else _evenly(sizes, room, range(fewest, most + 1))
        return parts and [chosen[places] for places in parts]

    def _price(self, passes: list[Ints]) -> float:
        sizes = np.array(list(map(self.size, passes)))
        return float(self.cost.of(sizes).sum() + _IMBALANCE * abs(sizes - sizes.mean()).sum())

    def passes(self, chosen: Ints, least: int) -> list[Ints]:
        if not len(chosen) or (self.budget.tokens == math.inf and least <= 1):
            return _filled([chosen] if len(chosen) else [], least)
        passes = self._by_prefix(chosen, least)
        if even := self._by_length(chosen, least, len(passes)):
            # This rank may have told the others that `least` passes will do, so an option that keeps to that wins.
            passes = min(passes, even, key=lambda option: (len(option) > least, self._price(option)))
        work = self._sorted.with_attention(self.cost.attended_per_token)
        return _filled(sorted(passes, key=lambda rows: work.only(rows).own.sum()), least)


class PaddedPacker:
    """A pass is as wide as the greatest of its rows' `widths`, and only rows of one kind share it.

    With a `cost`, each kind is cut by length, wherever that takes least time. Without, each kind is one pass.
    """

    def __init__(self, widths: Ints, kinds: Ints, budget: Budget, cost: Cost | None) -> None:
        self.widths, self.kinds, self.budget, self.cost = widths, kinds, budget, cost

    def size(self, rows: Ints) -> int:
        return len(rows) * int(self.widths[rows].max(initial=0))

    def _planning(self, counts: ArrayLike) -> NDArray[np.float64]:
        """Kernels are compiled for each number of rows. One that will seldom come again counts as one more pass."""
        powers = 1 << np.arange(len(self.widths).bit_length())
        is_usual = np.isin(counts, [0, *(2 * powers), *(self.budget.rows * powers)])
        return np.where(is_usual, 0, 0 if self.cost is None else self.cost.of(0))

    def time(self, rows: Ints, cost: Cost) -> float:
        return float(cost.of(self.size(rows)) + self._planning(len(rows)))

    def _by_length(self, chosen: Ints, cost: Cost) -> list[Ints]:
        rows = chosen[np.argsort(-self.widths[chosen], kind="stable")]
        counts = np.arange(1, len(rows) + 1)
        planning = self._planning(counts)
        times, taken = np.zeros(len(rows) + 1), np.zeros(len(rows), np.int64)  # for the rows from each one on
        for start in reversed(range(len(rows))):
            sizes = counts[: len(rows) - start] * self.widths[rows[start]]
            fitting = max(int(np.searchsorted(sizes, self.budget.tokens, "right")), 1)
            options = (cost.of(sizes) + times[start + 1 :])[:fitting] + planning[:fitting]
            taken[start], times[start] = options.argmin() + 1, options.min()
        passes, start = [], 0
        while start < len(rows):
            passes.append(rows[start : (start := start + int(taken[start]))])
        return passes

    def passes(self, chosen: Ints, least: int) -> list[Ints]:
        kinds, cost = self.kinds[chosen], self.cost
        groups = [chosen[kinds == kind] for kind in np.unique(kinds)]
        return _filled(groups if cost is None else [rows for x in groups for rows in self._by_length(x, cost)], least)


class MixedPacker(NamedTuple):
    """For a model that is half on the tree and half on padded rows. It takes whichever packer's passes are faster."""

    tree: TreePacker
    padded: PaddedPacker
    cost: Cost

    def time(self, rows: Ints, cost: Cost) -> float:
        return (self.tree.time(rows, cost) + self.padded.time(rows, cost)) / 2

    def passes(self, chosen: Ints, least: int) -> list[Ints]:
        """The choice ignores `least`, so that a rank makes no more passes than it has told the others."""
        by_prefix, by_length = (
            sum(self.time(rows, self.cost) for rows in packer.passes(chosen, 0)) for packer in (self.tree, self.padded)
        )
        return (self.tree if by_prefix <= by_length else self.padded).passes(chosen, least)
