"""`ratio_kl`'s few elementwise steps, as one launch in each direction."""

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import Batch
from grpo_torch.kernels.triton.device import load_active
from grpo_torch.kernels.triton.formulas import XP, terms
from grpo_torch.kernels.triton.launch import Value, kernel

BLOCK = tl.constexpr(1024)


@kernel(writes=["out"])
def ratio_kl_kernel(logps: Value, batch: Value, out: Value, tokens: tl.int64) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    active = load_active(batch.mask, token, token < tokens)
    old_logp = None if batch.old_logps is None else tl.load(batch.old_logps + token, active, 0.0)
    logp, ref_logp = tl.load(logps + token, active, 0.0), tl.load(batch.ref_logps + token, active, 0.0)
    values = terms.ratio_and_kl(XP, logp, old_logp, ref_logp)
    for field in tl.static_range(3):
        tl.store(out[field] + token, values[field], token < tokens)


@kernel(writes=["out"])
def ratio_kl_slope_kernel(slopes: Value, upstream: Value, out: Value, tokens: tl.int64) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    by_ratio = terms.chained(XP, tl.load(upstream[0] + token, inside), tl.load(slopes[0] + token, inside))
    by_kl = terms.chained(XP, tl.load(upstream[1] + token, inside), tl.load(slopes[1] + token, inside))
    tl.store(out + token, by_ratio + by_kl, inside)


_forward = ratio_kl_kernel.configured(threads=128)
_backward = ratio_kl_slope_kernel.configured(threads=128)


def ratio_kl(logps: Tensor, batch: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    ratio, tokens = logps.new_empty(logps.shape), logps.numel()
    out = (ratio, torch.empty_like(ratio), torch.empty_like(ratio))
    _forward.launch(-(-tokens // BLOCK.value), logps, logps, batch, out, tokens)
    return out


def ratio_kl_slope(slopes: tuple[Tensor, Tensor], upstream: tuple[Tensor, Tensor]) -> Tensor:
    out = slopes[0].new_empty(slopes[0].shape)
    _backward.launch(-(-out.numel() // BLOCK.value), out, slopes, upstream, out, out.numel())
    return out
