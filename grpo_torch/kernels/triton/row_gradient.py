"""The gradient of the logits: one read and one write. A row whose gradient is zero is only written."""

import dataclasses
import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import Backward, Softmax
from grpo_torch.kernels.triton.arguments import NO_REFERENCE, row_alignment, strided, unit_stride
from grpo_torch.kernels.triton.device import aligned, load_each, load_kl_pull, load_row_factors
from grpo_torch.kernels.triton.formulas import XP, dv, sm
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

THREADS = 256
# Without a limit on registers, fewer programs fit a multiprocessor, and the assembler may put off some of their loads.
BLOCK, REGISTERS = 4096, 32
PAIR_BLOCK, PAIR_REGISTERS = 8192, 80


@dataclasses.dataclass(frozen=True)
class Pairing:
    """How the reference's row is read beside the policy's, for an exact KL."""

    forward: bool
    in_phase: bool


@dataclasses.dataclass(frozen=True)
class Spans:
    """How a row is written: `block` columns at a time, with padding from column `limit` on."""

    width: int
    limit: int
    block: int
    peel: bool  # target rows may start off a 16-byte boundary
    in_phase: bool  # each source row is as far from one as its target row
    pairing: Pairing | None = None

    @property
    def count(self) -> int:
        return -(-self.width // self.block)


def phases(source: Tensor, target: Tensor) -> tuple[bool, bool]:
    """The fields `peel` and `in_phase` of `Spans`."""
    (sequences, rows, width), size, address = source.shape, source.itemsize, target.data_ptr()
    (source_b, source_t, _), (target_b, target_t, _) = source.stride(), target.stride()
    drift = (source_b - target_b) * (sequences > 1) | (source_t - target_t) * (rows > 1)
    peel = (address | (width | target_b | target_t) * size) % 16 != 0
    return peel, (source.data_ptr() - address | drift * size) % 16 == 0


def spans_for(width: int, limit: int, block: int, peel: bool, in_phase: bool) -> Spans:
    block = min(block, max(triton.next_power_of_2(width), 128))
    return Spans(width, max(min(limit, width), 0), block, peel, in_phase)


class Reference(NamedTuple):
    """An exact KL's other row."""

    row: Value
    pull: Value
    softcap: Value
    scale: Value


@triton.jit
def _gradient(
    source: Value, at: Value, inside: Value, is_action: Value, row: Value, softcap: Value, pair: Value, S: tl.constexpr
) -> Value:
    _, top, log2_total, factors, inverse_temperature = row
    x = tl.load(source + at, inside, eviction_policy="evict_first").to(tl.float32)
    gradient = sm.logit_gradient(XP, x, is_action, top, log2_total, factors, inverse_temperature, softcap)
    if S.pairing is not None:
        y = tl.load(pair.row + at, inside, eviction_policy="evict_first").to(tl.float32)
        ref_z = dv.as_reference(XP, y, pair.softcap, pair.scale)
        gradient += dv.divergence_gradient(
            XP, x, ref_z, top, log2_total, pair.pull, inverse_temperature, softcap, S.pairing.forward
        )
    return gradient


@triton.jit
def _write_spans(
    source: Value,
    target: Value,
    head: Value,
    body: Value,
    row: Value,
    softcap: Value,
    pair: Value,
    part: Value,
    PARTS: tl.constexpr,
    S: tl.constexpr,
    ZERO: tl.constexpr,
) -> None:
    """Columns `head` to `head + body`, from the end, which a single pass has read most recently."""
    at = tl.arange(0, S.block)
    for step in range((S.count + PARTS - 1) // PARTS):
        start = (S.count - PARTS + part - step * PARTS) * S.block
        gradient = tl.zeros(at.shape, tl.float32)
        if not ZERO:
            gradient = _gradient(source, start + at, at < body - start, False, row, softcap, pair, S)
            if S.limit < S.width:  # noqa: SIM102 (only the outer test is known at compile time)
                if head + start + S.block > S.limit:
                    gradient = tl.where(at < S.limit - head - start, gradient, 0.0)
        tl.store(target + start + at, gradient, at < body - start, eviction_policy="evict_first")


@triton.jit
def write_row(
    source: Value,
    target: Value,
    row: Value,
    softcap: Value,
    pair: Value,
    part: Value,
    PARTS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One of a row's `PARTS`, which is 1 or `S.count`. The target may be the source.

    `row` is (action, top, log2_total, `row_factors`, inverse temperature). `pair` is an exact KL's `Reference`.
    """
    size: tl.constexpr = target.dtype.element_ty.primitive_bitwidth // 8
    head, body = 0, S.width
    if S.peel:  # to a 16-byte boundary, which keeps wide accesses at any vocabulary size
        head = tl.minimum(((-target.to(tl.int64)) & 15).to(tl.int32) // size, S.width)
        body = (S.width - head) // 8 * 8
    body_source, body_target = aligned(source + head, 16 if S.in_phase else size), aligned(target + head, 16)
    action, factors = row[0], row[3]
    live = (factors[1] != 0) | (factors[2] != 0)
    body_pair = pair
    if S.pairing is not None:
        ref_size: tl.constexpr = pair.row.dtype.element_ty.primitive_bitwidth // 8
        ref_body = aligned(pair.row + head, 16 if S.pairing.in_phase else ref_size)
        body_pair = Reference(ref_body, pair.pull, pair.softcap, pair.scale)
        live |= pair.pull.factor != 0
    if live:
        # The action's column is rewritten afterwards, which spares every other column a comparison.
        owned = (action >= head) & (action < head + body) & ((action - head) // S.block % PARTS == part)
        at_action = 0.0
        if owned:
            at_action = _gradient(source, action, owned, True, row, softcap, pair, S)
            tl.debug_barrier()
        _write_spans(body_source, body_target, head, body, row, softcap, body_pair, part, PARTS, S, False)
        if owned:
            tl.debug_barrier()
            tl.store(target + action, at_action)
    else:
        _write_spans(body_source, body_target, head, body, row, softcap, None, part, PARTS, S, True)
    if S.peel and part == 0:
        edge = tl.arange(0, 16)
        edge = tl.where(edge < head, edge, edge + body)
        kept = edge < tl.where(live, S.limit, 0)
        gradient = _gradient(source, edge, kept, edge == action, row, softcap, pair, S)
        tl.store(target + edge, tl.where(kept, gradient, 0.0), edge < S.width)


@triton.jit
def narrowed(column: Value, S: tl.constexpr) -> Value:
    return tl.where((column >= 0) & (column < S.limit), column, -1).to(tl.int32)


@kernel(writes=["target"], strided=["source", "target", "ref_logits"])
def row_gradient_kernel(
    source: Value,
    source_b: tl.int64,
    source_t: tl.int64,
    target: Value,
    target_b: tl.int64,
    target_t: tl.int64,
    rows: tl.int32,
    length: tl.int32,
    offset: tl.int32,
    first_column: tl.int32,
    actions: Value,
    stats: Value,
    slopes: Value,
    inverse_temperatures: Value,
    softcap: Value,
    ref_logits: Value,
    ref_b: tl.int64,
    ref_t: tl.int64,
    ref_softcap: Value,
    ref_scale: Value,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    UNLESS_UNIT: tl.constexpr,
) -> None:
    """Without a `pairing`, it reads nothing of the reference."""
    if UNLESS_UNIT:  # noqa: SIM102 (only the outer test is known at compile time)
        if tl.load(slopes.upstream) == 1.0:
            return
    index, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    b, t = (index // rows).to(tl.int64), (index % rows).to(tl.int64)
    token, scored = b * length + t - offset, (t >= offset) & (t < offset + length)
    inverse_temperature = load_each(inverse_temperatures, token, scored)
    row = (
        narrowed(tl.load(actions + token, scored, 0) - first_column, S),
        tl.load(stats.top + token, scored, 0.0),
        tl.load(stats.log2_total + token, scored, 0.0),
        load_row_factors(stats, slopes, token, scored, inverse_temperature),
        inverse_temperature,
    )
    source, target = source + b * source_b + t * source_t, target + b * target_b + t * target_t
    if S.pairing is None:
        write_row(source, target, row, softcap, None, part, PARTS, S)
    else:
        pull = load_kl_pull(stats, slopes, token, scored, inverse_temperature)
        pair = Reference(ref_logits + b * ref_b + t * ref_t, pull, ref_softcap, ref_scale)
        write_row(source, target, row, softcap, pair, part, PARTS, S)


@functools.cache
def _launcher(
    width: int, limit: int, peel: bool, in_phase: bool, capped: bool, unless_unit: bool, pairing: Pairing | None
) -> tuple[Launcher, int]:
    """Also gives the number of programs for each row."""
    alone = BLOCK, None if capped else REGISTERS  # a soft cap's arithmetic would spill
    block, registers = alone if pairing is None else (PAIR_BLOCK, PAIR_REGISTERS)
    spans = dataclasses.replace(spans_for(width, limit, block, peel, in_phase), pairing=pairing)
    parts = 1 if unless_unit else spans.count  # few programs, if they usually all return at once
    threads = min(THREADS, spans.block // 4)
    return row_gradient_kernel.configured(threads, registers, S=spans, PARTS=parts, UNLESS_UNIT=unless_unit), parts


def _pairing(ref_logits: Tensor, target: Tensor, forward: bool) -> Pairing:
    _, in_phase = phases(ref_logits, target)
    if ref_logits.itemsize != target.itemsize:  # the two then drift apart along a row's start
        in_phase = not phases(target, target)[0] and row_alignment(ref_logits, target.shape[2]) == 16
    return Pairing(forward, in_phase)


def row_gradient(
    logits: Tensor,
    done: Backward[Tensor],
    softmax: Softmax,
    first_column: Tensor | int = 0,
    overwrite: bool = False,
    ref_logits: Tensor | None = None,
    unit_gradient: Tensor | None = None,
) -> Tensor:
    """Given a single pass's `unit_gradient`, rewrites it unless the device finds an upstream gradient of 1."""
    source, start, (sequences, rows, width) = unit_stride(logits), int(first_column), logits.shape
    target = unit_gradient if unit_gradient is not None else source if overwrite else source.new_empty(logits.shape)
    other = source if ref_logits is None else unit_stride(ref_logits)
    forward, *tail = softmax.reference or NO_REFERENCE
    pairing = None if ref_logits is None else _pairing(other, target, forward)
    choices = softmax.softcap is not None, unit_gradient is not None, pairing
    launcher, parts = _launcher(width, softmax.vocab_size - start, *phases(source, target), *choices)
    batch, stats, slopes = done
    window = rows, stats.logps.shape[1], softmax.offset, start
    known = batch.actions, stats, slopes, batch.inverse_temperature, softmax.softcap, *strided(other), *tail
    launcher.launch(sequences * rows * parts, source, *strided(source), *strided(target), *window, *known)
    return target
