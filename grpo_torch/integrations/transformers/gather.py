"""Copies of rows, whose gradients are added in float32."""

from typing import Any

import torch
from torch import Tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.rows = len(source)
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        total = gradient.new_zeros((ctx.rows, *gradient.shape[1:]), dtype=torch.float32)
        return total.index_add_(0, index, gradient.float()).to(gradient.dtype), None


def gather(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`. A prompt's token has a copy for each sample, and 16 bits would round at every addition."""
    index = index.to(source.device)
    if source.requires_grad and source.itemsize < 4:
        return _Gather.apply(source, index)
    return source.index_select(0, index)
