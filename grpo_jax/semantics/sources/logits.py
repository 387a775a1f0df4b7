"""The sources whose inputs need no matmul."""

from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, Scored, UnitGradients
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels.vocabulary import VocabularyKernels, scale_of
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, RowStats, Softmax, present
from grpo_jax.semantics.sources.interface import map_gradients


class Logits(Generic[A]):
    """Whole rows, or this device's tiles of them. With `overwrite`, the gradient may take their place."""

    skips_tokens = False

    def __init__(self, kernels: VocabularyKernels[A], overwrite: bool = False) -> None:
        self.kernels, self.overwrite = kernels, overwrite

    def forward(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax, early: SinglePass[A] | None
    ) -> Scored[A]:
        logits = inputs.scores
        if early is not None:
            plan = early.plan._replace(softmax=softmax)
            stats, gradient = self.kernels.single_pass(logits, batch, early.coefficients, plan, self.overwrite)
            return stats, UnitGradients(Inputs(gradient))
        if not axes.tiles:
            return self.kernels.row_stats(logits, batch, softmax), None
        own = self.kernels.tile_stats(logits, batch, softmax, axes.first_column(logits.shape[2]), axes.tiles)
        return self.kernels.merge_tiles(axes.gather([own], "vocabulary", 0)[0], batch, softmax), None

    def backward(
        self, axes: Axes[A], inputs: Inputs[A], done: Backward[A], softmax: Softmax, carried: Carried[A]
    ) -> Gradients[A]:
        logits, first_column = inputs.scores, axes.first_column(inputs.scores.shape[2])
        if isinstance(carried, UnitGradients):
            unit = present(carried.gradients.scores)
            return Inputs(self.kernels.apply_upstream(unit, logits, done, softmax, first_column))
        return Inputs(self.kernels.row_gradient(logits, done, softmax, first_column, self.overwrite))


class GivenLogps(Generic[A]):
    """Log-probabilities, and perhaps entropies, that the caller computed."""

    skips_tokens = False

    def __init__(self, xp: Ops[A]) -> None:
        self.xp = xp

    def forward(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax, early: SinglePass[A] | None
    ) -> Scored[A]:
        xp = self.xp
        logps = xp.float32(inputs.scores)
        zeros = xp.zeros_like(logps)
        entropy = zeros if inputs.entropy is None else xp.float32(inputs.entropy)
        logps = xp.where(zeros == 0 if batch.mask is None else batch.mask, logps, zeros)
        return RowStats(logps, entropy, zeros, zeros), None

    def backward(
        self, axes: Axes[A], inputs: Inputs[A], done: Backward[A], softmax: Softmax, carried: Carried[A]
    ) -> Gradients[A]:
        xp, slopes, scale = self.xp, done.slopes, scale_of(done.slopes)
        given = Inputs(slopes.logp, entropy=None if inputs.entropy is None else slopes.entropy)
        return map_gradients(lambda slope, x: xp.cast_like(chained(xp, slope, scale), x), given, inputs)
