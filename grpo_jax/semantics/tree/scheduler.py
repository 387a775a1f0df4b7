"""Which rows go through a model together, and which of those passes need a gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.semantics.tree.builder import Flags, Ints

PassT = TypeVar("PassT")

NO_ROWS = np.zeros(0, np.int64)
FORWARD_SHARE = 0.3  # of a pass with a gradient, on the host and on the device
_IDLE_SHARE = 0.25  # of the shortest pass: how long the device waits at the start of any pass

Agreement: TypeAlias = Callable[[Sequence[float]], Sequence[float]]
"""The greatest of each value over the ranks, which must all make the same passes."""


class Cost(NamedTuple):
    """The time of a pass with a gradient, counted in tokens."""

    least_tokens: float  # a smaller pass takes as long, because the device waits for the host
    always_splits: bool = False  # silent rows get passes of their own, whatever the estimate
    attended_per_token: float = math.inf  # at this length, a row's attention costs as much as all else

    def of(self, tokens: ArrayLike) -> NDArray[np.float64]:
        return np.maximum(tokens, self.least_tokens) + _IDLE_SHARE * self.least_tokens


class Budget(NamedTuple):
    """What a pass may hold. A row that exceeds it gets a pass to itself."""

    tokens: float = math.inf
    scored_tokens: float = math.inf  # which counts only if their logits are built
    rows: int = 1  # a padded pass usually has 2, 4, 8, ... rows, or this many times 1, 2, 4, ...
    width: int | None = None  # of padded rows, unless one is longer
    width_multiple: int | None = None  # of padded rows; None leaves it to `round_up`


class Packer(Protocol[PassT]):
    """A pass is its ascending rows, or a record that has them."""

    def passes(self, chosen: Ints, least: int) -> list[PassT]:
        """If fewer than `least` passes would do, empty ones are added for the ranks that must take part."""

    def time(self, one: PassT, cost: Cost, /) -> float:
        """Of a pass with a gradient."""


class Schedule(NamedTuple, Generic[PassT]):
    silent: list[PassT]
    live: list[PassT]

    def time(self, packer: Packer[PassT], cost: Cost) -> float:
        forward, both = (sum(packer.time(one, cost) for one in kind) for kind in self)
        return FORWARD_SHARE * forward + both


def schedule(
    packer: Packer[PassT],
    needed: Ints,
    silent: Flags | None,
    cost: Cost,
    agree: Agreement | None,
    may_split: bool = True,
) -> Schedule[PassT]:
    """Passes for the `needed` rows. The `silent` ones get no gradient, if that saves the slowest rank time.

    All ranks get as many passes of each kind. Without `may_split`, no rank sets its silent rows apart.
    """

    def passes(is_silent: Flags, least_silent: int, least_live: int) -> Schedule[PassT]:
        return Schedule(packer.passes(needed[is_silent], least_silent), packer.passes(needed[~is_silent], least_live))

    none = np.zeros(len(needed), bool)
    flags = none if silent is None or not may_split else silent[needed]
    whole = passes(none, 0, 1)
    if agree is None and not flags.any():
        return whole
    split = passes(flags, 0, 1) if flags.any() else whole
    times = [0.0, 0.0] if silent is None else [split.time(packer, cost), whole.time(packer, cost)]
    own = [*times, not may_split, *map(len, split), len(whole.live)]
    split_time, whole_time, vetoed, silent_count, live_count, whole_count = own if agree is None else agree(own)
    if not vetoed and (cost.always_splits or split_time < whole_time):
        return split if agree is None else passes(flags, int(silent_count), int(live_count))
    return whole if agree is None else passes(none, 0, int(whole_count))
