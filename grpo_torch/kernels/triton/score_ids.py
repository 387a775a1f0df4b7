"""The gradient at each token's score ids. The portable code takes a sort and over a hundred small operations."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.kernels.score_ids import Sparse
from grpo_jax.semantics.records import Backward, Softmax, present
from grpo_torch.kernels.triton.arguments import NO_REFERENCE
from grpo_torch.kernels.triton.device import load_each, load_kl_pull, load_scale
from grpo_torch.kernels.triton.formulas import XP, dv, score_ids
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

BLOCK, OTHERS, WRITE_BLOCK = tl.constexpr(64), tl.constexpr(32), tl.constexpr(256)


@triton.jit
def _slopes_at(slopes: Value, token: Value, at: Value, COUNT: tl.constexpr) -> Value:
    at_ids = tl.load(slopes.score_ids + token * (COUNT - 1) + at - 1, (at > 0) & (at < COUNT), 0.0)
    return tl.where(at == 0, tl.load(slopes.logp + token), at_ids)


@kernel(writes=["totals", "out"])
def sparse_terms_kernel(
    ids: Value,
    stats: Value,
    slopes: Value,
    inverse_temperatures: Value,
    softcap: Value,
    ref_softcap: Value,
    ref_scale: Value,
    totals: Value,
    out: Value,
    COUNT: tl.constexpr,
    FORWARD: tl.constexpr,
) -> None:
    """One program for each block of a token's ids. It compares them with all of that token's, so nothing is sorted."""
    parts: tl.constexpr = (COUNT + BLOCK - 1) // BLOCK
    token, at = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    place, inside = token * COUNT + at, at < COUNT
    column = tl.load(ids + place, inside, -1).to(tl.int32)
    shares, earlier = tl.zeros((BLOCK, OTHERS), tl.float32), tl.zeros((BLOCK, OTHERS), tl.int32)
    sums, sizes = tl.zeros((OTHERS,), tl.float32), tl.zeros((OTHERS,), tl.float32)
    for start in range(0, COUNT, OTHERS):
        other = start + tl.arange(0, OTHERS)
        slope = _slopes_at(slopes, token, other, COUNT)
        same = tl.load(ids + token * COUNT + other, other < COUNT, -1).to(tl.int32)[None, :] == column[:, None]
        shares += tl.where(same, slope[None, :], 0.0)
        earlier |= (same & (other[None, :] < at[:, None])).to(tl.int32)
        sums, sizes = sums + slope, sizes + tl.abs(slope)

    inverse_temperature, scale = load_each(inverse_temperatures, token, token >= 0), load_scale(slopes)
    by_entropy = tl.zeros_like(inverse_temperature) if slopes.entropy is None else tl.load(slopes.entropy + token)
    row, size = (tl.sum(sums, 0), by_entropy, tl.load(stats.entropy + token)), tl.sum(sizes, 0) + tl.abs(by_entropy)
    x, logp = tl.load(stats.score_ids.logits + place, inside, 0.0), tl.load(stats.score_ids.logps + place, inside, 0.0)
    values = score_ids.score_id_gradient(XP, x, logp, tl.sum(shares, 1), row, scale, inverse_temperature, softcap)
    if slopes.kl is not None:
        pull = load_kl_pull(stats, slopes, token, token >= 0, inverse_temperature)
        ref_z = dv.as_reference(XP, tl.load(stats.score_ids.ref_logits + place, inside, 0.0), ref_softcap, ref_scale)
        top, log2_total = tl.load(stats.top + token), tl.load(stats.log2_total + token)
        values += dv.divergence_gradient(XP, x, ref_z, top, log2_total, pull, inverse_temperature, softcap, FORWARD)
        size += tl.abs(pull.factor)
    column = tl.where((column >= 0) & (tl.max(earlier, 1) == 0), column, -1)
    tl.store(out.columns + place, tl.where(size != 0, column, -1), inside)
    tl.store(out.gradients + place, values, inside)
    tl.store(totals + token, row[0], tl.program_id(0) % parts == 0)


@kernel(writes=["gradient"], strided=["gradient"])
def overwrite_kernel(
    gradient: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    stride_v: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    first_column: tl.int32,
    width: tl.int32,
    count: tl.int32,
    size: tl.int64,
    sparse: Value,
) -> None:
    at = tl.program_id(0).to(tl.int64) * WRITE_BLOCK + tl.arange(0, WRITE_BLOCK)
    token, column = at // count, tl.load(sparse.columns + at, at < size, -1) - first_column
    own = (column >= 0) & (column < width)
    place = gradient + token // length * stride_b + (token % length + offset) * stride_t + column * stride_v
    tl.store(place, tl.load(sparse.gradients + at, own), own)


_overwrite = overwrite_kernel.configured(WRITE_BLOCK.value)


@functools.cache
def _launcher(count: int, forward: bool) -> Launcher:
    return sparse_terms_kernel.configured(64, COUNT=count, FORWARD=forward)


def sparse_terms(done: Backward[Tensor], softmax: Softmax) -> tuple[Tensor, Sparse[Tensor]]:
    (batch, stats, slopes), (forward, *tail) = done, softmax.reference or NO_REFERENCE
    ids, totals = present(batch.score_ids), stats.logps.new_empty(stats.logps.shape)
    sparse = Sparse(ids.new_empty(ids.shape, dtype=torch.int32), totals.new_empty(ids.shape))
    given, programs = (batch.inverse_temperature, softmax.softcap, *tail), -(-ids.shape[2] // BLOCK.value)
    _launcher(ids.shape[2], forward).launch(totals.numel() * programs, ids, ids, stats, slopes, *given, totals, sparse)
    return totals, sparse


def overwritten(gradient: Tensor, sparse: Sparse[Tensor], first_column: Tensor | int, offset: int) -> Tensor:
    (_, length, count), size = sparse.columns.shape, sparse.columns.numel()
    window = *gradient.stride(), length, offset, int(first_column), gradient.shape[2]
    _overwrite.launch(-(-size // WRITE_BLOCK.value), gradient, gradient, *window, count, size, sparse)
    return gradient
