"""Passes of a few fixed shapes, for a framework that compiles a program for each.

A program takes as long to compile as tens of steps take to run. So a model starts with one shape that suits its first
batch, and fills as many passes of it as each batch needs. It gains another only once the padding has stayed high, and
then the one that would have served the recent batches best.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from grpo_jax.semantics.tree.builder import Branches, Flags, Ints
from grpo_jax.semantics.tree.dealing import Groups, Room
from grpo_jax.semantics.tree.packers import round_up
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import NO_ROWS, Cost, Schedule, schedule

DEFAULT_MAX_TOKENS = 12_288
_HEADROOM = 1.5  # for longer rows, and for more of them
_LEAST_TOKENS = 16
_MOST_SCORED_COPIES, _LARGEST_TABLE = 8, 1 << 23  # so that tokens bound the memory, however many rows share them
_MIXED_PASSES, _MOST_MIXES = 5, 126  # all other passes have the largest shape
_TOLERATED = 1.11  # computed tokens over distinct ones
_PATIENCE = 1  # batches' worth of padding beyond that
_REST = 4  # times as much, after a search that found nothing
_MOST_SHAPES = 6  # unless a row fits none of them
_USUAL_SHAPES, _LEAST_GAIN, _LEAST_GAIN_OF_MORE = 3, 0.02, 0.15
_REMEMBERED_BATCHES, _REMEMBERED_ROWS = 24, 1024
_NEARLY_BEST = 1.06
_STRETCHES = (0.84, 0.92, 1, 1.08, 1.19)  # stand in for other batches, while there has been only one


class Shape(NamedTuple):
    room: Room
    width: int  # no row is longer


class FixedPass(NamedTuple):
    shape: Shape
    trees: list[Ints]  # the rows of each shard

    @property
    def size(self) -> int:
        return self.shape.room.tokens * len(self.trees)


class Job:
    """All that scheduling knows of a batch. Later batches' rows will probably be at most `width` long."""

    def __init__(self, rows: TextRows, silent: Flags | None, shards: int, cost: Cost, width: int) -> None:
        self.silent, self.shards, self.cost, self.width = silent, shards, cost, width
        self.needed, self._scored = np.flatnonzero(rows.scored_counts), rows.scored_counts
        self._sorted = Branches.of(rows.cut(np.arange(len(self._scored)), rows.needed_lengths))
        self._groups: dict[bytes, Groups] = {}
        self._key = np.stack(self._sorted).tobytes(), None if silent is None else silent.tobytes()
        self.longest, self.total = int(self._sorted.lengths.max(initial=1)), self.groups(self.needed).total

    def groups(self, chosen: Ints) -> Groups:
        if (key := chosen.tobytes()) not in self._groups:
            self._groups[key] = Groups(self._sorted.only(chosen), self._scored)
        return self._groups[key]

    def is_like(self, other: "Job") -> bool:
        return self._key == other._key

    def shape_of(self, tokens: int) -> Shape:
        """With room for this batch's rows and scored tokens in proportion."""
        share, width = _HEADROOM * tokens / max(self.total.tokens, 1), min(tokens, max(self.width, self.longest))
        rows = max(min(math.ceil(share * self.total.rows) + 2, len(self._scored), _LARGEST_TABLE // width), 1)
        scored = min(max(tokens + rows, share * self.total.scored), _MOST_SCORED_COPIES * tokens)
        return Shape(Room(tokens, rows, _rounded(scored)), width)

    def schedule(self, shapes: Sequence[Shape]) -> Schedule[FixedPass]:
        return schedule(_Packer(self, shapes), self.needed, self.silent, self.cost, None)

    def time(self, shapes: Sequence[Shape]) -> float:
        if all(shape.width < self.longest for shape in shapes):
            return math.inf
        return self.schedule(shapes).time(_Packer(self, shapes), self.cost)


class _Packer(NamedTuple):
    job: Job
    shapes: Sequence[Shape]

    def time(self, one: FixedPass, cost: Cost) -> float:
        return float(cost.of(one.shape.room.tokens))

    def _choices(self, total: Room) -> Iterator[list[Shape]]:
        """Lists of shapes that might have the room, cheapest first."""
        shapes, shards = self.shapes, self.job.shards
        largest = max(shapes)
        costs = dict(zip(shapes, self.job.cost.of([shape.room.tokens for shape in shapes]).tolist(), strict=True))
        mixed = max(n for n in range(1, _MIXED_PASSES + 1) if n == 1 or math.comb(len(shapes) + n, n) <= _MOST_MIXES)
        mixes = chain.from_iterable(combinations_with_replacement(shapes, n) for n in range(mixed + 1))
        ordered = sorted(mixes, key=lambda mix: sum(map(costs.__getitem__, mix)))
        if_all_largest = max(-(-needed // (shards * own)) for needed, own in zip(total, largest.room, strict=True))
        fixed = max(if_all_largest - (mixed + 1) // 2, 0)
        while True:
            least = total.tokens / shards - fixed * largest.room.tokens
            yield from ([*[largest] * fixed, *x] for x in ordered if sum(shape.room.tokens for shape in x) >= least)
            fixed += 1 + fixed // 16

    def passes(self, chosen: Ints, least: int) -> list[FixedPass]:
        """One program runs on all shards, so none needs an empty pass."""
        groups, shards = self.job.groups(chosen), self.job.shards
        for shapes in self._choices(groups.total):
            if (trees := groups.deal([shape.room for shape in shapes for _ in range(shards)])) is not None:
                break
        assert trees is not None
        passes = [FixedPass(shape, trees[n * shards : (n + 1) * shards]) for n, shape in enumerate(shapes)]
        return [one for one in passes if any(map(len, one.trees))]


def _rounded(tokens: float) -> int:
    return int(round_up(np.array(math.ceil(tokens)), 8, 8))


def expected_width(rows: TextRows) -> int:
    """Where nothing tells how long later batches' rows will be. Completions vary more than prompts do."""
    lengths = rows.needed_lengths
    return _rounded(float(np.maximum(_HEADROOM * lengths, lengths + rows.scored_counts).max(initial=1)))


class Shapes:
    """Those that a model has been compiled for."""

    def __init__(self) -> None:
        self.known: list[Shape] = []
        self._recent = deque[Job]()
        self._debt = 0.0

    def _candidates(self, job: Job, max_tokens: int | None, must_hold_all: bool) -> list[Shape]:
        share = max(each.total.tokens / each.shards for each in (job, *self._recent))
        width = max(job.width, job.longest)
        most = max_tokens or max(DEFAULT_MAX_TOKENS, _rounded(_HEADROOM * job.longest))
        least = max(share / 16, _LEAST_TOKENS, min(width, _HEADROOM * job.longest) * must_hold_all)
        sizes = np.geomspace(least, max(least, _HEADROOM * share), 100)
        return [job.shape_of(tokens) for tokens in sorted({min(_rounded(size), most) for size in sizes})]

    def _first(self, job: Job, max_tokens: int | None) -> Shape:
        """Of the shapes that suit this batch, the one that would best suit others like it."""

        def time(shape: Shape) -> float:
            sizes = [max(int(shape.room.tokens * stretch), job.longest) for stretch in _STRETCHES]
            return sum(job.time([job.shape_of(tokens)]) for tokens in sizes)

        times = {shape: job.time([shape]) for shape in self._candidates(job, max_tokens, True)}
        return min((shape for shape, own in times.items() if own <= _NEARLY_BEST * min(times.values())), key=time)

    def _next(self, job: Job, max_tokens: int | None) -> list[Shape]:
        """The best further shape, if it is worth its programs."""

        def time(*more: Shape) -> float:
            return sum(x.time(self._usable(x, max_tokens) + [_widened(y, x) for y in more]) for x in jobs)

        jobs = [each for each in self._recent if each.time(self._usable(each, max_tokens)) < math.inf]
        best = min(self._candidates(job, max_tokens, False), key=time)
        gain = _LEAST_GAIN if len(self._usable(job, max_tokens)) < _USUAL_SHAPES else _LEAST_GAIN_OF_MORE
        return [best] if time(best) < (1 - gain) * time() else []

    def _usable(self, job: Job, max_tokens: int | None) -> list[Shape]:
        return [_widened(shape, job) for shape in self.known if shape.room.tokens <= (max_tokens or math.inf)]

    def _remember(self, job: Job, plan: Schedule[FixedPass]) -> None:
        self._recent.append(job)
        while len(self._recent) > min(_REMEMBERED_BATCHES, max(_REMEMBERED_ROWS // max(job.total.rows, 1), 4)):
            self._recent.popleft()
        excess = sum(one.size for one in chain(*plan)) / max(job.total.tokens, 1) - _TOLERATED
        self._debt = max(self._debt + excess, min(self._debt, -_PATIENCE))

    def schedule(self, job: Job, max_tokens: int | None) -> Schedule[FixedPass]:
        """At least one pass. No row may exceed `max_tokens`. A batch that comes twice running gets the same passes."""
        self.known = [_widened(shape, job) for shape in self.known]
        if all(shape.width < job.longest for shape in self._usable(job, max_tokens)):
            self.known.append(self._first(job, max_tokens))
        if not job.total.rows:
            return Schedule([FixedPass(min(self._usable(job, max_tokens)), [NO_ROWS] * job.shards)], [])
        plan = job.schedule(self._usable(job, max_tokens))
        if not any(map(job.is_like, self._recent)):
            self._remember(job, plan)
            if self._debt > _PATIENCE and len(self.known) < _MOST_SHAPES:
                self.known += (further := self._next(job, max_tokens))
                self._debt, plan = 0 if further else -_REST * _PATIENCE, job.schedule(self._usable(job, max_tokens))
        return plan


def _widened(shape: Shape, job: Job) -> Shape:
    """So that any row with room in a tree is also narrow enough."""
    tokens = shape.room.tokens
    return shape if shape.width >= min(tokens, job.longest) else shape._replace(width=job.shape_of(tokens).width)
