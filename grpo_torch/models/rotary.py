"""Rotary frequencies that follow the longest row of a pass, so that rows would change each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from grpo_jax.semantics.tree.builder import Ints

_CACHED_LENGTH = "max_seq_len_cached"


class RotaryLimit(NamedTuple):
    """A row's **reach** is its greatest position, plus 1."""

    length: int
    grows: bool  # the frequencies change with every reach past it, and only a pass that is shorter resets them

    @classmethod
    def of(cls, config: object) -> "RotaryLimit | None":
        given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        for rope in (given, *(x for x in given.values() if isinstance(x, dict))):
            kind = rope.get("rope_type", rope.get("type"))
            if kind == "longrope":
                name = "original_max_position_embeddings"
                return cls(rope.get(name) or getattr(config, name), grows=False)
            if kind == "dynamic" and (limit := getattr(config, "max_position_embeddings", None)):
                return cls(limit, grows=True)
        return None

    @property
    def short(self) -> int:
        """The greatest reach that gets the original frequencies, whatever ran before it."""
        return self.length - self.grows

    def kinds(self, reaches: Ints) -> Ints:
        """Rows of one kind get the same frequencies. 0 is the original ones."""
        return np.where(reaches > self.short, reaches if self.grows else 1, 0)

    def widest(self, reaches: Ints) -> Ints:
        """How far each row may be padded without changing its kind."""
        return np.where(reaches > self.short, reaches if self.grows else np.iinfo(np.int64).max, self.short)

    def has_grown(self, modules: Sequence[nn.Module]) -> bool:
        lengths = (x for module in caching(modules) for name, x in vars(module).items() if _CACHED_LENGTH in name)
        return any(length > self.length for length in lengths)


def caching(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that remember the frequencies of their last pass."""
    return [module for module in modules if _CACHED_LENGTH in vars(module)]
