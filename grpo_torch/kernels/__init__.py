"""The two backends, and the choice between them. Triton is imported only once it is wanted."""

import functools

import torch
from torch import Tensor

from grpo_jax.semantics.backends import choose
from grpo_jax.semantics.portable import Kernels
from grpo_torch.kernels.native import NativeKernels


def triton_is_interpreted() -> bool:
    import triton

    return triton.knobs.runtime.interpret


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; install the torch-cuda extra"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
        return f"it needs Triton 3.6 or newer, found {triton.__version__}"
    if triton_is_interpreted():
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; use a GPU, or set TRITON_INTERPRET=1 before Triton is imported"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs compute capability 8.0 or newer"
    return None


@torch.compiler.assume_constant_result
def select_name(backend: str | None, device: torch.device) -> str:
    return choose(backend, "triton", "native", device.type == "cuda", lambda: triton_obstacle(device))


@functools.cache
def load(name: str) -> Kernels:
    if name == "native":
        return NativeKernels()
    from grpo_torch.kernels.tuned import TritonKernels

    return TritonKernels()


def select(backend: str | None, like: Tensor) -> Kernels:
    return load(select_name(backend, like.device))
