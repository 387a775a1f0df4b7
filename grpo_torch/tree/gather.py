"""Copies of rows, whose gradients are added in float32."""

from typing import Any

import torch
from torch import Tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(index: Tensor, *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple([source.index_select(0, index) for source in sources])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], _: object) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.shapes = [source.shape for source in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd rounds each total to its source's dtype."""
        (index,), precise = ctx.saved_tensors, (x.to(torch.promote_types(x.dtype, torch.float32)) for x in gradients)
        return None, *(x.new_zeros(shape).index_add_(0, index, x) for shape, x in zip(ctx.shapes, precise, strict=True))


def gather(index: Tensor, *sources: Tensor) -> tuple[Tensor, ...]:
    """Each `source[index]`. A prompt's token has a copy for each sample, and 16 bits would round at every addition."""
    return (_Gather.apply if torch.is_grad_enabled() else _Gather.forward)(index.to(sources[0].device), *sources)
