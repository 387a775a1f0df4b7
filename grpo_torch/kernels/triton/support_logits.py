"""Reading a support's columns from the logits, and writing their gradients back."""

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.carried import Entries
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

BLOCK = tl.constexpr(256)


@kernel(writes=["logits", "values"], strided=["logits"])
def listed_logits_kernel(
    logits: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    stride_v: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    entries: Value,
    segments: tl.int32,
    tiles: tl.int32,
    values: Value,
    WRITE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    used = at < tl.load(entries.offsets + segments)
    token, column = tl.load(entries.segments + at, used, 0) // tiles, tl.load(entries.columns + at, used, 0)
    place = logits + token // length * stride_b + (token % length + offset) * stride_t + column * stride_v
    if WRITE:
        tl.store(place, tl.load(values + at, used), used)
    else:
        tl.store(values + at, tl.load(place, used).to(tl.float32), used)


_read, _write = (listed_logits_kernel.configured(BLOCK.value, WRITE=write) for write in (False, True))


def _launch(
    launcher: Launcher, logits: Tensor, entries: Entries[Tensor], values: Tensor, length: int, offset: int
) -> None:
    segments = len(entries.offsets) - 1
    counts = segments, segments // (len(logits) * length)
    programs = -(-len(values) // BLOCK.value)
    launcher.launch(programs, logits, logits, *logits.stride(), length, offset, entries, *counts, values)


def listed_logits(logits: Tensor, entries: Entries[Tensor], length: int, offset: int) -> Tensor:
    values = torch.empty_like(entries.columns, dtype=torch.float32)
    _launch(_read, logits, entries, values, length, offset)
    return values


def scattered(target: Tensor, entries: Entries[Tensor], values: Tensor, length: int, offset: int) -> Tensor:
    _launch(_write, target, entries, values, length, offset)
    return target
