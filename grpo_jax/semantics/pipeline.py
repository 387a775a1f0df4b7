"""The order of a loss's steps, the same for every backend and every source of log-probabilities."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from grpo_jax.semantics.advantages import DEFAULT_SCALING
from grpo_jax.semantics.portable import Kernels, per_token, sequences_of
from grpo_jax.semantics.records import (
    Array,
    Batch,
    Coefficients,
    Ops,
    Plan,
    RowStats,
    Slopes,
    Softmax,
    Summary,
)

Inputs = tuple[Array, ...]
"""A scorer's differentiable arrays, or their gradients. Optional ones may be None."""


class Scorer(Protocol):
    """Turns differentiable inputs into log-probabilities, and slopes back into their gradients."""

    def stats(self, inputs: Inputs, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats: ...

    def single_pass(self, inputs: Inputs, batch: Batch, c: Coefficients, plan: Plan) -> tuple[RowStats, Any]:
        """Also gives the gradients for an upstream gradient of 1. Needed only if `plan.single_pass` is set."""

    def gradient(
        self, inputs: Inputs, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        """`early` is what `single_pass` left, or None."""


class GivenLogps:
    """The scorer of `(logps, entropy)` that the caller computed."""

    def __init__(self, xp: Ops) -> None:
        self.xp = xp

    def stats(self, inputs: Inputs, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        xp = self.xp
        logps = xp.float32(inputs[0])
        zeros = xp.zeros_like(logps)
        entropy = zeros if inputs[1] is None else xp.float32(inputs[1])
        return RowStats(xp.where(zeros == 0 if mask is None else mask, logps, 0.0), entropy, None, None)

    def gradient(
        self, inputs: Inputs, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        xp, scale = self.xp, slopes.upstream / slopes.denominator
        return tuple(
            None if value is None else xp.astype(xp.where(slope == 0, 0.0, slope * scale), value.dtype)
            for value, slope in zip(inputs, (slopes.logp, slopes.entropy), strict=True)
        )


class Evaluation(NamedTuple):
    summary: Summary
    advantages: Array
    stats: RowStats
    slopes: Slopes
    early: Any


def foresee(kernels: Kernels, batch: Batch, c: Coefficients, plan: Plan) -> tuple[Batch, Coefficients]:
    """Fills in what a token's gradient needs from other tokens, none of which depends on the logits.

    The batch comes back unpacked: its per-sequence values belong to rows of `actions`.
    """
    lengths = None
    if c.denominator is None or plan.variant.sequence_mean:
        lengths, denominator = kernels.count_active(batch, plan.variant.sequence_mean)
        c = c._replace(denominator=denominator) if c.denominator is None else c
    values = (batch.advantages, batch.weights, lengths)
    if batch.cu_seqlens is not None:
        sequences = sequences_of(kernels.xp, batch, batch.actions.shape)
        values = (
            per_token(sequences, values[0]),
            per_token(sequences, values[1]),
            per_token(sequences, lengths),
        )
    return Batch(batch.actions, batch.mask, batch.old_logps, batch.ref_logps, *values), c


def evaluate(
    kernels: Kernels,
    scorer: Scorer,
    inputs: Inputs,
    ref_logits: Array | None,
    batch: Batch,
    c: Coefficients,
    plan: Plan,
) -> Evaluation:
    """The forward pass."""
    actions, mask, early = batch.actions, batch.mask, None
    if ref_logits is not None:
        reference = scorer.stats((ref_logits,), actions, mask, plan.softmax._replace(entropy=False))
        batch = batch._replace(ref_logps=reference.logps)
    # The long kernel goes first where it can, so that the device works while the host queues the rest.
    stats = None if plan.single_pass else scorer.stats(inputs, actions, mask, plan.softmax)
    if batch.rewards is not None:
        advantages = kernels.advantages(batch.rewards, plan.group_size, batch.boundaries, DEFAULT_SCALING)
        batch = batch._replace(advantages=advantages, rewards=None, boundaries=None)
    if stats is None:
        stats, early = scorer.single_pass(inputs, *foresee(kernels, batch, c, plan), plan)
    totals, slopes = kernels.sequence_terms(stats.logps, stats.entropy, batch, c, plan)
    summary = kernels.summarize(totals, c, plan)
    return Evaluation(summary, batch.advantages, stats, slopes._replace(denominator=summary.denominator), early)


def chain(xp: Ops, slopes: Sequence[Array], upstream: Sequence[Array]) -> Array:
    """Σ slope·upstream over a function's outputs. An unused output adds nothing, even with an infinite slope."""
    return sum(xp.where(seed == 0, 0.0, seed * slope) for slope, seed in zip(slopes, upstream, strict=True))
