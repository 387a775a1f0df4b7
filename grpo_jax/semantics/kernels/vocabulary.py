"""The kernels that read or write logits."""

from collections.abc import Callable
from typing import Generic

from grpo_jax.semantics.formulas import divergence as dv
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.formulas import terms
from grpo_jax.semantics.formulas.sums import Rows, tree_sum
from grpo_jax.semantics.kernels.objective import as_scalars, in_vocabulary, masked, per_token
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.objective import Coefficients, Plan
from grpo_jax.semantics.records import Backward, Batch, RowStats, Slopes, Softmax, present, row_stats_of


def block_shape(shape: tuple[int, ...], elements: int) -> tuple[int, int]:
    """The sequences and tokens in a block of logits that has at most `elements`, or else is one row."""
    (sequences, tokens, _), rows = shape, max(elements // shape[2], 1)
    return max(min(rows // max(tokens, 1), sequences), 1), max(min(rows, tokens), 1)


def row_stays_on_chip(width: int, itemsize: int) -> bool:
    """Whether enough of a row survives in cache for a single pass to beat two, on an H100.

    Rows that do not start on 16 bytes load slowly, so more of them are in flight at once.
    """
    return width * itemsize <= (640 if width % 8 == 0 else 256) * 1024


def scale_of(slopes: Slopes[A]) -> A | float:
    return 1.0 if slopes.upstream is None else slopes.upstream / present(slopes.denominator)


def has_slope(slopes: Slopes[A]) -> A:
    """Which tokens have a gradient."""
    flags = slopes.logp != 0
    for slope in (slopes.entropy, slopes.kl):
        flags = flags if slope is None else flags | (slope != 0)
    return flags if slopes.score_ids is None else flags | ((slopes.score_ids != 0).sum(-1) > 0)


def as_reference(xp: Ops[A], ref_logits: A, softmax: Softmax) -> A:
    _, softcap, scale = present(softmax.reference)
    return dv.as_reference(xp, ref_logits, softcap, scale)


def inverse_temperatures(xp: Ops[A], batch: Batch[A]) -> A:
    """One for each token."""
    actions = present(batch.actions)
    return xp.broadcast_to(xp.scalar(present(batch.inverse_temperature), actions), actions.shape)


class VocabularyKernels(Generic[A]):
    """Logits are `[B, L, V]`, of which rows `offset` to `offset + T` score the tokens.

    Of a `batch` they read the actions, the mask and the inverse temperature, unless they say otherwise.

    A vocabulary shard starts at `first_column`. Its tile statistics are `[tiles, K, B, T]`, where the
    K fields are top, total, the action's logit (0 in other tiles) and, for entropy, weighted.
    """

    interpreted = False
    """Whether the kernels run in an interpreter, which XLA's partitioner cannot wrap."""

    def __init__(self, xp: Ops[A]) -> None:
        self.xp = xp

    def _window(self, logits: A, actions: A, softmax: Softmax, first_column: A | int) -> tuple[A, A]:
        """The scoring rows in float32 with padding excluded, and their columns' ids."""
        xp = self.xp
        x = xp.float32(logits[:, softmax.offset : softmax.offset + actions.shape[1]])
        columns = xp.arange(logits.shape[-1], logits) + first_column
        return xp.where(columns < softmax.vocab_size, x, sm.EXCLUDED), columns

    def tile_stats(self, logits: A, batch: Batch[A], softmax: Softmax, first_column: A | int, tiles: int) -> A:
        xp, actions, width = self.xp, present(batch.actions), logits.shape[-1] // tiles
        x, columns = self._window(logits, actions, softmax, first_column)
        x = x.reshape((*actions.shape, tiles, width))
        is_action = columns.reshape((tiles, width)) == actions[..., None, None]
        z = xp.materialize(xp.where(is_action, sm.EXCLUDED, sm.capped(xp, x, softmax.softcap)))
        top = xp.maximum(xp.amax(z, -1), sm.LOWEST)
        exponent = sm.exponents(xp, z, top[..., None], inverse_temperatures(xp, batch)[..., None, None])
        power = xp.exp2(exponent)
        fields = [top, tree_sum(xp, power), xp.where(is_action, x, 0.0).sum(-1)]
        if softmax.entropy:
            fields.append(tree_sum(xp, sm.entropy_terms(xp, exponent, power)))
        return masked(xp, batch.mask, xp.moveaxis(xp.stack(fields), -1, 0))

    def merge_tiles(self, tiles: A, batch: Batch[A], softmax: Softmax) -> RowStats[A]:
        xp, actions, inverse_temperature = self.xp, present(batch.actions), inverse_temperatures(self.xp, batch)
        fields = xp.materialize(xp.moveaxis(tiles, 0, -1))
        top = xp.amax(fields[0], -1)
        weighted = fields[3] if softmax.entropy else xp.zeros_like(fields[1])
        total, weighted = sm.rebased(xp, fields[0], fields[1], weighted, top[..., None], inverse_temperature[..., None])
        valid = in_vocabulary(actions, softmax)
        others = top, tree_sum(xp, total), tree_sum(xp, weighted)
        logps, entropy, top, log2_total = sm.token_stats(
            xp, fields[2].sum(-1), valid, others, inverse_temperature, softmax.softcap
        )
        entropy = entropy if softmax.entropy else xp.zeros_like(logps)
        return row_stats_of(masked(xp, batch.mask, x) for x in (logps, entropy, top, log2_total))

    def row_stats(self, logits: A, batch: Batch[A], softmax: Softmax) -> RowStats[A]:
        return self.merge_tiles(self.tile_stats(logits, batch, softmax, 0, 1), batch, softmax)

    def row_factors(self, done: Backward[A]) -> tuple[A, A, A]:
        xp, scale, (batch, stats, slopes) = self.xp, scale_of(done.slopes), done
        by_entropy = xp.zeros_like(slopes.logp) if slopes.entropy is None else slopes.entropy
        return sm.row_factors(
            xp, slopes.logp, by_entropy, stats.logps, stats.entropy, scale, inverse_temperatures(xp, batch)
        )

    def logit_gradient(self, x: A, is_action: A, done: Backward[A], softmax: Softmax, spread: Callable[[A], A]) -> A:
        """Of float32 logits in any layout. `spread` gives each logit its token's value."""
        xp, (batch, stats, _) = self.xp, done
        top, log2_total, inverse = map(spread, (stats.top, stats.log2_total, inverse_temperatures(xp, batch)))
        at_action, base, tilt = (spread(xp.materialize(factor)) for factor in self.row_factors(done))
        factors = at_action, base, tilt
        gradient = sm.logit_gradient(xp, x, is_action, top, log2_total, factors, inverse, softmax.softcap)
        return xp.where((base != 0) | (tilt != 0), gradient, 0.0)

    def kl_pull(self, done: Backward[A]) -> dv.Pull[A]:
        """For `divergence_gradient`."""
        xp, (batch, stats, slopes) = self.xp, done
        factor = dv.kl_factor(xp, present(slopes.kl), scale_of(slopes), inverse_temperatures(xp, batch))
        known = present(stats.divergence)
        return dv.Pull(factor, known.top, known.ref_top, known.ref_log2_total, known.centre)

    def kl_gradient(self, x: A, y: A, done: Backward[A], softmax: Softmax, spread: Callable[[A], A]) -> A:
        """What an exact KL adds to `logit_gradient`, where the reference's logits are `y`."""
        xp, (batch, stats, _), forward = self.xp, done, present(softmax.reference).forward
        top, log2_total, inverse = map(spread, (stats.top, stats.log2_total, inverse_temperatures(xp, batch)))
        pull, ref_z = dv.Pull(*map(spread, self.kl_pull(done))), as_reference(xp, y, softmax)
        return dv.divergence_gradient(xp, x, ref_z, top, log2_total, pull, inverse, softmax.softcap, forward)

    def row_gradient(
        self,
        logits: A,
        done: Backward[A],
        softmax: Softmax,
        first_column: A | int = 0,
        overwrite: bool = False,
        ref_logits: A | None = None,
    ) -> A:
        """The gradient of the logits. With `overwrite`, a backend may put it in their place.

        An exact KL's part needs `ref_logits`. That of score ids is left to `ScoreIdKernels`.
        """
        xp, actions = self.xp, present(done.batch.actions)
        x, columns = self._window(logits, actions, softmax, first_column)
        gradient = self.logit_gradient(x, columns == actions[..., None], done, softmax, lambda row: row[..., None])
        if ref_logits is not None:
            y, _ = self._window(ref_logits, actions, softmax, first_column)
            gradient = gradient + self.kl_gradient(x, y, done, softmax, lambda row: row[..., None])
        return xp.pad_rows(xp.cast_like(gradient, logits), softmax.offset, logits.shape[1])

    def fits_on_chip(self, logits: A, softmax: Softmax) -> bool:
        """Whether `single_pass` reads these logits from memory once, and so beats two passes."""
        return False

    def single_pass(
        self, logits: A, batch: Batch[A], c: Coefficients[A | float], plan: Plan, overwrite: bool = False
    ) -> tuple[RowStats[A], A]:
        """Statistics, and the gradient for an upstream gradient of 1. `batch` is unpacked; `c` has a denominator."""
        stats = self.row_stats(logits, batch, plan.softmax)
        slopes = self.early_slopes(stats.logps, batch, c, plan)
        return stats, self.row_gradient(logits, Backward(batch, stats, slopes), plan.softmax, 0, overwrite)

    def early_slopes(self, logps: A, batch: Batch[A], c: Coefficients[A | float], plan: Plan) -> Slopes[A]:
        """The slopes of a single pass, which takes the same `batch` and `c`."""
        xp, variant, scalars = self.xp, plan.variant, as_scalars(self.xp, c, logps)
        advantages, weights, lengths = (
            per_token(Rows(xp), x) for x in (batch.advantages, batch.weights, batch.lengths)
        )
        formulas, valid = terms.formulas_of(variant), in_vocabulary(present(batch.actions), plan.softmax)
        old, ref, custom = batch.old_logps, batch.ref_logps, None if batch.custom is None else batch.custom[:2]
        found = terms.early_token_slopes(
            xp, *formulas, variant, scalars, logps, old, ref, present(advantages), weights, lengths, custom, valid
        )
        by_logp, by_entropy = (masked(xp, batch.mask, slope) for slope in found)
        return Slopes(by_logp, by_entropy, xp.scalar(1.0, logps), scalars.denominator)

    def apply_upstream(
        self, unit_gradient: A, logits: A, done: Backward[A], softmax: Softmax, first_column: A | int
    ) -> A:
        """The true gradient, given the one from `single_pass`, which it may use up.

        Rescaling that one would round twice, and float16 may already have underflowed.
        """
        return self.row_gradient(logits, done, softmax, first_column)
