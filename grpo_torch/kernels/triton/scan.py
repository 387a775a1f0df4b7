"""The one reduction over the vocabulary, which every Triton kernel that needs a softmax calls.

Columns are dealt to slots in vectors, each slot keeps a running maximum and sum, and the slots' sums
are added as integers. So a row's bits depend on its width alone: not on its address, the batch, the
warp count or the register layout that the compiler picks.
"""

import dataclasses
import math

import triton
import triton.language as tl

from grpo_torch.kernels.triton.device import prefetch
from grpo_torch.kernels.triton.formulas import EXCLUDED, LOWEST, XP, sm
from grpo_torch.kernels.triton.launch import Value


def fixed_point(width: int) -> float:
    """The largest scale at which a sum of `width` ones fits an int64."""
    return 2.0 ** (62 - width.bit_length())


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A step reads `depth` vectors of `vector` columns for each of `slots` threads."""

    width: int
    vocab_size: int
    slots: int
    depth: int
    vector: int

    @property
    def span(self) -> int:
        return self.slots * self.depth * self.vector

    @property
    def fixed_point(self) -> float:
        return fixed_point(self.width)


# (least width, slots). Wide rows take a whole multiprocessor, so that a single pass finds them in L2.
SLOTS = ((81920, 1024), (24576, 512), (12288, 256), (0, 32))
NARROW_SLOTS = 256  # at most, for narrow vectors, whose many loads need the registers
COLUMNS_PER_STEP = 32


def geometry(width: int, vocab_size: int) -> Geometry:
    vector = math.gcd(width, 8)
    slots = next(slots for least, slots in SLOTS if width >= least)
    slots = slots if vector == 8 else min(slots, NARROW_SLOTS)
    return Geometry(width, vocab_size, slots, COLUMNS_PER_STEP // vector, vector)


@triton.jit
def slot_sums(x: Value) -> Value:
    """`[depth, slots, vector]` to `[slots]`, two values at a time, since a + b has only one order."""
    for _ in tl.static_range(6):
        if x.shape[0] > 1:
            x = tl.sum(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1], x.shape[2])), 0)
        elif x.shape[2] > 1:
            x = tl.sum(tl.reshape(x, (1, x.shape[1], x.shape[2] // 2, 2)), 3)
    tl.static_assert(x.shape[0] * x.shape[2] == 1)
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def without(x: Value, column: Value) -> Value:
    """A step's logits with one column excluded, if the step has it. The other steps are spared the comparisons."""
    if (column >= 0) & (column < x.numel):
        # One axis at a time, or the compiler keeps every column's number in a register.
        in_depth = tl.arange(0, x.shape[0]) == column // x.shape[1]
        x = tl.where(in_depth[:, None] & (tl.arange(0, x.shape[1]) == column % x.shape[1])[None, :], EXCLUDED, x)
    return x


@triton.jit
def step_columns(G: tl.constexpr, SLOTS: tl.constexpr) -> Value:
    """Of the first slots. Two dimensions leave the compiler one way to coalesce a load: a vector for each thread."""
    return tl.arange(0, G.depth)[:, None] * (G.slots * G.vector) + tl.arange(0, SLOTS * G.vector)[None, :]


@triton.jit
def by_slot(x: Value, slots: Value) -> Value:
    """A step's values as `[depth, slots, vector]`."""
    return tl.reshape(x, (x.shape[0], slots.shape[0], x.shape[1] // slots.shape[0]))


@triton.jit
def absorb(state: Value, x: Value, inverse_temperature: Value, softcap: Value, ENTROPY: tl.constexpr) -> Value:
    top, total, weighted = state
    z = by_slot(sm.capped(XP, x, softcap), top)
    new_top = tl.maximum(top, tl.max(tl.max(z, 2), 0))
    total, weighted = sm.rebased(XP, top, total, weighted, new_top, inverse_temperature)
    exponent = sm.exponents(XP, z, new_top[None, :, None], inverse_temperature)
    power = tl.exp2(exponent)
    if ENTROPY:
        weighted += slot_sums(sm.entropy_terms(XP, exponent, power))
    return new_top, total + slot_sums(power), weighted


@triton.jit
def exact_sum(x: Value, SCALE: tl.constexpr) -> Value:
    return tl.sum((x * SCALE).to(tl.int64), 0).to(tl.float32) * (1.0 / SCALE)


@triton.jit
def across_slots(state: Value, inverse_temperature: Value, ENTROPY: tl.constexpr, G: tl.constexpr) -> Value:
    tops, totals, weighteds = state
    # Neither tl.max nor an integer carries a NaN, so it crosses the slots as an infinite top.
    top = tl.max(tl.where(totals == totals, tops, -EXCLUDED), 0)
    totals, weighteds = sm.rebased(XP, tops, totals, weighteds, top, inverse_temperature)
    total = tl.where(top == -EXCLUDED, float("nan"), exact_sum(totals, G.fixed_point))
    return top, total, exact_sum(weighteds, G.fixed_point) if ENTROPY else tl.zeros_like(total)


@triton.jit
def _scan(
    row: Value,
    action: Value,
    limit: Value,
    inverse_temperature: Value,
    softcap: Value,
    ENTROPY: tl.constexpr,
    G: tl.constexpr,
    EVICTION: tl.constexpr,
) -> Value:
    columns, zeros = step_columns(G, G.slots), tl.zeros_like(tl.arange(0, G.slots)).to(tl.float32)
    state = (zeros + LOWEST, zeros, zeros)
    step = 0
    if G.span <= G.vocab_size:  # the compiler crashes on a loop that it can prove is never entered
        while (step + 1) * G.span <= limit:
            x = tl.load(row + step * G.span + columns, eviction_policy=EVICTION).to(tl.float32)
            prefetch(row, (step + 1) * G.span + tl.arange(0, G.slots) * (G.depth * G.vector), G.width)
            state = absorb(state, without(x, action - step * G.span), inverse_temperature, softcap, ENTROPY)
            step += 1
    if step * G.span < limit:
        # The load's mask is the width, which keeps whole vectors; `limit` may cut through one.
        tail = tl.load(row + step * G.span + columns, columns < G.width - step * G.span, eviction_policy=EVICTION)
        kept = tl.where(columns < limit - step * G.span, tail.to(tl.float32), EXCLUDED)
        state = absorb(state, without(kept, action - step * G.span), inverse_temperature, softcap, ENTROPY)
    return across_slots(state, inverse_temperature, ENTROPY, G)


@triton.jit
def scan_row(
    row: Value,
    action: Value,
    limit: Value,
    inverse_temperature: Value,
    softcap: Value,
    entropy: Value,
    G: tl.constexpr,
    EVICTION: tl.constexpr,
) -> Value:
    """(top, total, weighted) of the other columns before `limit`. `weighted` is 0 unless `entropy` is set."""
    action = tl.where((action >= 0) & (action < limit), action, -1).to(tl.int32)
    if entropy:  # decided at run time, so that an entropy schedule that starts at 0 compiles nothing
        scanned = _scan(row, action, limit, inverse_temperature, softcap, True, G, EVICTION)
    else:
        scanned = _scan(row, action, limit, inverse_temperature, softcap, False, G, EVICTION)
    return scanned


@triton.jit
def load_picked(row: Value, column: Value, limit: Value) -> Value:
    """The logit at `column`, and whether that lies before `limit`; 0 if not."""
    inside = (column >= 0) & (column < limit)
    return tl.load(row + column, inside, 0.0).to(tl.float32), inside


@triton.jit
def score_row(
    row: Value,
    action: Value,
    inverse_temperature: Value,
    softcap: Value,
    entropy: Value,
    G: tl.constexpr,
    EVICTION: tl.constexpr,
) -> Value:
    """A whole row's fields of `RowStats`."""
    picked, valid = load_picked(row, action, G.vocab_size)
    others = scan_row(row, action, G.vocab_size, inverse_temperature, softcap, entropy, G, EVICTION)
    logp, row_entropy, top, log2_total = sm.token_stats(XP, picked, valid, others, inverse_temperature, softcap)
    return logp, tl.where(entropy != 0, row_entropy, 0.0), top, log2_total


@triton.jit
def store_stats(stats: Value, token: Value, values: Value, inside: Value) -> None:
    for field in tl.static_range(4):
        tl.store(stats[field] + token, values[field], inside)
