"""Copies of rows, whose gradients are added in float32."""

from typing import Any

import torch
from torch import Tensor


def _copies(index: Tensor, dtype: torch.dtype | None, sources: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple([source.to(dtype).index_select(0, index) for source in sources])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: Tensor, dtype: torch.dtype | None, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(index)
        ctx.shapes = [source.shape for source in sources]
        return _copies(index, dtype, sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd rounds each total to its source's dtype."""
        (index,) = ctx.saved_tensors
        totals = (index.new_zeros(shape, dtype=torch.float32) for shape in ctx.shapes)
        return None, None, *(total.index_add_(0, index, x.float()) for total, x in zip(totals, gradients, strict=True))


def gather(index: Tensor, *sources: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    """Each `source[index]`. A prompt's token has a copy for each sample, and 16 bits would round at every addition."""
    index = index.to(sources[0].device)
    return _Gather.apply(index, dtype, *sources) if torch.is_grad_enabled() else _copies(index, dtype, sources)
