"""Rotary frequencies that follow the longest row of a pass, so that rows would change each other."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from grpo_jax.semantics.tree.builder import Ints
from grpo_torch.models.snapshot import restoring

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


@contextlib.contextmanager
def original_frequencies(modules: Sequence[nn.Module]) -> Iterator[None]:
    """For one pass, whatever ran before it. A short pass would not reset them in transformers 5.9."""
    caching = [module for module in modules if _CACHED_LENGTH in vars(module)]
    with restoring(caching):
        for module in caching:
            for name, current in list(module.named_buffers(recurse=False)):
                original = getattr(module, name.replace("inv_freq", "original_inv_freq"), None)
                if name.endswith("inv_freq") and original is not None:
                    setattr(module, name, original.to(current.device, copy=True))
            if (length := vars(module).get("original_max_seq_len")) is not None:
                vars(module).update({name: length for name in vars(module) if name.endswith(_CACHED_LENGTH)})
        yield
