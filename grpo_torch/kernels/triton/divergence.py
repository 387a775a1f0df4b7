"""The exact KL and the policy's statistics, from one read of both logits: one program for each row, or tile of one."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.formulas.divergence import Stretch
from grpo_jax.semantics.kernels.divergence import PAIR_FIELDS
from grpo_jax.semantics.records import Batch, RowStats, Softmax, new_stats, present
from grpo_torch.kernels.triton.arguments import row_alignment, strided, unit_stride
from grpo_torch.kernels.triton.device import aligned, load_active, load_each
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

FIELDS, MOST_THREADS, STAGES = tl.constexpr(PAIR_FIELDS), tl.constexpr(128), tl.constexpr(3)


class Given(NamedTuple):
    inverse_temperature: Value
    softcap: Value
    ref_softcap: Value
    ref_scale: Value


class State(NamedTuple):
    """Each slot's sums so far."""

    top: Value
    total: Value
    weighted: Value
    ref_top: Value
    ref_total: Value
    gaps: Value


@triton.jit
def _stretch(state: Value) -> Value:
    return Stretch(state.top, state.total, state.ref_top, state.ref_total, state.gaps)


@triton.jit
def _absorb_pair(
    state: Value, x: Value, y: Value, action: Value, given: Value, ENTROPY: tl.constexpr, FORWARD: tl.constexpr
) -> Value:
    inverse = given.inverse_temperature
    x, ref_z = without(x, action), dv.as_reference(XP, without(y, action), given.ref_softcap, given.ref_scale)
    top, total, weighted = absorb((state.top, state.total, state.weighted), x, inverse, given.softcap, ENTROPY)
    ref_top, ref_total, _ = absorb((state.ref_top, state.ref_total, state.ref_total), ref_z, inverse, None, False)
    gaps = dv.rebased_gaps(XP, _stretch(state), top, ref_top, inverse, FORWARD)
    drop = by_slot(sm.capped(XP, x, given.softcap), top) - top[None, :, None]
    gaps += slot_sums(dv.gap_terms(XP, drop, by_slot(ref_z, top) - ref_top[None, :, None], inverse, FORWARD))
    return State(top, total, weighted, ref_top, ref_total, gaps)


@triton.jit
def _in_step(column: Value, G: tl.constexpr, SLOTS: tl.constexpr) -> Value:
    """Where a column is among `step_columns`, or -1."""
    depth, within = column // (G.slots * G.vector), column % (G.slots * G.vector)
    return tl.where((column >= 0) & (within < SLOTS * G.vector), depth * (SLOTS * G.vector) + within, -1)


@triton.jit
def _empty(SHAPE: tl.constexpr) -> Value:
    zeros = tl.full(SHAPE, 0.0, tl.float32)
    return State(zeros + LOWEST, zeros, zeros, zeros + LOWEST, zeros, zeros)


@triton.jit
def _scan_slots(
    rows: Value,
    action: Value,
    limit: Value,
    given: Value,
    G: tl.constexpr,
    ENTROPY: tl.constexpr,
    FORWARD: tl.constexpr,
) -> Value:
    """Each slot's state. A thread needs twice the registers that it does for one row, so the slots take turns.

    All the turns' steps are one loop, so that the loads into shared memory run ahead of the arithmetic throughout.
    """
    SLOTS: tl.constexpr = min(G.slots, MOST_THREADS)
    TURNS: tl.constexpr = G.slots // SLOTS
    STEPS: tl.constexpr = (min(G.width, G.vocab_size) + G.span - 1) // G.span
    columns, state, states = step_columns(G, SLOTS), _empty((SLOTS,)), _empty((TURNS, SLOTS))
    if limit > 0:
        for index in tl.range(TURNS * STEPS, num_stages=STAGES):
            turn, step = index // STEPS, index % STEPS
            start = turn * (SLOTS * G.vector) + step * G.span
            inside = columns < G.width - start  # which keeps whole vectors, while `limit` may cut through one
            x = tl.load(rows[0] + start + columns, inside).to(tl.float32)
            y = tl.load(rows[1] + start + columns, inside).to(tl.float32)
            if start + G.span - (G.slots - SLOTS) * G.vector > limit:
                x, y = tl.where(columns < limit - start, x, EXCLUDED), tl.where(columns < limit - start, y, EXCLUDED)
            state = _absorb_pair(state, x, y, _in_step(action - start, G, SLOTS), given, ENTROPY, FORWARD)
            if step == STEPS - 1:
                own = tl.arange(0, TURNS)[:, None] == turn
                states = State(*[tl.where(own, state[i][None, :], states[i]) for i in (0, 1, 2, 3, 4, 5)])
                state = _empty((SLOTS,))
    return State(*[tl.reshape(values, (G.slots,)) for values in states])


@triton.jit
def _signed_sum(x: Value, SCALE: tl.constexpr) -> Value:
    """Like `exact_sum`, for terms of any size. It is infinite if one of them is not finite."""
    largest = tl.max(tl.where(x == x, tl.abs(x), -EXCLUDED), 0)
    total = exact_sum(tl.div_rn(x, tl.maximum(largest, 1e-37)), SCALE) * tl.maximum(largest, 1e-37)
    return tl.where(largest == -EXCLUDED, largest, total)


@triton.jit
def _scan_pair(
    rows: Value,
    action: Value,
    limit: Value,
    given: Value,
    G: tl.constexpr,
    ENTROPY: tl.constexpr,
    FORWARD: tl.constexpr,
) -> Value:
    """The policy's `scan_row`, with its slots and so its bits, and the stretch of both rows."""
    slots, inverse = _scan_slots(rows, action, limit, given, G, ENTROPY, FORWARD), given.inverse_temperature
    top, total, weighted = across_slots((slots.top, slots.total, slots.weighted), inverse, ENTROPY, G)
    ref_top, ref_total, _ = across_slots((slots.ref_top, slots.ref_total, slots.ref_total), inverse, False, G)
    gaps = _signed_sum(dv.rebased_gaps(XP, _stretch(slots), top, ref_top, inverse, FORWARD), G.fixed_point)
    return (top, total, weighted), Stretch(top, total, ref_top, ref_total, gaps)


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
    inverse_temperature = load_each(inverse_temperatures, token, token >= 0)
    active = load_active(mask, token, token >= 0)
    limit = tl.where(active, tl.minimum(limit, G.width), 0)
    row = aligned(logits + b * stride_b + t * stride_t + start, ALIGNMENT)
    ref_row = aligned(ref_logits + b * ref_stride_b + t * ref_stride_t + start, ALIGNMENT)
    picked, valid = load_picked(row, column, limit)
    ref_picked = load_picked(ref_row, column, limit)[0]
    given = Given(inverse_temperature, softcap, ref_softcap, ref_scale)
    action = tl.where(valid, column, -1).to(tl.int32)
    own, both = _scan_pair((row, ref_row), action, limit, given, G, ENTROPY, FORWARD)
    if out is None:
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
        of_both = both.top, both.total, picked, both.ref_top, both.ref_total, ref_picked, both.gaps
        for field in tl.static_range(3 + ENTROPY):
            tl.store(out[0] + (tile * (3 + ENTROPY) + field) * tokens + token, tl.where(active, of_policy[field], 0.0))
        for field in tl.static_range(FIELDS):
            tl.store(out[1] + (tile * FIELDS + field) * tokens + token, tl.where(active, of_both[field], 0.0))


@functools.cache
def _launcher(width: int, vocab_size: int, alignment: int, itemsize: int, entropy: bool, forward: bool) -> Launcher:
    shape = geometry(width, vocab_size)
    threads = min(shape.slots, MOST_THREADS.value)
    # 168 registers fit a third program on a multiprocessor, which gains less than the heavier variants' spills cost.
    registers = None if entropy or itemsize > 2 else 168
    return pair_stats_kernel.configured(
        threads, registers, G=shape, ALIGNMENT=alignment, ENTROPY=entropy, FORWARD=forward
    )


def _launch(
    logits: Tensor, ref_logits: Tensor, batch: Batch[Tensor], softmax: Softmax, first: int, tiles: int, *out: Argument
) -> None:
    logits, ref_logits, width = unit_stride(logits), unit_stride(ref_logits), logits.shape[2] // tiles
    actions, (forward, *tail) = present(batch.actions), present(softmax.reference)
    alignment = min(row_alignment(logits, width), row_alignment(ref_logits, width))
    rows = *strided(logits), *strided(ref_logits), actions.shape[1], softmax.offset, first, tiles
    given = actions, batch.mask, batch.inverse_temperature, softmax.softcap, *tail
    itemsize = max(logits.itemsize, ref_logits.itemsize)
    launcher = _launcher(width, softmax.vocab_size, alignment, itemsize, softmax.entropy, forward)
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
