"""The kernels that take log-probabilities to the loss and its slopes. They see no logits."""

from collections.abc import Sequence
from math import prod
from typing import Generic, Protocol

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.formulas import terms
from grpo_jax.semantics.formulas.advantages import Scaling, normalize
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.formulas.sums import Ragged, Rows, Segments, fold
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.objective import Coefficients, Plan, Summary, Totals
from grpo_jax.semantics.records import Batch, CustomTerms, RowStats, ScoreIdStats, Slopes, Softmax, Support, present


class TokenFunction(Protocol[A]):
    def __call__(self, arguments: Sequence[A], /) -> CustomTerms[A]:
        """From the arguments of `CustomSurrogate.loss`, each as `[n]` or `[n, K]`."""


def sequences_of(xp: Ops[A], batch: Batch[A], tokens: int) -> Segments[A]:
    return Rows(xp) if batch.cu_seqlens is None else Ragged(xp, batch.cu_seqlens, tokens)


def per_token(sequences: Segments[A], value: A | None) -> A | None:
    return sequences.spread(value) if value is not None and value.ndim == 1 else value


def masked(xp: Ops[A], mask: A | None, value: A) -> A:
    return value if mask is None else xp.where(mask, value, 0)


def in_vocabulary(actions: A, softmax: Softmax) -> A:
    return (actions >= 0) & (actions < softmax.vocab_size)


def as_scalars(xp: Ops[A], c: Coefficients[A | float], like: A) -> Coefficients[A]:
    return Coefficients._make([None if value is None else xp.scalar(value, like) for value in c])


def _flat(xp: Ops[A], x: A, tokens: tuple[int, ...]) -> A:
    return xp.broadcast_to(x, (*tokens, *x.shape[2:])).reshape((prod(tokens), *x.shape[2:]))


def with_custom_terms(
    xp: Ops[A], function: TokenFunction[A] | None, logps: A, at_ids: ScoreIdStats[A] | None, batch: Batch[A]
) -> Batch[A]:
    if function is None:
        return batch
    score_logps = [] if at_ids is None else [at_ids.logps[..., 1:]]
    sequences, shape = sequences_of(xp, batch, logps.shape[1]), logps.shape
    old_logps = logps if batch.old_logps is None else batch.old_logps
    given = logps, old_logps, batch.advantages, *score_logps, *(batch.extras or ())
    loss, slope, by_score_logps = function([_flat(xp, present(per_token(sequences, x)), shape) for x in given])
    by_score_logps = None if by_score_logps is None else by_score_logps.reshape(score_logps[0].shape)
    return batch._replace(extras=None, custom=CustomTerms(loss.reshape(shape), slope.reshape(shape), by_score_logps))


def score_id_slopes(xp: Ops[A], slopes: A, stats: RowStats[A], batch: Batch[A]) -> A:
    """A score id that is -1, masked or impossible has none."""
    has_one = (present(batch.score_ids) != -1) & (present(stats.score_ids).logps != EXCLUDED)
    return xp.where((has_one if batch.mask is None else has_one & batch.mask[..., None])[..., 1:], slopes, 0.0)


def custom_score_id_slopes(xp: Ops[A], stats: RowStats[A], batch: Batch[A], divisor: A | float) -> A:
    """The caller's surrogate's, at score ids. The weights are per token, as `divisor` may be."""
    pull = (xp.zeros_like(stats.logps) + (1.0 if batch.weights is None else batch.weights)) / divisor
    return score_id_slopes(
        xp, terms.chained(xp, pull[..., None], present(present(batch.custom).score_ids)), stats, batch
    )


class ObjectiveKernels(Generic[A]):
    """The built-in objective, whose formulas are in `terms`."""

    def __init__(self, xp: Ops[A]) -> None:
        self.xp = xp

    def delimit(self, batch: Batch[A], tokens: int) -> Batch[A]:
        """A packed batch with offsets that are safe to index with, and a mask that leaves out the spare rows.

        If the given offsets are wrong, the rewards or advantages turn to NaN.
        """
        xp, field = self.xp, "advantages" if batch.rewards is None else "rewards"
        offsets, valid = checks.safe_offsets(xp, present(batch.cu_seqlens), tokens, partition=False)
        mask, values = checks.active(xp, batch.mask, offsets, tokens), getattr(batch, field)
        return batch._replace(cu_seqlens=offsets, mask=mask, **{field: checks.nan_unless(xp, valid, values)})

    def vet_supports(self, batch: Batch[A], vocab_size: int) -> Batch[A]:
        """Gives a token an invalid action if its support is empty, or has an id outside the vocabulary.

        If any stretch of flat ids runs backwards or leaves them, all become empty.
        """
        xp, (ids, starts, ends) = self.xp, present(batch.support)
        flags = ids >= 0, (ids < -1) | (ids >= vocab_size)
        if starts is None or ends is None:
            listed, outside = [x.sum(-1) for x in flags]
        else:
            sound = ((starts >= 0) & (starts <= ends) & (ends <= ids.shape[0])).all()
            starts, ends = xp.where(sound, starts, 0), xp.where(sound, ends, 0)
            before = [xp.concatenate([sound[None], x]).cumsum(0) for x in flags]  # the first entry cancels
            listed, outside = [x[ends] - x[starts] for x in before]
        actions = xp.where((listed > 0) & (outside == 0), present(batch.actions), -1)
        return batch._replace(actions=actions, support=Support(ids, starts, ends))

    def advantages(self, rewards: A, size: int, boundaries: A | None, scaling: Scaling) -> A:
        return normalize(self.xp, rewards, size, boundaries, scaling)

    def count_active(self, batch: Batch[A], sequence_mean: bool) -> tuple[A | None, A | float]:
        """Each sequence's active tokens, if they are needed, and the normaliser's own denominator."""
        xp, actions = self.xp, present(batch.actions)
        if not sequence_mean:
            return None, prod(actions.shape) * 1.0 if batch.mask is None else batch.mask.sum()
        active = actions == actions if batch.mask is None else batch.mask
        if batch.cu_seqlens is None:
            lengths = active.sum(-1)
        else:
            before = xp.pad_rows(active[..., None], 1, active.shape[1] + 1).cumsum(1)[0, batch.cu_seqlens, 0]
            lengths = before[1:] - before[:-1]
        return xp.float32(lengths), (lengths > 0).sum()

    def may_have_slope(self, batch: Batch[A], c: Coefficients[A | float], plan: Plan) -> A | None:
        """The active tokens, less those whose slope is 0 whatever their log-probability. None if that is all of them.

        An invalid action counts, so that its NaN reaches the gradient.
        """
        has_kl = batch.ref_logps is not None or plan.softmax.reference is not None
        everywhere = [c.entropy_coef, c.beta] if has_kl else [c.entropy_coef]
        if any(isinstance(coefficient, float) and coefficient != 0 for coefficient in everywhere):
            return None
        if plan.variant.surrogate == terms.CUSTOM and batch.weights is None:
            return None
        xp, actions = self.xp, present(batch.actions)
        sequences = sequences_of(xp, batch, actions.shape[1])
        pull, weights = present(per_token(sequences, batch.advantages)), per_token(sequences, batch.weights)
        if plan.variant.surrogate == terms.CUSTOM:  # which may have a slope where the advantage is 0
            pull = xp.where(pull == pull, 1.0, pull)
        live = ((pull if weights is None else pull * weights) != 0) | ~in_vocabulary(actions, plan.softmax)
        if plan.variant.ratio_level == "sequence":  # where each token takes a share of the others' slopes
            live = live | (sequences.spread(sequences.total(masked(xp, batch.mask, xp.float32(live)))) > 0)
        for coefficient in everywhere:
            live = live if isinstance(coefficient, float) else live | (coefficient != 0)
        return live if batch.mask is None else live & batch.mask

    def ratio_kl(self, logps: A, batch: Batch[A]) -> tuple[A, A, A]:
        """The ratio, which is its own slope, then k3 and its slope."""
        old_logps = None if batch.old_logps is None else masked(self.xp, batch.mask, batch.old_logps)
        return terms.ratio_and_kl(self.xp, logps, old_logps, present(batch.ref_logps))

    def ratio_kl_slope(self, slopes: tuple[A, A], upstream: tuple[A, A]) -> A:
        """The slope in logp, from those of the ratio and k3 and the upstream gradient of each."""
        return terms.chained(self.xp, upstream[0], slopes[0]) + terms.chained(self.xp, upstream[1], slopes[1])

    def sequence_terms(
        self, stats: RowStats[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> tuple[Totals[A], Slopes[A]]:
        xp, logps, variant, scalars = self.xp, stats.logps, plan.variant, as_scalars(self.xp, c, stats.logps)
        sequences = sequences_of(xp, batch, logps.shape[1])
        none = xp.zeros_like(logps) != 0
        mask = ~none if batch.mask is None else batch.mask

        def total(values: A) -> A:
            return sequences.total(xp.where(mask, values, 0.0))

        length = sequences.spread(total(xp.float32(mask)))
        log_ratio = own_log_ratio = terms.log_ratio_of(xp, logps, batch.old_logps)
        if variant.ratio_level != "token":
            log_ratio = xp.broadcast_to(sequences.spread(total(own_log_ratio)) / length, logps.shape)
        valid = None if batch.actions is None else in_vocabulary(batch.actions, plan.softmax)
        advantages, weights = present(per_token(sequences, batch.advantages)), per_token(sequences, batch.weights)
        formulas, ref_logps = terms.formulas_of(variant), batch.ref_logps
        custom = None if batch.custom is None else batch.custom[:2]
        policy, kl, by_ratio, by_logp, clipped_low, clipped_high = terms.token_terms(
            xp, *formulas, variant, scalars, logps, log_ratio, ref_logps, advantages, weights, custom, valid
        )
        if variant.ratio_level == "sequence":
            by_ratio = sequences.spread(total(by_ratio)) / length
        divisor = length if variant.sequence_mean else None
        slopes = Slopes(
            *(masked(xp, mask, x) for x in terms.token_slopes(xp, scalars, logps, by_ratio + by_logp, divisor))
        )
        if stats.divergence is not None:
            kl, by_kl = terms.exact_kl_terms(xp, scalars, stats.divergence.kl, divisor)
            slopes = slopes._replace(kl=masked(xp, mask, by_kl))
        invalid = none if valid is None else ~valid
        flags = [xp.float32(flag) for flag in (mask, clipped_low, clipped_high, invalid)]
        totals = total(xp.stack([policy, kl, stats.entropy, -own_log_ratio, *flags]))
        return Totals(totals[:4], xp.int32(totals[4:])), slopes

    def summarize(self, totals: Totals[A], c: Coefficients[A | float], plan: Plan) -> Summary[A]:
        xp, scalars = self.xp, as_scalars(self.xp, c, totals.sums)
        sums, lengths = totals.sums, totals.counts[0]
        counts = xp.int32(totals.counts.sum(-1))
        denominator = tokens = xp.maximum(xp.float32(counts[0]), 1.0)
        if plan.variant.sequence_mean:
            sums = xp.concatenate([sums[:3] / xp.maximum(xp.float32(lengths), 1.0), sums[3:]])
            denominator = xp.maximum(xp.float32((lengths > 0).sum()), 1.0)
        if scalars.denominator is not None:
            denominator = xp.where(counts[0] > 0, scalars.denominator, 1.0)
        sums = fold(sums)
        means = sums[:3] / denominator
        metrics = xp.concatenate([means, sums[3:] / tokens, xp.float32(counts[1:3]) / tokens])
        loss = terms.total_loss(xp, scalars, means[0], means[1], means[2])
        return Summary(loss, metrics, counts[3], denominator, totals)
