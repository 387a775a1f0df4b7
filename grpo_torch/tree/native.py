"""Attention on a tree by PyTorch's own operations, on rows that are gathered into rectangles."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from grpo_jax.semantics.formulas.attention import sees
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule
from grpo_torch.tree.paths import Rectangle, over_rectangles, paths_of

_MOST_SCORES = 1 << 24  # that are held at once, where the fused attention cannot run
_MOST_MASKED_QUERIES = 2048
_KEY_ALIGNMENT = 512  # the fused attention's steps then fall on the same keys wherever a window begins


class _Recomputed(torch.autograd.Function):
    """A checkpoint that also works under `torch.func`."""

    @staticmethod
    def forward(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        return function(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(upstream.device.type, enabled=False):
            return None, *torch.func.vjp(ctx.function, *ctx.saved_tensors)[1](upstream)


def _seen(ahead: int, query: Tensor, key: Tensor, window: int | None) -> Tensor:
    """The first query is `ahead` positions after the first key."""
    queries, keys = (torch.arange(x.shape[2], dtype=torch.int32, device=x.device) for x in (query, key))
    return sees((queries + ahead)[:, None] - keys, window)


def from_scores(attention: Attention, ahead: int, query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor) -> Tensor:
    """Of `[rows, heads, L, D]`."""
    (scale, window, softcap), precise = attention, torch.promote_types(query.dtype, torch.float32)
    grouped = query.to(precise).unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("rhgqd,rhkd->rhgqk", grouped, key.to(precise)) * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~_seen(ahead, query, key, window), torch.finfo(precise).min)
    columns = [x.to(precise).view(key.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1) for x in sinks]
    weights = (torch.cat([scores, *columns], -1) if sinks else scores).softmax(-1)[..., : key.shape[2]]
    return torch.einsum("rhgqk,rhkd->rhgqd", weights, value.to(precise)).flatten(1, 2).to(query.dtype)


def _fused(attention: Attention, ahead: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The operands take the one form that has a fused kernel on each device."""
    (scale, window, _), columns = attention, value.shape[3]
    mask = None if ahead == 0 and (window is None or window >= query.shape[2]) else _seen(ahead, query, key, window)
    width = max(query.shape[3], columns)
    width += 0 if query.is_cpu else -width % 8
    query, key, value = (
        x if x.shape[3] == width else nn.functional.pad(x, (0, width - x.shape[3])) for x in (query, key, value)
    )
    if not query.is_cpu and (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=query.is_cpu
    )
    return output if width == columns else output[..., :columns]


def _on_rectangle(
    attention: Attention, sinks: list[Tensor], shape: Rectangle, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """A few queries at a time, each with only the keys that they can see."""
    window = attention.window
    if attention.softcap is None and not sinks and (query.is_cpu or query.dtype != torch.float64):
        step = shape.queries if shape.first == 0 and window is None else _MOST_MASKED_QUERIES
        function: Callable[..., Tensor] = functools.partial(_fused, attention)
    else:
        step = max(_MOST_SCORES // (shape.rows * query.shape[1] * shape.keys) // 32, 1) * 32

        def function(ahead: int, *operands: Tensor) -> Tensor:
            return _Recomputed.apply(functools.partial(from_scores, attention, ahead), *operands, *sinks)

    outputs = []
    for number, some in enumerate(query.split(step, 2) if step < shape.queries else [query]):
        first = shape.first + number * step
        start = 0 if window is None else max(first - window + 1, 0) // _KEY_ALIGNMENT * _KEY_ALIGNMENT
        stop = -(-(first + some.shape[2]) // 32) * 32
        seen = (key, value) if start == 0 and stop >= shape.keys else (key[:, :, start:stop], value[:, :, start:stop])
        outputs.append(function(first - start, some, *seen))
    return (torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]).transpose(1, 2)


def _descendants(flags: Tensor, ends: Tensor) -> Tensor:
    """Of the flagged tokens, with those themselves."""
    counts = flags.flatten().int()
    return (nn.functional.pad(counts, (0, 1)).index_add(0, ends, -counts).cumsum(0)[:-1] > 0).view_as(flags)


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, schedule: Schedule[Tensor], attention: Attention
) -> Tensor:
    """A row's later values are multiplied by 0, so those that are not finite are kept out, and put back afterwards."""
    paths, tokens = paths_of(schedule), len(query)
    if not paths.size:  # zeros, which have a gradient
        nothing = sum(x[:0].sum().to(query.dtype) for x in (query, key, value, sinks) if x is not None)
        return query.new_zeros(tokens, query.shape[1], value.shape[2]) + nothing
    own = functools.partial(_on_rectangle, attention, [] if sinks is None else [sinks])
    on_rows = functools.partial(over_rectangles, own, paths.rectangles("sdpa"), query)
    with torch.autocast(query.device.type, enabled=False):
        if query.is_cpu and (key.detach().sum() + value.detach().sum()).isfinite():  # a GPU would have to wait
            output = on_rows(key, value)
        else:
            is_finite = (key.isfinite().all((1, 2)) & value.isfinite().all((1, 2)))[:, None, None]
            is_spoilt = _descendants(~is_finite[: paths.size], schedule.ends[: paths.size])
            output = on_rows(key.where(is_finite, 0), value.where(is_finite, 0)).masked_fill(is_spoilt, torch.nan)
    return output if paths.size == tokens else nn.functional.pad(output, (0, 0, 0, 0, 0, tokens - paths.size))
