"""From a chunk's matrix to the gradients of the hidden states, the weight and the bias."""

from math import prod
from typing import Generic, NamedTuple

from grpo_jax.semantics.carried import ChunkLogits, ChunkMatrix, Exponentials, PairedLogits
from grpo_jax.semantics.formulas.terms import exact_kl_terms
from grpo_jax.semantics.kernels.head import Chunk
from grpo_jax.semantics.kernels.objective import TokenFunction, custom_score_id_slopes, masked, with_custom_terms
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, RowStats, Slopes, present
from grpo_jax.semantics.sources.head.first_matmul import FirstMatmul
from grpo_jax.semantics.sources.head.loops import Loops


class GradientMatmuls(NamedTuple, Generic[A]):
    """A single pass has no `slopes` yet, and finds each chunk's from its scores."""

    first: FirstMatmul[A]
    loops: Loops[A]
    wanted: Inputs[bool]
    slopes: Slopes[A] | SinglePass[A]
    surrogate: TokenFunction[A] | None = None

    def empty(self, float32_hidden: bool, rounds_weight: bool) -> Gradients[A]:
        """The totals before the first chunk, with the bias's as one row."""
        xp, (hidden, weight, _), wanted = self.first.kernels.xp, self.first.head, self.wanted
        dtype = "float32" if float32_hidden or self.first.axes.sums_hidden else xp.dtype_name(hidden)
        rounds_weight = rounds_weight and not self.first.axes.sums_parameters
        return Inputs(
            xp.zeros(hidden.shape, dtype, hidden) if wanted.scores else None,
            self.loops.accumulator(weight.shape, weight, rounds_weight) if wanted.weight else None,
            self.loops.accumulator((1, weight.shape[0]), weight, False) if wanted.bias else None,
        )

    def _slopes_of(self, chunk: Chunk[A], stats: RowStats[A], own: RowStats[A] | None) -> Slopes[A]:
        """`own` is the chunk's part of `stats`, if that has been taken."""
        kernels, xp, batch, early = self.first.kernels, self.first.kernels.xp, self.first.batch, self.slopes
        if isinstance(early, Slopes):
            return kernels.take_all(chunk, early)
        if self.surrogate is not None:
            logps, at_ids = (kernels.take(chunk, stats.logps), None) if own is None else (own.logps, own.score_ids)
            rows = with_custom_terms(xp, self.surrogate, logps, at_ids, kernels.take_all(chunk, batch))
            batch = batch._replace(custom=rows.custom)
        slopes = kernels.chunk_slopes(chunk, stats.logps, batch._replace(actions=self.first.actions), early)
        if own is None or not self.first.plan.reads_logits:
            return slopes
        rows = kernels.take_all(chunk, Batch(weights=batch.weights, lengths=batch.lengths, score_ids=batch.score_ids))
        rows = rows._replace(mask=(chunk.indices < prod(chunk.shape))[None], custom=batch.custom)
        divisor = present(early.coefficients.denominator) * (1.0 if rows.lengths is None else rows.lengths)
        if own.divergence is not None:
            _, by_kl = exact_kl_terms(xp, early.coefficients, own.divergence.kl, None)
            slopes = slopes._replace(kl=masked(xp, rows.mask, by_kl / divisor))
        return (
            slopes
            if own.score_ids is None
            else slopes._replace(score_ids=custom_score_id_slopes(xp, own, rows, divisor))
        )

    def add(self, chunk: Chunk[A], stats: RowStats[A], held: ChunkMatrix[A], totals: Gradients[A]) -> Gradients[A]:
        """Uses the matrix and the totals up."""
        loops, kernels, (hidden, weight, _) = self.loops, self.first.kernels, self.first.head
        matrix, factors = held.matrix, held.factors if isinstance(held, Exponentials) else None
        if isinstance(held, (ChunkLogits, PairedLogits)):
            batch, own = kernels.take_all(chunk, (self.first.batch.for_scoring(), stats))
            slopes = self._slopes_of(chunk, stats, own)
            dense, sparse = self.first.split(Backward(batch, own, slopes))
            ref_logits = held.reference[None] if isinstance(held, PairedLogits) else None
            matrix = kernels.row_gradient(matrix[None], dense, self.first.shard.softmax, 0, True, ref_logits)
            matrix = (matrix if sparse is None else kernels.overwritten(matrix, sparse, 0, 0))[0]
        else:
            slopes = self._slopes_of(chunk, stats, None)
        matrix, (of_hidden, of_weight, of_bias, _) = kernels.xp.cast_like(matrix, hidden), totals
        products = None if of_hidden is None else (loops.product(matrix, weight), of_hidden)
        scales, states, of_hidden = kernels.scale_chunk(chunk, slopes, factors, hidden, of_weight is not None, products)
        if of_weight is not None:
            of_weight = loops.add_product(of_weight, matrix.T, present(states), chunk.start)
        if of_bias is not None:
            of_bias = loops.add_product(of_bias, kernels.xp.cast_like(scales, hidden)[None], matrix, chunk.start)
        return Inputs(of_hidden, of_weight, of_bias)

    def summed(self, totals: Gradients[A]) -> Gradients[A]:
        """Over the devices that hold other tokens."""
        axes, (of_hidden, of_weight, of_bias, _) = self.first.axes, totals
        of_weight = None if of_weight is None else axes.over_tokens(of_weight)
        return Inputs(of_hidden, of_weight, None if of_bias is None else axes.over_tokens(of_bias[0]))
