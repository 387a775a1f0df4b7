"""The work on each row before and after the fused matmul, which is small enough to leave to XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.fused_matmul import PerToken, tiles_and_matrix
from grpo_jax.kernels.rounding import with_pinned_rounding
from grpo_jax.semantics.formulas import fused
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.kernels.vocabulary import inverse_temperatures
from grpo_jax.semantics.records import Batch, Held, Hold, Inputs, RowStats, Softmax, present


def _exact_sum(x: Array) -> Array:
    """Of tiles along axis 1, in two runs of integer digits, so that the order changes no bit."""
    bound = x.shape[1] * fused.TILE_COLUMNS
    high_scale, low_scale = 2.0 ** (31 - bound.bit_length()), 2.0 ** (31 - x.shape[1].bit_length())
    high = jnp.trunc(x * high_scale)
    digits = [xp.int32(run).sum(1, dtype=jnp.int32) for run in (high, (x * high_scale - high) * low_scale)]
    return (xp.float32(digits[0]) + xp.float32(digits[1]) * (1 / low_scale)) * (1 / high_scale)


@dataclasses.dataclass(frozen=True)
class PallasFusedMatmul:
    interpreted: bool

    def guess(self, head: Inputs[Array], actions: Array, softmax: Softmax) -> Array:
        at = jnp.clip(actions[0], 0, softmax.vocab_size - 1)
        logits = (xp.float32(head.scores) * xp.float32(present(head.weight)[at])).sum(-1)
        guesses = fused.guess_from(xp, logits if head.bias is None else logits + head.bias[at], softmax.softcap)
        return jnp.where(at == actions[0], guesses, sm.EXCLUDED)

    def multiply(
        self,
        head: Inputs[Array],
        batch: Batch[Array],
        guesses: Array | None,
        softmax: Softmax,
        float32_logits: bool,
        hold: Hold,
    ) -> tuple[Array, Array | None]:
        programs = 2 if self.interpreted else getattr(jax.local_devices()[0], "core_count", 2)
        rows = PerToken(present(batch.actions)[0], inverse_temperatures(xp, batch)[0], guesses)
        tiles, matrix = tiles_and_matrix(head, rows, softmax, float32_logits, hold, programs, self.interpreted)
        return tiles[:, :, None], matrix

    @with_pinned_rounding
    def combine(self, tiles: Array, batch: Batch[Array], softmax: Softmax, runs: int) -> Array:
        """With XLA's own reductions, which are much faster over hundreds of tiles than a sum in a fixed order."""
        tops, totals, picked, *rest = jnp.moveaxis(tiles.reshape(runs or 1, -1, *tiles.shape[1:]), 2, 0)
        # An integer cannot carry a NaN, so it crosses the tiles as an infinite top.
        top = jnp.where(totals == totals, tops, jnp.inf).max(1)
        weighteds = rest[0] if softmax.entropy else jnp.zeros_like(totals)
        totals, weighteds = sm.rebased(xp, tops, totals, weighteds, top[:, None], inverse_temperatures(xp, batch))
        fields = [top, jnp.where(top == jnp.inf, jnp.nan, _exact_sum(totals)), picked.sum(1)]
        return jnp.stack([*fields, _exact_sum(weighteds)] if softmax.entropy else fields, 1)

    def finish(
        self,
        matrix: Array,
        tiles: Array,
        batch: Batch[Array],
        guesses: Array,
        stats: RowStats[Array],
        picked: Array | None,
        softmax: Softmax,
    ) -> Held[Array]:
        """XLA updates `matrix` in place."""
        actions, inverse_temperature, width = (
            present(batch.actions)[0],
            inverse_temperatures(xp, batch)[0],
            matrix.shape[1],
        )
        row = RowStats(*(x[0] for x in stats))
        base, norms, at_action = fused.finish_row(xp, picked, row, guesses, inverse_temperature, softmax.softcap)

        def rescale(_: Array, stored: Array) -> Array:
            tile_tops = tiles[:, 0, 0].T[:, jnp.arange(width) // fused.TILE_COLUMNS]
            by_row = guesses[:, None], base[:, None], inverse_temperature[:, None]
            return fused.rescaled(xp, xp.float32(stored), tile_tops, *by_row).astype(stored.dtype)

        matrix = lax.fori_loop(0, xp.int32((base != guesses).any()), rescale, matrix)  # a cond would copy it
        rounded = lax.reduce_precision(
            at_action, exponent_bits=8, mantissa_bits=7
        )  # XLA may drop a cast and its undoing
        columns = jnp.where((actions >= 0) & (actions < softmax.vocab_size), actions, width)
        matrix = matrix.at[jnp.arange(len(actions)), columns].set(
            rounded.astype(matrix.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
        )
        return Held(matrix, fused.exact_at_action(xp, norms, at_action, rounded))
