"""Dealing rows into as few passes as fit the memory of one of TRL's micro-batches."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grpo_jax.semantics.tree.builder import Flags, Ints, offsets_of
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import branches_of
from grpo_torch.models.lm_head.intercept import why_not_plain
from grpo_torch.models.model import Model
from grpo_torch.models.passes import NO_ROWS, Planner, estimated_time, split_pays
from grpo_torch.models.probe.cache import knowledge_of
from grpo_torch.models.wrappers import Wrapping

_KEYS_PER_TOKEN = 16  # this many gathered keys and values take at most the memory of one token's activations
_IMBALANCE = 0.25  # what a token of imbalance between passes is worth, beside a token that is computed twice


class Room(NamedTuple):
    """What TRL's largest micro-batch holds, with its padding."""

    rows: int
    tokens: int
    completion_tokens: int


class Deal(NamedTuple):
    """The rows of each pass. A pass may be empty, because another rank needs it."""

    silent: list[Ints]
    live: list[Ints]


def _cuts(size: Callable[[int, int], float], shared: Ints, room: float, least: int) -> list[int]:
    """Into the fewest runs that fit, but at least `least`: evenly, and where little is shared across the cut."""
    count = len(shared)
    earliest = [count]  # the first row of a transform that fits in so many passes
    while (stop := earliest[-1]) > 0:
        earliest.append(bisect_left(range(stop - 1), True, key=lambda start: size(start, stop) <= room))
    cuts = [0]
    for later in range(max(len(earliest) - 1, least) - 1, 0, -1):
        if (start := cuts[-1]) == count:
            break
        first = max(earliest[min(later, len(earliest) - 1)], start + 1)
        last = first + bisect_right(range(first + 1, count + 1), room, key=lambda stop: size(start, stop))
        even = size(start, count) / (later + 1)
        costs = [shared[stop % count] + _IMBALANCE * abs(size(start, stop) - even) for stop in range(first, last + 1)]
        cuts.append(first + int(np.argmin(costs)))
    return cuts[1:]


class Dealer:
    def __init__(self, model: Model, batch: ModelBatch, room: Room) -> None:
        known = knowledge_of(model)
        self.model, self.batch, self.room = model, batch, room
        self.planner = Planner(
            model, batch, known.layout(model, batch, None), model.reports_router_loss(batch.settings)
        )
        self.builds_logits = isinstance(known.transform, str) or why_not_plain(model.head) is not None

    def _by_prefix(self, chosen: Ints, least: int) -> list[Ints]:
        """In sorted order, a prompt's samples are neighbours, and so are prompts that begin alike."""
        branches = branches_of(self.batch.rows, chosen, self.planner.lengths[chosen])
        rows, shared = chosen[branches.rows], branches.shared
        taken = offsets_of(branches.own + shared // _KEYS_PER_TOKEN)
        logits = offsets_of(self.batch.rows.scored_counts[rows]) * self.builds_logits
        tokens_per_logit = self.room.tokens / max(self.room.completion_tokens, 1)

        def size(start: int, stop: int) -> float:
            tokens = branches.lengths[start] + taken[stop] - taken[start + 1]
            return max(tokens, tokens_per_logit * (logits[stop] - logits[start]))

        return np.split(rows, _cuts(size, shared, self.room.tokens, least))

    def _by_length(self, chosen: Ints) -> list[Ints]:
        """Fuller passes would only hold more padding."""
        rows = chosen[np.argsort(-self.planner.lengths[chosen], kind="stable")]
        return np.split(rows, range(self.room.rows, len(rows), self.room.rows))

    def _passes(self, chosen: Ints, least: int = 0) -> list[Ints]:
        is_tree = self.planner.layout.name == "tree"
        passes = [] if not len(chosen) else self._by_prefix(chosen, least) if is_tree else self._by_length(chosen)
        return [np.sort(rows) for rows in passes] + [NO_ROWS] * (least - len(passes))

    def _time(self, silent: list[Ints], live: list[Ints]) -> float:
        sizes = ([self.planner.size(rows) for rows in passes] for passes in (silent, live))
        return estimated_time(self.model, self.batch.device, *sizes)

    def deal(self, silent: Flags | None) -> Deal:
        """All ranks get as many passes of each kind, and at least one that is live."""
        needed = self.planner.needed
        muted = np.zeros(len(needed), bool) if silent is None else silent[needed]
        whole = Deal([], self._passes(needed, 1))
        split = Deal(self._passes(needed[muted]), self._passes(needed[~muted], 1)) if muted.any() else whole
        wishes = [self._time(*split), self._time(*whole), len(split.silent), len(split.live), len(whole.live)]
        split_time, whole_time, *counts = Wrapping(self.model).greatest(wishes, self.batch.device)
        if split_pays(self.batch.device, split_time, whole_time):
            return Deal(self._passes(needed[muted], int(counts[0])), self._passes(needed[~muted], int(counts[1])))
        return Deal([], self._passes(needed, int(counts[2])))
