"""The work on each row before and after the fused matmul, which is small enough to leave to XLA."""

import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.fused_matmul import PerToken
from grpo_jax.kernels.rounding import with_pinned_rounding
from grpo_jax.semantics import fused
from grpo_jax.semantics import softmax as sm
from grpo_jax.semantics.records import Held, Inputs, RowStats, Softmax, present


def guess(head: Inputs[Array], actions: Array, softmax: Softmax) -> Array:
    at = jnp.clip(actions, 0, softmax.vocab_size - 1)
    logits = (xp.float32(head.scores) * xp.float32(present(head.weight)[at])).sum(-1)
    return fused.guess_from(xp, logits if head.bias is None else logits + head.bias[at], softmax.softcap)


def _exact_sum(x: Array, bound: int) -> Array:
    """Along axis 0, in two runs of integer digits, so that the order changes no bit. The sum is at most `bound`."""
    high_scale, low_scale = 2.0 ** (31 - bound.bit_length()), 2.0 ** (31 - len(x).bit_length())
    high = jnp.trunc(x * high_scale)
    digits = [xp.int32(run).sum(0, dtype=jnp.int32) for run in (high, (x * high_scale - high) * low_scale)]
    return (xp.float32(digits[0]) + xp.float32(digits[1]) * (1 / low_scale)) * (1 / high_scale)


@with_pinned_rounding
def as_one_tile(tiles: Array, inverse_temperature: Array, softmax: Softmax) -> Array:
    """Merges hundreds of tiles with XLA's own reductions, which are much faster than a sum in a fixed order."""
    tops, totals = tiles[:, 0], tiles[:, 1]
    # An integer cannot carry a NaN, so it crosses the tiles as an infinite top.
    top = jnp.where(totals == totals, tops, jnp.inf).max(0)
    weighteds = tiles[:, 3] if softmax.entropy else jnp.zeros_like(totals)
    totals, weighteds = sm.rebased(xp, tops, totals, weighteds, top, inverse_temperature)
    total = jnp.where(top == jnp.inf, jnp.nan, _exact_sum(totals, softmax.vocab_size))
    fields = [top, total, tiles[:, 2].sum(0)]
    return jnp.stack([*fields, _exact_sum(weighteds, softmax.vocab_size)] if softmax.entropy else fields)[None]


def finish(
    matrix: Array, tops: Array, picked: Array, rows: PerToken, stats: RowStats[Array], softmax: Softmax
) -> Held[Array]:
    """`tops` are the tiles'. XLA updates `matrix` in place."""
    actions, inverse_temperature, guesses, width = (
        rows.actions,
        rows.inverse_temperature,
        present(rows.guesses),
        matrix.shape[1],
    )
    base, norms, at_action = fused.finish_row(xp, picked, stats, guesses, inverse_temperature, softmax.softcap)

    def rescale(_: Array, stored: Array) -> Array:
        tile_tops = tops.T[:, jnp.arange(width) // fused.TILE_COLUMNS]
        by_row = guesses[:, None], base[:, None], inverse_temperature[:, None]
        return fused.rescaled(xp, xp.float32(stored), tile_tops, *by_row).astype(stored.dtype)

    matrix = lax.fori_loop(0, xp.int32((base != guesses).any()), rescale, matrix)  # a cond would copy it
    rounded = lax.reduce_precision(at_action, exponent_bits=8, mantissa_bits=7)  # XLA may drop a cast there and back
    columns = jnp.where((actions >= 0) & (actions < softmax.vocab_size), actions, width)
    matrix = matrix.at[jnp.arange(len(actions)), columns].set(
        rounded.astype(matrix.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
    )
    return Held(matrix, fused.exact_at_action(xp, norms, at_action, rounded))
