"""The order of a call's steps, which is the same for every source, split, objective and framework."""

import dataclasses
from typing import Generic, NamedTuple

import numpy as np

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, Scored
from grpo_jax.semantics.formulas.advantages import DEFAULT_SCALING
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.kernels.objective import (
    ObjectiveKernels,
    TokenFunction,
    custom_score_id_slopes,
    masked,
    per_token,
    score_id_slopes,
    sequences_of,
    with_custom_terms,
)
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.objective import Coefficients, Plan, SinglePass, Summary, Totals
from grpo_jax.semantics.records import (
    Backward,
    Batch,
    Gradients,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    map_arrays,
    present,
)
from grpo_jax.semantics.sources.interface import Source


class Evaluation(NamedTuple, Generic[A]):
    """What a loss's forward pass leaves."""

    summary: Summary[A]
    advantages: A
    stats: RowStats[A]
    slopes: Slopes[A]
    carried: Carried[A]


def with_inverse_temperature(xp: Ops[A], batch: Batch[A], softmax: Softmax) -> Batch[A]:
    """A number and an array of it give the same bits. A temperature that is not positive and finite gives NaN."""
    temperature = batch.temperature
    if temperature is None:
        return batch
    if isinstance(temperature, float):
        # PyTorch divides a number by a tensor in these two steps, and JAX always has an array.
        is_one = temperature == softmax.logit_scale == 1
        inverse = 1.0 if is_one else np.float32(1) / np.float32(temperature) * np.float32(softmax.logit_scale)
        return batch._replace(temperature=None, inverse_temperature=float(inverse))
    values = softmax.logit_scale / xp.materialize(temperature)  # a compiler would divide a constant its own way
    values = xp.where(values > 0, values, float("nan"))  # from 0 it is infinite, which the softmax turns to NaN
    return batch._replace(temperature=None, inverse_temperature=xp.broadcast_to(values, present(batch.actions).shape))


def logps_of(stats: RowStats[A]) -> A:
    """What a scoring function returns."""
    return stats.logps if stats.score_ids is None else stats.score_ids.logps[..., 1:]


def slopes_from(xp: Ops[A], stats: RowStats[A], batch: Batch[A], by_logp: A | None, by_entropy: A | None) -> Slopes[A]:
    """From the upstream gradients of a scoring function. A token that is masked or impossible has none."""
    by_logp = xp.zeros_like(logps_of(stats)) if by_logp is None else by_logp
    by_entropy = None if by_entropy is None else masked(xp, batch.mask, by_entropy)
    if stats.score_ids is not None:
        return Slopes(xp.zeros_like(stats.logps), by_entropy, score_ids=score_id_slopes(xp, by_logp, stats, batch))
    return Slopes(masked(xp, batch.mask, xp.where(stats.logps == EXCLUDED, 0.0, by_logp)), by_entropy)


@dataclasses.dataclass
class Pipeline(Generic[A]):
    """Three independent values. Its methods take one device's arrays, which carry no gradient."""

    source: Source[A]
    axes: Axes[A]
    objective: ObjectiveKernels[A]
    surrogate: TokenFunction[A] | None = None  # the caller's own, as part of the objective

    def stats(
        self, inputs: Inputs[A], batch: Batch[A], softmax: Softmax, reference: Inputs[A] | None = None
    ) -> Scored[A]:
        rows = self._rows(inputs, self._vetted(batch, softmax).for_scoring(), softmax)
        stats, carried = self.source.forward(self.axes, inputs, reference, *rows, None)
        return self.axes.to_tokens(stats, batch, softmax), carried

    def evaluate(
        self, inputs: Inputs[A], reference: Inputs[A] | None, batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> Evaluation[A]:
        """The forward pass of a loss. Devices that share the batch repeat the same sums on the same values."""
        objective, batch = self.objective, self._vetted(batch, plan.softmax)
        if batch.cu_seqlens is not None:
            batch = objective.delimit(batch, (inputs.scores if batch.actions is None else batch.actions).shape[1])
        if reference is not None and plan.softmax.reference is None:  # an estimator needs only its log-probabilities
            scored, _ = self.stats(reference, batch._replace(score_ids=None), plan.softmax._replace(entropy=False))
            batch, reference = batch._replace(ref_logps=scored.logps), None
        if self.source.skips_tokens:
            batch = self._with_advantages(batch, plan)
            batch = batch._replace(live=objective.may_have_slope(batch, c, plan))
        if plan.single_pass:
            batch = self._with_advantages(batch, plan)
        rows, early = self._for_single_pass(batch, c, plan) if plan.single_pass else (batch.for_scoring(), None)
        rows, softmax = self._rows(inputs, rows, plan.softmax)
        stats, carried = self.source.forward(self.axes, inputs, reference, rows, softmax, early)
        stats = self.axes.to_tokens(stats, batch, plan.softmax)
        batch = self._with_advantages(batch, plan)  # only now, so that the device works while the host queues the rest
        batch = with_custom_terms(objective.xp, self.surrogate, stats.logps, stats.score_ids, batch)
        summary, slopes = self.conclude(stats, batch, c, plan)
        return Evaluation(summary, present(batch.advantages), stats, slopes, carried)

    def conclude(
        self, stats: RowStats[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> tuple[Summary[A], Slopes[A]]:
        """The objective, once every token is scored."""
        totals, slopes = self.objective.sequence_terms(stats, batch, c, plan)
        summary = self.objective.summarize(Totals(*self.axes.gather(totals, "batch", 1)), c, plan)
        slopes = Slopes(slopes.logp, slopes.entropy, None, summary.denominator, kl=slopes.kl)
        if stats.score_ids is None:
            return summary, slopes
        xp = self.objective.xp
        sequences = sequences_of(xp, batch, stats.logps.shape[1])
        lengths = sequences.spread(xp.float32(totals.counts[0])) if plan.variant.sequence_mean else 1.0
        batch = batch._replace(weights=per_token(sequences, batch.weights))
        return summary, slopes._replace(score_ids=custom_score_id_slopes(xp, stats, batch, lengths))

    def gradient(
        self,
        inputs: Inputs[A],
        done: Backward[A],
        softmax: Softmax,
        carried: Carried[A],
        reference: Inputs[A] | None = None,
    ) -> Gradients[A]:
        """The backward pass, of a loss or of `stats`. Only an exact KL reads the `reference` again."""
        batch = done.batch if carried else self._vetted(done.batch, softmax)
        done = Backward(with_inverse_temperature(self.objective.xp, batch, softmax), done.stats, done.slopes)
        return self.source.backward(
            self.axes, inputs, reference, *self.axes.to_rows(done, inputs.scores.shape[1], softmax), carried
        )

    def _rows(self, inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> tuple[Batch[A], Softmax]:
        """As a source takes them."""
        return self.axes.to_rows(
            with_inverse_temperature(self.objective.xp, batch, softmax), inputs.scores.shape[1], softmax
        )

    def _vetted(self, batch: Batch[A], softmax: Softmax) -> Batch[A]:
        return batch if batch.support is None else self.objective.vet_supports(batch, softmax.vocab_size)

    def _with_advantages(self, batch: Batch[A], plan: Plan) -> Batch[A]:
        if batch.rewards is None:
            return batch
        (rewards,) = self.axes.gather([batch.rewards], "batch", 0)  # a group may straddle devices
        advantages = self.objective.advantages(rewards, plan.group_size, batch.boundaries, DEFAULT_SCALING)
        return batch._replace(advantages=self.axes.own(advantages, "batch", 0), rewards=None, boundaries=None)

    def _for_single_pass(
        self, batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> tuple[Batch[A], SinglePass[A]]:
        """Fills in what a token's slope needs from other tokens, none of which depends on the logits."""
        lengths = None
        if c.denominator is None or plan.variant.sequence_mean:
            lengths, count = self.objective.count_active(batch, plan.variant.sequence_mean)
            c = c._replace(denominator=self.axes.total(count, "batch")) if c.denominator is None else c
        is_plain = lengths is None and batch.cu_seqlens is None
        unpacked = batch if is_plain else batch._replace(lengths=lengths, cu_seqlens=None)
        if batch.cu_seqlens is not None:  # a source knows rows, and not sequences
            sequences = sequences_of(self.objective.xp, batch, present(batch.actions).shape[1])
            unpacked = map_arrays(lambda value: per_token(sequences, value), unpacked)
        return unpacked, SinglePass(c, plan)
