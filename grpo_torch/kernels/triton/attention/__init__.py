"""Attention on a tree in Triton. `semantics.tree.schedule` has the method."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from grpo_jax.semantics.formulas.attention import TILE, Packing
from grpo_jax.semantics.records import present
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule, merged_parts, partial_sums
from grpo_torch.kernels.triton.attention.by_key import ADDED_AT_ONCE, add_parts_kernel, key_gradient_kernel
from grpo_torch.kernels.triton.attention.by_query import attend_kernel, query_gradient_kernel
from grpo_torch.kernels.triton.attention.tiles import Shape, Width, as_constants
from grpo_torch.kernels.triton.launch import INTERPRETED, Kernel, Launcher, warp_size


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


# For the forward pass, the queries' gradient and the keys', by the shared memory that they need and the widest head.
_TILINGS = {
    (227, 64): (_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 3)),
    (227, 128): (_Tiling(64, 64, 4, 3), _Tiling(128, 64, 8, 3), _Tiling(64, 128, 8, 3)),
    (227, 192): (_Tiling(64, 64, 4, 2), _Tiling(128, 64, 8, 2), _Tiling(64, 128, 8, 2)),
    (227, 256): (_Tiling(128, 64, 8, 2), _Tiling(128, 32, 8, 3), _Tiling(32, 128, 8, 3)),
    (99, 128): (_Tiling(128, 64, 4, 2), _Tiling(64, 64, 4, 2), _Tiling(32, 64, 4, 2)),
    (99, 256): (_Tiling(64, 32, 4, 2), _Tiling(32, 32, 4, 2), _Tiling(32, 32, 4, 2)),
    (64, 128): (_Tiling(128, 64, 4, 1), _Tiling(64, 64, 4, 1), _Tiling(32, 64, 4, 1)),
    (64, 256): (_Tiling(64, 32, 4, 1), _Tiling(32, 32, 4, 1), _Tiling(32, 32, 4, 1)),
}


class _Step(NamedTuple):
    launcher: Launcher
    tiling: _Tiling


class _Kernels(NamedTuple):
    attend: _Step
    by_query: _Step
    by_key: _Step
    add_parts: Launcher
    pieces: int  # of a tile, for `add_parts`
    strips: tuple[int, int] | None  # the widths that the copy engine fetches, if it can


@functools.cache
def _configured(device: int, heads: int, key_heads: int, widths: tuple[int, int], *features: bool) -> _Kernels:
    kib = 227 if INTERPRETED else driver.active.utils.get_device_properties(device)["max_shared_mem"] >> 10
    tilings = next(x for (needed, widest), x in _TILINGS.items() if needed <= kib and max(widths) <= widest)
    (width, value_width), merged = map(Width.of, widths), merged_parts(key_heads)

    def step(kernel: Kernel, tiling: _Tiling, **more: int) -> _Step:
        packing, threads = Packing(tiling.queries, 1, heads // key_heads), tiling.warps * warp_size()
        shape = as_constants(Shape(key_heads, width, value_width, packing, tiling.keys, *features))
        return _Step(kernel.configured(threads, tiling.registers, tiling.stages, S=shape, **more), tiling)

    pieces = triton.cdiv(TILE * key_heads * max(widths), ADDED_AT_ONCE.value)
    rows = {"KEY_ROW": key_heads * widths[0], "VALUE_ROW": key_heads * widths[1]}
    return _Kernels(
        step(attend_kernel, tilings[0]),
        step(query_gradient_kernel, tilings[1]),
        step(key_gradient_kernel, tilings[2], MERGED=merged),
        add_parts_kernel.configured(256, None, None, **rows, MERGED=merged, PIECES=pieces),
        pieces,
        (width.strip, value_width.strip) if kib >= 227 and widths[0] % 8 == widths[1] % 8 == 0 else None,
    )


def _kernels_for(query: Tensor, value: Tensor, attention: Attention) -> _Kernels:
    (_, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    features = attention.window is not None, attention.softcap is not None
    return _configured(query.get_device(), heads, key_heads, (width, value_width), *features)


def _descriptor(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Of a contiguous tensor, with all but its first axis as one."""
    x, width = x if x.data_ptr() % 16 == 0 else x.clone(), x.numel() // x.shape[0]
    return TensorDescriptor(x, [x.shape[0], width], [width, 1], [rows, columns])


def _descriptors(kernels: _Kernels, rows: int, *heads: Tensor) -> list[TensorDescriptor | None]:
    if kernels.strips is None:
        return [None, None]
    return [_descriptor(x, rows, strip) for x, strip in zip(heads, kernels.strips, strict=True)]


def _options(query: Tensor, attention: Attention) -> tuple[float, float, int, int]:
    return attention.scale, attention.softcap or 0.0, attention.window or 0, query.shape[0]


def _walk(
    kernels: _Kernels, step: _Step, schedule: Schedule[Tensor], attention: Attention, *tensors: Tensor | None
) -> None:
    query, key, value = map(present, tensors[:3])
    programs = schedule.blocks.shape[0] * query.shape[1] * TILE // step.tiling.queries
    keys = *_descriptors(kernels, step.tiling.keys, key, value), schedule.blocks, schedule.paths, schedule.runs
    step.launcher.launch(programs, query, *tensors, *keys, *_options(query, attention))


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, schedule: Schedule[Tensor], attention: Attention
) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each softmax's sum as `[heads, N]`. The operands are contiguous."""
    (tokens, heads, _), kernels = query.shape, _kernels_for(query, value, attention)
    output = query.new_empty((tokens, heads, value.shape[2]))
    log2_totals = query.new_empty((heads, tokens), dtype=torch.float32)
    if tokens:
        _walk(kernels, kernels.attend, schedule, attention, query, key, value, sinks, output, log2_totals)
    return output, log2_totals


def attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log2_totals: Tensor,
    upstream: Tensor,
    schedule: Schedule[Tensor],
    attention: Attention,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The operands' gradients, and each query's output · upstream as `[heads, N]`."""
    (tokens, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    by_query, by_key, by_value = map(torch.empty_like, (query, key, value))
    if not tokens:
        return by_query, by_key, by_value, torch.empty_like(log2_totals)
    kernels, parts = _kernels_for(query, value, attention), schedule.parts.shape[0]
    # Two rows for each head, in whole tiles: log2 of the softmax's sum, and output · upstream.
    per_query = log2_totals.new_zeros((2 * heads, schedule.ends.shape[0]))
    given = query, key, value, output, upstream, log2_totals, by_query, per_query
    _walk(kernels, kernels.by_query, schedule, attention, *given)

    (launcher, tiling), slots = kernels.by_key, partial_sums(parts, key_heads)
    sums = [log2_totals.new_empty((slots, TILE, key_heads, columns)) for columns in (width, value_width)]
    described = _descriptors(kernels, tiling.queries, query, upstream)
    described.append(None if kernels.strips is None else _descriptor(per_query, 1, tiling.queries))
    tables = schedule.parts, schedule.branches, schedule.positions, schedule.ends
    # Registers hold both sums only for narrow heads.
    for wanted in [(by_key, by_value)] if width + value_width <= 256 else [(by_key, None), (None, by_value)]:
        arguments = query, key, value, upstream, per_query, *wanted, *sums, *described, *tables
        launcher.launch(parts * key_heads * TILE // tiling.keys, query, *arguments, *_options(query, attention))
    kernels.add_parts.launch(slots * kernels.pieces, query, by_key, by_value, *sums, schedule.parts)
    return by_query, by_key, by_value, per_query[1::2, :tokens]
