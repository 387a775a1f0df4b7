"""The softmax over a support's entries, and its gradient. The formulas are those of a whole row."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.records import Backward, Batch, Softmax, present
from grpo_torch.kernels.triton.device import load_each, load_row_factors
from grpo_torch.kernels.triton.formulas import EXCLUDED, LOWEST, XP, sm
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

SEGMENT_BLOCK, ENTRY_BLOCK = tl.constexpr(128), tl.constexpr(256)


@triton.jit
def _others(logits: Value, entries: Value, start: Value, end: Value, action: Value, softcap: Value) -> Value:
    """A block of a segment's capped logits without the action's, and the action's own or 0."""
    at = start + tl.arange(0, SEGMENT_BLOCK)
    x, is_action = tl.load(logits + at, at < end, EXCLUDED), tl.load(entries.columns + at, at < end, 0) == action
    return tl.where(is_action, EXCLUDED, sm.capped(XP, x, softcap)), tl.where(is_action & (at < end), x, 0.0)


@kernel(writes=["out"])
def entry_stats_kernel(
    logits: Value,
    entries: Value,
    tiles: tl.int32,
    actions: Value,
    out: Value,
    inverse_temperatures: Value,
    softcap: Value,
    ENTROPY: tl.constexpr,
) -> None:
    """One warp for each segment. Entry i of it goes to lane i mod the block, so its bits depend on it alone."""
    segment = tl.program_id(0)
    token, tokens = segment // tiles, (tl.num_programs(0) // tiles).to(tl.int64)
    first, end = tl.load(entries.offsets + segment), tl.load(entries.offsets + segment + 1)
    action, inverse_temperature = tl.load(actions + token), load_each(inverse_temperatures, token, token >= 0)
    zeros = tl.zeros((SEGMENT_BLOCK,), tl.float32)
    tops, picked, totals, weighteds = zeros + LOWEST, zeros, zeros, zeros
    start = first
    while start < end:
        z, own = _others(logits, entries, start, end, action, softcap)
        tops, picked = tl.maximum(tops, z), picked + own
        start += SEGMENT_BLOCK
    top = tl.max(tops, 0)
    start = first
    while start < end:
        z, _ = _others(logits, entries, start, end, action, softcap)
        exponent = sm.exponents(XP, z, top, inverse_temperature)
        power = tl.exp2(exponent)
        totals, weighteds = totals + power, weighteds + sm.entropy_terms(XP, exponent, power)
        start += SEGMENT_BLOCK
    fields = out + segment % tiles * (3 + ENTROPY) * tokens + token
    tl.store(fields, top)
    tl.store(fields + tokens, tl.sum(totals, 0))
    tl.store(fields + 2 * tokens, tl.sum(picked, 0))
    if ENTROPY:
        tl.store(fields + 3 * tokens, tl.sum(weighteds, 0))


@kernel(writes=["out"])
def entry_gradient_kernel(
    logits: Value,
    entries: Value,
    count: tl.int64,
    segments: tl.int32,
    tiles: tl.int32,
    actions: Value,
    stats: Value,
    slopes: Value,
    out: Value,
    inverse_temperatures: Value,
    softcap: Value,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ENTRY_BLOCK + tl.arange(0, ENTRY_BLOCK)
    segment = tl.load(entries.segments + at, at < count, segments)
    token, used = segment // tiles, segment < segments
    inverse_temperature = load_each(inverse_temperatures, token, used)
    factors = load_row_factors(stats, slopes, token, used, inverse_temperature)
    x = tl.load(logits + at, used, 0.0)
    is_action = tl.load(entries.columns + at, used, 0) == tl.load(actions + token, used, 0)
    top, log2_total = tl.load(stats.top + token, used, 0.0), tl.load(stats.log2_total + token, used, 0.0)
    gradient = sm.logit_gradient(XP, x, is_action, top, log2_total, factors, inverse_temperature, softcap)
    tl.store(out + at, tl.where((factors[1] != 0) | (factors[2] != 0), gradient, 0.0), at < count)


@functools.cache
def _stats_launcher(entropy: bool) -> Launcher:
    return entry_stats_kernel.configured(threads=32, ENTROPY=entropy)


_gradient_launcher = entry_gradient_kernel.configured(threads=ENTRY_BLOCK.value)


def entry_stats(
    logits: Tensor, entries: Entries[Tensor], batch: Batch[Tensor], softmax: Softmax, longest: int
) -> Tensor:
    actions, segments = present(batch.actions), len(entries.offsets) - 1
    tiles = segments // actions.numel()
    out = logits.new_empty((tiles, 3 + softmax.entropy, *actions.shape))
    _stats_launcher(softmax.entropy).launch(
        segments, logits, logits, entries, tiles, actions, out, batch.inverse_temperature, softmax.softcap
    )
    return out


def entry_gradient(logits: Tensor, entries: Entries[Tensor], done: Backward[Tensor], softmax: Softmax) -> Tensor:
    out, count, segments, (batch, stats, slopes) = torch.empty_like(logits), len(logits), len(entries.offsets) - 1, done
    sizes = count, segments, segments // stats.logps.numel()
    known = batch.actions, stats, slopes, out, batch.inverse_temperature, softmax.softcap
    _gradient_launcher.launch(-(-count // ENTRY_BLOCK.value), logits, logits, entries, *sizes, *known)
    return out
