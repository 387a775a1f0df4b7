"""Sources for tokens that were sampled from a support: only the listed logits are read, or computed."""

import dataclasses
from abc import ABC, abstractmethod
from math import prod
from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, Entries, EntryLogits, Scored
from grpo_jax.semantics.kernels.divergence import PAIR_FIELDS
from grpo_jax.semantics.kernels.support import SupportKernels, Terms
from grpo_jax.semantics.kernels.vocabulary import has_slope
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, Softmax, present
from grpo_jax.semantics.sources.interface import map_gradients


@dataclasses.dataclass(frozen=True)
class SupportSource(ABC, Generic[A]):
    """The softmax over each token's entries. A subclass gives their logits, and takes their gradient further."""

    kernels: SupportKernels[A]
    wanted: Inputs[bool]
    carries: bool  # otherwise the backward pass finds the entries and their logits again

    skips_tokens = False

    @abstractmethod
    def _logits(self, inputs: Inputs[A], entries: Entries[A], shape: tuple[int, ...], offset: int) -> A:
        """In float32, for tokens of this shape."""

    @abstractmethod
    def _pulled_back(
        self, axes: Axes[A], inputs: Inputs[A], entries: Entries[A], gradient: A, done: Backward[A], softmax: Softmax
    ) -> Gradients[A]:
        """From the gradient of each entry's logit."""

    def _find(self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> EntryLogits[A]:
        width = _width(inputs)
        entries = self.kernels.entries(batch, softmax, axes.first_column(width), width, axes.tiles or 1)
        return EntryLogits(entries, self._logits(inputs, entries, present(batch.actions).shape, softmax.offset))

    def forward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        batch: Batch[A],
        softmax: Softmax,
        early: SinglePass[A] | None,
    ) -> Scored[A]:
        xp, actions, support = self.kernels.xp, present(batch.actions), present(batch.support)
        carried, tiles, both = None, axes.tiles or 1, None
        if prod(actions.shape):
            entries, logits = self._find(axes, inputs, batch, softmax)
            longest = min(support.ids.shape[-1] + 1, _width(inputs) // tiles)
            own = self.kernels.entry_stats(logits, entries, local := _local(axes, inputs, batch), softmax, longest)
            if reference is not None:
                ref_logits = self._logits(reference, entries, actions.shape, softmax.offset)
                both = self.kernels.entry_pairs(logits, ref_logits, entries, local, softmax, longest)
            carried = EntryLogits(entries, logits) if self.carries and any(self.wanted) else None
        else:
            own = xp.broadcast_to(xp.float32(actions), (tiles, 3 + softmax.entropy, *actions.shape))
            both = None if reference is None else xp.broadcast_to(own[:, :1], (tiles, PAIR_FIELDS, *actions.shape))
        stats = self.kernels.merge_tiles(axes.all_tiles(own), batch, softmax)
        if both is not None:
            stats = stats._replace(divergence=self.kernels.merge_pairs(axes.all_tiles(both), batch, softmax))
        return stats, carried

    def backward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        done: Backward[A],
        softmax: Softmax,
        carried: Carried[A],
    ) -> Gradients[A]:
        batch, stats, slopes = done
        if not prod(stats.logps.shape):
            return map_gradients(lambda _, x: self.kernels.xp.zeros_like(x), inputs, inputs)
        if not isinstance(carried, EntryLogits):
            carried = self._find(axes, inputs, batch._replace(mask=has_slope(slopes)), softmax)
        entries, logits = carried
        own = done._replace(batch=_local(axes, inputs, batch))
        gradient = self.kernels.entry_gradient(logits, entries, own, softmax)
        if reference is not None:
            ref_logits = self._logits(reference, entries, stats.logps.shape, softmax.offset)
            gradient = gradient + self.kernels.entry_kl_gradient(logits, ref_logits, entries, own, softmax)
        return self._pulled_back(axes, inputs, entries, gradient, done, softmax)


def _width(inputs: Inputs[A]) -> int:
    return inputs.scores.shape[2] if inputs.weight is None else inputs.weight.shape[0]


def _local(axes: Axes[A], inputs: Inputs[A], batch: Batch[A]) -> Batch[A]:
    if axes.degree("vocabulary") == 1:
        return batch
    return batch._replace(actions=present(batch.actions) - axes.first_column(_width(inputs)))


@dataclasses.dataclass(frozen=True)
class SupportLogits(SupportSource[A]):
    overwrite: bool = False

    def _logits(self, inputs: Inputs[A], entries: Entries[A], shape: tuple[int, ...], offset: int) -> A:
        return self.kernels.listed_logits(inputs.scores, entries, shape[1], offset)

    def _pulled_back(
        self, axes: Axes[A], inputs: Inputs[A], entries: Entries[A], gradient: A, done: Backward[A], softmax: Softmax
    ) -> Gradients[A]:
        xp, (_, stats, slopes) = self.kernels.xp, done
        broken = has_slope(slopes) & (stats.logps != stats.logps)  # as over the whole vocabulary, its row is NaN
        target = self.kernels.filled(inputs.scores, xp.where(broken, float("nan"), 0.0), softmax, self.overwrite)
        return Inputs(self.kernels.scattered(target, entries, gradient, broken.shape[1], softmax.offset))


@dataclasses.dataclass(frozen=True)
class SupportHead(SupportSource[A]):
    """A dot product for each entry, and two sums of rows for the gradients. Nothing is as wide as the vocabulary."""

    float32_logits: bool = False

    def _states(self, inputs: Inputs[A], shape: tuple[int, ...], offset: int) -> A:
        rows = inputs.scores if inputs.scores.shape[1] == shape[1] else inputs.scores[:, offset : offset + shape[1]]
        return rows.reshape((prod(shape), rows.shape[2]))

    def _logits(self, inputs: Inputs[A], entries: Entries[A], shape: tuple[int, ...], offset: int) -> A:
        head = inputs._replace(scores=self._states(inputs, shape, offset))
        return self.kernels.multiplied_logits(head, entries, self.float32_logits)

    def _pulled_back(
        self, axes: Axes[A], inputs: Inputs[A], entries: Entries[A], gradient: A, done: Backward[A], softmax: Softmax
    ) -> Gradients[A]:
        kernels, xp, tiles, stats = self.kernels, self.kernels.xp, axes.tiles or 1, done.stats
        states, weight = self._states(inputs, stats.logps.shape, softmax.offset), present(inputs.weight)
        tokens = entries.segments if tiles == 1 else entries.segments // tiles
        of_hidden = of_weight = of_bias = None
        if self.wanted.scores:
            by_token = Terms(tokens, entries.columns, gradient, entries.offsets[::tiles])
            rows = kernels.weighted_sums(weight, states, by_token, gradient if axes.sums_hidden else states)
            rows = xp.cast_like(axes.over_columns(rows), states).reshape((*stats.logps.shape, states.shape[1]))
            of_hidden = xp.pad_rows(rows, softmax.offset, inputs.scores.shape[1])
        if not (self.wanted.weight or self.wanted.bias):
            return Inputs(of_hidden)

        def summed(table: A, terms: Terms[A], parameter: A) -> A:
            sums = kernels.weighted_sums(table, table, terms, gradient if axes.sums_parameters else parameter)
            return xp.cast_like(axes.over_tokens(sums), parameter)

        # Sorted by column, each row of the weight's gradient is one sum, so nothing needs an atomic addition.
        width = weight.shape[0]
        by_column = Terms(*kernels.grouped(entries.columns, width, tokens, gradient))
        if self.wanted.weight:
            of_weight = summed(states, by_column, present(inputs.weight))
        if self.wanted.bias and inputs.bias is not None:
            of_bias = summed(xp.zeros_like(stats.logps).reshape((-1, 1)) + 1.0, by_column, inputs.bias)[:, 0]
        return Inputs(of_hidden, of_weight, of_bias)
