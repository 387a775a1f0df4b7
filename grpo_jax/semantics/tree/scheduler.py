"""Which rows go through a model together, and which of those passes need a gradient."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.semantics.tree.builder import Flags, Ints

NO_ROWS = np.zeros(0, np.int64)
_FORWARD_SHARE = 0.3  # of a pass with a gradient, on the host and on the device
_IDLE_SHARE = 0.25  # of the shortest pass: how long the device waits at the start of any pass

Agreement: TypeAlias = Callable[[Sequence[float]], Sequence[float]]
"""The greatest of each value over the ranks, which must all make the same passes."""


class Cost(NamedTuple):
    """The time of a pass with a gradient, counted in tokens."""

    least_tokens: float  # a smaller pass takes as long, because the device waits for the host
    always_splits: bool = False  # silent rows get passes of their own, whatever the estimate

    def of(self, tokens: ArrayLike) -> NDArray[np.float64]:
        return np.maximum(tokens, self.least_tokens) + _IDLE_SHARE * self.least_tokens


class Budget(NamedTuple):
    """What a pass may hold. A row that exceeds it gets a pass to itself."""

    tokens: float = math.inf
    scored_tokens: float = math.inf  # which counts only if their logits are built
    rows: int = 1  # a padded pass usually has 2, 4, 8, ... rows, or this many times 1, 2, 4, ...
    width: int | None = None  # of padded rows, unless one is longer
    width_multiple: int | None = None  # of padded rows; None leaves it to `round_up`


class Packer(Protocol):
    def passes(self, chosen: Ints, least: int) -> list[Ints]:
        """The ascending rows of each pass. If fewer than `least` passes would do, some may be empty."""

    def time(self, rows: Ints, cost: Cost) -> float:
        """Of a pass of these rows, with a gradient."""


class Schedule(NamedTuple):
    """The rows of each pass. A pass may be empty, because another rank needs it. At least one is live."""

    silent: list[Ints]
    live: list[Ints]


def schedule(
    packer: Packer, needed: Ints, silent: Flags | None, cost: Cost, agree: Agreement | None, may_split: bool = True
) -> Schedule:
    """Passes for the `needed` rows. The `silent` ones get no gradient, if that saves the slowest rank time.

    All ranks get as many passes of each kind. Without `may_split`, no rank sets its silent rows apart.
    """

    def passes(is_silent: Flags, least_silent: int, least_live: int) -> Schedule:
        return Schedule(packer.passes(needed[is_silent], least_silent), packer.passes(needed[~is_silent], least_live))

    def time(plan: Schedule) -> float:
        forward, both = (sum(packer.time(rows, cost) for rows in kind) for kind in plan)
        return _FORWARD_SHARE * forward + both

    none = np.zeros(len(needed), bool)
    flags = none if silent is None or not may_split else silent[needed]
    whole = passes(none, 0, 1)
    if agree is None and not flags.any():
        return whole
    split = passes(flags, 0, 1) if flags.any() else whole
    times = [0.0, 0.0] if silent is None else [time(split), time(whole)]
    own = [*times, not may_split, *map(len, split), len(whole.live)]
    split_time, whole_time, vetoed, silent_count, live_count, whole_count = own if agree is None else agree(own)
    if not vetoed and (cost.always_splits or split_time < whole_time):
        return split if agree is None else passes(flags, int(silent_count), int(live_count))
    return whole if agree is None else passes(none, 0, int(whole_count))
