"""The Pallas backend: Mosaic GPU kernels on the vocabulary axis, and XLA for what is per token."""

from jax import Array

from grpo_jax.arrays import varying_axes
from grpo_jax.kernels.row_gradient import row_gradient
from grpo_jax.kernels.row_stats import row_stats
from grpo_jax.kernels.single_pass import MAX_PADDING, single_pass
from grpo_jax.kernels.tile_stats import tile_stats
from grpo_jax.kernels.xla import XlaKernels
from grpo_jax.semantics.backends import row_stays_on_chip
from grpo_jax.semantics.records import Batch, Coefficients, Plan, RowStats, Slopes, Softmax


class PallasKernels(XlaKernels):
    """Takes one action for each row of logits; `scorers` pads them to that. An empty batch has no grid."""

    name = "pallas"

    def __init__(self, interpreted: bool) -> None:
        super().__init__()
        self.interpreted = interpreted

    def row_stats(self, logits: Array, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        if not logits.size:
            return super().row_stats(logits, actions, mask, softmax)
        return row_stats(logits, actions, mask, softmax, self.interpreted)

    def tile_stats(
        self,
        logits: Array,
        actions: Array,
        mask: Array | None,
        softmax: Softmax,
        first_column: Array,
        tiles: int,
    ) -> Array:
        if not logits.size:
            return super().tile_stats(logits, actions, mask, softmax, first_column, tiles)
        return tile_stats(logits, actions, mask, softmax, first_column, tiles, self.interpreted)

    def row_gradient(
        self,
        logits: Array,
        actions: Array,
        stats: RowStats,
        slopes: Slopes,
        softmax: Softmax,
        first_column: Array | int = 0,
        overwrite: bool = False,
    ) -> Array:
        if not logits.size:
            return logits
        factors = self.row_factors(stats, slopes, softmax)
        return row_gradient(logits, actions, stats, factors, softmax, first_column, self.interpreted)

    def gains_from_single_pass(self, logits: Array, softmax: Softmax) -> bool:
        width = logits.shape[-1]
        fits = row_stays_on_chip(width, logits.dtype.itemsize)
        # Pallas cannot update a buffer in place inside a shard_map that tracks varying axes.
        return fits and not varying_axes(logits) and logits.size > 0 and width - softmax.vocab_size <= MAX_PADDING

    def single_pass(
        self, logits: Array, batch: Batch, c: Coefficients, plan: Plan, overwrite: bool = False
    ) -> tuple[RowStats, Array]:
        if not self.gains_from_single_pass(logits, plan.softmax):
            return super().single_pass(logits, batch, c, plan, overwrite)
        return single_pass(logits, batch, c, plan, overwrite, self.interpreted)

    def settle_gradient(
        self, early: Array, logits: Array, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax
    ) -> Array:
        factors = self.row_factors(stats, slopes, softmax)
        return row_gradient(logits, actions, stats, factors, softmax, 0, self.interpreted, (early, slopes.upstream))
