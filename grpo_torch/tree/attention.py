"""Chooses how to attend on a tree, and ties the kernels to autograd."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpo_jax.semantics.formulas.attention import sink_slopes
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule
from grpo_torch.arrays import xp
from grpo_torch.kernels import attention_kernels, takes_attention_kernels
from grpo_torch.tree import native


def _operators() -> ModuleType:
    """Importing them loads the compiler, which takes seconds."""
    from grpo_torch.tree import operators

    return operators


class _InKernels(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        schedule: Schedule[Tensor],
        attention: Attention,
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()  # once, for all three kernels
        ctx.steps = _operators() if torch.compiler.is_compiling() else attention_kernels()
        output, log2_totals = ctx.steps.attend(query, key, value, sinks, schedule, attention)
        ctx.save_for_backward(query, key, value, output, log2_totals, sinks)
        ctx.walk = schedule, attention
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log2_totals, sinks = ctx.saved_tensors
        given = query, key, value, output, log2_totals, upstream.contiguous()
        *gradients, means = ctx.steps.attend_backward(*given, *ctx.walk)
        by_sinks = None if sinks is None else sink_slopes(xp, sinks.float(), log2_totals, means).to(sinks.dtype)
        return *gradients, by_sinks, None, None


def autocast_dtype(x: Tensor) -> torch.dtype:
    """What PyTorch's own attention would compute it in."""
    is_cast = torch.is_autocast_enabled(kind := x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    schedule: Schedule[Tensor],
    attention: Attention,
    backend: object = None,
) -> Tensor:
    is_compiling = torch.compiler.is_compiling()
    is_wide = True if max(query.shape[2], value.shape[2]) > 256 else False  # noqa: SIM210  # so that it is no symbol
    takes_kernels = _operators().takes_kernels if is_compiling else takes_attention_kernels
    if takes_kernels(backend, query.device, query.dtype, is_wide):
        return _InKernels.apply(query, key, value, sinks, schedule, attention)
    portably = _operators().Portably.apply if is_compiling else native.attend
    return portably(query, key, value, sinks, schedule, attention)
