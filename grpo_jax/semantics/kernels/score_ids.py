"""The kernels for each token's score ids: its action, and then the caller's K. `formulas.score_ids` has the method."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple

from grpo_jax.semantics.formulas import score_ids as formulas
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.formulas.sums import tree_sum
from grpo_jax.semantics.kernels.objective import masked
from grpo_jax.semantics.kernels.vocabulary import VocabularyKernels, has_slope, inverse_temperatures, scale_of
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Backward, Batch, RowStats, ScoreIdStats, Softmax, T, present


class Sparse(NamedTuple, Generic[T]):
    """`[B, T, 1 + K]`: the gradient at the score ids, in float32. A row has each column once, and -1 elsewhere."""

    columns: T
    gradients: T


class ScoreIdKernels(VocabularyKernels[A], ABC):
    def picked(self, logits: A, columns: A, offset: int) -> A:
        """The logits at each token's columns in float32, and -inf at a column that these logits do not have."""
        xp, own = self.xp, (columns >= 0) & (columns < logits.shape[2])
        rows = logits[:, offset : offset + columns.shape[1]]
        # A compiler could compute these logits again, and skip the rounding that their row's statistics saw.
        picked = xp.stored(xp.materialize(xp.take_along(rows, xp.where(own, columns, 0))))
        return xp.where(own, xp.float32(picked), EXCLUDED)

    def score_id_stats(self, picked: list[A], stats: RowStats[A], batch: Batch[A], softmax: Softmax) -> ScoreIdStats[A]:
        """From the policy's `picked` logits and, under an exact KL, the reference's."""
        xp, ids, inverse = self.xp, present(batch.score_ids), inverse_temperatures(self.xp, batch)[..., None]
        top, log2_total = stats.top[..., None], stats.log2_total[..., None]
        logps = formulas.score_id_logp(xp, picked[0], top, log2_total, inverse, softmax.softcap)
        logps = xp.where(ids == -1, 0.0, xp.where(ids == ids[..., :1], stats.logps[..., None], logps))
        return ScoreIdStats(masked(xp, None if batch.mask is None else batch.mask[..., None], logps), *picked)

    def split(self, done: Backward[A], softmax: Softmax) -> tuple[Backward[A], Sparse[A] | None]:
        """What `row_gradient` takes, and what is `overwritten` in its result."""
        batch, stats, slopes = done
        if stats.score_ids is None:
            return done, None
        total, sparse = self.sparse_terms(done, softmax)
        dense = (
            batch._replace(score_ids=None),
            stats._replace(score_ids=None),
            slopes._replace(logp=total, score_ids=None),
        )
        return Backward(*dense), sparse

    def sparse_terms(self, done: Backward[A], softmax: Softmax) -> tuple[A, Sparse[A]]:
        """Each token's total slope, and its gradient at its score ids."""
        xp, (batch, stats, slopes) = self.xp, done
        own = xp.concatenate([slopes.logp[..., None], present(slopes.score_ids)], -1)
        total, order = tree_sum(xp, own), xp.argsort(present(batch.score_ids))  # which puts repeats side by side
        ids, own = xp.take_along(present(batch.score_ids), order), xp.take_along(own, order)
        logps, x, y = (None if x is None else xp.take_along(x, order) for x in present(stats.score_ids))
        count, place, reach = ids.shape[2], xp.arange(ids.shape[2], ids), 1
        while reach < count:  # until the last of each id has the sum of its slopes
            own = xp.where((place >= reach) & (ids == xp.roll(ids, reach, -1)), own + xp.roll(own, reach, -1), own)
            reach *= 2
        kept = ((place == count - 1) | (ids != xp.roll(ids, -1, -1))) & has_slope(slopes)[..., None]

        by_entropy = xp.zeros_like(total) if slopes.entropy is None else slopes.entropy
        row = total[..., None], by_entropy[..., None], stats.entropy[..., None]
        x, inverse = present(x), inverse_temperatures(xp, batch)[..., None]
        values = formulas.score_id_gradient(xp, x, present(logps), own, row, scale_of(slopes), inverse, softmax.softcap)
        if y is not None:
            values = values + self.kl_gradient(x, y, done, softmax, lambda value: value[..., None])
        return total, Sparse(xp.where(kept & (ids >= 0), ids, -1), values)

    @abstractmethod
    def overwritten(self, gradient: A, sparse: Sparse[A], first_column: A | int, offset: int) -> A:
        """`gradient`, which it may use up, with the values of the columns that it has rounded and put in."""
