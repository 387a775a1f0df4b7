"""The linear head as a source: which tokens are multiplied, and what is done with each chunk of them."""

from functools import partial
from typing import Generic, NamedTuple

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, HeldChunk, Jacobian, Scored, UnitGradients
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels.head import Chunk, HeadKernels
from grpo_jax.semantics.kernels.objective import TokenFunction
from grpo_jax.semantics.kernels.vocabulary import has_slope, scale_of
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, RowStats, Slopes, Softmax, new_stats, present
from grpo_jax.semantics.sources.head.first_matmul import FirstMatmul
from grpo_jax.semantics.sources.head.gradient_matmuls import GradientMatmuls
from grpo_jax.semantics.sources.head.loops import Loops, Produce
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard
from grpo_jax.semantics.sources.interface import map_gradients

UNIT_SLOPE = 2.0**14  # stands in for a slope of 1, and keeps a float16 gradient clear of underflow


class Head(NamedTuple, Generic[A]):
    """The `wanted` inputs get a gradient."""

    kernels: HeadKernels[A]
    loops: Loops[A]
    plan: HeadPlan
    wanted: Inputs[bool]
    surrogate: TokenFunction[A] | None = None

    @property
    def skips_tokens(self) -> bool:
        return any(self.wanted)

    def forward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        batch: Batch[A],
        softmax: Softmax,
        early: SinglePass[A] | None,
    ) -> Scored[A]:
        xp, loops, plan = self.kernels.xp, self.loops, self.plan
        first = self._first_matmul(axes, inputs, reference, batch, softmax)
        route, like = plan.route(self.wanted, early is not None), first.actions
        stats = new_stats(lambda shape: xp.zeros(shape, "float32", like), like, batch.score_ids, plan.paired)
        if route == "recompute":
            silent = loops.select(first, batch.mask, None, "scoring", None)
        else:
            live, *silent = loops.select(first, batch.mask, batch.live, "forward", early and early.coefficients)
        score_only = partial(first.score, "nothing")
        for tokens in silent:
            stats, _ = loops.over_chunks(tokens, plan.chunk_for("nothing"), score_only, stats, None, None)
        if route == "recompute":
            return stats, None

        hold = plan.hold_for(route)
        size, score = plan.chunk_for(hold), partial(first.score, hold)
        # Where ranks share the vocabulary, no count may decide when they sum dH.
        may_hold = early is not None and plan.prefers_hold and self.wanted.weight and not live.slots
        if route == "hold" or (may_hold and live.indices.shape[0] <= size):
            return loops.hold(first, live, stats)
        produce: Produce[A] = score
        if early is not None and first.shard.whole and not (plan.fused or plan.paired or self.surrogate):
            produce = partial(first.single_pass, early)
        matmuls = GradientMatmuls(first, loops, self.wanted, early or self._unit_slopes(batch, stats), self.surrogate)
        stats, totals = loops.over_chunks(live, size, produce, stats, matmuls.add, matmuls.empty(early is None, False))
        gradients = first.shard.gradients(matmuls.summed(totals), inputs)
        if early is None:
            return stats, Jacobian(present(gradients.scores))
        of_hidden = None if gradients.scores is None else xp.cast_like(gradients.scores, inputs.scores)
        return stats, UnitGradients(gradients._replace(scores=of_hidden))

    def backward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        done: Backward[A],
        softmax: Softmax,
        carried: Carried[A],
    ) -> Gradients[A]:
        kernels, loops, plan, (batch, stats, slopes) = self.kernels, self.loops, self.plan, done
        xp = kernels.xp
        if isinstance(carried, UnitGradients):
            return map_gradients(lambda g, x: kernels.scaled(g, present(slopes.upstream), x), carried.gradients, inputs)
        if plan.entropy_slope == "never":
            done = Backward(batch, stats, slopes := slopes._replace(entropy=None))
        if isinstance(carried, Jacobian) and slopes.entropy is None:
            scales = chained(xp, slopes.logp, scale_of(slopes) * present(batch.inverse_temperature) / UNIT_SLOPE)
            scales = xp.pad_rows(scales[..., None], softmax.offset, inputs.scores.shape[1])[..., 0]
            return Inputs(kernels.scaled_rows(carried.rows, scales, inputs.scores))

        first = self._first_matmul(axes, inputs, reference, batch, softmax._replace(entropy=False))
        matmuls, size = GradientMatmuls(first, loops, self.wanted, slopes), plan.chunk_for("exponentials")
        if isinstance(carried, HeldChunk):
            tokens, produce = loops.resume(first, carried, done)
        else:
            (tokens,) = loops.select(first, has_slope(slopes), None, "backward", done)
            produce = partial(first.recompute, done)
        is_one_chunk = tokens.indices.shape[0] <= size
        if not is_one_chunk and not isinstance(carried, HeldChunk) and self._walks(first, inputs, tokens, size):
            totals = self._walk(matmuls, tokens, done, inputs)
        else:
            rounds = is_one_chunk and xp.dtype_name(present(inputs.weight)) == xp.dtype_name(inputs.scores)
            _, totals = loops.over_chunks(tokens, size, produce, stats, matmuls.add, matmuls.empty(False, rounds))
            totals = matmuls.summed(totals)
        return map_gradients(xp.cast_like, first.shard.gradients(totals, inputs), inputs)

    def _first_matmul(
        self, axes: Axes[A], inputs: Inputs[A], reference: Inputs[A] | None, batch: Batch[A], softmax: Softmax
    ) -> FirstMatmul[A]:
        shard = Shard(self.kernels.xp, axes, present(inputs.weight).shape[0], softmax, self.plan.fused)
        head, own = self.loops.operands(shard.head(inputs), self.plan), shard.batch(batch._replace(live=None))
        second = None if reference is None else self.loops.operands(shard.head(reference), self.plan)
        whole = present(batch.actions), softmax
        return FirstMatmul(self.kernels, self.loops.logits, self.plan, axes, shard, head, second, own, *whole)

    def _unit_slopes(self, batch: Batch[A], stats: RowStats[A]) -> Slopes[A]:
        return Slopes(self.kernels.xp.zeros_like(stats.logps) + UNIT_SLOPE / present(batch.inverse_temperature), None)

    def _walks(self, first: FirstMatmul[A], inputs: Inputs[A], tokens: Chunk[A], chunk_tokens: int) -> bool:
        """Whether runs of ids take less memory than chunks of tokens, which need a float32 dW and one chunk."""
        weight, needed = present(inputs.weight), self.loops.walk_bytes(first, tokens.indices.shape[0])
        spared = (4 - weight.itemsize) * weight.shape[1] + inputs.scores.itemsize * chunk_tokens
        return bool(self.wanted.weight) and not self.plan.paired and needed < weight.shape[0] * spared

    def _walk(
        self, matmuls: GradientMatmuls[A], tokens: Chunk[A], done: Backward[A], inputs: Inputs[A]
    ) -> Gradients[A]:
        like = Inputs(*[x if wanted else None for x, wanted in zip(inputs, self.wanted, strict=True)])
        totals = self.loops.walk(matmuls.first, tokens, done, like)
        if totals.scores is None:
            return totals
        zeros = present(matmuls._replace(wanted=Inputs(True)).empty(False, False).scores)
        slopes = self.kernels.take_all(tokens, done.slopes)
        *_, of_hidden = self.kernels.scale_chunk(tokens, slopes, None, zeros, False, (totals.scores, zeros))
        return totals._replace(scores=of_hidden)
