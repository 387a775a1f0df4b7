"""The linear head as a source: which chunks of tokens are multiplied, and what is done with each."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels import VocabularyKernels
from grpo_jax.semantics.kernels.objective import TokenFunction, masked, with_custom_terms
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import (
    Batch,
    Carried,
    Coefficients,
    Gradients,
    Held,
    Hold,
    Inputs,
    Plan,
    RowStats,
    Slopes,
    Softmax,
    present,
)
from grpo_jax.semantics.sources.head.chunks import Chunk, Chunks, Swept, Tour, Visit, Visited, Wishes
from grpo_jax.semantics.sources.head.first_matmul import FirstMatmul
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard
from grpo_jax.semantics.sources.interface import Scored, has_slope, map_gradients

UNIT_SLOPE = 2.0**14  # stands in for a slope of 1, and keeps a float16 gradient clear of underflow


@dataclasses.dataclass(frozen=True)
class Head(Generic[A]):
    """Hidden states times a weight, whose logits are never all held at once. `wanted` inputs get a gradient."""

    kernels: VocabularyKernels[A]
    chunks: Chunks[A]
    plan: HeadPlan
    wanted: Inputs[bool]
    surrogate: TokenFunction[A] | None = None

    @property
    def skips_tokens(self) -> bool:
        return any(self.wanted)

    def _first_matmul(self, axes: Axes[A], inputs: Inputs[A], softmax: Softmax) -> FirstMatmul[A]:
        shard = Shard(self.kernels.xp, axes, present(inputs.weight).shape[0], softmax, self.plan.fused)
        return FirstMatmul(self.kernels, self.chunks, self.plan, axes, shard, softmax)

    def _sweep(self, score: FirstMatmul[A], whole: Chunk[A], tours: Sequence[Tour[A]], wishes: Wishes) -> Swept[A]:
        offset = score.softmax.offset
        return self.chunks.sweep(self.kernels, score.axes, whole, score.shard, offset, self.plan, tours, wishes)

    def _differentiate(
        self, shard: Shard[A], chunk: Chunk[A], stats: RowStats[A], held: Held[A] | None, slopes: Slopes[A]
    ) -> Visited[A]:
        """Uses `held` up."""
        matrix, norms = present(held)
        if norms is None:
            own = shard.batch(chunk.batch)
            gradient = self.kernels.row_gradient(matrix[None], own, stats, slopes, shard.softmax, 0, True)
            return Visited(stats, gradient=gradient[0])
        scales = norms * (_scale_of(slopes) * -present(chunk.batch.inverse_temperature))
        return Visited(stats, gradient=matrix, scales=chained(self.kernels.xp, slopes.logp, scales)[0])

    def _forward(self, score: FirstMatmul[A], whole: Chunk[A], hold: Hold, visit: Visit[A], wishes: Wishes) -> Swept[A]:
        """`visit`s the tokens that may have a gradient, and only scores the other active ones."""

        def tour(tokens: A | None, hold: Hold, visit: Visit[A]) -> Tour[A]:
            sit_out = functools.partial(score.sit_out, whole.head.scores, hold)
            return Tour(tokens, self.plan.chunk_for(hold), visit, sit_out)

        mask, live = whole.batch.mask, None if hold == "nothing" else whole.batch.live
        tours = [tour(mask if live is None else live, hold, visit)]
        if live is not None:
            idle = ~live if mask is None else mask & ~live
            tours.append(tour(idle, "nothing", lambda chunk: Visited(*score(chunk, "nothing"))))
        return self._sweep(score, whole._replace(batch=whole.batch._replace(live=None)), tours, wishes)

    def stats(self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> Scored[A]:
        whole, carry, xp = Chunk(inputs, batch), self.plan.carry(self.wanted), self.kernels.xp
        score, entropy_slope = self._first_matmul(axes, inputs, softmax), self.plan.entropy_slope != "never"
        hold: Hold = "nothing" if carry == "nothing" else self.plan.hold_for(carry == "chunk" and entropy_slope)

        def find_directions(chunk: Chunk[A]) -> Visited[A]:
            stats, held = score(chunk, hold)
            unit = xp.zeros_like(stats.logps) + UNIT_SLOPE / present(chunk.batch.inverse_temperature)
            slopes = Slopes(masked(xp, chunk.batch.mask, unit), None)
            return self._differentiate(score.shard, chunk, stats, held, slopes)

        if carry == "directions":
            swept = self._forward(score, whole, hold, find_directions, Wishes(self.wanted, float32_hidden=True))
            return present(swept.stats), Carried(directions=swept.gradients.scores)
        swept = self._forward(score, whole, hold, lambda chunk: Visited(*score(chunk, hold)), Wishes(hold=hold))
        tokens = batch.mask if batch.live is None else batch.live
        return present(swept.stats), None if carry == "nothing" else Carried(held=swept.held, held_tokens=tokens)

    def single_pass(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> Scored[A]:
        hold = self.plan.hold_for(self.plan.entropy_slope != "never")
        score = self._first_matmul(axes, inputs, plan.softmax)

        def visit(chunk: Chunk[A]) -> Visited[A]:
            if self.plan.fused or self.surrogate is not None or not score.shard.whole:
                stats, held = score(chunk, hold)
                tokens = with_custom_terms(self.kernels.xp, self.surrogate, stats.logps, chunk.batch)
                slopes = self.kernels.early_slopes(stats.logps, tokens, c, plan)
                return self._differentiate(score.shard, chunk, stats, held, slopes)
            logits, unshifted = self.chunks.logits(chunk.head, self.plan), plan._replace(softmax=score.shard.softmax)
            stats, gradient = self.kernels.single_pass(logits[None], chunk.batch, c, unshifted, True)
            return Visited(stats, gradient=gradient[0])

        wishes = Wishes(self.wanted, factors=self.plan.may_postpone)
        swept = self._forward(score, Chunk(inputs, batch), hold, visit, wishes)
        return present(swept.stats), Carried(swept.gradients, swept.factors)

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
        xp, carried = self.kernels.xp, carried or Carried()
        score = self._first_matmul(axes, inputs, softmax._replace(entropy=False))
        if carried.unit_gradients is not None:
            upstream = present(slopes.upstream)
            found = map_gradients(lambda g, x: self.kernels.scaled(g, upstream, x), carried.unit_gradients, inputs)
            if carried.factors is None:
                return found
            factors = carried.factors._replace(scales=carried.factors.scales * upstream)
            of_weight = self.chunks.multiplied(self.kernels, factors, present(inputs.weight))
            return found._replace(weight=score.shard.gradients(Inputs(None, of_weight)).weight)
        slopes = slopes._replace(entropy=None) if self.plan.entropy_slope == "never" else slopes
        if carried.directions is not None and slopes.entropy is None:
            scales = chained(xp, slopes.logp, _scale_of(slopes) * present(batch.inverse_temperature) / UNIT_SLOPE)
            scales = xp.pad_rows(scales[..., None], softmax.offset, inputs.scores.shape[1])[..., 0]
            return Inputs(self.kernels.scaled_rows(carried.directions, scales, inputs.scores))
        hold = self.plan.hold_for(slopes.entropy is not None)

        def recompute(chunk: Chunk[A]) -> Visited[A]:
            held = score(chunk, hold)[1]
            return self._differentiate(score.shard, chunk, present(chunk.stats), held, present(chunk.slopes))

        def resume(chunk: Chunk[A]) -> Visited[A]:
            own = present(chunk.slopes)
            visited = self._differentiate(score.shard, chunk, present(chunk.stats), chunk.held, own)
            # Here a token may turn out to have no slope, and then its hidden state may hold anything.
            return visited if visited.scales is not None else visited._replace(scales=xp.float32(has_slope(own)[0]))

        tour = Tour(has_slope(slopes), self.plan.chunk_for(hold), recompute)
        if carried.held is not None:
            tour = Tour(carried.held_tokens, self.plan.chunk_tokens, resume)
        whole = Chunk(inputs, batch._replace(mask=None, live=None), stats, slopes, carried.held)
        return self._sweep(score, whole, [tour], Wishes(self.wanted, final=True)).gradients


def _scale_of(slopes: Slopes[A]) -> A | float:
    return 1.0 if slopes.upstream is None else slopes.upstream / present(slopes.denominator)
