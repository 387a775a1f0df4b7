"""Log-probabilities and entropy from one read of the logits: one program for each row."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import Batch, RowStats, Softmax, present
from grpo_torch.kernels.triton.arguments import row_alignment, softmax_arguments, strided, unit_stride
from grpo_torch.kernels.triton.device import aligned, load_active, load_each
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel
from grpo_torch.kernels.triton.scan import geometry, score_row, store_stats


@kernel(writes=["stats"], strided=["logits"])
def row_stats_kernel(
    logits: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    actions: Value,
    mask: Value,
    stats: Value,
    inverse_temperatures: Value,
    softcap: Value,
    entropy: tl.int32,
    G: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits + (token // length).to(tl.int64) * stride_b + (token % length + offset).to(tl.int64) * stride_t
    action, inverse_temperature = tl.load(actions + token), load_each(inverse_temperatures, token, token >= 0)
    if load_active(mask, token, token >= 0):
        values = score_row(aligned(row, ALIGNMENT), action, inverse_temperature, softcap, entropy, G, "")
        store_stats(stats, token, values, None)
    else:
        store_stats(stats, token, (0.0, 0.0, 0.0, 0.0), None)


def empty_stats(actions: Tensor) -> RowStats[Tensor]:
    logps = torch.empty_like(actions, dtype=torch.float32, memory_format=torch.contiguous_format)
    return RowStats(logps, torch.empty_like(logps), torch.empty_like(logps), torch.empty_like(logps))


@functools.cache
def _launcher(width: int, vocab_size: int, alignment: int) -> Launcher:
    shape = geometry(width, vocab_size)
    return row_stats_kernel.configured(threads=shape.slots, G=shape, ALIGNMENT=alignment)


def row_stats(logits: Tensor, batch: Batch[Tensor], softmax: Softmax) -> RowStats[Tensor]:
    actions = present(batch.actions)
    logits, stats, width = unit_stride(logits), empty_stats(actions), logits.shape[2]
    rows = *strided(logits), actions.shape[1], softmax.offset
    _launcher(width, softmax.vocab_size, row_alignment(logits, width)).launch(
        actions.numel(), logits, *rows, actions, batch.mask, stats, *softmax_arguments(batch, softmax)
    )
    return stats
