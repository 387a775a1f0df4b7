"""Launching a kernel in a few microseconds of host time.

At every launch Triton works out which compiled kernel the arguments select, which takes longer than our small
kernels run. Here no integer selects one, so a short key finds it, and a new B, T or coefficient finds the same one.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

INTERPRETED = triton.knobs.runtime.interpret
T = TypeVar("T")

Value: TypeAlias = tl.tensor
"""Inside a kernel: a pointer, a scalar, a block, None, or a tuple of those."""

Argument: TypeAlias = "Tensor | float | tuple[Argument, ...] | None"


def dense(x: T) -> T:
    """A small tensor, contiguous and aligned. Triton would compile a second kernel for a misaligned one."""
    if isinstance(x, Tensor) and not (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x.clone(memory_format=torch.contiguous_format)  # type: ignore[return-value]
    return x


def warp_size() -> int:
    return 32 if torch.version.hip is None else 64


def _addresses(arguments: Sequence[Argument], key: list[object]) -> tuple[Argument, ...]:
    """The arguments with each tensor's address in its place. Adds to `key` all that Triton specialises on."""
    values: list[Argument] = []
    for x in arguments:
        if x is None or type(x) is float or type(x) is int:
            key.append(type(x))
            values.append(x)
        elif isinstance(x, Tensor):
            address = x.data_ptr()
            key.append((x.dtype, address % 16 == 0))
            values.append(address)
        else:
            values.append(_addresses(x, key))  # type: ignore[arg-type]
    return tuple(values)


class Kernel:
    """A kernel and its compiled forms. Its integers are annotated `tl.int32` or `tl.int64`, and its constants last."""

    def __init__(self, function: Callable[..., None], unaligned: Sequence[str]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.is_integer = [p.annotation is tl.int32 or p.annotation is tl.int64 for p in parameters]
        integers = [p.name for p, is_integer in zip(parameters, self.is_integer, strict=True) if is_integer]
        self.function = triton.jit(function, do_not_specialize=[*integers, *unaligned])
        self.compiled: dict[tuple[object, ...], CompiledKernel] = {}

    def launch(
        self,
        programs: int,
        like: Tensor,
        *arguments: Argument,
        threads: int,
        registers: int | None = None,
        **constants: Hashable,
    ) -> None:
        """On the current stream of the device of `like`. `registers` limits each thread's, where that is possible."""
        if programs == 0:
            return
        if INTERPRETED:
            self._dispatch(programs, arguments, threads, registers, constants)
            return
        driver, device = triton.runtime.driver.active, like.get_device()
        if like.is_cuda and device != driver.get_current_device():
            with torch.cuda.device(device):
                self.launch(programs, like, *arguments, threads=threads, registers=registers, **constants)
            return
        parts = [device, threads, registers, *constants.values()]
        values = _addresses(arguments, parts)
        if (compiled := self.compiled.get(key := tuple(parts))) is None:
            self.compiled[key] = self._dispatch(programs, arguments, threads, registers, constants)
        else:
            compiled[programs, 1, 1](*values, *constants.values(), stream=driver.get_current_stream(device))

    def _dispatch(
        self,
        programs: int,
        arguments: Sequence[Argument],
        threads: int,
        registers: int | None,
        constants: dict[str, Hashable],
    ) -> CompiledKernel:
        """Triton's own launch, which compiles the kernel if it must."""
        assert [type(x) is int for x in arguments] == self.is_integer[: len(arguments)]
        limit = {"maxnreg": registers} if registers and warp_size() == 32 else {}
        # Left to itself the compiler fuses a multiply and an add by context, and two kernels would differ.
        return self.function[(programs,)](
            *arguments, **constants, **limit, num_warps=max(threads // warp_size(), 1), enable_fp_fusion=False
        )


def kernel(*unaligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit` for an entry point. It names the pointers that may have any alignment."""
    return lambda function: Kernel(function, unaligned)
