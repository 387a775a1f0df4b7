"""A product and a cast in one sweep. PyTorch's own mixed-dtype loop is not vectorised."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from grpo_torch.kernels.triton.formulas import XP, terms
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

BLOCK, ROW_BLOCK = tl.constexpr(4096), tl.constexpr(1024)


@kernel(writes=["target"])
def scale_kernel(source: Value, factor: Value, target: Value, size: tl.int64) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # a mask of unknown alignment would narrow the accesses
        tl.store(target + at, tl.load(source + at).to(tl.float32) * tl.load(factor))
    else:
        tl.store(target + at, tl.load(source + at, at < size).to(tl.float32) * tl.load(factor), at < size)


@kernel(writes=["target"])
def scale_rows_kernel(source: Value, scales: Value, target: Value, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + row)
    for start in tl.static_range(0, WIDTH, ROW_BLOCK):
        at = start + tl.arange(0, ROW_BLOCK)
        x = tl.load(source + row * WIDTH + at, at < WIDTH).to(tl.float32)
        tl.store(target + row * WIDTH + at, terms.chained(XP, scale, x), at < WIDTH)


_launcher = scale_kernel.configured(threads=256)


@functools.cache
def _rows_launcher(width: int) -> Launcher:
    return scale_rows_kernel.configured(threads=128, WIDTH=width)


def scaled_rows(rows: Tensor, scales: Tensor, like: Tensor) -> Tensor:
    target = rows.new_empty(rows.shape, dtype=like.dtype)
    _rows_launcher(rows.shape[-1]).launch(scales.numel(), rows, rows, scales, target)
    return target


def scaled(gradient: Tensor, factor: Tensor, like: Tensor) -> Tensor:
    gradient = gradient.contiguous()
    target = gradient if gradient.dtype == like.dtype else torch.empty_like(gradient, dtype=like.dtype)
    size = gradient.numel()
    _launcher.launch(-(-size // BLOCK.value), gradient, gradient, factor, target, size)
    return target
