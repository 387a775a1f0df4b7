"""A product and a cast in one sweep. PyTorch's own mixed-dtype loop is not vectorised."""

import torch
import triton.language as tl
from torch import Tensor

from grpo_torch.kernels.triton.launch import Value, kernel

BLOCK = tl.constexpr(4096)


@kernel()
def scale_kernel(source: Value, factor: Value, target: Value, size: tl.int64) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # a mask of unknown alignment would narrow the accesses
        tl.store(target + at, tl.load(source + at).to(tl.float32) * tl.load(factor))
    else:
        tl.store(target + at, tl.load(source + at, at < size).to(tl.float32) * tl.load(factor), at < size)


_launcher = scale_kernel.configured(threads=256)


def scaled(gradient: Tensor, factor: Tensor, like: Tensor) -> Tensor:
    target = gradient if gradient.dtype == like.dtype else torch.empty_like(gradient, dtype=like.dtype)
    size = gradient.numel()
    _launcher.launch(-(-size // BLOCK.value), gradient, gradient, factor, target, size)
    return target
