"""A product and a cast in one sweep. PyTorch's own mixed-dtype loop is not vectorised."""

import triton
import triton.language as tl
from torch import Tensor

from grpo_torch.kernels.device import Value, dense, launch

BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["size"])
def scale_kernel(source: Value, factor: Value, target: Value, size: tl.int64) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # a mask of unknown alignment would narrow the accesses
        tl.store(target + at, tl.load(source + at).to(tl.float32) * tl.load(factor))
    else:
        tl.store(target + at, tl.load(source + at, at < size).to(tl.float32) * tl.load(factor), at < size)


def scale(source: Tensor, factor: Tensor, target: Tensor) -> None:
    size = source.numel()
    launch(scale_kernel, -(-size // BLOCK.value), source, source, dense(factor), target, size, threads=256)
