"""Launching a kernel in a few microseconds of host time.

At every launch Triton works out which compiled kernel the arguments select, which takes longer than our small
kernels run. Here no integer selects one, so a short key finds it, and a new B, T or coefficient finds the same one.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

INTERPRETED = triton.knobs.runtime.interpret

Value: TypeAlias = tl.tensor
"""Inside a kernel: a pointer, a scalar, a block, None, or a tuple of those."""

Argument: TypeAlias = "Tensor | TensorDescriptor | float | tuple[Argument, ...] | None"


def warp_size() -> int:
    return 32 if torch.version.hip is None else 64


def _dense(x: Argument) -> Argument:
    """With each tensor contiguous and aligned. Triton would compile a second kernel for a misaligned one."""
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(map(_dense, x))
    if isinstance(x, Tensor) and (x.data_ptr() % 16 or not x.is_contiguous()):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _to_addresses(values: list[Any], places: Iterable[int], key: list[Hashable]) -> bool:
    """Replaces tensors with their addresses and adds all types to `key`. Gives up at a tensor that is not dense."""
    for place in places:
        x = values[place]
        if x is None or type(x) is float:
            key.append(x is None)
        elif isinstance(x, tuple):
            fields = list(x)
            if not _to_addresses(fields, range(len(fields)), key):
                return False
            values[place] = tuple(fields)
        else:
            values[place] = address = x.data_ptr()
            key.append(x.dtype)
            if address % 16 or not x.is_contiguous():
                return False
    return True


class Kernel:
    """An entry point. Its integers are annotated `tl.int32` or `tl.int64`, and its constants come last.

    The tensors named in `strided` are passed as they are. Any other is copied if it is not dense, so a tensor that
    the kernel writes must be freshly allocated or else be named there. The constants must fix the block and
    dtype of each `TensorDescriptor`.
    """

    def __init__(self, function: Callable[..., None], strided: Sequence[str]) -> None:
        kinds = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        integers = [name for name, kind in kinds.items() if kind is tl.int32 or kind is tl.int64]
        self.function = triton.jit(function, do_not_specialize=[*integers, *strided])
        self.strided = [place for place, name in enumerate(kinds) if name in strided]
        self.dense = [place for place, name in enumerate(kinds) if kinds[name] is Value and name not in strided]

    def configured(
        self, threads: int, registers: Hashable = None, stages: Hashable = None, **constants: Hashable
    ) -> "Launcher":
        """`registers` limits each thread's, where that is possible. Keep the result, as it keeps the compiled code."""
        assert list(constants) == self.function.arg_names[len(self.function.arg_names) - len(constants) :]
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
        self.compiled: dict[tuple[Hashable, ...], CompiledKernel] = {}

    def launch(self, programs: int, like: Tensor, *arguments: Argument) -> None:
        """On the current stream of the device of `like`."""
        device = like.get_device()
        if programs == 0:
            return
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(programs, like, *arguments)
        values: list[Any] = list(arguments)
        parts: list[Hashable] = [device]
        if not _to_addresses(values, self.kernel.dense, parts):
            copies = [_dense(x) if place in self.kernel.dense else x for place, x in enumerate(arguments)]
            return self.launch(programs, like, *copies)
        for place in self.kernel.strided:
            parts.append(values[place].dtype)
            values[place] = values[place].data_ptr()
        if (compiled := self.compiled.get(key := tuple(parts))) is None:
            self.compiled[key] = self.dispatch(programs, arguments)  # the interpreter compiles nothing, and gives None
        else:  # as Triton's own launch ends, without the three arguments for a profiler's hooks
            stream, function, metadata = (
                driver.active.get_current_stream(device),
                compiled.function,
                compiled.packed_metadata,
            )
            compiled.run(programs, 1, 1, stream, function, metadata, None, None, None, *values, *self.constants)

    def dispatch(self, programs: int, arguments: Sequence[Argument]) -> CompiledKernel | None:
        """Triton's own launch, which compiles the kernel if it must."""
        return self.kernel.function[(programs,)](*arguments, *self.constants, **self.options)


def kernel(*strided: str) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit` for an entry point."""
    return lambda function: Kernel(function, strided)
