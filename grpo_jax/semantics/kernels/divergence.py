"""The kernels that read the policy's and the reference's logits together, for the exact KL."""

from grpo_jax.semantics.formulas import divergence as dv
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.formulas.sums import tree_sum
from grpo_jax.semantics.kernels.objective import in_vocabulary, masked
from grpo_jax.semantics.kernels.vocabulary import VocabularyKernels, as_reference, inverse_temperatures
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Batch, Divergence, RowStats, Softmax, present

PAIR_FIELDS = 7
"""Of a tile of both rows: top, total and the action's logit of the policy, the same of the reference, and gaps."""


class DivergenceKernels(VocabularyKernels[A]):
    """`ref_logits` are shaped like `logits`. The policy's own statistics have the bits that they have without them."""

    def pair_tiles(
        self, logits: A, ref_logits: A, batch: Batch[A], softmax: Softmax, first_column: A | int, tiles: int
    ) -> tuple[A, A]:
        """The policy's `tile_stats`, and `[tiles, PAIR_FIELDS, B, T]`."""
        arguments = batch, softmax, first_column, tiles
        return self.tile_stats(logits, *arguments), self.pair_fields(logits, ref_logits, *arguments)

    def pair_fields(
        self, logits: A, ref_logits: A, batch: Batch[A], softmax: Softmax, first_column: A | int, tiles: int
    ) -> A:
        xp, actions, width = self.xp, present(batch.actions), logits.shape[-1] // tiles
        (x, columns), (y, _) = (self._window(rows, actions, softmax, first_column) for rows in (logits, ref_logits))
        x, y = (rows.reshape((*actions.shape, tiles, width)) for rows in (x, y))
        is_action = columns.reshape((tiles, width)) == actions[..., None, None]
        inverse, fields, drops = inverse_temperatures(xp, batch)[..., None, None], [], []
        for raw, capped in ((x, sm.capped(xp, x, softmax.softcap)), (y, as_reference(xp, y, softmax))):
            z = xp.materialize(xp.where(is_action, sm.EXCLUDED, capped))
            top = xp.maximum(xp.amax(z, -1), sm.LOWEST)
            total = tree_sum(xp, xp.exp2(sm.exponents(xp, z, top[..., None], inverse)))
            fields += [top, total, xp.where(is_action, raw, 0.0).sum(-1)]
            drops.append(z - top[..., None])
        gaps = tree_sum(xp, dv.gap_terms(xp, drops[0], drops[1], inverse, present(softmax.reference).forward))
        return masked(xp, batch.mask, xp.moveaxis(xp.stack([*fields, gaps]), -1, 0))

    def merge_pairs(self, tiles: A, batch: Batch[A], softmax: Softmax) -> Divergence[A]:
        xp, inverse, forward = self.xp, inverse_temperatures(self.xp, batch), present(softmax.reference).forward
        fields = xp.materialize(xp.moveaxis(tiles, 0, -1))
        tops, totals, picked, ref_tops, ref_totals, ref_picked, gaps = (fields[i] for i in range(PAIR_FIELDS))
        top, ref_top, each = xp.amax(tops, -1)[..., None], xp.amax(ref_tops, -1)[..., None], inverse[..., None]
        total = tree_sum(xp, sm.rebased(xp, tops, totals, totals, top, each)[0])
        ref_total = tree_sum(xp, sm.rebased(xp, ref_tops, ref_totals, ref_totals, ref_top, each)[0])
        gaps = dv.rebased_gaps(xp, dv.Stretch(tops, totals, ref_tops, ref_totals, gaps), top, ref_top, each, forward)
        others = dv.Stretch(top[..., 0], total, ref_top[..., 0], ref_total, tree_sum(xp, gaps))
        z, ref_z = sm.capped(xp, picked.sum(-1), softmax.softcap), as_reference(xp, ref_picked.sum(-1), softmax)
        found = dv.token_divergence(
            xp, z, ref_z, in_vocabulary(present(batch.actions), softmax), others, inverse, forward
        )
        return Divergence(*(masked(xp, batch.mask, x) for x in found))

    def pair_stats(self, logits: A, ref_logits: A, batch: Batch[A], softmax: Softmax) -> RowStats[A]:
        """`row_stats`, with the divergence."""
        own, both = self.pair_tiles(logits, ref_logits, batch, softmax, 0, 1)
        return self.merge_tiles(own, batch, softmax)._replace(divergence=self.merge_pairs(both, batch, softmax))
