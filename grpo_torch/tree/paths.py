"""A tree's rows, gathered into rectangles for an attention function that knows only rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from grpo_jax.semantics.formulas.attention import Branch
from grpo_jax.semantics.tree.builder import Ints, ranges
from grpo_jax.semantics.tree.packers import round_up
from grpo_jax.semantics.tree.schedule import Schedule
from grpo_torch.arrays import from_host
from grpo_torch.tree.gather import gather

_ALIGNMENT = 32  # libraries round the keys past their last full vector differently, which would tie bits to the batch
_WASTE = 1.5  # how much padding may enlarge a rectangle's scores
_CALL_IN_SCORES = {"cpu": 1 << 12, "other": 1 << 20}  # for each head, the scores that take as long as one more call
# By attention function. cuDNN, behind "sdpa", plans each new shape, and the others only pay for the padding.
_SIZES_PER_DOUBLING = {"sdpa": 2, "eager": 4}


class Rectangle(NamedTuple):
    """Rows that attend in one call, padded on the right. Their queries begin at position `first`."""

    rows: int
    first: int
    queries: int
    keys: int


class Rectangles(NamedTuple):
    shapes: list[Rectangle]
    queries: Tensor  # where each one's are in the tree, end to end
    keys: Tensor
    outputs: Tensor  # where the tree's tokens are among the queries


def _rounded(shared: Ints, lengths: Ints, per_doubling: int | None) -> tuple[Ints, Ints]:
    """The queries and keys of rectangles. A function that takes no mask must have its last query at its last key."""
    if per_doubling is None:
        keys = round_up(lengths, 4, _ALIGNMENT, 4 * _ALIGNMENT)
        return np.minimum(round_up(keys - shared, 4, _ALIGNMENT), keys), keys
    return round_up(lengths - shared, per_doubling, _ALIGNMENT), round_up(lengths, per_doubling, _ALIGNMENT)


def _rectangles_of(
    shared: Ints, lengths: Ints, per_doubling: int | None, call: int
) -> Iterator[tuple[Ints, Rectangle]]:
    """Samples of one prompt begin at nearly the same position, and so end up together, in powers of two."""
    queries, keys = _rounded(shared, lengths, per_doubling)
    rest = np.lexsort((lengths, shared // 64))
    while len(rest):
        counts, firsts = 1 << np.arange(len(rest).bit_length()), np.minimum.accumulate(shared[rest])
        sizes = _rounded(firsts[counts - 1], np.maximum.accumulate(lengths[rest])[counts - 1], per_doubling)
        useful = ((lengths - shared) * lengths)[rest].cumsum()[counts - 1]
        apart = (queries * keys)[rest].cumsum()[counts - 1]
        best = np.flatnonzero(counts * sizes[0] * sizes[1] <= np.maximum(_WASTE * useful, apart) + call)[-1]
        count, its_queries, its_keys = (int(x[best]) for x in (counts, *sizes))
        yield rest[:count], Rectangle(count, min(int(firsts[count - 1]), its_keys - its_queries), its_queries, its_keys)
        rest = rest[count:]


class Paths:
    """Of the branches that have a token, on the host."""

    def __init__(self, branches: Ints, paths: Ints, device: torch.device) -> None:
        self._branches = Branch(*branches[Branch(*branches.T).stop > Branch(*branches.T).start].T)
        self._paths, self._device, self._rectangles = paths, device, dict[int | None, Rectangles]()
        self.size = int(self._branches.stop.max(initial=0))

    @property
    def were_gathered(self) -> bool:
        return bool(self._rectangles)

    def rectangles(self, implementation: str) -> Rectangles:
        """`implementation` is transformers' name for the attention function."""
        if (per_doubling := _SIZES_PER_DOUBLING.get(implementation)) not in self._rectangles:
            with torch.inference_mode(False):  # a later call may want a gradient
                self._rectangles[per_doubling] = self._gathered(per_doubling)
        return self._rectangles[per_doubling]

    def _gathered(self, per_doubling: int | None) -> Rectangles:
        own, shared = self._branches.stop - self._branches.start, self._branches.position
        lengths, call = shared + own, _CALL_IN_SCORES["cpu" if self._device.type == "cpu" else "other"]
        shapes, queries, keys, starts, start = [], [], [], np.zeros_like(shared), 0
        for rows, shape in _rectangles_of(shared, lengths, per_doubling, call):
            # Padding repeats the row's own last token, so that not even a NaN can pass between rows.
            positions = np.minimum(np.arange(shape.keys), lengths[rows, None] - 1)
            padded = self._paths[self._branches.path[rows, None] + positions]
            shapes.append(shape)
            queries.append(padded[:, shape.first : shape.first + shape.queries].ravel())
            keys.append(padded.ravel())
            starts[rows] = start + np.arange(len(rows)) * shape.queries + shared[rows] - shape.first
            start += len(queries[-1])
        indices = np.concatenate(queries), np.concatenate(keys), ranges(starts, own)
        return Rectangles(shapes, *(from_host(x, self._device) for x in indices))


_PATHS = WeakTensorKeyDictionary()  # by a schedule's `branches`


def uploaded(schedule: Schedule[Ints], device: torch.device) -> Schedule[Tensor]:
    with torch.inference_mode(False):
        tables = Schedule(*(from_host(x.astype(np.int32), device) for x in schedule))
    _PATHS[tables.branches] = Paths(schedule.branches, schedule.paths, device)
    return tables


def paths_of(schedule: Schedule[Tensor]) -> Paths:
    """Only a copy of what `uploaded` returned has to be read back."""
    if schedule.branches not in _PATHS:
        branches, paths = (np.array(x.tolist(), np.int64).reshape(x.shape) for x in (schedule.branches, schedule.paths))
        _PATHS[schedule.branches] = Paths(branches, paths, schedule.paths.device)
    return _PATHS[schedule.branches]


def over_rectangles(
    function: Callable[[Rectangle, Tensor, Tensor, Tensor], Tensor],
    rectangles: Rectangles,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """`function` takes operands of `[rows, heads, L, D]`, and gives `[rows, L, heads, Dv]`."""
    shapes, queries, keys, outputs = rectangles
    parts = [
        gather(queries, query)[0].split([shape.rows * shape.queries for shape in shapes]),
        *(x.split([shape.rows * shape.keys for shape in shapes]) for x in gather(keys, key, value)),
    ]
    results = [
        function(shape, *(x.unflatten(0, (shape.rows, -1)).transpose(1, 2) for x in flat)).flatten(0, 1)
        for shape, *flat in zip(shapes, *parts, strict=True)
    ]
    return torch.cat(results).index_select(0, outputs.to(query.device))
