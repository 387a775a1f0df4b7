"""The slopes of tokens that need nothing from each other, in one launch between a head's matmuls."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import Batch, Coefficients, Plan, Slopes, Variant
from grpo_torch.kernels.triton.device import (
    XP,
    for_objective,
    formulas,
    is_per_token,
    load_active,
    load_coefficients,
    load_custom,
    load_either,
    load_scalar,
    terms,
)
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

BLOCK = tl.constexpr(128)


@kernel(writes=["slopes"])
def early_slopes_kernel(
    logps: Value,
    tokens: tl.int32,
    length: tl.int32,
    batch: Value,
    advantages_per_token: tl.int32,
    weights_per_token: tl.int32,
    lengths_per_token: tl.int32,
    coefficients: Value,
    slopes: Value,
    vocab_size: tl.int32,
    SURROGATE: tl.constexpr,
    ESTIMATOR: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sequence, active = token // length, load_active(batch.mask, token, token < tokens)
    action = tl.load(batch.actions + token, active, 0)
    found = terms.early_token_slopes(
        XP,
        SURROGATE,
        ESTIMATOR,
        VARIANT,
        load_coefficients(coefficients),
        tl.load(logps + token, active, 0.0),
        None if batch.old_logps is None else tl.load(batch.old_logps + token, active, 0.0),
        None if batch.ref_logps is None else tl.load(batch.ref_logps + token, active, 0.0),
        load_either(batch.advantages, advantages_per_token, sequence, token, active),
        load_either(batch.weights, weights_per_token, sequence, token, active),
        load_either(batch.lengths, lengths_per_token, sequence, token, active) if VARIANT.sequence_mean else None,
        None if batch.custom is None else load_custom(batch, token, active),
        (action >= 0) & (action < vocab_size),
    )
    for field in tl.static_range(2):
        slope = tl.where(active, found[field] / load_scalar(coefficients.denominator), 0.0)
        tl.store(slopes[field] + token, slope, token < tokens)


@functools.cache
def _launcher(variant: Variant) -> Launcher:
    return early_slopes_kernel.configured(threads=BLOCK.value, **formulas(variant))


def early_slopes(logps: Tensor, batch: Batch[Tensor], c: Coefficients[Tensor | float], plan: Plan) -> Slopes[Tensor]:
    slopes = torch.empty_like(logps), torch.empty_like(logps)
    _launcher(plan.variant).launch(
        -(-logps.numel() // BLOCK.value),
        logps,
        logps,
        logps.numel(),
        logps.shape[1],
        for_objective(batch),
        *map(is_per_token, (batch.advantages, batch.weights, batch.lengths)),
        c,
        slopes,
        plan.softmax.vocab_size,
    )
    return Slopes(*slopes)
