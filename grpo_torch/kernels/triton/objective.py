"""The objective: each sequence's terms, slopes and totals, then the batch's sum.

Token t of a sequence always goes to lane t mod BLOCK, so a total's bits depend on that sequence alone.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.objective import Coefficients, Plan, Summary, Totals, Variant
from grpo_jax.semantics.records import Batch, RowStats, Slopes
from grpo_torch.kernels.triton.arguments import are_per_token, for_objective
from grpo_torch.kernels.triton.device import load_active, load_coefficients, load_custom, load_either, load_scalar
from grpo_torch.kernels.triton.formulas import CUSTOM, XP, formulas, terms
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

BLOCK = tl.constexpr(1024)


@triton.jit
def _log_ratios(logps: Value, batch: Value, token: Value, active: Value) -> Value:
    logp = tl.load(logps + token, active, 0.0)
    old_logp = None if batch.old_logps is None else tl.load(batch.old_logps + token, active, 0.0)
    return logp, terms.log_ratio_of(XP, logp, old_logp)


@triton.jit
def _is_valid(actions: Value, token: Value, active: Value, vocab_size: Value) -> Value:
    action = tl.load(actions + token, active, 0)
    return (action >= 0) & (action < vocab_size)


@triton.jit
def _length_and_mean_log_ratio(logps: Value, batch: Value, start: Value, end: Value) -> Value:
    lengths, log_ratios = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    while start < end:
        token = start + tl.arange(0, BLOCK)
        active = load_active(batch.mask, token, token < end)
        lengths += active.to(tl.int32)
        log_ratios += _log_ratios(logps, batch, token, active)[1]
        start += BLOCK
    length = tl.maximum(tl.sum(lengths, 0), 1).to(tl.float32)
    return length, tl.div_rn(tl.sum(log_ratios, 0), length)


@triton.jit
def _walk(
    inputs: Value,
    exact_kl: Value,
    batch: Value,
    c: Value,
    slopes: Value,
    sequence: Value,
    shared_slope: Value,
    SURROGATE: tl.constexpr,
    ESTIMATOR: tl.constexpr,
    VARIANT: tl.constexpr,
) -> Value:
    """Stores a sequence's slopes. Returns its `Totals`, and its summed slope in the log-ratio."""
    logps, entropy, vocab_size, advantages_per_token, weights_per_token = inputs
    index, start, end, length, mean_log_ratio = sequence
    zeros, none = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    policies, kls, entropies, drifts, ratio_slopes = zeros, zeros, zeros, zeros, zeros
    actives, lows, highs, invalids = none, none, none, none
    while start < end:
        token = start + tl.arange(0, BLOCK)
        active = load_active(batch.mask, token, token < end)
        logp, own_log_ratio = _log_ratios(logps, batch, token, active)
        valid = None if batch.actions is None else _is_valid(batch.actions, token, active, vocab_size)
        policy, kl, by_ratio, by_logp, low, high = terms.token_terms(
            XP,
            SURROGATE,
            ESTIMATOR,
            VARIANT,
            c,
            logp,
            own_log_ratio if VARIANT.ratio_level == "token" else zeros + mean_log_ratio,
            None if batch.ref_logps is None else tl.load(batch.ref_logps + token, active, 0.0),
            load_either(batch.advantages, advantages_per_token, index, token, active),
            load_either(batch.weights, weights_per_token, index, token, active),
            load_custom(batch, token, active) if VARIANT.surrogate == CUSTOM else None,
            valid,
        )
        slope = (shared_slope if VARIANT.ratio_level == "sequence" else by_ratio) + by_logp
        final = terms.token_slopes(XP, c, logp, slope, length if VARIANT.sequence_mean else None)
        tl.store(slopes[0] + token, tl.where(active, final[0], 0.0), token < end)
        tl.store(slopes[1] + token, tl.where(active, final[1], 0.0), token < end)
        if exact_kl is not None:
            kl = tl.load(exact_kl + token, active, 0.0)
            kl, by_kl = terms.exact_kl_terms(XP, c, kl, length if VARIANT.sequence_mean else None)
            tl.store(slopes[2] + token, tl.where(active, by_kl, 0.0), token < end)
        policies += tl.where(active, policy, 0.0)
        kls += tl.where(active, kl, 0.0)
        entropies += tl.load(entropy + token, active, 0.0)
        drifts -= own_log_ratio
        ratio_slopes += tl.where(active, by_ratio, 0.0)
        actives += active.to(tl.int32)
        lows += (active & low).to(tl.int32)
        highs += (active & high).to(tl.int32)
        if valid is not None:
            invalids += 1 - valid.to(tl.int32)
        start += BLOCK
    return (policies, kls, entropies, drifts), (actives, lows, highs, invalids), tl.sum(ratio_slopes, 0)


@kernel(writes=["slopes", "totals"])
def sequence_terms_kernel(
    logps: Value,
    entropy: Value,
    exact_kl: Value,
    batch: Value,
    advantages_per_token: tl.int32,
    weights_per_token: tl.int32,
    coefficients: Value,
    slopes: Value,
    totals: Value,
    padded_length: tl.int64,
    vocab_size: tl.int32,
    SURROGATE: tl.constexpr,
    ESTIMATOR: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    start, end = index * padded_length, (index + 1) * padded_length
    if batch.cu_seqlens is not None:
        start, end = tl.load(batch.cu_seqlens + index), tl.load(batch.cu_seqlens + index + 1)
        # No sequence owns the rows after the last, so all programs clear them together.
        spare = tl.load(batch.cu_seqlens + tl.num_programs(0)) + index * BLOCK
        while spare < padded_length:
            for field in tl.static_range(2 if exact_kl is None else 3):
                tl.store(slopes[field] + spare + tl.arange(0, BLOCK), 0.0, spare + tl.arange(0, BLOCK) < padded_length)
            spare += tl.num_programs(0) * BLOCK
    length, mean_log_ratio, shared_slope = 1.0, 0.0, 0.0
    if VARIANT.sequence_mean or VARIANT.ratio_level != "token":
        length, mean_log_ratio = _length_and_mean_log_ratio(logps, batch, start, end)
    inputs = (logps, entropy, vocab_size, advantages_per_token, weights_per_token)
    sequence, c = (index, start, end, length, mean_log_ratio), load_coefficients(coefficients)
    if VARIANT.ratio_level == "sequence":  # the ratio's slope reaches every token through the mean
        shared_slope = (
            _walk(inputs, exact_kl, batch, c, slopes, sequence, 0.0, SURROGATE, ESTIMATOR, VARIANT)[2] / length
        )
    sums, counts, _ = _walk(inputs, exact_kl, batch, c, slopes, sequence, shared_slope, SURROGATE, ESTIMATOR, VARIANT)
    for field in tl.static_range(4):
        tl.store(totals.sums + field * tl.num_programs(0) + index, tl.sum(sums[field], 0))
        tl.store(totals.counts + field * tl.num_programs(0) + index, tl.sum(counts[field], 0))


@triton.jit
def _field(values: Value, FIELD: tl.constexpr) -> Value:
    return tl.sum(tl.where(tl.arange(0, 4) == FIELD, values, 0), 0)


@kernel(writes=["out"])
def summarize_kernel(
    totals: Value, sequences: tl.int32, coefficients: Value, out: Value, SEQUENCE_MEAN: tl.constexpr
) -> None:
    field, lane = tl.arange(0, 4), tl.arange(0, BLOCK)
    sums, counts = tl.zeros((4, BLOCK), tl.float32), tl.zeros((4, BLOCK), tl.int32)
    live = tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < sequences:
        inside, at = start + lane < sequences, field[:, None] * sequences + (start + lane)[None, :]
        values = tl.load(totals.sums + at, inside[None, :], 0.0)
        lengths = tl.load(totals.counts + start + lane, inside, 0)
        if SEQUENCE_MEAN:
            values = tl.div_rn(values, tl.where(field[:, None] < 3, tl.maximum(lengths, 1)[None, :], 1).to(tl.float32))
        sums += values
        counts += tl.load(totals.counts + at, inside[None, :], 0)
        live += (lengths > 0).to(tl.int32)
        start += BLOCK
    sum_of, count_of = tl.sum(sums, 1), tl.sum(counts, 1)
    active = _field(count_of, 0)
    tokens = tl.maximum(active, 1).to(tl.float32)
    denominator = tl.maximum(tl.sum(live, 0), 1).to(tl.float32) if SEQUENCE_MEAN else tokens
    if coefficients.denominator is not None:
        denominator = tl.where(active > 0, load_scalar(coefficients.denominator), 1.0)
    means = tl.div_rn(sum_of, tl.where(field < 3, denominator, tokens))
    c = load_coefficients(coefficients)
    loss, metrics, invalid_actions, used_denominator = out
    tl.store(loss, terms.total_loss(XP, c, _field(means, 0), _field(means, 1), _field(means, 2)))
    tl.store(metrics + field, means)
    tl.store(metrics + 4, tl.div_rn(_field(count_of, 1).to(tl.float32), tokens))
    tl.store(metrics + 5, tl.div_rn(_field(count_of, 2).to(tl.float32), tokens))
    tl.store(invalid_actions, _field(count_of, 3))
    tl.store(used_denominator, denominator)


@functools.cache
def _terms_launcher(variant: Variant) -> Launcher:
    return sequence_terms_kernel.configured(threads=512, registers=None, **formulas(variant))


@functools.cache
def _summary_launcher(sequence_mean: bool) -> Launcher:
    return summarize_kernel.configured(threads=256, SEQUENCE_MEAN=sequence_mean)


def sequence_terms(
    stats: RowStats[Tensor], batch: Batch[Tensor], c: Coefficients[Tensor | float], plan: Plan
) -> tuple[Totals[Tensor], Slopes[Tensor]]:
    logps, (rows, length) = stats.logps.contiguous(), stats.logps.shape
    sequences = rows if batch.cu_seqlens is None else batch.cu_seqlens.shape[0] - 1
    kl, by_kl = (None, None) if stats.divergence is None else (stats.divergence.kl, torch.empty_like(logps))
    slopes, sums = (torch.empty_like(logps), torch.empty_like(logps), by_kl), logps.new_empty((4, sequences))
    totals = Totals(sums, torch.empty_like(sums, dtype=torch.int32))
    objective = for_objective(batch), *are_per_token(batch.advantages, batch.weights), c
    _terms_launcher(plan.variant).launch(
        sequences, logps, logps, stats.entropy, kl, *objective, slopes, totals, length, plan.softmax.vocab_size
    )
    return totals, Slopes(slopes[0], slopes[1], kl=by_kl)


def summarize(totals: Totals[Tensor], c: Coefficients[Tensor | float], plan: Plan) -> Summary[Tensor]:
    loss = totals.sums.new_empty(())
    out = (loss, loss.new_empty(6), torch.empty_like(loss, dtype=torch.int32), torch.empty_like(loss))
    _summary_launcher(plan.variant.sequence_mean).launch(1, loss, totals, totals.sums.shape[1], c, out)
    return Summary(*out, totals)
