"""Attention on a tree as operators for `torch.compile`. Each runs the eager code, so a new tree compiles nothing."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule
from grpo_torch.compile.operators import operator
from grpo_torch.kernels import attention_kernels, takes_attention_kernels
from grpo_torch.tree import native


@torch.compiler.assume_constant_result
def takes_kernels(backend: object, device: torch.device, dtype: torch.dtype, is_wide: bool) -> bool:
    return takes_attention_kernels(backend, device, dtype, is_wide)


class _Attended(NamedTuple):
    output: Tensor
    log2_totals: Tensor


class _Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    more: Tensor  # what `attend_backward` gives last, or the sinks' gradient


def _output(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:2], value.shape[2]))


def _by_head(query: Tensor) -> Tensor:
    return query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)


def _like(*tensors: Tensor) -> _Gradients:
    return _Gradients(*(x.new_empty(x.shape) for x in tensors))


@operator(lambda *given: _Attended(_output(*given), _by_head(given[0])))
def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, schedule: Schedule[Tensor], attention: Attention
) -> _Attended:
    return _Attended(*attention_kernels().attend(query, key, value, sinks, schedule, attention))


@operator(lambda *given: _like(*given[:3], _by_head(given[0])))
def attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log2_totals: Tensor,
    upstream: Tensor,
    schedule: Schedule[Tensor],
    attention: Attention,
) -> _Gradients:
    given = query, key, value, output, log2_totals, upstream, schedule, attention
    return _Gradients(*attention_kernels().attend_backward(*given))


@operator(lambda *given: _output(*given))
def attend_portably(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, schedule: Schedule[Tensor], attention: Attention
) -> Tensor:
    return native.attend(query, key, value, sinks, schedule, attention)


@operator(lambda query, key, value, sinks, *_: _like(query, key, value, query.new_empty(0) if sinks is None else sinks))
def attend_portably_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    upstream: Tensor,
    schedule: Schedule[Tensor],
    attention: Attention,
) -> _Gradients:
    """An operator cannot keep autograd's graph, so it runs the forward pass again."""
    function = functools.partial(native.attend, schedule=schedule, attention=attention)
    if sinks is not None:
        return _Gradients(*torch.func.vjp(function, query, key, value, sinks)[1](upstream))
    by_query, by_key, by_value = torch.func.vjp(functools.partial(function, sinks=None), query, key, value)[1](upstream)
    return _Gradients(by_query, by_key, by_value, query.new_empty(0))


class Portably(torch.autograd.Function):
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
        ctx.save_for_backward(query, key, value, sinks)
        ctx.walk = schedule, attention
        return attend_portably(query, key, value, sinks, schedule, attention)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks), (schedule, attention) = ctx.saved_tensors, ctx.walk
        found = attend_portably_backward(query, key, value, sinks, upstream, schedule, attention)
        return found.query, found.key, found.value, None if sinks is None else found.more, None, None
