"""Packed input's offsets, checked on the device in one launch."""

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import Batch, present
from grpo_torch.kernels.triton.device import load_active
from grpo_torch.kernels.triton.launch import Value, kernel

BLOCK = tl.constexpr(1024)


@kernel(writes=["out"])
def delimit_kernel(given: Value, out: Value, sequences: tl.int32, tokens: tl.int64, scores: tl.int64) -> None:
    """`given` and `out` hold the offsets, the mask, and the `scores` rewards or advantages."""
    offsets, mask, values = given
    falls = tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < sequences:
        at = start + tl.arange(0, BLOCK)
        ends = tl.load(offsets + at + 1, at < sequences, 0).to(tl.int64)
        falls += (ends < tl.load(offsets + at, at < sequences, 0).to(tl.int64)).to(tl.int32)
        start += BLOCK
    last = tl.load(offsets + sequences).to(tl.int64)
    valid = (tl.sum(falls, 0) == 0) & (tl.load(offsets) == 0) & (last <= tokens)

    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    offset = tl.load(offsets + index, index <= sequences, 0).to(tl.int64)
    tl.store(out[0] + index, tl.where(valid, offset, tl.where(index > 0, tokens, 0)), index <= sequences)
    tl.store(out[1] + index, load_active(mask, index, index < tl.where(valid, last, tokens)), index < tokens)
    tl.store(out[2] + index, tl.where(valid, tl.load(values + index, index < scores), float("nan")), index < scores)


_launcher = delimit_kernel.configured(threads=128)


def delimit(batch: Batch[Tensor], tokens: int) -> Batch[Tensor]:
    offsets, field = present(batch.cu_seqlens), "advantages" if batch.rewards is None else "rewards"
    values, sequences = getattr(batch, field), offsets.shape[0] - 1
    out = (
        offsets.new_empty(sequences + 1, dtype=torch.int64),
        offsets.new_empty((1, tokens), dtype=torch.bool),
        values.new_empty(values.shape),
    )
    programs = max(tokens, sequences) // BLOCK.value + 1
    _launcher.launch(programs, offsets, (offsets, batch.mask, values), out, sequences, tokens, values.numel())
    return batch._replace(cu_seqlens=out[0], mask=out[1], **{field: out[2]})
