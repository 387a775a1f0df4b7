"""The sources whose inputs need no matmul."""

from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, Scored, UnitGradients
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.kernels.vocabulary import scale_of
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, RowStats, Softmax, present
from grpo_jax.semantics.sources.interface import map_gradients


class Logits(Generic[A]):
    """Whole rows, or this device's tiles of them. With `overwrite`, the gradient may take their place."""

    skips_tokens = False

    def __init__(self, kernels: Kernels[A], overwrite: bool = False) -> None:
        self.kernels, self.overwrite = kernels, overwrite

    def forward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        batch: Batch[A],
        softmax: Softmax,
        early: SinglePass[A] | None,
    ) -> Scored[A]:
        kernels, logits, first_column = self.kernels, inputs.scores, axes.first_column(inputs.scores.shape[2])
        if early is not None:
            plan = early.plan if early.plan.softmax is softmax else early.plan._replace(softmax=softmax)
            stats, gradient = kernels.single_pass(logits, batch, early.coefficients, plan, self.overwrite)
            return stats, UnitGradients(Inputs(gradient))
        if not axes.tiles and reference is None:
            stats = kernels.row_stats(logits, batch, softmax)
        elif reference is None:
            own = kernels.tile_stats(logits, batch, softmax, first_column, axes.tiles)
            stats = kernels.merge_tiles(axes.all_tiles(own), batch, softmax)
        elif not axes.tiles:
            stats = kernels.pair_stats(logits, reference.scores, batch, softmax)
        else:
            own, both = kernels.pair_tiles(logits, reference.scores, batch, softmax, first_column, axes.tiles)
            stats = kernels.merge_tiles(axes.all_tiles(own), batch, softmax)
            stats = stats._replace(divergence=kernels.merge_pairs(axes.all_tiles(both), batch, softmax))
        if batch.score_ids is None:
            return stats, None
        xp, columns = kernels.xp, batch.score_ids - first_column
        picked = [kernels.picked(x.scores, columns, softmax.offset) for x in (inputs, reference) if x is not None]
        if axes.degree("vocabulary") > 1:  # all but the id's own device have -inf
            picked = [xp.amax(axes.all_tiles(xp.broadcast_to(x, (axes.tiles, *x.shape))), 0) for x in picked]
        return stats._replace(score_ids=kernels.score_id_stats(picked, stats, batch, softmax)), None

    def backward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        done: Backward[A],
        softmax: Softmax,
        carried: Carried[A],
    ) -> Gradients[A]:
        logits, first_column = inputs.scores, axes.first_column(inputs.scores.shape[2])
        if isinstance(carried, UnitGradients):
            unit = present(carried.gradients.scores)
            return Inputs(self.kernels.apply_upstream(unit, logits, done, softmax, first_column))
        (dense, sparse), ref_logits = self.kernels.split(done, softmax), None if reference is None else reference.scores
        gradient = self.kernels.row_gradient(logits, dense, softmax, first_column, self.overwrite, ref_logits)
        if sparse is not None:
            gradient = self.kernels.overwritten(gradient, sparse, first_column, softmax.offset)
        return Inputs(gradient)


class GivenLogps(Generic[A]):
    """Log-probabilities, and perhaps entropies, that the caller computed."""

    skips_tokens = False

    def __init__(self, xp: Ops[A]) -> None:
        self.xp = xp

    def forward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        batch: Batch[A],
        softmax: Softmax,
        early: SinglePass[A] | None,
    ) -> Scored[A]:
        xp = self.xp
        logps = xp.float32(inputs.scores)
        zeros = xp.zeros_like(logps)
        entropy = zeros if inputs.entropy is None else xp.float32(inputs.entropy)
        logps = xp.where(zeros == 0 if batch.mask is None else batch.mask, logps, zeros)
        return RowStats(logps, entropy, zeros, zeros), None

    def backward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        done: Backward[A],
        softmax: Softmax,
        carried: Carried[A],
    ) -> Gradients[A]:
        xp, slopes, scale = self.xp, done.slopes, scale_of(done.slopes)
        given = Inputs(slopes.logp, entropy=None if inputs.entropy is None else slopes.entropy)
        return map_gradients(lambda slope, x: xp.cast_like(chained(xp, slope, scale), x), given, inputs)
