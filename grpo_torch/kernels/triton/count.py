"""What a single pass must know about the mask before it reads any logits."""

import torch
import triton.language as tl
from torch import Tensor

from grpo_torch.kernels.triton.launch import Value, kernel

BLOCK = tl.constexpr(8192)
MAX_TOKENS = 1 << 16  # one program counts them; beyond this a library sum is faster


@kernel(writes=["out"])
def count_kernel(mask: Value, out: Value, tokens: tl.int32) -> None:
    counts = tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < tokens:
        token = start + tl.arange(0, BLOCK)
        counts += tl.load(mask + token, token < tokens, 0).to(tl.int32)
        start += BLOCK
    tl.store(out, tl.sum(counts, 0))


_launcher = count_kernel.configured(threads=1024)


def count_tokens(mask: Tensor) -> Tensor:
    out = mask.new_empty((), dtype=torch.int32)
    _launcher.launch(1, mask, mask, out, mask.numel())
    return out
