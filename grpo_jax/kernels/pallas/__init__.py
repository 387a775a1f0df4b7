"""The Pallas backend: Mosaic GPU kernels on the vocabulary axis, and XLA for what is per token."""

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax.arrays import varying_axes
from grpo_jax.kernels.pallas import divergence, support_sums
from grpo_jax.kernels.pallas.head import PallasFusedMatmul
from grpo_jax.kernels.pallas.row_gradient import row_gradient
from grpo_jax.kernels.pallas.row_stats import row_stats
from grpo_jax.kernels.pallas.single_pass import MAX_PADDING, single_pass
from grpo_jax.kernels.pallas.tile_stats import tile_stats
from grpo_jax.kernels.xla import XlaKernels
from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.kernels.head import FusedMatmul
from grpo_jax.semantics.kernels.support import Terms
from grpo_jax.semantics.kernels.vocabulary import row_stays_on_chip
from grpo_jax.semantics.objective import Coefficients, Plan
from grpo_jax.semantics.records import Backward, Batch, RowStats, Slopes, Softmax, present, row_stats_of


def _can_update(logits: Array) -> bool:
    """Pallas cannot update a buffer in place inside a shard_map that tracks varying axes."""
    return not varying_axes(logits)


class PallasKernels(XlaKernels):
    """On a CPU the kernels run in an interpreter. An empty batch has no grid, and is left to XLA."""

    def __init__(self, platform: str) -> None:
        super().__init__(platform)
        self.interpreted = platform == "cpu"

    @property
    def fused_matmul(self) -> FusedMatmul[Array] | None:
        """On a CPU, the kernels that run in the interpreter are Hopper's."""
        capability = getattr(jax.local_devices()[0], "compute_capability", "9.0")
        return PallasFusedMatmul(self) if self.interpreted or capability.startswith("9.") else None

    def row_stats(self, logits: Array, batch: Batch[Array], softmax: Softmax) -> RowStats[Array]:
        if not logits.size:
            return super().row_stats(logits, batch, softmax)
        return row_stats(logits, batch, softmax, self.interpreted)

    def tile_stats(
        self, logits: Array, batch: Batch[Array], softmax: Softmax, first_column: Array | int, tiles: int
    ) -> Array:
        if not logits.size:
            return super().tile_stats(logits, batch, softmax, first_column, tiles)
        return tile_stats(logits, batch, softmax, first_column, tiles, self.interpreted)

    def pair_stats(self, logits: Array, ref_logits: Array, batch: Batch[Array], softmax: Softmax) -> RowStats[Array]:
        if not logits.size:
            return super().pair_stats(logits, ref_logits, batch, softmax)
        return divergence.pair_stats(logits, ref_logits, batch, softmax, self.interpreted)

    def pair_tiles(
        self,
        logits: Array,
        ref_logits: Array,
        batch: Batch[Array],
        softmax: Softmax,
        first_column: Array | int,
        tiles: int,
    ) -> tuple[Array, Array]:
        if not logits.size:
            return super().pair_tiles(logits, ref_logits, batch, softmax, first_column, tiles)
        return divergence.pair_tiles(logits, ref_logits, batch, softmax, first_column, tiles, self.interpreted)

    def row_gradient(
        self,
        logits: Array,
        done: Backward[Array],
        softmax: Softmax,
        first_column: Array | int = 0,
        overwrite: bool = False,
        ref_logits: Array | None = None,
    ) -> Array:
        if not logits.size:
            return logits
        factors, in_place = self.row_factors(done), overwrite and _can_update(logits)
        pair = None if ref_logits is None else (ref_logits, self.kl_pull(done))
        return row_gradient(logits, done, factors, softmax, first_column, self.interpreted, in_place, pair=pair)

    def dots(self, states: Array, weight: Array, entries: Entries[Array]) -> Array:
        tokens, columns, _ = self.located(entries, len(states))
        return support_sums.dots(states, weight, tokens, columns, entries.offsets[-1:], self.interpreted)

    def weighted_sums(self, table: Array, operand: Array, terms: Terms[Array], like: Array) -> Array:
        return support_sums.weighted_sums(table, operand.dtype, terms, like.dtype, self.interpreted)

    def filled(self, logits: Array, values: Array, softmax: Softmax, overwrite: bool) -> Array:
        """The gradient's kernel writes a row without a slope at the speed of memory, and does not read it."""
        batch, stats = Batch(jnp.zeros(values.shape, jnp.int32), inverse_temperature=1.0), row_stats_of([values] * 4)
        return self.row_gradient(logits, Backward(batch, stats, Slopes(values, None)), softmax)

    def fits_on_chip(self, logits: Array, softmax: Softmax) -> bool:
        width = logits.shape[-1]
        fits = row_stays_on_chip(width, logits.dtype.itemsize)
        return fits and _can_update(logits) and logits.size > 0 and width - softmax.vocab_size <= MAX_PADDING

    def single_pass(
        self, logits: Array, batch: Batch[Array], c: Coefficients[Array | float], plan: Plan, overwrite: bool = False
    ) -> tuple[RowStats[Array], Array]:
        if not self.fits_on_chip(logits, plan.softmax):
            return super().single_pass(logits, batch, c, plan, overwrite)
        return single_pass(logits, batch, c, plan, overwrite, self.interpreted)

    def apply_upstream(
        self, unit_gradient: Array, logits: Array, done: Backward[Array], softmax: Softmax, first_column: Array | int
    ) -> Array:
        factors, unit = self.row_factors(done), (unit_gradient, present(done.slopes.upstream))
        return row_gradient(logits, done, factors, softmax, first_column, self.interpreted, unit=unit)
