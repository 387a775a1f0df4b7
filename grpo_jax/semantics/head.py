"""The linear head as a source: what happens to a chunk of tokens. Each twin's `Chunks` runs the loop around it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.custom import TokenFunction
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.plan import HeadPlan, Hold, Plan
from grpo_jax.semantics.portable import VocabularyKernels
from grpo_jax.semantics.portable.objective import masked, with_custom_terms
from grpo_jax.semantics.records import (
    Batch,
    Carried,
    Coefficients,
    Factors,
    Gradients,
    Held,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    present,
)
from grpo_jax.semantics.sources import Scored, has_slope, map_gradients
from grpo_jax.semantics.terms import chained

UNIT_SLOPE = 2.0**14  # stands in for a slope of 1, and keeps a float16 gradient clear of underflow


class Chunk(NamedTuple, Generic[A]):
    """Some tokens, as one sequence whose arrays all have a value for each token."""

    head: Inputs[A]  # their hidden states as `[n, H]`, and the weight and bias, ready to multiply
    batch: Batch[A]
    stats: RowStats[A] | None = None  # this and the rest come from the forward pass
    slopes: Slopes[A] | None = None
    held: Held[A] | None = None


class Visited(NamedTuple, Generic[A]):
    """What came of a chunk."""

    stats: RowStats[A] | None = None
    held: Held[A] | None = None
    gradient: A | None = None  # of its logits, as `[n, V]`
    scales: A | None = None  # `[n]`, by which the gradient's rows are still to be multiplied


Visit: TypeAlias = Callable[[Chunk[A]], Visited[A]]


class Tour(NamedTuple, Generic[A]):
    """Visits some of the tokens, at most `chunk_tokens` at a time."""

    tokens: A | None  # a mask; None is all
    chunk_tokens: int
    visit: Visit[A]


class Swept(NamedTuple, Generic[A]):
    """The chunks' results together. A token that no tour visited has zeros."""

    stats: RowStats[A] | None
    gradients: Gradients[A]
    held: Held[A] | None
    factors: Factors[A] | None = None  # in place of the weight's gradient


class Wishes(NamedTuple):
    """Which results the first tour's visits lead to."""

    gradients: Inputs[bool] = Inputs(False)
    final: bool = False  # the gradients have their inputs' dtypes; otherwise the weight's and bias's are float32
    float32_hidden: bool = False  # and so is the hidden states'
    hold: Hold = "nothing"  # the tour is one chunk, and this is kept of it
    factors: bool = False  # if the tour turns out to be one chunk, they will do for the weight's gradient


class Chunks(Protocol[A]):
    def logits(self, head: Inputs[A], plan: HeadPlan) -> A:
        """A chunk's, from the framework's own matmul."""

    def multiplied(self, kernels: VocabularyKernels[A], factors: Factors[A], like: A) -> A:
        """The weight's gradient, in the dtype of `like`."""

    def sweep(
        self,
        kernels: VocabularyKernels[A],
        axes: Axes[A],
        whole: Chunk[A],
        offset: int,
        plan: HeadPlan,
        tours: Sequence[Tour[A]],
        wishes: Wishes,
    ) -> Swept[A]:
        """Cuts the whole call into chunks, and multiplies their gradients out. No token is on two tours."""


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

    def _score(self, chunk: Chunk[A], softmax: Softmax, hold: Hold) -> tuple[RowStats[A], Held[A] | None]:
        """The first matmul. A backward pass brings its statistics with it."""
        softmax = softmax._replace(offset=0)
        if self.plan.fused:
            return present(self.kernels.fused_matmul)(chunk.head, chunk.batch, softmax, self.plan.float32_logits, hold)
        logits = self.chunks.logits(chunk.head, self.plan)
        stats = chunk.stats or self.kernels.row_stats(logits[None], chunk.batch, softmax)
        return stats, None if hold == "nothing" else Held(logits)

    def _differentiate(
        self, chunk: Chunk[A], held: Held[A] | None, stats: RowStats[A], slopes: Slopes[A], softmax: Softmax
    ) -> Visited[A]:
        """Uses `held` up."""
        (matrix, norms), softmax = present(held), softmax._replace(offset=0)
        if norms is None:
            gradient = self.kernels.row_gradient(matrix[None], chunk.batch, stats, slopes, softmax, 0, True)
            return Visited(stats, gradient=gradient[0])
        scales = norms * (_scale_of(slopes) * -present(chunk.batch.inverse_temperature))
        return Visited(stats, gradient=matrix, scales=chained(self.kernels.xp, slopes.logp, scales)[0])

    def _forward(
        self, axes: Axes[A], whole: Chunk[A], softmax: Softmax, hold: Hold, visit: Visit[A], wishes: Wishes
    ) -> Swept[A]:
        """`visit`s the tokens that may have a gradient, and only scores the other active ones."""
        mask, moving = whole.batch.mask, whole.batch.moving
        tours = [Tour(mask if moving is None else moving, self.plan.chunk_for(hold), visit)]
        if moving is not None:
            tours.append(self._scoring_tour(~moving if mask is None else mask & ~moving, softmax))
        whole = whole._replace(batch=whole.batch._replace(moving=None))
        return self.chunks.sweep(self.kernels, axes, whole, softmax.offset, self.plan, tours, wishes)

    def _scoring_tour(self, tokens: A | None, softmax: Softmax) -> Tour[A]:
        def visit(chunk: Chunk[A]) -> Visited[A]:
            return Visited(self._score(chunk, softmax, "nothing")[0])

        return Tour(tokens, self.plan.chunk_for("nothing"), visit)

    def stats(self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> Scored[A]:
        whole, carry, xp = Chunk(inputs, batch), self.plan.carry(self.wanted), self.kernels.xp
        if carry == "nothing":
            tours = [self._scoring_tour(batch.mask, softmax)]
            return present(
                self.chunks.sweep(self.kernels, axes, whole, softmax.offset, self.plan, tours, Wishes()).stats
            ), None
        hold = self.plan.hold_for(carry == "chunk" and self.plan.entropy_slope != "never")

        def keep(chunk: Chunk[A]) -> Visited[A]:
            return Visited(*self._score(chunk, softmax, hold))

        def find_directions(chunk: Chunk[A]) -> Visited[A]:
            stats, held = self._score(chunk, softmax, hold)
            unit = xp.zeros_like(stats.logps) + UNIT_SLOPE / present(chunk.batch.inverse_temperature)
            return self._differentiate(chunk, held, stats, Slopes(masked(xp, chunk.batch.mask, unit), None), softmax)

        if carry == "directions":
            swept = self._forward(axes, whole, softmax, hold, find_directions, Wishes(self.wanted, float32_hidden=True))
            return present(swept.stats), Carried(directions=swept.gradients.scores)
        swept = self._forward(axes, whole, softmax, hold, keep, Wishes(hold=hold))
        tokens = batch.mask if batch.moving is None else batch.moving
        return present(swept.stats), Carried(held=swept.held, held_tokens=tokens)

    def single_pass(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> Scored[A]:
        hold, softmax = self.plan.hold_for(self.plan.entropy_slope != "never"), plan.softmax

        def visit(chunk: Chunk[A]) -> Visited[A]:
            if self.plan.fused or self.surrogate is not None:
                stats, held = self._score(chunk, softmax, hold)
                tokens = with_custom_terms(self.kernels.xp, self.surrogate, stats.logps, chunk.batch)
                slopes = self.kernels.lone_slopes(stats.logps, tokens, c, plan.variant)
                return self._differentiate(chunk, held, stats, slopes, softmax)
            logits, unshifted = self.chunks.logits(chunk.head, self.plan), softmax._replace(offset=0)
            stats, gradient = self.kernels.single_pass(
                logits[None], chunk.batch, c, plan._replace(softmax=unshifted), True
            )
            return Visited(stats, gradient=gradient[0])

        wishes = Wishes(self.wanted, factors=self.plan.may_postpone)
        swept = self._forward(axes, Chunk(inputs, batch), softmax, hold, visit, wishes)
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
        if carried.unit_gradients is not None:
            upstream = present(slopes.upstream)
            found = map_gradients(lambda g, x: self.kernels.scaled(g, upstream, x), carried.unit_gradients, inputs)
            if carried.factors is None:
                return found
            factors = carried.factors._replace(scales=chained(xp, carried.factors.scales, upstream))
            return found._replace(weight=self.chunks.multiplied(self.kernels, factors, present(inputs.weight)))
        slopes = slopes._replace(entropy=None) if self.plan.entropy_slope == "never" else slopes
        if carried.directions is not None and slopes.entropy is None:
            scales = chained(xp, slopes.logp, _scale_of(slopes) * present(batch.inverse_temperature) / UNIT_SLOPE)
            scales = xp.pad_rows(scales[..., None], softmax.offset, inputs.scores.shape[1])[..., 0]
            return Inputs(self.kernels.scaled_rows(carried.directions, scales, inputs.scores))
        hold, softmax = self.plan.hold_for(slopes.entropy is not None), softmax._replace(entropy=False)

        def recompute(chunk: Chunk[A]) -> Visited[A]:
            held = self._score(chunk, softmax, hold)[1]
            return self._differentiate(chunk, held, present(chunk.stats), present(chunk.slopes), softmax)

        def resume(chunk: Chunk[A]) -> Visited[A]:
            own = present(chunk.slopes)
            visited = self._differentiate(chunk, chunk.held, present(chunk.stats), own, softmax)
            # Here a token may turn out to have no slope, and then its hidden state may hold anything.
            return visited if visited.scales is not None else visited._replace(scales=xp.float32(has_slope(own)[0]))

        tour = Tour(has_slope(slopes), self.plan.chunk_for(hold), recompute)
        if carried.held is not None:
            tour = Tour(carried.held_tokens, self.plan.chunk_tokens, resume)
        whole, wishes = Chunk(inputs, batch, stats, slopes, carried.held), Wishes(self.wanted, final=True)
        return self.chunks.sweep(self.kernels, axes, whole, softmax.offset, self.plan, [tour], wishes).gradients


def _scale_of(slopes: Slopes[A]) -> A | float:
    return 1.0 if slopes.upstream is None else slopes.upstream / present(slopes.denominator)
