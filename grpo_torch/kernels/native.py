"""The portable backend in PyTorch operations, a few rows at a time to bound its float32 temporaries."""

from collections.abc import Iterator

import torch
from torch import Tensor

from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import RowStats, Slopes, Softmax, token_run
from grpo_torch import arrays

CHUNK_ELEMENTS = {"cpu": 1 << 20}  # stays in cache
DEVICE_CHUNK_ELEMENTS = 1 << 25  # amortises the launches


def _windows(logits: Tensor, tokens: int, softmax: Softmax) -> Iterator[tuple[slice, Tensor]]:
    """Runs of token positions, each with the logits that score it."""
    budget = CHUNK_ELEMENTS.get(logits.device.type, DEVICE_CHUNK_ELEMENTS)
    step = max(budget // max(logits.shape[0] * logits.shape[2], 1), 1)
    for start in range(0, max(tokens, 1), step):
        end = min(start + step, tokens)
        yield slice(start, end), logits[:, softmax.offset + start : softmax.offset + end]


class NativeKernels(Kernels):
    name = "native"

    def __init__(self) -> None:
        super().__init__(arrays)

    def scale(self, source: Tensor, factor: Tensor, target: Tensor) -> None:
        """target = source·factor, rounded once. Both are contiguous, and may be the same."""
        torch.mul(source, factor, out=target)

    def tile_stats(
        self,
        logits: Tensor,
        actions: Tensor,
        mask: Tensor | None,
        softmax: Softmax,
        first_column: int,
        tiles: int,
    ) -> Tensor:
        of_window, unshifted = super().tile_stats, softmax._replace(offset=0)
        parts = [
            of_window(rows, actions[:, at], None if mask is None else mask[:, at], unshifted, first_column, tiles)
            for at, rows in _windows(logits, actions.shape[1], softmax)
        ]
        return torch.cat(parts, -1)

    def row_gradient(
        self,
        logits: Tensor,
        actions: Tensor,
        stats: RowStats,
        slopes: Slopes,
        softmax: Softmax,
        first_column: int = 0,
        overwrite: bool = False,
    ) -> Tensor:
        gradient = logits if overwrite else logits.new_empty(logits.shape)
        scoring = gradient[:, softmax.offset : softmax.offset + actions.shape[1]]
        for at, rows in _windows(logits, actions.shape[1], softmax):
            scoring[:, at] = super().row_gradient(
                rows,
                actions[:, at],
                token_run(stats, at),
                token_run(slopes, at),
                softmax._replace(offset=0),
                first_column,
            )
        gradient[:, : softmax.offset] = 0
        gradient[:, softmax.offset + actions.shape[1] :] = 0
        return gradient
