"""Putting a model back as it was, after a pass that the caller did not ask for.

A forward pass may keep statistics, cache a length, or repack its weights for inference. It does so in a module's
attributes, in its tensors, or in the small objects that those hold, such as a quantised weight's state.
"""

import contextlib
import copy
from collections.abc import Hashable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

_DEPTH = 2  # of the objects inside objects that count as part of a module
_WRAPPERS = ("torch", "accelerate", "deepspeed")  # whose own objects track things that we cannot put back
_SERVICES = ("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio")
_LARGEST_COPIED = 1 << 16  # of parameters, and of the buffers that may be quantised weights

Container: TypeAlias = dict[Hashable, object] | list[object] | set[object]


class _SavedTensor(NamedTuple):
    tensor: Tensor
    data: Tensor
    values: Tensor | None


def _package(value: object) -> str:
    return (type(value).__module__ or "").partition(".")[0]


def _storage(x: Tensor) -> object:
    return x.data_ptr(), x.shape, x.dtype


class Snapshot:
    """If the model is `sharded`, its wrapper moves the parameters, and they are left to it."""

    def __init__(self, modules: Sequence[nn.Module], sharded: bool = False) -> None:
        self._sharded, self._seen = sharded, set[int]()
        self._containers: list[tuple[Container, Container]] = []
        self._tensors: list[_SavedTensor] = []
        for module in modules:
            if type(module).__name__ != "FullyShardedDataParallel":
                self._save(vars(module), _DEPTH)

    def _is_the_wrappers(self, key: Hashable, *values: object) -> bool:
        """FSDP1 also sets its parameters as plain attributes."""
        is_weight = any(isinstance(x, nn.Parameter) or (isinstance(x, Tensor) and x.requires_grad) for x in values)
        return self._sharded and (is_weight or key in ("_parameters", "weight", "bias"))

    def _save(self, value: object, depth: int) -> None:
        if value is None or isinstance(value, int | float | str | nn.Module) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        inside: Sequence[object] = ()
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            inside = [x for key, x in value.items() if not self._is_the_wrappers(key, x)]
        elif isinstance(value, list | set):
            self._containers.append((value, copy.copy(value)))
            inside = list(value)
        elif isinstance(value, Tensor):
            self._save_tensor(value)
            inside = [vars(value)]
        elif depth and hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType):
            inside, depth = [] if _package(value) in (*_WRAPPERS, *_SERVICES) else [vars(value)], depth - 1
        for part in inside:
            self._save(part, depth)

    def _save_tensor(self, x: Tensor) -> None:
        if nn.parameter.is_lazy(x) or x.layout != torch.strided or x.is_meta or type(data := x.data) is not Tensor:
            return
        is_statistic = not isinstance(x, nn.Parameter) and x.is_floating_point() and x.itemsize > 1
        copied = is_statistic or x.numel() <= _LARGEST_COPIED
        self._tensors.append(_SavedTensor(x, data, data.clone() if copied else None))

    def _restore_container(self, current: Container, saved: Container) -> Iterator[Hashable]:
        if isinstance(current, dict) and isinstance(saved, dict):
            for key in [*saved, *(current.keys() - saved.keys())]:
                now, before = current.get(key, self), saved.get(key, self)
                if now is not before and not self._is_the_wrappers(key, now, before):
                    yield id(current), key if isinstance(key, str) else None  # a hook has a new id each time
                    current.pop(key) if before is self else current.__setitem__(key, before)
        elif list(map(id, current)) != list(map(id, saved)):
            yield id(current)
            current.clear()
            current.extend(saved) if isinstance(current, list) else current.update(saved)  # type: ignore[arg-type]

    def restore(self) -> frozenset[Hashable]:
        """Returns the places that had changed."""
        changed = {place for current, saved in self._containers for place in self._restore_container(current, saved)}
        for tensor, data, values in self._tensors:
            if _storage(tensor) != _storage(data) and not self._sharded:
                changed.add(id(tensor))
                tensor.data = data
            if values is not None and not torch.equal(data, values):
                changed.add(id(tensor))
                data.copy_(values)
        return frozenset(changed)


@contextlib.contextmanager
def restoring(modules: Sequence[nn.Module], sharded: bool = False) -> Iterator[None]:
    snapshot = Snapshot(modules, sharded)
    try:
        yield
    finally:
        snapshot.restore()
