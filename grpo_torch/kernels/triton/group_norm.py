"""Default advantages: one program for each group, of any size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_torch.kernels.triton.launch import Value, kernel

BLOCK = tl.constexpr(128)


@triton.jit
def _deviations(rewards: Value, first: Value, start: Value, end: Value, mean: Value) -> Value:
    at = start + tl.arange(0, BLOCK)
    # Measuring from one of the group's own rewards makes equal rewards cancel exactly.
    shifted = (tl.load(rewards + at, at < end, 0.0) - tl.load(rewards + first)).to(tl.float32)
    return tl.where(at < end, shifted - mean, 0.0)


@triton.jit
def _moment(rewards: Value, first: Value, end: Value, mean: Value, SQUARED: tl.constexpr) -> Value:
    total = tl.zeros((BLOCK,), tl.float32)
    start = first
    while start < end:
        deviations = _deviations(rewards, first, start, end, mean)
        total += deviations * deviations if SQUARED else deviations
        start += BLOCK
    return tl.div_rn(tl.sum(total, 0), (end - first).to(tl.float32))


@kernel(writes=["out"])
def group_norm_kernel(rewards: Value, boundaries: Value, out: Value, size: tl.int64, eps: Value) -> None:
    group = tl.program_id(0).to(tl.int64)
    first, end = group * size, (group + 1) * size
    if boundaries is not None:
        first, end = tl.load(boundaries + group), tl.load(boundaries + group + 1)
    mean = _moment(rewards, first, end, 0.0, False)
    std = tl.sqrt_rn(_moment(rewards, first, end, mean, True))
    divisor = tl.zeros((BLOCK,), tl.float32) + tl.where(std < eps, eps, std)
    start = first
    while start < end:
        at = start + tl.arange(0, BLOCK)
        tl.store(out + at, tl.div_rn(_deviations(rewards, first, start, end, mean), divisor), at < end)
        start += BLOCK


_launcher = group_norm_kernel.configured(threads=32)


def group_norm(rewards: Tensor, size: int, boundaries: Tensor | None, eps: float) -> Tensor:
    out = torch.empty_like(rewards, dtype=torch.float32)
    groups = rewards.shape[0] // size if boundaries is None else boundaries.shape[0] - 1
    _launcher.launch(groups, rewards, rewards, boundaries, out, size, eps)
    return out
