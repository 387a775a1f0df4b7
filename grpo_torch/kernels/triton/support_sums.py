"""A linear head over supports: a dot product for each entry, and weighted sums of rows for the gradients."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.kernels.support import RUN, Terms
from grpo_jax.semantics.records import Inputs, present
from grpo_torch import arrays
from grpo_torch.kernels.triton.device import aligned, nearest_bfloat16, only_if
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

RUN_TERMS = tl.constexpr(RUN)
DOT_ENTRIES, DOT_COLUMNS, DOT_THREADS, DOT_PROGRAMS = 8, 256, 128, 1 << 15
SUM_COLUMNS, SUM_DEPTH, SUM_THREADS = 512, 4, 32


@triton.jit
def _rounded(x: Value, DTYPE: tl.constexpr) -> Value:
    return nearest_bfloat16(x) if DTYPE.is_bf16() else x.to(DTYPE).to(tl.float32)


@triton.jit
def _as_operand(x: Value, DTYPE: tl.constexpr) -> Value:
    """In float32, as a matmul in `DTYPE` would round it."""
    return x.to(tl.float32) if x.dtype == DTYPE else _rounded(x.to(tl.float32), DTYPE)


@kernel(writes=["out"], strided=["states", "weight"])
def dots_kernel(
    states: Value,
    states_stride: tl.int64,
    weight: Value,
    weight_stride: tl.int64,
    bias: Value,
    entries: Value,
    segments: tl.int32,
    tiles: tl.int32,
    out: Value,
    HIDDEN: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROUNDED: tl.constexpr,
) -> None:
    dtype: tl.constexpr = states.dtype.element_ty if ROUNDED else tl.float32
    first, count = tl.program_id(0).to(tl.int64) * ENTRIES, tl.load(entries.offsets + segments)
    while first < count:  # there may be far more spare entries than these, so they get no programs
        at = tl.minimum(first + tl.arange(0, ENTRIES), count - 1)
        state = aligned(states, 16) + tl.load(entries.segments + at) // tiles * (states_stride // 8) * 8
        row = aligned(weight, 16) + tl.load(entries.columns + at) * (weight_stride // 8) * 8
        products = tl.zeros((ENTRIES, BLOCK), tl.float32)
        for start in tl.static_range(0, HIDDEN, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            own = tl.load(state[:, None] + column, column < HIDDEN, 0.0).to(tl.float32)
            other = _as_operand(tl.load(row[:, None] + column, column < HIDDEN, 0.0), states.dtype.element_ty)
            products = tl.fma(own, other, products)
        logits = tl.sum(products, 1)
        if bias is not None:
            logits += _rounded(tl.load(bias + tl.load(entries.columns + at)).to(tl.float32), dtype)
        tl.store(out + at, _rounded(logits, dtype))
        first += tl.num_programs(0) * ENTRIES


@triton.jit
def _add_terms(
    total: Value,
    table: Value,
    terms: Value,
    start: Value,
    end: Value,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
) -> Value:
    """In order. Each step's loads are in flight together."""
    first_row, stride, column = table
    while start < end:
        for step in tl.static_range(DEPTH):
            factor = tl.load(terms.factors + start + step, start + step < end, 0.0)
            row = aligned(first_row + tl.load(terms.rows + start + step, start + step < end, 0) * stride, 16)
            total += factor * _as_operand(tl.load(row + column, column < tl.where(factor != 0, WIDTH, 0), 0.0), OPERAND)
        start += DEPTH
    return total


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    """This program's sum or run, and its columns."""
    parts: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)


@kernel(writes=["runs"], strided=["table"])
def run_sums_kernel(
    table: Value,
    stride: tl.int64,
    terms: Value,
    sums: tl.int32,
    runs: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    run, column = _place(WIDTH, BLOCK)
    start, end = run * RUN_TERMS, (run + 1) * RUN_TERMS
    own = tl.load(terms.sums + start)
    if (own < sums) & (own == tl.load(terms.sums + end - 1)):
        total = tl.zeros((BLOCK,), tl.float32)
        total = _add_terms(total, (table, stride, column), terms, start, end, WIDTH, 4 * DEPTH, OPERAND)
        tl.store(runs + run * WIDTH + column, total, column < WIDTH)


@kernel(writes=["out"], strided=["table"])
def weighted_sums_kernel(
    table: Value,
    stride: tl.int64,
    terms: Value,
    runs: Value,
    out: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    index, column = _place(WIDTH, BLOCK)
    start, end, inside = tl.load(terms.offsets + index), tl.load(terms.offsets + index + 1), column < WIDTH
    total, run = tl.zeros((BLOCK,), tl.float32), tl.cdiv(start, RUN_TERMS)
    if (run + 1) * RUN_TERMS <= end:
        total = _add_terms(total, (table, stride, column), terms, start, run * RUN_TERMS, WIDTH, DEPTH, OPERAND)
        while (run + 1) * RUN_TERMS <= end:
            for step in tl.static_range(DEPTH):
                whole = (run + step + 1) * RUN_TERMS <= end
                total += tl.load(runs + (run + step) * WIDTH + column, only_if(whole, inside), 0.0)
            run += DEPTH
        start = end // RUN_TERMS * RUN_TERMS
    total = _add_terms(total, (table, stride, column), terms, start, end, WIDTH, DEPTH, OPERAND)
    tl.store(out + index * WIDTH + column, total, inside, eviction_policy="evict_first")


@functools.cache
def _dots_launcher(hidden_size: int, rounded: bool) -> Launcher:
    return dots_kernel.configured(
        DOT_THREADS, HIDDEN=hidden_size, ENTRIES=DOT_ENTRIES, BLOCK=DOT_COLUMNS, ROUNDED=rounded
    )


@functools.cache
def _sum_launchers(width: int, operand: str) -> tuple[Launcher, ...]:
    shape = {"WIDTH": width, "BLOCK": SUM_COLUMNS, "DEPTH": SUM_DEPTH, "OPERAND": getattr(tl, operand)}
    return tuple(each.configured(SUM_THREADS, **shape) for each in (run_sums_kernel, weighted_sums_kernel))


def multiplied_logits(head: Inputs[Tensor], entries: Entries[Tensor], float32_logits: bool) -> Tensor:
    states, weight = arrays.aligned(head.scores), arrays.aligned(present(head.weight))
    out, segments = torch.empty_like(entries.columns, dtype=torch.float32), len(entries.offsets) - 1
    rows = states, states.stride(0), weight, weight.stride(0), head.bias
    _dots_launcher(states.shape[1], not float32_logits).launch(
        min(-(-len(out) // DOT_ENTRIES), DOT_PROGRAMS), out, *rows, entries, segments, segments // len(states), out
    )
    return out


def weighted_sums(table: Tensor, operand: Tensor, terms: Terms[Tensor], like: Tensor) -> Tensor:
    table, width, sums = arrays.aligned(table), table.shape[1], len(terms.offsets) - 1
    runs, out = terms.factors.new_empty((len(terms.factors) // RUN, width)), like.new_empty((sums, width))
    (of_runs, of_sums), parts = _sum_launchers(width, arrays.dtype_name(operand)), -(-width // SUM_COLUMNS)
    of_runs.launch(len(runs) * parts, out, table, table.stride(0), terms, sums, runs)
    of_sums.launch(sums * parts, out, table, table.stride(0), terms, runs, out)
    return out
