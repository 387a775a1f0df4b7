"""Which rows go through the model together, and which of those passes need a gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import (
    LayoutName,
    Pass,
    branches_of,
    idle_pass,
    padded_pass,
    tree_pass,
)
from grpo_torch.models.model import Model
from grpo_torch.models.wrappers import Wrapping

NO_ROWS = np.zeros(0, np.int64)
_FORWARD_SHARE = 0.3  # of a pass with a gradient, on the host and on the device
# An H100 takes as long for a layer of this many tokens × width² as Python takes to queue it.
_WORK_OF_QUEUEING = 1.6e10


def estimated_time(model: Model, device: torch.device, silent: Sequence[int], live: Sequence[int]) -> float:
    """Of passes with these numbers of tokens, in tokens. However small a pass is, a GPU waits for the host."""
    least = 0 if device.type == "cpu" else _WORK_OF_QUEUEING / (model.width or 1024) ** 2
    return _FORWARD_SHARE * sum(max(size, least) for size in silent) + sum(max(size, least) for size in live)


def split_pays(device: torch.device, split_time: float, whole_time: float) -> bool:
    """Whether silent rows get passes of their own. The times are the slowest rank's."""
    return device.type == "cpu" or split_time < whole_time


def _at_least(passes: list[Ints], count: float) -> list[Ints]:
    return [NO_ROWS] * (int(count) - len(passes)) + passes


class ChosenLayout(NamedTuple):
    name: LayoutName
    reason: str
    padding_matters: bool = False


class Step(NamedTuple):
    """One pass, and the rows whose tokens it scores."""

    one: Pass
    rows: Ints
    silent: bool


class Planner:
    """`routes` says that a router's loss covers every token of every row, whether it is scored or not."""

    def __init__(self, model: Model, batch: ModelBatch, layout: ChosenLayout, routes: bool) -> None:
        self.model, self.batch, self.layout, self.routes = model, batch, layout, routes
        self.limit, self.images = model.rotary_limit(), batch.image_offsets(model.image_token) if batch.others else None
        self.can_split = not batch.others or self.images is not None
        rows = batch.rows
        self.lengths = rows.needed_lengths if layout.name == "tree" and not routes else rows.lengths
        needed = (rows.lengths if routes else rows.scored_counts) > 0
        self.needed = np.flatnonzero(needed | (not self.can_split))

    def size(self, chosen: Ints) -> int:
        if self.layout.name == "tree":
            return int(branches_of(self.batch.rows, chosen, self.lengths[chosen]).own.sum())
        return len(chosen) * int(self.lengths[chosen].max(initial=0))

    def _companies(self, chosen: Ints) -> list[Ints]:
        """The rows that can share a pass without changing each other."""
        if self.can_split and self.layout.padding_matters and len(chosen):
            return list(chosen[:, None])
        if not self.can_split or self.limit is None:
            return [chosen]
        (limit, keeps_changing), lengths = self.limit, self.lengths[chosen]
        kinds = np.where(lengths > limit, lengths if keeps_changing else 1, 0)
        # Frequencies that have grown are reset only by a short pass, so there always is one, and it comes first.
        return [chosen[kinds == kind] for kind in np.unique(np.append(kinds, 0))]

    def _pass(self, chosen: Ints) -> Pass:
        if not len(chosen) and self.batch.others:  # made-up tokens would not reach the vision tower
            chosen = np.argsort(self.lengths)[:1] if self.can_split else self.needed
        if not len(chosen):
            return idle_pass(self.batch)
        if self.layout.name == "tree":
            return tree_pass(self.batch, chosen, self.lengths[chosen], self.model.implementation, self.routes)
        return padded_pass(self.batch, chosen, self.images)

    def _time(self, silent: list[Ints], live: list[Ints]) -> float:
        return estimated_time(self.model, self.batch.device, *([self.size(x) for x in xs] for xs in (silent, live)))

    def _agreed(self, silent: Flags | None) -> tuple[list[Ints], list[Ints]]:
        """The rows of the silent passes and of the others, with as many of each on all ranks."""
        whole, wrapping, device = self._companies(self.needed), Wrapping(self.model), self.batch.device
        if silent is None or self.routes:
            varies = self.limit is not None or self.layout.padding_matters
            return [], _at_least(whole, wrapping.greatest([len(whole)], device)[0]) if varies else whole
        muted = silent[self.needed] & self.can_split
        quiet, live = ([self._companies(self.needed[x]) for x in (muted, ~muted)]) if muted.any() else ([], whole)
        times = [self._time(quiet, live), self._time([], whole)] if quiet or wrapping.peers else [0.0, 0.0]
        wishes = [*times, not self.can_split, len(quiet), len(live), len(whole)]
        split_time, whole_time, vetoed, *counts = wrapping.greatest(wishes, device)
        if not vetoed and split_pays(device, split_time, whole_time):
            return _at_least(quiet, counts[0]), _at_least(live, counts[1])
        return [], _at_least(whole, counts[2])

    def steps(self, silent: Flags | None) -> list[Step]:
        """The last one has a gradient. `silent` is None, on all ranks, if no row can be."""
        quiet, live = self._agreed(silent)
        steps = [Step(self._pass(rows), rows, number < len(quiet)) for number, rows in enumerate(quiet + live)]
        if self.routes and len(steps) > 1:  # its loss is that of the whole batch in one pass
            steps.append(Step(self._pass(self.needed), NO_ROWS, False))
        return steps
