"""The gradient of the logits: one read and one write. A row whose gradient is zero is only written."""

import dataclasses
import functools

import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import SavedStats, Slopes, Softmax
from grpo_torch.kernels.triton.device import XP, aligned, row_alignment, sm, unit_stride
from grpo_torch.kernels.triton.launch import Value, dense, kernel

BLOCK = 4096
THREADS = 256


@dataclasses.dataclass(frozen=True)
class Spans:
    """How a row is written: `block` columns at a time, with padding from column `limit` on."""

    width: int
    limit: int
    block: int
    peel: bool  # target rows may start off a 16-byte boundary
    in_phase: bool  # each source row is as far from one as its target row

    @property
    def count(self) -> int:
        return -(-self.width // self.block)


_spans = functools.cache(Spans)


def spans_for(source: Tensor, target: Tensor, limit: int, block: int) -> Spans:
    width, size = source.shape[2], source.element_size()
    drifts = [(source.stride(axis) - target.stride(axis)) * size for axis in (0, 1) if source.shape[axis] > 1]
    in_phase = all(drift % 16 == 0 for drift in (source.data_ptr() - target.data_ptr(), *drifts))
    block = min(block, max(1 << (width - 1).bit_length(), 128))
    return _spans(width, max(min(limit, width), 0), block, row_alignment(target, width) < 16, in_phase)


@triton.jit
def _gradient(x: Value, is_action: Value, row: Value, softcap: Value) -> Value:
    _, top, log2_total, factors, inverse_temperature = row
    return sm.logit_gradient(XP, x.to(tl.float32), is_action, top, log2_total, factors, inverse_temperature, softcap)


@triton.jit
def _write_spans(
    source: Value,
    target: Value,
    head: Value,
    body: Value,
    row: Value,
    softcap: Value,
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
            x = tl.load(source + start + at, at < body - start, eviction_policy="evict_first")
            gradient = _gradient(x, False, row, softcap)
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
    part: Value,
    PARTS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One of a row's `PARTS`, which is 1 or `S.count`. The target may be the source.

    `row` is (action, top, log2_total, `row_factors`, inverse temperature).
    """
    size: tl.constexpr = target.dtype.element_ty.primitive_bitwidth // 8
    head, body = 0, S.width
    if S.peel:  # to a 16-byte boundary, which keeps wide accesses at any vocabulary size
        head = tl.minimum(((-target.to(tl.int64)) & 15).to(tl.int32) // size, S.width)
        body = (S.width - head) // 8 * 8
    body_source, body_target = aligned(source + head, 16 if S.in_phase else size), aligned(target + head, 16)
    action, factors = row[0], row[3]
    live = (factors[0] != 0) | (factors[2] != 0)
    if live:
        # The action's column is rewritten afterwards, which spares every other column a comparison.
        owned = (action >= head) & (action < head + body) & ((action - head) // S.block % PARTS == part)
        picked = tl.load(source + action, owned)
        if owned:
            tl.debug_barrier()
        _write_spans(body_source, body_target, head, body, row, softcap, part, PARTS, S, False)
        if owned:
            tl.debug_barrier()
            tl.store(target + action, _gradient(picked, True, row, softcap))
    else:
        _write_spans(body_source, body_target, head, body, row, softcap, part, PARTS, S, True)
    if S.peel and part == 0:
        edge = tl.arange(0, 16)
        edge = tl.where(edge < head, edge, edge + body)
        kept = edge < tl.where(live, S.limit, 0)
        gradient = _gradient(tl.load(source + edge, kept), edge == action, row, softcap)
        tl.store(target + edge, tl.where(kept, gradient, 0.0), edge < S.width)


@triton.jit
def narrowed(column: Value, S: tl.constexpr) -> Value:
    return tl.where((column >= 0) & (column < S.limit), column, -1).to(tl.int32)


@kernel("source", "target")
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
    inverse_temperature: Value,
    softcap: Value,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    UNLESS_UNIT: tl.constexpr,
) -> None:
    if UNLESS_UNIT:  # noqa: SIM102 (only the outer test is known at compile time)
        if tl.load(slopes.upstream) == 1.0:
            return
    index, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    b, t = (index // rows).to(tl.int64), (index % rows).to(tl.int64)
    token, scored = b * length + t - offset, (t >= offset) & (t < offset + length)
    scale, by_entropy, entropy = 1.0, 0.0, 0.0
    if slopes.upstream is not None:
        scale = tl.load(slopes.upstream) / tl.load(slopes.denominator)
    if slopes.entropy is not None:
        by_entropy, entropy = (
            tl.load(slopes.entropy + token, scored, 0.0),
            tl.load(stats.entropy + token, scored, 0.0),
        )
    by_logp = tl.load(slopes.logp + token, scored, 0.0)
    row = (
        narrowed(tl.load(actions + token, scored, 0) - first_column, S),
        tl.load(stats.top + token, scored, 0.0),
        tl.load(stats.log2_total + token, scored, 0.0),
        sm.row_factors(XP, by_logp, by_entropy, entropy, scale, inverse_temperature),
        inverse_temperature,
    )
    write_row(
        source + b * source_b + t * source_t,
        target + b * target_b + t * target_t,
        row,
        softcap,
        part,
        PARTS,
        S,
    )


def row_gradient(
    logits: Tensor,
    actions: Tensor,
    stats: SavedStats[Tensor],
    slopes: Slopes[Tensor],
    softmax: Softmax,
    first_column: Tensor | int = 0,
    overwrite: bool = False,
    unit_gradient: Tensor | None = None,
) -> Tensor:
    """Given a single pass's `unit_gradient`, rewrites it unless the device finds an upstream gradient of 1."""
    source = unit_stride(logits)
    target = unit_gradient if unit_gradient is not None else source if overwrite else source.new_empty(source.shape)
    spans = spans_for(source, target, softmax.vocab_size - int(first_column), BLOCK)
    parts = spans.count if unit_gradient is None else 1  # few programs, as they usually all return at once
    row_gradient_kernel.launch(
        source.shape[0] * source.shape[1] * parts,
        source,
        source,
        source.stride(0),
        source.stride(1),
        target,
        target.stride(0),
        target.stride(1),
        source.shape[1],
        actions.shape[1],
        softmax.offset,
        int(first_column),
        dense(actions),
        stats,
        Slopes._make(map(dense, slopes)),
        1 / softmax.temperature,
        softmax.softcap,
        S=spans,
        PARTS=parts,
        UNLESS_UNIT=unit_gradient is not None,
        threads=min(THREADS, spans.block // 4),
    )
    return target
