"""Log-probabilities and entropy from one read of the logits: one program for each row."""

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import RowStats, Softmax
from grpo_torch.kernels.triton.device import aligned, load_active, row_alignment, unit_stride
from grpo_torch.kernels.triton.launch import Value, dense, kernel
from grpo_torch.kernels.triton.scan import geometry, score_row, store_stats


@kernel("logits")
def row_stats_kernel(
    logits: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    actions: Value,
    mask: Value,
    stats: Value,
    inverse_temperature: Value,
    softcap: Value,
    entropy: tl.int32,
    G: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits + (token // length).to(tl.int64) * stride_b + (token % length + offset).to(tl.int64) * stride_t
    action = tl.load(actions + token)
    if load_active(mask, token, token >= 0):
        values = score_row(aligned(row, ALIGNMENT), action, inverse_temperature, softcap, entropy, G, "")
        store_stats(stats, token, values, None)
    else:
        store_stats(stats, token, (0.0, 0.0, 0.0, 0.0), None)


def empty_stats(actions: Tensor) -> RowStats[Tensor]:
    logps = actions.new_empty(actions.shape, dtype=torch.float32)
    return RowStats(logps, torch.empty_like(logps), torch.empty_like(logps), torch.empty_like(logps))


def row_stats(logits: Tensor, actions: Tensor, mask: Tensor | None, softmax: Softmax) -> RowStats[Tensor]:
    logits, stats, shape = unit_stride(logits), empty_stats(actions), geometry(logits.shape[2], softmax.vocab_size)
    row_stats_kernel.launch(
        actions.numel(),
        logits,
        logits,
        logits.stride(0),
        logits.stride(1),
        actions.shape[1],
        softmax.offset,
        dense(actions),
        dense(mask),
        stats,
        1 / softmax.temperature,
        softmax.softcap,
        int(softmax.entropy),
        G=shape,
        ALIGNMENT=row_alignment(logits, shape.width),
        threads=shape.slots,
    )
    return stats
