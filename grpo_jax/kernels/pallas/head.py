"""The work on each row before and after the fused matmul, which is small enough to leave to XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.fused_matmul import Output, PerToken, launch
from grpo_jax.kernels.rounding import with_pinned_rounding
from grpo_jax.semantics.carried import Exponentials
from grpo_jax.semantics.formulas import fused
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.kernels.head import Gathered, HeadKernels, Hold, Linear, Merged, Unfinished
from grpo_jax.semantics.kernels.vocabulary import inverse_temperatures
from grpo_jax.semantics.records import Backward, RowStats, Softmax, present


def _exact_sum(x: Array) -> Array:
    """Of tiles along axis 1, in two runs of integer digits, so that the order changes no bit."""
    bound = x.shape[1] * fused.TILE_COLUMNS
    high_scale, low_scale = 2.0 ** (31 - bound.bit_length()), 2.0 ** (31 - x.shape[1].bit_length())
    high = jnp.trunc(x * high_scale)
    digits = [xp.int32(run).sum(1, dtype=jnp.int32) for run in (high, (x * high_scale - high) * low_scale)]
    return (xp.float32(digits[0]) + xp.float32(digits[1]) * (1 / low_scale)) * (1 / high_scale)


@dataclasses.dataclass(frozen=True)
class PallasFusedMatmul:
    kernels: HeadKernels[Array]

    def _launch(
        self, head: Linear[Array], per_token: PerToken, softmax: Softmax, rounded: bool, hold: Output
    ) -> list[Array]:
        programs = 2 if self.kernels.interpreted else getattr(jax.local_devices()[0], "core_count", 2)
        return launch(head, per_token, softmax, rounded, hold, programs, self.kernels.interpreted)

    def multiply(
        self,
        head: Linear[Array],
        rows: Gathered[Array],
        filled: Array | int,
        softmax: Softmax,
        rounded: bool,
        hold: Hold,
    ) -> tuple[Array, Array | None]:
        per_token = PerToken(rows.actions, inverse_temperatures(xp, rows.batch), rows.guesses, ())
        tiles, *matrix = self._launch(head._replace(hidden=rows.states), per_token, softmax, rounded, hold)
        return tiles[:, :, None], matrix[0] if matrix else None

    def gradient(
        self, head: Linear[Array], done: Backward[Array], softmax: Softmax, first_column: int, rounded: bool
    ) -> Array:
        (batch, stats, slopes), factors = done, self.kernels.row_factors(done)
        known = stats.top, fused.silenced(xp, stats.log2_total, factors), *factors[: 2 if slopes.entropy is None else 3]
        per_token = PerToken(present(batch.actions) - first_column, inverse_temperatures(xp, batch), None, known)
        own = softmax._replace(vocab_size=softmax.vocab_size - first_column)
        return self._launch(head, per_token, own, rounded, "gradient")[0]

    @with_pinned_rounding
    def combine(self, tiles: Array, rows: Gathered[Array], softmax: Softmax, runs: int) -> Array:
        """With XLA's own reductions, which are much faster over hundreds of tiles than a sum in a fixed order."""
        tops, totals, picked, *rest = jnp.moveaxis(tiles.reshape(runs or 1, -1, *tiles.shape[1:]), 2, 0)
        # An integer cannot carry a NaN, so it crosses the tiles as an infinite top.
        top = jnp.where(totals == totals, tops, jnp.inf).max(1)
        weighteds = rest[0] if softmax.entropy else jnp.zeros_like(totals)
        totals, weighteds = sm.rebased(xp, tops, totals, weighteds, top[:, None], inverse_temperatures(xp, rows.batch))
        fields = [top, jnp.where(top == jnp.inf, jnp.nan, _exact_sum(totals)), picked.sum(1)]
        return jnp.stack([*fields, _exact_sum(weighteds)] if softmax.entropy else fields, 1)

    def finish(
        self, stats: RowStats[Array], merged: Merged[Array], softmax: Softmax, own: Unfinished[Array] | None
    ) -> tuple[RowStats[Array], Exponentials[Array] | None]:
        """XLA updates the matrix in place."""
        chunk, tiles, batch = merged
        found = self.kernels.merge_tiles(tiles, batch, softmax)
        stats = self.kernels.put_all(chunk, stats, found)
        if own is None:
            return stats, None
        (matrix, _, (columns,), guesses, _), inverse_temperature = own, inverse_temperatures(xp, batch)[0]
        row = found.logps[0], found.entropy[0], found.top[0], found.log2_total[0]
        picked, width = tiles[:, 2, 0].sum(0), matrix.shape[1]
        base, norms, at_action = fused.finish_row(xp, picked, row, guesses, inverse_temperature, softmax.softcap)

        def rescale(_: Array, stored: Array) -> Array:
            tile_tops = own.tiles[:, 0, 0].T[:, jnp.arange(width) // fused.TILE_COLUMNS]
            by_row = guesses[:, None], base[:, None], inverse_temperature[:, None]
            return fused.rescaled(xp, xp.float32(stored), tile_tops, *by_row).astype(stored.dtype)

        matrix = lax.fori_loop(0, xp.int32((base != guesses).any()), rescale, matrix)  # a cond would copy it
        # XLA may drop a cast and its undoing.
        rounded = lax.reduce_precision(at_action, exponent_bits=8, mantissa_bits=7)
        columns = jnp.where((columns >= 0) & (columns < own.vocab_size), columns, width)
        places = matrix.at[jnp.arange(len(columns)), columns]
        matrix = places.set(rounded.astype(matrix.dtype), mode="drop", unique_indices=True, indices_are_sorted=True)
        return stats, Exponentials(matrix, fused.row_factor(xp, norms, at_action, rounded, inverse_temperature))
