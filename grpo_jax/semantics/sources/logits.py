"""The sources whose inputs need no matmul."""

from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels import VocabularyKernels
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.records import (
    Batch,
    Carried,
    Coefficients,
    Gradients,
    Inputs,
    Plan,
    RowStats,
    Slopes,
    Softmax,
    present,
)
from grpo_jax.semantics.sources.interface import Scored


class Logits(Generic[A]):
    """Whole rows, or this device's tiles of them. With `overwrite`, the gradient may take their place."""

    skips_tokens = False

    def __init__(self, kernels: VocabularyKernels[A], overwrite: bool = False) -> None:
        self.kernels, self.overwrite = kernels, overwrite

    def stats(self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> Scored[A]:
        logits = inputs.scores
        if not axes.tiles:
            return self.kernels.row_stats(logits, batch, softmax), None
        own = self.kernels.tile_stats(logits, batch, softmax, axes.first_column(logits.shape[2]), axes.tiles)
        return self.kernels.merge_tiles(axes.gather([own], "vocabulary", 0)[0], batch, softmax), None

    def single_pass(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> Scored[A]:
        stats, gradient = self.kernels.single_pass(inputs.scores, batch, c, plan, self.overwrite)
        return stats, Carried(Inputs(gradient))

    def gradient(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        batch: Batch[A],
        stats: RowStats[A],
        slopes: Slopes[A],
        softmax: Softmax,
        carried: Carried[A] | None,
    ) -> Gradients[A]:
        logits = inputs.scores
        first_column = axes.first_column(logits.shape[2])
        if carried is not None:
            unit = present(present(carried.unit_gradients).scores)
            return Inputs(self.kernels.apply_upstream(unit, logits, batch, stats, slopes, softmax, first_column))
        return Inputs(self.kernels.row_gradient(logits, batch, stats, slopes, softmax, first_column, self.overwrite))


class GivenLogps(Generic[A]):
    """Log-probabilities, and perhaps entropies, that the caller computed."""

    skips_tokens = False

    def __init__(self, xp: Ops[A]) -> None:
        self.xp = xp

    def stats(self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> Scored[A]:
        xp = self.xp
        logps = xp.float32(inputs.scores)
        zeros = xp.zeros_like(logps)
        entropy = zeros if inputs.entropy is None else xp.float32(inputs.entropy)
        logps = xp.where(zeros == 0 if batch.mask is None else batch.mask, logps, zeros)
        return RowStats(logps, entropy, zeros, zeros), None

    def single_pass(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> Scored[A]:
        raise TypeError("Given log-probabilities have no logits to pass over.")

    def gradient(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        batch: Batch[A],
        stats: RowStats[A],
        slopes: Slopes[A],
        softmax: Softmax,
        carried: Carried[A] | None,
    ) -> Gradients[A]:
        xp, scale = self.xp, present(slopes.upstream) / present(slopes.denominator)

        def scaled(slope: A, like: A) -> A:
            return xp.cast_like(xp.where(slope == 0, slope, slope * scale), like)

        of_entropy = None if inputs.entropy is None else scaled(present(slopes.entropy), inputs.entropy)
        return Inputs(scaled(slopes.logp, inputs.scores), entropy=of_entropy)
