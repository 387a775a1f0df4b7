"""Statistics, slope and gradient of a row in one program, whose second read of the row comes from L2."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.objective import Coefficients, Plan, Variant
from grpo_jax.semantics.records import Batch, RowStats, present
from grpo_torch.kernels.triton.arguments import are_per_token, multiprocessors, row_alignment, strided, unit_stride
from grpo_torch.kernels.triton.device import (
    aligned,
    load_active,
    load_coefficients,
    load_each,
    load_either,
    load_scalar,
)
from grpo_torch.kernels.triton.formulas import XP, formulas, sm, terms
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel
from grpo_torch.kernels.triton.row_gradient import narrowed, phases, spans_for, write_row
from grpo_torch.kernels.triton.row_stats import empty_stats
from grpo_torch.kernels.triton.scan import geometry, score_row, store_stats


@triton.jit
def _locate(index: Value, all_rows: Value, rows: Value, length: Value, offset: Value) -> Value:
    """A row's sequence and position, the token that it scores, and whether there is one."""
    b, t = index // rows, index % rows
    return b, t, b * length + t - offset, (index < all_rows) & (t >= offset) & (t < offset + length)


@kernel(writes=["target", "stats"], strided=["source", "target"])
def single_pass_kernel(
    source: Value,
    source_b: tl.int64,
    source_t: tl.int64,
    target: Value,
    target_b: tl.int64,
    target_t: tl.int64,
    all_rows: tl.int32,
    rows: tl.int32,
    length: tl.int32,
    offset: tl.int32,
    batch: Value,
    advantages_per_token: tl.int32,
    weights_per_token: tl.int32,
    lengths_per_token: tl.int32,
    coefficients: Value,
    stats: Value,
    softcap: Value,
    entropy: tl.int32,
    G: tl.constexpr,
    S: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SURROGATE: tl.constexpr,
    ESTIMATOR: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    c, scale = load_coefficients(coefficients), 1.0 / load_scalar(coefficients.denominator)
    index = tl.program_id(0)
    _, _, token, scored = _locate(index, all_rows, rows, length, offset)
    active = load_active(batch.mask, token, scored)
    while index < all_rows:
        b, t, token, scored = _locate(index, all_rows, rows, length, offset)
        source_row = aligned(source + b.to(tl.int64) * source_b + t.to(tl.int64) * source_t, ALIGNMENT)
        # Small loads go out early, the next row's flag among them, so that nothing waits for one.
        index += tl.num_programs(0)
        _, _, next_token, next_scored = _locate(index, all_rows, rows, length, offset)
        next_active = load_active(batch.mask, next_token, next_scored)
        action = tl.load(batch.actions + token, scored, 0)
        inverse_temperature = load_each(batch.inverse_temperature, token, scored)
        old_logp = None if batch.old_logps is None else tl.load(batch.old_logps + token, scored, 0.0)
        ref_logp = None if batch.ref_logps is None else tl.load(batch.ref_logps + token, scored, 0.0)
        advantage = load_either(batch.advantages, advantages_per_token, b, token, scored)
        weight = load_either(batch.weights, weights_per_token, b, token, scored)
        tokens = load_either(batch.lengths, lengths_per_token, b, token, scored) if VARIANT.sequence_mean else None

        logp, row_entropy, top, log2_total, at_action, base, tilt = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        if active:
            logp, row_entropy, top, log2_total = score_row(
                source_row, action, inverse_temperature, softcap, entropy, G, "evict_last"
            )
            valid = narrowed(action, S) >= 0
            by_logp, by_entropy = terms.early_token_slopes(
                XP, SURROGATE, ESTIMATOR, VARIANT, c, logp, old_logp, ref_logp, advantage, weight, tokens, None, valid
            )
            at_action, base, tilt = sm.row_factors(
                XP, by_logp, by_entropy, logp, row_entropy, scale, inverse_temperature
            )
        store_stats(stats, token, (logp, row_entropy, top, log2_total), scored)
        tl.debug_barrier()  # the target may be the source: no thread writes until all have read
        row = (narrowed(action, S), top, log2_total, (at_action, base, tilt), inverse_temperature)
        target_row = target + b.to(tl.int64) * target_b + t.to(tl.int64) * target_t
        write_row(source_row, target_row, row, softcap, None, 0, 1, S)
        active = next_active


@functools.cache
def _launcher(
    width: int, vocab_size: int, peel: bool, in_phase: bool, alignment: int, variant: Variant
) -> tuple[Launcher, bool]:
    """Also says whether one program fills a multiprocessor."""
    shape = geometry(width, vocab_size)
    launcher = single_pass_kernel.configured(
        threads=shape.slots,
        registers=64 if shape.vector == 8 else 128,  # keeps several programs resident
        G=shape,
        S=spans_for(width, vocab_size, shape.span, peel, in_phase),
        ALIGNMENT=alignment,
        **formulas(variant),
    )
    return launcher, shape.slots == 1024


def single_pass(
    logits: Tensor, batch: Batch[Tensor], c: Coefficients[Tensor | float], plan: Plan, overwrite: bool = False
) -> tuple[RowStats[Tensor], Tensor]:
    source, softmax, actions = unit_stride(logits), plan.softmax, present(batch.actions)
    sequences, rows, width = shape = source.shape
    target, stats = source if overwrite else source.new_empty(shape), empty_stats(actions)
    launcher, fills_a_multiprocessor = _launcher(
        width, softmax.vocab_size, *phases(source, target), row_alignment(source, width), plan.variant
    )
    window = sequences * rows, rows, actions.shape[1], softmax.offset
    # Such a program stays for many rows: nothing else could hide its start and end.
    programs = min(sequences * rows, multiprocessors(source.device)) if fills_a_multiprocessor else sequences * rows
    objective = batch, *are_per_token(batch.advantages, batch.weights, batch.lengths), c
    scoring = stats, softmax.softcap, int(softmax.entropy)
    launcher.launch(programs, source, *strided(source), *strided(target), *window, *objective, *scoring)
    return stats, target
