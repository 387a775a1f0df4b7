"""Launching a kernel in a few microseconds of host time.

At every launch Triton works out which compiled kernel the arguments select, which takes longer than our small
kernels run. A direct launch finds it by the arguments' types alone. Two rules make that safe:

- A kernel is compiled from stand-ins that have a type and nothing else, so it suits any arguments of those types.
- A tensor that is not dense is replaced by a copy, which is copied back if the kernel writes it. Each kernel must
  say what it writes, and the tests hold every interpreted launch to that.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

INTERPRETED = triton.knobs.runtime.interpret

TESTED_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
DIRECT = not INTERPRETED and torch.version.hip is None and triton.__version__.startswith(TESTED_RELEASES)
"""A direct launch relies on how Triton calls a compiled kernel. Where that is untested, Triton launches."""

Value: TypeAlias = tl.tensor
"""Inside a kernel: a pointer, a scalar, a block, None, or a tuple of those."""

Argument: TypeAlias = "Tensor | TensorDescriptor | float | tuple[Argument, ...] | None"


def warp_size() -> int:
    return 32 if torch.version.hip is None else 64


def _map_tensors(function: Callable[[Tensor], object], x: Argument) -> Argument:
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(_map_tensors(function, field) for field in x)
    return function(x) if isinstance(x, Tensor) else x


def _to_addresses(values: list[Any], places: Iterable[int], types: list[Hashable]) -> bool:
    """Replaces tensors with their addresses, and notes all types. Gives up at a tensor that is not dense."""
    for place in places:
        x = values[place]
        if x is None or type(x) is float:
            types.append(x is None)
        elif isinstance(x, tuple):
            fields = list(x)
            types.append(len(fields))
            if not _to_addresses(fields, range(len(fields)), types):
                return False
            values[place] = tuple(fields)
        else:
            values[place] = address = x.data_ptr()
            types.append(x.dtype)
            if address % 16 or not x.is_contiguous():
                return False
    return True


class _AlignedPointer:
    """All that the compiler is told of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype = tensor.dtype

    def data_ptr(self) -> int:
        return 0


class _Loaded(NamedTuple):
    """A compiled kernel on one device."""

    run: Callable[..., None]
    function: int
    metadata: object
    current_stream: Callable[[int], int]
    owner: object  # which unloads `function` when it is freed


class Kernel:
    """An entry point. Its integers are annotated `tl.int32` or `tl.int64`, and its constants come last.

    The tensors named in `strided` are passed as they are. The kernel sees any other as **dense**: contiguous, and
    aligned to 16 bytes.
    """

    def __init__(self, function: Callable[..., None], writes: Sequence[str], strided: Sequence[str]) -> None:
        kinds = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}

        def places(*wanted: object) -> list[int]:
            own = [name for name, kind in kinds.items() if name not in strided and any(kind is x for x in wanted)]
            return [place for place, name in enumerate(kinds) if name in own]

        self.strided = [place for place, name in enumerate(kinds) if name in strided]
        self.dense, self.written = places(Value), [list(kinds).index(name) for name in writes]
        self.descriptors, integers = places(tl.tensor_descriptor), places(tl.int32, tl.int64)
        self.constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        run_time = sorted([*self.strided, *self.dense, *self.descriptors, *integers])
        assert run_time == list(range(len(kinds) - len(self.constants))), "a parameter's type would not be in the key"
        self.function = triton.jit(function, do_not_specialize=[*integers, *self.strided])
        # For a compilation hook, such as vLLM's, Triton would write our constants as JSON, and fail at a record.
        self.function._call_hook = lambda *_, **__: None

    def configured(
        self, threads: int, registers: Hashable = None, stages: Hashable = None, **constants: Hashable
    ) -> "Launcher":
        """`registers` limits each thread's, where that is possible. Keep the result, as it keeps the compiled code."""
        assert list(constants) == self.constants
        # Left to itself the compiler fuses a multiply and an add by context, and two kernels would differ.
        options: dict[str, Hashable] = {"num_warps": max(threads // warp_size(), 1), "enable_fp_fusion": False}
        if registers and warp_size() == 32:
            options["maxnreg"] = registers
        if stages:
            options["num_stages"] = stages
        return Launcher(self, tuple(constants.values()), options)


class Launcher:
    """A kernel with its constants, and its compiled form for each device and set of argument types."""

    def __init__(self, kernel: Kernel, constants: tuple[Hashable, ...], options: dict[str, Hashable]) -> None:
        self.kernel, self.constants, self.options = kernel, constants, options
        self.loaded: dict[tuple[Hashable, ...], _Loaded] = {}

    def launch(self, programs: int, like: Tensor, *arguments: Argument) -> None:
        """On the current stream of the device of `like`."""
        device = like.get_device()
        if programs == 0:
            return
        if device >= 0 and device != torch.accelerator.current_device_index():
            with torch.cuda.device(device):
                return self.launch(programs, like, *arguments)
        values: list[Any] = list(arguments)
        types: list[Hashable] = [device]
        if not _to_addresses(values, self.kernel.dense, types):
            return self._launch_on_copies(programs, like, arguments)
        if not DIRECT:
            return self.dispatch(programs, arguments)
        for place in self.kernel.strided:
            types.append(values[place].dtype)
            values[place] = values[place].data_ptr()
        for place in self.kernel.descriptors:
            types.append((x := values[place]) and (x.base.dtype, x.padding, *x.block_shape))
        if (loaded := self.loaded.get(key := tuple(types))) is None:
            loaded = self.loaded[key] = self._load(arguments)
        run, function, metadata, current_stream, _ = loaded
        # As Triton's own launch ends, without the three arguments for a profiler's hooks.
        run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *values, *self.constants)

    def dispatch(self, programs: int, arguments: Sequence[Argument]) -> None:
        """Triton's own launch."""
        self.kernel.function[(programs,)](*arguments, *self.constants, **self.options)

    def _load(self, arguments: Sequence[Argument]) -> _Loaded:
        stand_ins = [_map_tensors(_AlignedPointer, x) for x in arguments]
        compiled = self.kernel.function.warmup(*stand_ins, *self.constants, grid=(1,), **self.options)
        run = compiled.run  # reading this loads `function`
        current_stream = triton.runtime.driver.active.get_current_stream
        return _Loaded(run, compiled.function, compiled.packed_metadata, current_stream, compiled)

    def _launch_on_copies(self, programs: int, like: Tensor, arguments: Sequence[Argument]) -> None:
        values = list(arguments)
        copies: list[tuple[Tensor, Tensor]] = []

        def dense(x: Tensor) -> Tensor:
            if x.data_ptr() % 16 == 0 and x.is_contiguous():
                return x
            copy = x.clone(memory_format=torch.contiguous_format)
            if place in self.kernel.written:
                copies.append((x, copy))
            return copy

        for place in self.kernel.dense:
            values[place] = _map_tensors(dense, values[place])
        self.launch(programs, like, *values)
        for original, copy in copies:
            original.copy_(copy)


def kernel(*, writes: Sequence[str], strided: Sequence[str] = ()) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit` for an entry point."""
    return lambda function: Kernel(function, writes, strided)
