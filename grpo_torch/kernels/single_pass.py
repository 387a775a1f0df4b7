"""Statistics, slope and gradient of a row in one program, whose second read of the row comes from L2."""

import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import Batch, Coefficients, Plan, RowStats
from grpo_torch.kernels.device import (
    XP,
    Value,
    aligned,
    batch_argument,
    coefficients_argument,
    formulas,
    launch,
    load_active,
    load_coefficients,
    load_either,
    load_scalar,
    row_alignment,
    softmax,
    terms,
    unit_stride,
)
from grpo_torch.kernels.row_gradient import narrowed, spans_for, write_row
from grpo_torch.kernels.row_stats import empty_stats
from grpo_torch.kernels.scan import geometry, score_row, store_stats


@triton.jit(
    do_not_specialize=[
        *("source", "source_b", "source_t", "target", "target_b", "target_t"),
        *("rows", "length", "offset", "entropy"),
    ]
)
def single_pass_kernel(
    source: Value,
    source_b: tl.int64,
    source_t: tl.int64,
    target: Value,
    target_b: tl.int64,
    target_t: tl.int64,
    rows: tl.int32,
    length: tl.int32,
    offset: tl.int32,
    batch: Value,
    coefficients: Value,
    stats: Value,
    inverse_temperature: Value,
    softcap: Value,
    entropy: tl.int32,
    G: tl.constexpr,
    S: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SURROGATE: tl.constexpr,
    ESTIMATOR: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    b, t = (tl.program_id(0) // rows).to(tl.int64), (tl.program_id(0) % rows).to(tl.int64)
    token, scored = b * length + t - offset, (t >= offset) & (t < offset + length)
    source_row = aligned(source + b * source_b + t * source_t, ALIGNMENT)
    # Loaded ahead of the row, so that they have arrived when its statistics are ready.
    action = tl.load(batch.actions + token, scored, 0)
    old_logp = None if batch.old_logps is None else tl.load(batch.old_logps + token, scored, 0.0)
    ref_logp = None if batch.ref_logps is None else tl.load(batch.ref_logps + token, scored, 0.0)
    advantage, weight = (
        load_either(batch.advantages, b, token, scored),
        load_either(batch.weights, b, token, scored),
    )
    active_length = load_either(batch.lengths, b, token, scored) if VARIANT.sequence_mean else None
    c, scale = load_coefficients(coefficients), 1.0 / load_scalar(coefficients.denominator)

    logp, row_entropy, top, log2_total, hit, base, tilt = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    if load_active(batch.mask, token, scored):
        logp, row_entropy, top, log2_total = score_row(
            source_row, action, inverse_temperature, softcap, entropy, S.limit, G, "evict_last"
        )
        by_logp, by_entropy = terms.lone_token_slopes(
            XP, SURROGATE, ESTIMATOR, VARIANT, c, logp, old_logp, ref_logp, advantage, weight, active_length
        )
        hit, base, tilt = softmax.row_factors(
            XP, by_logp, by_entropy, row_entropy, scale, inverse_temperature
        )
    store_stats(stats, token, (logp, row_entropy, top, log2_total), scored)
    tl.debug_barrier()  # the target may be the source: no thread writes until all have read
    row = (narrowed(action, S), top, log2_total, (hit, base, tilt), inverse_temperature)
    write_row(source_row, target + b * target_b + t * target_t, row, softcap, 0, 1, S)


def single_pass(
    logits: Tensor, batch: Batch, c: Coefficients, plan: Plan, overwrite: bool = False
) -> tuple[RowStats, Tensor]:
    source, spec, shape = unit_stride(logits), plan.softmax, geometry(logits.shape[2])
    target, stats = source if overwrite else source.new_empty(source.shape), empty_stats(batch.actions)
    launch(
        single_pass_kernel,
        source.shape[0] * source.shape[1],
        source,
        source,
        source.stride(0),
        source.stride(1),
        target,
        target.stride(0),
        target.stride(1),
        source.shape[1],
        batch.actions.shape[1],
        spec.offset,
        batch_argument(batch),
        coefficients_argument(c),
        stats,
        1 / spec.temperature,
        spec.softcap,
        int(spec.entropy),
        G=shape,
        S=spans_for(source, target, spec.vocab_size, shape.span),
        ALIGNMENT=row_alignment(source, shape.width),
        **formulas(plan.variant),
        threads=shape.slots,
    )
    return stats, target
