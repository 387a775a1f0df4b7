"""Records the launches that some code would make, so that they can be made again without the code.

The code runs once on meta tensors, which have a shape and strides but no memory. Each tensor that
reaches a kernel is remembered as an offset into a numbered buffer, whose address comes with each replay.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_torch.kernels.device import RECORDER

Addresses = Sequence[int]
SCRATCH_ALIGNMENT = 128


class Launch:
    def __init__(self, kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.kernel, self.programs, self.arguments, self.options = kernel, programs, arguments, options

    def bind(self, locate: Callable[[Tensor], tuple[int, int]]) -> Callable[[Addresses, int], None]:
        """A function of the buffers' addresses and a stream. The kernel is compiled at its first call."""
        constants = tuple(self.options[name] for name in self.kernel.arg_names[len(self.arguments) :])
        fill, run = _filler(self.arguments + constants, locate), None

        def launch(addresses: Addresses, stream: int) -> None:
            nonlocal run
            if run is None:
                grid = (self.programs, 1, 1)
                run = self.kernel.warmup(*self.arguments, grid=grid, **self.options)[grid]
            run(*fill(addresses), stream=stream)

        return launch


def _filler(template: tuple[Any, ...], locate: Callable[[Tensor], tuple[int, int]]) -> Callable[[Addresses], Any]:
    """Rebuilds nested arguments with an address in place of each tensor."""
    pointers = [(at, *locate(x)) for at, x in enumerate(template) if isinstance(x, Tensor)]
    nested = [(at, _filler(x, locate)) for at, x in enumerate(template) if _holds_tensor(x)]

    def fill(addresses: Addresses) -> tuple[Any, ...]:
        values = list(template)
        for at, buffer, offset in pointers:
            values[at] = addresses[buffer] + offset
        for at, inner in nested:
            values[at] = inner(addresses)
        return tuple(values)

    return fill


def _holds_tensor(x: Any) -> bool:
    return isinstance(x, tuple) and any(isinstance(item, Tensor) or _holds_tensor(item) for item in x)


class Recorder(TorchDispatchMode):
    """Collects launches in place of making them. `complete` is False if PyTorch had work to do as well."""

    def __init__(self) -> None:
        super().__init__()
        self.complete = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.complete &= func.is_view or func is torch.ops.aten.new_empty.default
        return func(*args, **(kwargs or {}))

    def record(self, work: Callable[[], Any]) -> tuple[Any, list[Launch]]:
        launches: list[Launch] = []
        token = RECORDER.set(lambda *call: launches.append(Launch(*call)))
        try:
            with self, torch.no_grad():
                return work(), launches
        finally:
            RECORDER.reset(token)


def stand_in(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class Buffers:
    """Numbers the given tensors from 1. Buffer 0 is scratch, which holds every other tensor that is located."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.places = {_storage(x): (number, 0) for number, x in reversed(list(enumerate(tensors, 1)))}
        self.scratch_bytes = 0

    def locate(self, x: Tensor) -> tuple[int, int]:
        if _storage(x) not in self.places:
            self.places[_storage(x)] = (0, self.scratch_bytes)
            self.scratch_bytes += -(-x.untyped_storage().nbytes() // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        buffer, start = self.places[_storage(x)]
        return buffer, start + int(x.storage_offset()) * x.element_size()
