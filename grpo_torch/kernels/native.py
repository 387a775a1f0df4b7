"""The portable backend in PyTorch operations, a block of rows at a time to bound its float32 temporaries."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.portable.vocabulary import block_shape
from grpo_jax.semantics.records import RowStats, Slopes, Softmax, cut
from grpo_torch.arrays import xp

CPU_BLOCK_ELEMENTS = 1 << 20  # stays in cache
DEVICE_BLOCK_ELEMENTS = 1 << 24  # amortises the launches


def _blocks(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    height, width = block_shape(logits.shape, CPU_BLOCK_ELEMENTS if logits.is_cpu else DEVICE_BLOCK_ELEMENTS)
    for sequence, token in product(range(0, logits.shape[0], height), range(0, logits.shape[1], width)):
        yield slice(sequence, sequence + height), slice(token, token + width)


class NativeKernels(Kernels[Tensor]):
    def __init__(self) -> None:
        super().__init__(xp)

    def scaled(self, gradient: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        out = gradient if gradient.dtype == like.dtype else torch.empty_like(gradient, dtype=like.dtype)
        return torch.mul(gradient, factor, out=out)

    def tile_stats(
        self,
        logits: Tensor,
        actions: Tensor,
        mask: Tensor | None,
        softmax: Softmax,
        first_column: Tensor | int,
        tiles: int,
    ) -> Tensor:
        rows, unshifted = logits.narrow(1, softmax.offset, actions.shape[1]), softmax._replace(offset=0)
        out = logits.new_empty((tiles, 3 + softmax.entropy, *actions.shape), dtype=torch.float32)
        for at in _blocks(rows):
            active = None if mask is None else mask[at]
            out[:, :, *at] = super().tile_stats(rows[at], actions[at], active, unshifted, first_column, tiles)
        return out

    def row_gradient(
        self,
        logits: Tensor,
        actions: Tensor,
        stats: RowStats[Tensor],
        slopes: Slopes[Tensor],
        softmax: Softmax,
        first_column: Tensor | int = 0,
        overwrite: bool = False,
    ) -> Tensor:
        gradient, unshifted = logits if overwrite else logits.new_empty(logits.shape), softmax._replace(offset=0)
        rows, of_rows = (x.narrow(1, softmax.offset, actions.shape[1]) for x in (logits, gradient))
        for at in _blocks(rows):
            of_rows[at] = super().row_gradient(
                rows[at], actions[at], cut(stats, at), cut(slopes, at), unshifted, first_column
            )
        gradient[:, : softmax.offset] = 0
        gradient[:, softmax.offset + actions.shape[1] :] = 0
        return gradient
