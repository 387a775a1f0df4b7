"""A tree's rows as indices into it, in the two forms that attention gathers them in."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_jax.semantics.tree.builder import Branches, Ints, offsets_of, ranges
from grpo_jax.semantics.tree.packers import round_up
from grpo_torch.arrays import from_host

_ALIGNMENT = 32  # libraries round the keys past their last full vector differently, which would tie bits to the batch
_WASTE = 1.5  # how much padding may enlarge a block's scores
_CALL_IN_SCORES = {"cpu": 1 << 12, "other": 1 << 20}  # for each head, the scores that take as long as one more call
# By attention function. cuDNN, behind "sdpa", plans each new shape, and the others only pay for the padding.
_SIZES_PER_DOUBLING = {"sdpa": 2, "eager": 4}


class Block(NamedTuple):
    """Rows that attend in one call, padded on the right. Their queries begin at position `first`."""

    rows: int
    first: int
    queries: int
    keys: int


class AttentionBlocks(NamedTuple):
    shapes: list[Block]
    queries: Tensor  # where each block's are in the tree, end to end
    keys: Tensor
    outputs: Tensor  # where the tree's tokens are among the queries


def _rounded(shared: Ints, lengths: Ints, per_doubling: int | None) -> tuple[Ints, Ints]:
    """The queries and keys of blocks. A function that takes no mask must have its last query at its last key."""
    if per_doubling is None:
        keys = round_up(lengths, 4, _ALIGNMENT, 4 * _ALIGNMENT)
        return np.minimum(round_up(keys - shared, 4, _ALIGNMENT), keys), keys
    return round_up(lengths - shared, per_doubling, _ALIGNMENT), round_up(lengths, per_doubling, _ALIGNMENT)


def _blocks_of(shared: Ints, lengths: Ints, per_doubling: int | None, call: int) -> Iterator[tuple[Ints, Block]]:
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
        yield rest[:count], Block(count, min(int(firsts[count - 1]), its_keys - its_queries), its_queries, its_keys)
        rest = rest[count:]


class Paths:
    """Not a tuple or a dataclass, which wrappers would take apart. `implementation` names the model's attention."""

    def __init__(self, branches: Branches, paths: list[Ints], device: torch.device, implementation: str) -> None:
        grows = branches.own > 0
        self.implementation = implementation
        # Read once, as a checkpointed layer must take the same route again, perhaps outside `sdpa_kernel`.
        self.may_use_flash = torch.backends.cuda.flash_sdp_enabled()
        self._shared, self._lengths = branches.shared[grows], branches.lengths[grows]
        self._paths, self._device = [path for path, kept in zip(paths, grows, strict=True) if kept], device
        own = branches.own[grows]
        self.size, self.most_keys = int(own.sum()), int(self._lengths.max())
        self.most_queries = max(int(own.max()), 2)  # at 1, the kernel would split its sums as it does for decoding
        self.query_offsets, self.key_offsets = (
            from_host(offsets_of(x).astype(np.int32), device) for x in (own, self._lengths)
        )
        self.keys = from_host(np.concatenate(self._paths), device) if self._shared.any() else None

    @classmethod
    def without_forks(cls, rows: int, width: int, device: torch.device, implementation: str) -> "Paths":
        branches = Branches(np.arange(rows), np.zeros(rows, np.int64), np.full(rows, width))
        return cls(branches, branches.paths(), device, implementation)

    @functools.cached_property
    def blocks(self) -> AttentionBlocks:
        shared, lengths = self._shared, self._lengths
        call = _CALL_IN_SCORES["cpu" if self._device.type == "cpu" else "other"]
        shapes, queries, keys, starts, start = [], [], [], np.zeros_like(shared), 0
        for rows, block in _blocks_of(shared, lengths, _SIZES_PER_DOUBLING.get(self.implementation), call):
            # Padding repeats the row's own last token, so that not even a NaN can pass between rows.
            padded = np.stack([self._paths[row].take(np.arange(block.keys), mode="clip") for row in rows])
            shapes.append(block)
            queries.append(padded[:, block.first : block.first + block.queries].ravel())
            keys.append(padded.ravel())
            starts[rows] = start + np.arange(len(rows)) * block.queries + shared[rows] - block.first
            start += len(queries[-1])
        indices = np.concatenate(queries), np.concatenate(keys), ranges(starts, lengths - shared)
        return AttentionBlocks(shapes, *(from_host(x, self._device) for x in indices))
