"""Which rows go through the model together, and which of those passes need a gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from grpo_jax.semantics.tree import Ints
from grpo_torch.integrations.transformers.batch import Batch
from grpo_torch.integrations.transformers.layouts import (
    LayoutName,
    Pass,
    branches_of,
    idle_pass,
    padded_pass,
    tree_pass,
)
from grpo_torch.integrations.transformers.model import Model
from grpo_torch.integrations.transformers.rows import Flags
from grpo_torch.integrations.transformers.wrappers import Wrapping

NO_ROWS = np.zeros(0, np.int64)
_FORWARD_SHARE = 0.3  # of a pass with a gradient, on the host and on the device
# An H100 takes as long for a layer of this many tokens × width² as Python takes to queue it.
_WORK_OF_QUEUEING = 1.6e10


def estimated_time(model: Model, device: torch.device, silent: Sequence[int], live: Sequence[int]) -> float:
    """Of passes with these numbers of tokens, in tokens. However small a pass is, a GPU waits for the host."""
    least = 0 if device.type == "cpu" else _WORK_OF_QUEUEING / (model.width or 1024) ** 2
    return _FORWARD_SHARE * sum(max(size, least) for size in silent) + sum(max(size, least) for size in live)


class Layout(NamedTuple):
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

    def __init__(self, model: Model, batch: Batch, layout: Layout, routes: bool) -> None:
        self.model, self.batch, self.layout, self.routes = model, batch, layout, routes
        self.limit, self.can_split = model.rotary_limit(), batch.can_split(model.image_token)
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
            chosen = np.argsort(self.lengths)[:1]
        if not len(chosen):
            return idle_pass(self.batch)
        if self.layout.name == "tree":
            return tree_pass(self.batch, chosen, self.lengths[chosen], self.model.implementation, self.routes)
        return padded_pass(self.batch, chosen)

    def _time(self, silent: list[Ints], live: list[Ints]) -> float:
        return estimated_time(self.model, self.batch.device, *([self.size(x) for x in xs] for xs in (silent, live)))

    def steps(self, silent: Flags | None) -> list[Step]:
        """The last one has a gradient. `silent` is None, on all ranks, if no row can be."""
        whole, quiet, live = self._companies(self.needed), [], None
        counts = [0.0, len(whole)]
        if silent is not None and not self.routes:
            muted = silent[self.needed] & self.can_split
            quiet = self._companies(self.needed[muted]) if muted.any() else []
            live = self._companies(self.needed[~muted]) if muted.any() else whole
            times = [self._time(quiet, live), self._time([], whole)] if quiet else [self._time([], whole)] * 2
            wishes = [*times, len(quiet), len(live), len(whole)]
            split_time, whole_time, *counts, unsplit = Wrapping(self.model).greatest(wishes, self.batch.device)
            if self.batch.device.type != "cpu" and split_time >= whole_time:
                quiet, live, counts = [], whole, [0, unsplit]
        elif self.limit is not None or self.layout.padding_matters:
            counts = Wrapping(self.model).greatest(counts, self.batch.device)
        steps = [
            Step(self._pass(rows), rows, is_silent)
            for passes, count, is_silent in zip((quiet, live or whole), counts, (True, False), strict=True)
            for rows in [NO_ROWS] * (int(count) - len(passes)) + passes
        ]
        if self.routes and len(steps) > 1:  # its loss is that of the whole batch in one pass
            steps.append(Step(self._pass(self.needed), NO_ROWS, False))
        return steps
