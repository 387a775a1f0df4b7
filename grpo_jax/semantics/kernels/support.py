"""The kernels for tokens whose softmax covers only a few listed columns. They work on `Entries`."""

from abc import ABC, abstractmethod
from math import prod
from typing import Generic, NamedTuple

from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.formulas import divergence as dv
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.formulas.sums import Ragged, tree_sum
from grpo_jax.semantics.kernels.divergence import DivergenceKernels
from grpo_jax.semantics.kernels.vocabulary import as_reference, inverse_temperatures
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Backward, Batch, Inputs, Softmax, Support, present

RUN = 128
"""A frequent id has thousands of terms, too many for one program. So a tuned backend first adds up, in parallel, each
aligned run of this many terms that lies within one sum."""


class Terms(NamedTuple, Generic[A]):
    """Sums of a table's rows. Sum s has the terms from `offsets[s]` up to `offsets[s + 1]`, and spare ones follow."""

    sums: A  # [E], ascending: the sum that each term is in; for a spare term, the number of sums
    rows: A  # [E]
    factors: A  # [E]. Where it is 0, the row may hold anything
    offsets: A


class SupportKernels(DivergenceKernels[A], ABC):
    """In a `batch` that goes with entries, the actions count from this device's first column.

    The abstract methods update an array by index, which each twin's portable backend does in its own way.
    """

    def _slots(self, support: Support[A], tokens: int) -> tuple[A, A]:
        """The token and id in each slot of the caller's list, token after token."""
        xp, ids = self.xp, support.ids.reshape((-1,))
        slots = xp.arange(ids.shape[0], ids)
        if support.starts is None or ids.shape[0] == 0:
            return slots // max(support.ids.shape[-1], 1), ids
        # This device's tokens may own only some of the ids, and not in one stretch.
        ends = present(support.ends).reshape((-1,))
        own_ends = (ends - support.starts.reshape((-1,))).cumsum(0)
        owners, owned = xp.searchsorted(own_ends[:-1], slots, "right"), slots < own_ends[-1]
        return owners, xp.where(owned, ids[xp.where(owned, slots + (ends - own_ends)[owners], 0)], -1)

    def entries(self, batch: Batch[A], softmax: Softmax, first_column: A | int, width: int, tiles: int) -> Entries[A]:
        """Of this device's `width` columns. Here the actions are global, and there is at least one.

        The result does not depend on how the caller ordered, padded or repeated the ids, so no later sum does.
        """
        xp, actions = self.xp, present(batch.actions).reshape((-1,))
        count = actions.shape[0]
        tokens, ids = self._slots(present(batch.support), count)
        # An invalid action keeps an entry, which carries its NaN into the gradient.
        actions = xp.where((actions >= 0) & (actions < softmax.vocab_size), actions, 0)
        ids = xp.concatenate([xp.where((ids == actions[tokens]) | (ids >= softmax.vocab_size), -1, ids), actions])
        tokens, columns = xp.concatenate([tokens, xp.arange(count, ids)]), ids - first_column
        own = (columns >= 0) & (columns < width)
        own = own if batch.mask is None else own & batch.mask.reshape((-1,))[tokens]
        columns, tokens = xp.sort_by(xp.where(own, columns, width), tokens)  # which puts repeats side by side
        last = (columns[:-1] != columns[1:]) | (tokens[:-1] != tokens[1:])
        kept = xp.concatenate([last, columns[-1:] >= 0]) & (columns < width)
        segments = tokens if tiles == 1 else tokens * tiles + columns // (width // tiles)
        keys, columns = xp.where(kept, segments, count * tiles), xp.where(kept, columns, width)
        return Entries(*self.grouped(keys, count * tiles, columns))

    def grouped(self, keys: A, count: int, *values: A) -> tuple[A, ...]:
        """The keys and values in the stable order of the keys, then where each key up to `count` begins."""
        xp = self.xp
        ascending, order = xp.sort_by(keys, xp.arange(keys.shape[0], keys))
        offsets = xp.searchsorted(ascending, xp.int32(xp.arange(count + 1, keys)), "left")
        return ascending, *[x[order] for x in values], offsets

    def located(self, entries: Entries[A], count: int) -> tuple[A, A, A]:
        """Each entry's token among `count`, its column, and whether it is in use. A spare one gets 0 for both."""
        xp, segments = self.xp, entries.offsets.shape[0] - 1
        used = entries.segments < segments
        return xp.where(used, entries.segments // (segments // count), 0), xp.where(used, entries.columns, 0), used

    def listed_logits(self, logits: A, entries: Entries[A], length: int, offset: int) -> A:
        """Each entry's, in float32. A sequence's `length` tokens start at row `offset`."""
        tokens, columns, _ = self.located(entries, logits.shape[0] * length)
        return self.xp.float32(logits[tokens // length, tokens % length + offset, columns])

    def multiplied_logits(self, head: Inputs[A], entries: Entries[A], float32_logits: bool) -> A:
        """Each entry's, in float32, from `[tokens, H]` hidden states and a weight of any dtype."""
        xp = self.xp

        def rounded(x: A) -> A:
            return xp.float32(x if float32_logits else xp.materialize(xp.cast_like(x, head.scores)))

        logits = self.dots(head.scores, present(head.weight), entries)
        if head.bias is not None:
            logits = logits + rounded(head.bias[self.located(entries, head.scores.shape[0])[1]])
        return rounded(logits)

    def rows_as(self, table: A, rows: A, operand: A) -> A:
        """These rows in float32, as a matmul with `operand` would round them. No other row is cast."""
        xp, picked = self.xp, table[rows]
        if xp.dtype_name(table) != xp.dtype_name(operand):
            picked = xp.materialize(xp.cast_like(picked, operand))
        return xp.float32(picked)

    def dots(self, states: A, weight: A, entries: Entries[A]) -> A:
        """Each entry's row of `[tokens, H]` states times its row of the weight, in float32. Spare ones are junk."""
        xp, (tokens, columns, _) = self.xp, self.located(entries, states.shape[0])
        return tree_sum(xp, xp.float32(states[tokens]) * self.rows_as(weight, columns, states))

    def entry_stats(self, logits: A, entries: Entries[A], batch: Batch[A], softmax: Softmax, longest: int) -> A:
        """Tile statistics, from each entry's logit. No segment is longer than `longest`."""
        xp, actions = self.xp, present(batch.actions)
        tokens, _, _ = self.located(entries, prod(actions.shape))
        segments = Ragged(xp, entries.offsets, logits.shape[0], longest)
        is_action = entries.columns == actions.reshape((-1,))[tokens]
        z = xp.where(is_action, sm.EXCLUDED, sm.capped(xp, logits, softmax.softcap))[None]
        top = xp.where(segments.size(z) > 0, xp.maximum(segments.largest(z), sm.LOWEST), sm.LOWEST)
        exponent = sm.exponents(xp, z, segments.spread(top), inverse_temperatures(xp, batch).reshape((-1,))[tokens])
        power = xp.exp2(exponent)
        terms = [power, xp.where(is_action, logits, 0.0)[None]]
        if softmax.entropy:
            terms.append(sm.entropy_terms(xp, exponent, power))
        fields = xp.concatenate([top[None], segments.total(xp.stack(terms))])
        return xp.moveaxis(fields.reshape((len(terms) + 1, *actions.shape, -1)), -1, 0)

    def entry_gradient(self, logits: A, entries: Entries[A], done: Backward[A], softmax: Softmax) -> A:
        """The gradient of each entry's logit in float32; 0 for a spare one."""
        actions = present(done.batch.actions).reshape((-1,))
        tokens, _, used = self.located(entries, actions.shape[0])
        is_action = entries.columns == actions[tokens]
        gradient = self.logit_gradient(logits, is_action, done, softmax, lambda x: x.reshape((-1,))[tokens])
        return self.xp.where(used, gradient, 0.0)

    def entry_pairs(
        self, logits: A, ref_logits: A, entries: Entries[A], batch: Batch[A], softmax: Softmax, longest: int
    ) -> A:
        """`pair_fields`, from each entry's two logits."""
        xp, actions = self.xp, present(batch.actions)
        tokens, _, _ = self.located(entries, prod(actions.shape))
        segments = Ragged(xp, entries.offsets, logits.shape[0], longest)
        is_action = entries.columns == actions.reshape((-1,))[tokens]
        inverse = inverse_temperatures(xp, batch).reshape((-1,))[tokens]
        both = xp.stack([sm.capped(xp, logits, softmax.softcap), as_reference(xp, ref_logits, softmax)])
        z = xp.where(is_action, sm.EXCLUDED, both)[:, None]
        tops = xp.where(segments.size(z) > 0, xp.maximum(segments.largest(z), sm.LOWEST), sm.LOWEST)
        drops = z - xp.stack([segments.spread(top) for top in tops])
        gaps = dv.gap_terms(xp, drops[0], drops[1], inverse, present(softmax.reference).forward)
        picked = xp.where(is_action, xp.stack([logits, ref_logits]), 0.0)[:, None]
        sums = segments.total(xp.concatenate([xp.exp2(drops * (inverse * sm.LOG2E)), picked, gaps[None]]))
        fields = xp.stack([tops[0], sums[0], sums[2], tops[1], sums[1], sums[3], sums[4]])
        return xp.moveaxis(fields.reshape((fields.shape[0], *actions.shape, -1)), -1, 0)

    def entry_kl_gradient(
        self, logits: A, ref_logits: A, entries: Entries[A], done: Backward[A], softmax: Softmax
    ) -> A:
        """What an exact KL adds to `entry_gradient`."""
        tokens, _, used = self.located(entries, prod(done.stats.logps.shape))
        gradient = self.kl_gradient(logits, ref_logits, done, softmax, lambda x: x.reshape((-1,))[tokens])
        return self.xp.where(used, gradient, 0.0)

    @abstractmethod
    def weighted_sums(self, table: A, operand: A, terms: Terms[A], like: A) -> A:
        """`[sums, H]`: of `rows_as`, added in float32 in a fixed order, and rounded once to the dtype of `like`."""

    @abstractmethod
    def filled(self, logits: A, values: A, softmax: Softmax, overwrite: bool) -> A:
        """An array like the logits, with each token's value, which is 0 or NaN, all along its row."""

    @abstractmethod
    def scattered(self, target: A, entries: Entries[A], values: A, length: int, offset: int) -> A:
        """Undoes `listed_logits`: `target`, which it may use up, with each entry's value rounded and put in."""
