"""The slopes of tokens that need nothing from each other, in one launch between a head's matmuls."""

import functools

import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.kernels.head import Chunk
from grpo_jax.semantics.objective import SinglePass, Variant
from grpo_jax.semantics.records import Batch, Slopes
from grpo_torch.kernels.triton.arguments import are_per_token, for_objective
from grpo_torch.kernels.triton.device import load_coefficients, load_custom, load_either, load_scalar
from grpo_torch.kernels.triton.formulas import CUSTOM, XP, formulas, terms
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

BLOCK = tl.constexpr(128)


@kernel(writes=["slopes"], strided=["index"])
def early_slopes_kernel(
    index: Value,
    rows: tl.int32,
    logps: Value,
    tokens: tl.int64,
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
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(index + row, row < rows, tokens)
    sequence, active = token // length, token < tokens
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
        load_custom(batch, row, active) if VARIANT.surrogate == CUSTOM else None,
        (action >= 0) & (action < vocab_size),
    )
    for field in tl.static_range(2):
        slope = tl.where(active, found[field] / load_scalar(coefficients.denominator), 0.0)
        tl.store(slopes[field] + row, slope, row < rows)


@functools.cache
def _launcher(variant: Variant) -> Launcher:
    return early_slopes_kernel.configured(threads=BLOCK.value, **formulas(variant))


def chunk_slopes(
    chunk: Chunk[Tensor], logps: Tensor, batch: Batch[Tensor], early: SinglePass[Tensor]
) -> Slopes[Tensor]:
    rows, (c, plan) = chunk.indices.shape[0], early
    slopes, tokens = (logps.new_empty((1, rows)), logps.new_empty((1, rows))), (logps, logps.numel(), logps.shape[1])
    objective = for_objective(batch), *are_per_token(batch.advantages, batch.weights, batch.lengths), c
    _launcher(plan.variant).launch(
        -(-rows // BLOCK.value), logps, chunk.indices, rows, *tokens, *objective, slopes, plan.softmax.vocab_size
    )
    return Slopes(*slopes)
