"""The exact KL and the policy's statistics, from one read of both logits: one program for each row, or tile of one."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.kernels.divergence import PAIR_FIELDS
from grpo_jax.semantics.records import Batch, RowStats, Softmax, new_stats, present
from grpo_torch.kernels.triton.arguments import row_alignment, strided, unit_stride
from grpo_torch.kernels.triton.device import aligned, load_active, load_each, prefetch
from grpo_torch.kernels.triton.formulas import EXCLUDED, LOWEST, XP, dv, sm
from grpo_torch.kernels.triton.launch import Argument, Launcher, Value, kernel
from grpo_torch.kernels.triton.scan import (
    absorb,
    across_slots,
    by_slot,
    exact_sum,
    geometry,
    load_picked,
    slot_sums,
    step_columns,
    without,
)

FIELDS = tl.constexpr(PAIR_FIELDS)


@triton.jit
def _absorb_pair(
    state: Value, x: Value, y: Value, action: Value, given: Value, ENTROPY: tl.constexpr, FORWARD: tl.constexpr
) -> Value:
    """`given` has the inverse temperature, the cap, and the reference's cap and scale."""
    own, other, gaps = state
    x, ref_z = without(x, action), dv.as_reference(XP, without(y, action), given[2], given[3])
    new_own, new_other = absorb(own, x, given[0], given[1], ENTROPY), absorb(other, ref_z, given[0], None, False)
    gaps = dv.rebased_gaps(XP, (own[0], own[1], other[0], other[1], gaps), new_own[0], new_other[0], given[0], FORWARD)
    drop = by_slot(sm.capped(XP, x, given[1]), gaps) - new_own[0][None, :, None]
    ref_drop = by_slot(ref_z, gaps) - new_other[0][None, :, None]
    return new_own, new_other, gaps + slot_sums(dv.gap_terms(XP, drop, ref_drop, given[0], FORWARD))


@triton.jit
def _signed_sum(x: Value, SCALE: tl.constexpr) -> Value:
    """Like `exact_sum`, for terms of any size. It is infinite if one of them is not finite."""
    largest = tl.max(tl.where(x == x, tl.abs(x), -EXCLUDED), 0)
    total = exact_sum(tl.div_rn(x, tl.maximum(largest, 1e-37)), SCALE) * tl.maximum(largest, 1e-37)
    return tl.where(largest == -EXCLUDED, largest, total)


@triton.jit
def _scan_pair(
    row: Value,
    ref_row: Value,
    action: Value,
    limit: Value,
    given: Value,
    G: tl.constexpr,
    ENTROPY: tl.constexpr,
    FORWARD: tl.constexpr,
) -> Value:
    """The policy's `scan_row`, with its steps and so its bits, and the stretch of both rows."""
    columns, zeros = step_columns(G), tl.zeros_like(tl.arange(0, G.slots)).to(tl.float32)
    state = ((zeros + LOWEST, zeros, zeros), (zeros + LOWEST, zeros, zeros), zeros)
    step = 0
    if G.span <= G.vocab_size:  # the compiler crashes on a loop that it can prove is never entered
        while (step + 1) * G.span <= limit:
            x, y = tl.load(row + step * G.span + columns), tl.load(ref_row + step * G.span + columns)
            prefetch(row, (step + 1) * G.span, G.span, G.width, G.slots)
            prefetch(ref_row, (step + 1) * G.span, G.span, G.width, G.slots)
            state = _absorb_pair(
                state, x.to(tl.float32), y.to(tl.float32), action - step * G.span, given, ENTROPY, FORWARD
            )
            step += 1
    if step * G.span < limit:
        inside, kept = columns < G.width - step * G.span, columns < limit - step * G.span
        tail = tl.where(kept, tl.load(row + step * G.span + columns, inside).to(tl.float32), EXCLUDED)
        ref_tail = tl.where(kept, tl.load(ref_row + step * G.span + columns, inside).to(tl.float32), EXCLUDED)
        state = _absorb_pair(state, tail, ref_tail, action - step * G.span, given, ENTROPY, FORWARD)

    slots, ref_slots, gaps = state
    own, other = across_slots(slots, given[0], ENTROPY, G), across_slots(ref_slots, given[0], False, G)
    stretches = slots[0], slots[1], ref_slots[0], ref_slots[1], gaps
    gaps = _signed_sum(dv.rebased_gaps(XP, stretches, own[0], other[0], given[0], FORWARD), G.fixed_point)
    return own, (own[0], own[1], other[0], other[1], gaps)


@kernel(writes=["stats", "out"], strided=["logits", "ref_logits"])
def pair_stats_kernel(
    logits: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    ref_logits: Value,
    ref_stride_b: tl.int64,
    ref_stride_t: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    first_column: tl.int32,
    tiles: tl.int32,
    actions: Value,
    mask: Value,
    inverse_temperatures: Value,
    softcap: Value,
    ref_softcap: Value,
    ref_scale: Value,
    stats: Value,
    out: Value,
    G: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ENTROPY: tl.constexpr,
    FORWARD: tl.constexpr,
) -> None:
    """It writes either `stats`, or to `out` the two results of `pair_tiles`."""
    token, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    b, t, start = (token // length).to(tl.int64), (token % length + offset).to(tl.int64), tile * G.width
    column, limit = tl.load(actions + token) - first_column - start, G.vocab_size - first_column - start
    inverse_temperature, active = (
        load_each(inverse_temperatures, token, token >= 0),
        load_active(mask, token, token >= 0),
    )
    limit = tl.where(active, tl.minimum(limit, G.width), 0)
    row = aligned(logits + b * stride_b + t * stride_t + start, ALIGNMENT)
    ref_row = aligned(ref_logits + b * ref_stride_b + t * ref_stride_t + start, ALIGNMENT)
    picked, valid = load_picked(row, column, limit)
    ref_picked = load_picked(ref_row, column, limit)[0]
    given, action = (inverse_temperature, softcap, ref_softcap, ref_scale), tl.where(valid, column, -1).to(tl.int32)
    own, both = _scan_pair(row, ref_row, action, limit, given, G, ENTROPY, FORWARD)
    if stats is not None:
        scored = sm.token_stats(XP, picked, valid, own, inverse_temperature, softcap)
        z, ref_z = sm.capped(XP, picked, softcap), dv.as_reference(XP, ref_picked, ref_softcap, ref_scale)
        divergence = dv.token_divergence(XP, z, ref_z, valid, both, inverse_temperature, FORWARD)
        for field in tl.static_range(4):
            tl.store(stats[field] + token, tl.where(active, scored[field] if ENTROPY or field != 1 else 0.0, 0.0))
        for field in tl.static_range(5):
            tl.store(stats.divergence[field] + token, tl.where(active, divergence[field], 0.0))
    else:
        tokens = (tl.num_programs(0) // tiles).to(tl.int64)
        of_policy = own[0], own[1], picked, own[2]
        of_both = (both[0], both[1], picked, both[2], both[3], ref_picked, both[4])
        for field in tl.static_range(3 + ENTROPY):
            tl.store(out[0] + (tile * (3 + ENTROPY) + field) * tokens + token, tl.where(active, of_policy[field], 0.0))
        for field in tl.static_range(FIELDS):
            tl.store(out[1] + (tile * FIELDS + field) * tokens + token, tl.where(active, of_both[field], 0.0))


@functools.cache
def _launcher(width: int, vocab_size: int, alignment: int, entropy: bool, forward: bool) -> Launcher:
    shape = geometry(width, vocab_size)
    return pair_stats_kernel.configured(shape.slots, G=shape, ALIGNMENT=alignment, ENTROPY=entropy, FORWARD=forward)


def _launch(
    logits: Tensor, ref_logits: Tensor, batch: Batch[Tensor], softmax: Softmax, first: int, tiles: int, *out: Argument
) -> None:
    logits, ref_logits, width = unit_stride(logits), unit_stride(ref_logits), logits.shape[2] // tiles
    actions, (forward, *tail) = present(batch.actions), present(softmax.reference)
    alignment = min(row_alignment(logits, width), row_alignment(ref_logits, width))
    rows = *strided(logits), *strided(ref_logits), actions.shape[1], softmax.offset, first, tiles
    given = actions, batch.mask, batch.inverse_temperature, softmax.softcap, *tail
    launcher = _launcher(width, softmax.vocab_size, alignment, softmax.entropy, forward)
    launcher.launch(actions.numel() * tiles, logits, *rows, *given, *out)


def pair_stats(logits: Tensor, ref_logits: Tensor, batch: Batch[Tensor], softmax: Softmax) -> RowStats[Tensor]:
    stats = new_stats(lambda shape: logits.new_empty(shape, dtype=torch.float32), present(batch.actions), None, True)
    _launch(logits, ref_logits, batch, softmax, 0, 1, stats, None)
    return stats


def pair_tiles(
    logits: Tensor, ref_logits: Tensor, batch: Batch[Tensor], softmax: Softmax, first_column: Tensor | int, tiles: int
) -> tuple[Tensor, Tensor]:
    shape = present(batch.actions).shape
    own, both = (logits.new_empty((tiles, n, *shape), dtype=torch.float32) for n in (3 + softmax.entropy, PAIR_FIELDS))
    _launch(logits, ref_logits, batch, softmax, int(first_column), tiles, None, (own, both))
    return own, both
