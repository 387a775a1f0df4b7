"""The portable backend in PyTorch operations, a block of rows at a time to bound its float32 temporaries."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.kernels.divergence import PAIR_FIELDS
from grpo_jax.semantics.kernels.head import Chunk
from grpo_jax.semantics.kernels.score_ids import Sparse
from grpo_jax.semantics.kernels.support import Terms
from grpo_jax.semantics.kernels.vocabulary import block_shape
from grpo_jax.semantics.records import Backward, Batch, Softmax, cut, present
from grpo_torch.arrays import xp

CPU_BLOCK_ELEMENTS = 1 << 20  # stays in cache
DEVICE_BLOCK_ELEMENTS = 1 << 24  # amortises the launches


def _blocks(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    height, width = block_shape(logits.shape, CPU_BLOCK_ELEMENTS if logits.is_cpu else DEVICE_BLOCK_ELEMENTS)
    for sequence, token in product(range(0, logits.shape[0], height), range(0, logits.shape[1], width)):
        yield slice(sequence, sequence + height), slice(token, token + width)


def _stretches(offsets: Tensor, size: int, width: int) -> Iterator[slice]:
    """Of `size` entries that each take `width` elements. On a CPU, the spare ones can be left out without a sync."""
    step = max((CPU_BLOCK_ELEMENTS if offsets.is_cpu else DEVICE_BLOCK_ELEMENTS) // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, int(offsets[-1]) if offsets.is_cpu else size, step))


class NativeKernels(Kernels[Tensor]):
    def __init__(self) -> None:
        super().__init__(xp)

    def scaled(self, gradient: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        out = gradient if gradient.dtype == like.dtype else torch.empty_like(gradient, dtype=like.dtype)
        return torch.mul(gradient, factor, out=out)

    def tile_stats(
        self, logits: Tensor, batch: Batch[Tensor], softmax: Softmax, first_column: Tensor | int, tiles: int
    ) -> Tensor:
        shape = present(batch.actions).shape
        rows, unshifted = logits.narrow(1, softmax.offset, shape[1]), softmax._replace(offset=0)
        out = logits.new_empty((tiles, 3 + softmax.entropy, *shape), dtype=torch.float32)
        for at in _blocks(rows):
            out[:, :, *at] = super().tile_stats(rows[at], cut(batch.for_scoring(), at), unshifted, first_column, tiles)
        return out

    def pair_fields(
        self,
        logits: Tensor,
        ref_logits: Tensor,
        batch: Batch[Tensor],
        softmax: Softmax,
        first_column: Tensor | int,
        tiles: int,
    ) -> Tensor:
        shape, unshifted, batch = present(batch.actions).shape, softmax._replace(offset=0), batch.for_scoring()
        rows, ref_rows = (x.narrow(1, softmax.offset, shape[1]) for x in (logits, ref_logits))
        out = logits.new_empty((tiles, PAIR_FIELDS, *shape), dtype=torch.float32)
        for at in _blocks(rows):
            out[:, :, *at] = super().pair_fields(rows[at], ref_rows[at], cut(batch, at), unshifted, first_column, tiles)
        return out

    def row_gradient(
        self,
        logits: Tensor,
        done: Backward[Tensor],
        softmax: Softmax,
        first_column: Tensor | int = 0,
        overwrite: bool = False,
        ref_logits: Tensor | None = None,
    ) -> Tensor:
        gradient, unshifted = logits if overwrite else logits.new_empty(logits.shape), softmax._replace(offset=0)
        length, done = done.stats.logps.shape[1], done._replace(batch=done.batch.for_scoring())
        rows, of_rows = (x.narrow(1, softmax.offset, length) for x in (logits, gradient))
        for at in _blocks(rows):
            ref_rows = None if ref_logits is None else ref_logits.narrow(1, softmax.offset, length)[at]
            of_rows[at] = super().row_gradient(rows[at], cut(done, at), unshifted, first_column, False, ref_rows)
        gradient[:, : softmax.offset] = 0
        gradient[:, softmax.offset + length :] = 0
        return gradient

    def overwritten(self, gradient: Tensor, sparse: Sparse[Tensor], first_column: Tensor | int, offset: int) -> Tensor:
        rows, columns = gradient.narrow(1, offset, sparse.columns.shape[1]), sparse.columns - first_column
        own, values = (columns >= 0) & (columns < rows.shape[2]), sparse.gradients.to(rows.dtype)
        # A scatter cannot skip, so the other entries write to column 0 what that column is to hold anyway.
        is_first = own & (columns == 0)
        first = torch.where(is_first.any(-1, True), torch.where(is_first, values, 0).sum(-1, True), rows[..., :1])
        rows.scatter_(2, torch.where(own, columns, 0), torch.where(own, values, first))
        return gradient

    def dots(self, states: Tensor, weight: Tensor, entries: Entries[Tensor]) -> Tensor:
        out = torch.zeros_like(entries.columns, dtype=torch.float32)
        for at in _stretches(entries.offsets, len(out), states.shape[1]):
            out[at] = super().dots(states, weight, Entries(entries.segments[at], entries.columns[at], entries.offsets))
        return out

    def weighted_sums(self, table: Tensor, operand: Tensor, terms: Terms[Tensor], like: Tensor) -> Tensor:
        totals = terms.factors.new_zeros((len(terms.offsets), table.shape[1]))  # the spare terms go to the last
        for at in _stretches(terms.offsets, len(terms.factors), table.shape[1]):
            rows = self.rows_as(table, terms.rows[at].clamp(max=len(table) - 1), operand)
            products = chained(xp, terms.factors[at, None], rows)
            if totals.is_cpu:  # each of these two is deterministic only where it is used here
                totals.index_add_(0, terms.sums[at], products)
            else:
                totals.index_put_((terms.sums[at],), products, accumulate=True)
        return totals[:-1].to(like.dtype)

    def filled(self, logits: Tensor, values: Tensor, softmax: Softmax, overwrite: bool) -> Tensor:
        target = logits if overwrite else logits.new_empty(logits.shape)
        return target.copy_(xp.pad_rows(values[..., None], softmax.offset, logits.shape[1]))

    def scattered(self, target: Tensor, entries: Entries[Tensor], values: Tensor, length: int, offset: int) -> Tensor:
        tokens, columns, used = self.located(entries, len(target) * length)
        entry = torch.where(used, xp.arange(len(used), used), 0)  # a spare entry repeats the first one's write
        at = tokens[entry] // length, tokens[entry] % length + offset, columns[entry]
        return target.index_put_(at, values[entry].to(target.dtype))

    def take(self, chunk: Chunk[Tensor], x: Tensor) -> Tensor:
        (sequences, length), is_full = chunk.shape, isinstance(chunk.filled, int)
        index = chunk.indices if is_full else chunk.indices.clamp(max=sequences * length - 1)
        if x.ndim == 3:
            values = x[index // length, index % length + chunk.offset]
        else:
            values = x.take(index if x.ndim == 2 else index // length)[None]
        empty = None if is_full else chunk.indices > index
        return values if empty is None else values.masked_fill_(empty[:, None] if x.ndim == 3 else empty, 0)

    def put(self, chunk: Chunk[Tensor], target: Tensor, values: Tensor) -> Tensor:
        (sequences, length), index, rows = chunk.shape, chunk.indices, values if target.ndim == 3 else values[0]
        if not isinstance(chunk.filled, int):  # an empty row adds 0 to the last token
            index = index.clamp(max=sequences * length - 1)
            rows = rows.masked_fill((chunk.indices > index).view(-1, *[1] * (rows.ndim - 1)), 0)
        if target.shape[1] != length:
            index = index // length * (target.shape[1] - length) + index + chunk.offset
        target.flatten(0, 1).index_add_(0, index, rows)
        return target
