"""Which of a model's forward hooks change what it computes.

Hooks come and go: TRL adds one at every generation. One that only looks is no reason to probe the model again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from grpo_torch.models.turns import is_our_hook

Hook = Callable[..., object]


def _hooks(modules: Sequence[nn.Module]) -> list[tuple[dict[int, Hook], int, Hook]]:
    """Each with its table and its id. PyTorch has no public way to list them."""
    tables = (table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks) if table)
    return [(table, key, hook) for table in tables for key, hook in list(table.items()) if not is_our_hook(hook)]


def _writes(values: object) -> list[object]:
    """Equal before and after, unless a tensor was written. Under inference mode that cannot be told."""
    return [object() if x.is_inference() else x._version for x in tree_leaves(values) if isinstance(x, Tensor)]


class Hooks:
    def __init__(self) -> None:
        self._acts: dict[int, bool] = {}  # by the hook's id
        self._running = 0

    def is_running(self) -> bool:
        return self._running > 0

    def acting(self, modules: Sequence[nn.Module]) -> frozenset[int]:
        return frozenset(key for _, key, _ in _hooks(modules) if self._acts.get(key))

    def knows(self, modules: Sequence[nn.Module]) -> bool:
        return all(key in self._acts for _, key, _ in _hooks(modules))

    def _watched(self, key: int, hook: Hook) -> Hook:
        def call(module: nn.Module, *values: object) -> object:
            self._running += 1
            try:
                before, returned = _writes(values), hook(module, *values)
                self._acts[key] |= returned is not None or before != _writes(values)
            finally:
                self._running -= 1
            return returned

        return call

    @contextlib.contextmanager
    def watching(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Learns which of the new hooks act."""
        found = _hooks(modules)
        watched = [(table, key, hook) for table, key, hook in found if key not in self._acts]
        self._acts = {key: self._acts.get(key, False) for _, key, _ in found}
        for table, key, hook in watched:
            table[key] = self._watched(key, hook)
        try:
            yield
        finally:
            for table, key, hook in watched:
                if key in table:  # a hook may remove itself
                    table[key] = hook
