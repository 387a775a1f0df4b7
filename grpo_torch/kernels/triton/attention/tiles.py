"""Inside the attention kernels: a tile of heads in registers, and its products.

A block's sides must be powers of two, so a tile is a tuple of **strips**. Heads of 192 have three of 64 columns.
"""

import dataclasses
from typing import Any

import triton
import triton.language as tl

from grpo_jax.semantics.formulas.attention import Packing
from grpo_torch.kernels.triton.device import dot_operand, nearest_bfloat16
from grpo_torch.kernels.triton.formulas import IN_INTERPRETER
from grpo_torch.kernels.triton.launch import INTERPRETED, Value


@dataclasses.dataclass(frozen=True)
class Width:
    """A head's columns, and the strips that hold them."""

    columns: int
    strip: int
    strips: int

    @classmethod
    def of(cls, columns: int) -> "Width":
        whole = max(triton.next_power_of_2(columns), 16)
        return cls(columns, whole // 4, 3) if 64 < columns <= whole * 3 // 4 else cls(columns, whole, 1)


@dataclasses.dataclass(frozen=True)
class Shape:
    """What selects a compiled kernel."""

    key_heads: int
    width: Width
    value_width: Width
    packing: Packing
    keys: int  # in a tile
    windowed: bool
    capped: bool


def as_constants(record: Any) -> Any:
    """With its fields marked, and theirs. The compiler passes no other Python value on to a function."""
    if INTERPRETED or not dataclasses.is_dataclass(record):
        return record
    return type(record)(**{name: tl.constexpr(as_constants(x)) for name, x in vars(record).items()})  # type: ignore[misc]


def _interpreted_range(first: Value, stop: Value) -> range:
    """The interpreter cannot take a run-time bound as an integer."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in (first, stop)))


steps = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def gather(heads: Value, places: Value, W: tl.constexpr) -> Value:
    """Any of `[N · heads, D]`. The columns that fill up the last strip are 0."""
    tile: Value = ()
    for strip in tl.static_range(W.strips):
        column = strip * W.strip + tl.arange(0, W.strip)[None, :]
        at = heads + places[:, None] * W.columns + column
        tile += (dot_operand(tl.load(at, column < W.columns, 0.0) if W.strips * W.strip > W.columns else tl.load(at)),)
    return tile


@triton.jit
def fetch(descriptor: Value, token: Value, head: Value, W: tl.constexpr) -> Value:
    """Neighbouring tokens of `[N, heads · D]`, by Hopper's copy engine. The next head fills up the last strip."""
    tile: Value = ()
    for strip in tl.static_range(W.strips):
        tile += (dot_operand(descriptor.load([token, head * W.columns + strip * W.strip])),)
    return tile


@triton.jit
def rounded(x: Value, dtype: tl.constexpr) -> Value:
    return nearest_bfloat16(x) if IN_INTERPRETER and dtype == tl.bfloat16 else dot_operand(x.to(dtype))


@triton.jit
def store(heads: Value, places: Value, inside: Value, tile: Value, W: tl.constexpr) -> None:
    for strip in tl.static_range(W.strips):
        column, x = strip * W.strip + tl.arange(0, W.strip)[None, :], rounded(tile[strip], heads.dtype.element_ty)
        tl.store(heads + places[:, None] * W.columns + column, x, inside[:, None] & (column < W.columns))


@triton.jit
def zeros(ROWS: tl.constexpr, W: tl.constexpr) -> Value:
    tile: Value = ()
    for _ in tl.static_range(W.strips):
        tile += (tl.zeros((ROWS, W.strip), tl.float32),)
    return tile


@triton.jit
def times(tile: Value, factor: Value) -> Value:
    result: Value = ()
    for strip in tl.static_range(len(tile)):
        result += (tile[strip] * factor,)
    return result


@triton.jit
def dots(left: Value, right: Value) -> Value:
    """Of each row of one tile with each row of another."""
    result = tl.dot(left[0], right[0].T)
    for strip in tl.static_range(1, len(left)):
        result = tl.dot(left[strip], right[strip].T, result)
    return result


@triton.jit
def add_weighted(totals: Value, weights: Value, tile: Value) -> Value:
    result: Value = ()
    for strip in tl.static_range(len(tile)):
        result += (tl.dot(weights, tile[strip], totals[strip]),)
    return result
