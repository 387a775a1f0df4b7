"""The backend interface, implemented in plain array operations.

The XLA and native backends are this class. The tuned ones override what they have a kernel for.
"""

from math import prod

from grpo_jax.semantics import softmax as sm
from grpo_jax.semantics import terms
from grpo_jax.semantics.advantages import Scaling, normalize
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
    Totals,
)
from grpo_jax.semantics.sums import Ragged, Rows, Segments, fold, tree_sum


def sequences_of(xp: Ops, batch: Batch, shape: tuple[int, ...]) -> Segments:
    return Rows(xp) if batch.cu_seqlens is None else Ragged(xp, batch.cu_seqlens, shape[1])


def per_token(sequences: Segments, value: Array | None) -> Array | None:
    return sequences.spread(value) if value is not None and value.ndim == 1 else value


class Kernels:
    """Logits are `[B, L, V]`, of which rows `offset` to `offset + T` score the tokens.

    A vocabulary shard starts at `first_column`. Its tile statistics are `[tiles, K, B, T]`, where the
    K fields are top, total, the action's capped logit (0 in other tiles) and, for entropy, weighted.
    """

    name: str

    def __init__(self, xp: Ops) -> None:
        self.xp = xp

    def _scalars(self, c: Coefficients, like: Array) -> Coefficients:
        return Coefficients(*(None if value is None else self.xp.scalar(value, like) for value in c))

    def _masked(self, mask: Array | None, value: Array) -> Array:
        return value if mask is None else self.xp.where(mask, value, 0)

    def _window(self, logits: Array, actions: Array, softmax: Softmax, first_column: Array) -> tuple[Array, Array]:
        """The scoring rows in float32 with padding excluded, and their columns' ids."""
        xp = self.xp
        x = xp.float32(logits[:, softmax.offset : softmax.offset + actions.shape[1]])
        columns = xp.arange(logits.shape[-1], logits) + first_column
        return xp.where(columns < softmax.vocab_size, x, sm.EXCLUDED), columns

    def tile_stats(
        self,
        logits: Array,
        actions: Array,
        mask: Array | None,
        softmax: Softmax,
        first_column: Array,
        tiles: int,
    ) -> Array:
        xp, width = self.xp, logits.shape[-1] // tiles
        x, columns = self._window(logits, actions, softmax, first_column)
        z = xp.materialize(sm.capped(xp, x, softmax.softcap)).reshape(*actions.shape, tiles, width)
        top = xp.maximum(xp.amax(z, -1), sm.LOWEST)
        exponent = sm.exponents(xp, z, top[..., None], 1 / softmax.temperature)
        power = xp.exp2(exponent)
        is_action = columns.reshape(tiles, width) == actions[..., None, None]
        fields = [top, tree_sum(xp, power), xp.where(is_action, z, 0.0).sum(-1)]
        if softmax.entropy:
            fields.append(tree_sum(xp, sm.entropy_terms(xp, exponent, power)))
        return self._masked(mask, xp.moveaxis(xp.stack(fields), -1, 0))

    def merge_tiles(self, tiles: Array, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        xp, inverse_temperature = self.xp, 1 / softmax.temperature
        fields = xp.materialize(xp.moveaxis(tiles, 0, -1))
        top = xp.amax(fields[0], -1)
        weighted = fields[3] if softmax.entropy else xp.zeros_like(fields[1])
        total, weighted = sm.rebased(xp, fields[0], fields[1], weighted, top[..., None], inverse_temperature)
        valid = (actions >= 0) & (actions < softmax.vocab_size)
        logps, entropy, log2_total = sm.token_stats(
            xp,
            fields[2].sum(-1),
            valid,
            top,
            tree_sum(xp, total),
            tree_sum(xp, weighted),
            inverse_temperature,
        )
        entropy = entropy if softmax.entropy else xp.zeros_like(logps)
        return RowStats(*(self._masked(mask, x) for x in (logps, entropy, top, log2_total)))

    def row_stats(self, logits: Array, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        return self.merge_tiles(self.tile_stats(logits, actions, mask, softmax, 0, 1), actions, mask, softmax)

    def row_factors(self, stats: RowStats, slopes: Slopes, softmax: Softmax) -> tuple[Array, Array, Array]:
        scale = 1.0 if slopes.upstream is None else slopes.upstream / slopes.denominator
        by_entropy = self.xp.zeros_like(slopes.logp) if slopes.entropy is None else slopes.entropy
        return sm.row_factors(self.xp, slopes.logp, by_entropy, stats.entropy, scale, 1 / softmax.temperature)

    def row_gradient(
        self,
        logits: Array,
        actions: Array,
        stats: RowStats,
        slopes: Slopes,
        softmax: Softmax,
        first_column: Array = 0,
        overwrite: bool = False,
    ) -> Array:
        """The gradient of the logits. With `overwrite`, a backend may put it in their place."""
        xp = self.xp
        x, columns = self._window(logits, actions, softmax, first_column)
        hit, base, tilt = (xp.materialize(factor)[..., None] for factor in self.row_factors(stats, slopes, softmax))
        gradient = sm.logit_gradient(
            xp,
            x,
            columns == actions[..., None],
            stats.top[..., None],
            stats.log2_total[..., None],
            (hit, base, tilt),
            1 / softmax.temperature,
            softmax.softcap,
        )
        gradient = xp.astype(xp.where((hit != 0) | (tilt != 0), gradient, 0.0), logits.dtype)
        return xp.pad_rows(gradient, softmax.offset, logits.shape[1])

    def count_active(self, batch: Batch, sequence_mean: bool) -> tuple[Array | None, Array]:
        """Each sequence's active tokens, if they are needed, and the normaliser's own denominator."""
        xp, shape = self.xp, batch.actions.shape
        if not sequence_mean:
            return None, prod(shape) * 1.0 if batch.mask is None else batch.mask.sum()
        ones = xp.float32(batch.actions == batch.actions if batch.mask is None else batch.mask)
        lengths = ones.sum(-1) if batch.cu_seqlens is None else sequences_of(xp, batch, shape).total(ones)
        return lengths, (lengths > 0).sum()

    def gains_from_single_pass(self, logits: Array, softmax: Softmax) -> bool:
        return False

    def single_pass(
        self, logits: Array, batch: Batch, c: Coefficients, plan: Plan, overwrite: bool = False
    ) -> tuple[RowStats, Array]:
        """Statistics, and the gradient for an upstream gradient of 1. Takes what `pipeline.foresee` returns."""
        xp, variant, c = self.xp, plan.variant, self._scalars(c, logits)
        stats = self.row_stats(logits, batch.actions, batch.mask, plan.softmax)
        inputs = (batch.old_logps, batch.ref_logps, batch.advantages, batch.weights, batch.lengths)
        by_logp, by_entropy = terms.lone_token_slopes(
            xp,
            terms.SURROGATES[variant.surrogate],
            terms.KL_ESTIMATORS[variant.kl_estimator],
            variant,
            c,
            stats.logps,
            *(per_token(Rows(xp), value) for value in inputs),
        )
        masked = (self._masked(batch.mask, slope) for slope in (by_logp, by_entropy))
        slopes = Slopes(*masked)._replace(upstream=xp.scalar(1.0, logits), denominator=c.denominator)
        return stats, self.row_gradient(logits, batch.actions, stats, slopes, plan.softmax, 0, overwrite)

    def settle_gradient(
        self, early: Array, logits: Array, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax
    ) -> Array:
        """The true gradient, given the one from `single_pass`, which it may use up.

        Rescaling `early` would round twice, and float16 may already have underflowed.
        """
        return self.row_gradient(logits, actions, stats, slopes, softmax)

    def advantages(self, rewards: Array, size: int, boundaries: Array | None, scaling: Scaling) -> Array:
        return normalize(self.xp, rewards, size, boundaries, scaling)

    def ratio_kl(self, logps: Array, batch: Batch) -> tuple[Array, Array, Array]:
        old_logps = None if batch.old_logps is None else self._masked(batch.mask, batch.old_logps)
        return terms.ratio_and_kl(self.xp, logps, old_logps, batch.ref_logps)

    def sequence_terms(
        self, logps: Array, entropy: Array, batch: Batch, c: Coefficients, plan: Plan
    ) -> tuple[Totals, Slopes]:
        xp, variant, c = self.xp, plan.variant, self._scalars(c, logps)
        sequences = sequences_of(xp, batch, logps.shape)
        none = xp.zeros_like(logps) != 0
        mask = ~none if batch.mask is None else batch.mask

        def total(values: Array) -> Array:
            return sequences.total(xp.where(mask, values, 0.0))

        length = sequences.spread(total(xp.float32(mask)))
        log_ratio = own_log_ratio = terms.log_ratio_of(xp, logps, batch.old_logps)
        if variant.ratio_level != "token":
            log_ratio = xp.broadcast_to(sequences.spread(total(own_log_ratio)) / length, logps.shape)
        policy, kl, by_ratio, by_logp, clipped_low, clipped_high = terms.token_terms(
            xp,
            terms.SURROGATES[variant.surrogate],
            terms.KL_ESTIMATORS[variant.kl_estimator],
            variant,
            c,
            logps,
            log_ratio,
            batch.ref_logps,
            per_token(sequences, batch.advantages),
            per_token(sequences, batch.weights),
        )
        if variant.ratio_level == "sequence":
            by_ratio = sequences.spread(total(by_ratio)) / length
        slopes = terms.token_slopes(xp, c, logps, by_ratio + by_logp, length if variant.sequence_mean else None)
        invalid = none
        if batch.actions is not None:
            invalid = (batch.actions < 0) | (batch.actions >= plan.softmax.vocab_size)
        flags = [xp.float32(flag) for flag in (mask, clipped_low, clipped_high, invalid)]
        totals = total(xp.stack([policy, kl, entropy, -own_log_ratio, *flags]))
        return Totals(totals[:4], xp.int32(totals[4:])), Slopes(*(self._masked(mask, s) for s in slopes))

    def summarize(self, totals: Totals, c: Coefficients, plan: Plan) -> Summary:
        xp, c = self.xp, self._scalars(c, totals.sums)
        sums, lengths = totals.sums, totals.counts[0]
        counts = xp.int32(totals.counts.sum(-1))
        denominator = tokens = xp.maximum(xp.float32(counts[0]), 1.0)
        if plan.variant.sequence_mean:
            sums = xp.concatenate([sums[:3] / xp.maximum(xp.float32(lengths), 1.0), sums[3:]])
            denominator = xp.maximum(xp.float32((lengths > 0).sum()), 1.0)
        if c.denominator is not None:
            denominator = xp.where(counts[0] > 0, c.denominator, 1.0)
        sums = fold(sums)
        means = sums[:3] / denominator
        metrics = xp.concatenate([means, sums[3:] / tokens, xp.float32(counts[1:3]) / tokens])
        loss = terms.total_loss(xp, c, means[0], means[1], means[2])
        return Summary(loss, metrics, counts[3], denominator, totals)
