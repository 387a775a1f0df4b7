"""PyTorch's backends. Triton is imported only once it is wanted."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from types import ModuleType

import torch
from torch import Tensor

from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.kernels.backends import Backend, BackendTable, leaves_the_kernels
from grpo_torch.kernels.native import NativeKernels


def _c_compiler_obstacle() -> str | None:
    """On Linux, Triton builds a Python extension for its launches, with the compiler that is chosen here."""
    if sys.platform != "linux":
        return None
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "it needs a C compiler, and found none; install gcc, or set CC to one"
    command = [compiler, "-E", "-I", sysconfig.get_path("include", "posix_prefix"), "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"the C compiler {compiler} cannot include Python.h; install the headers of Python and the C library"
    return None


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return f"it needs a CUDA or ROCm GPU, and the tensors are on {device}"
    try:
        import triton
    except ImportError:
        return "Triton is not installed; install the torch-cuda extra"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
        return f"it needs Triton 3.6 or newer, found {triton.__version__}"
    if triton.knobs.runtime.interpret:
        return None
    if device.type == "cpu":
        return "the tensors are on cpu; use a GPU, or set TRITON_INTERPRET=1 before Triton is imported"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs compute capability 8.0 or newer"
    return None if triton.knobs.build.impl else _c_compiler_obstacle()


def _load_triton(device: torch.device) -> Kernels[Tensor]:
    from grpo_torch.kernels.triton import TritonKernels

    return TritonKernels(device)


BACKENDS = BackendTable[torch.device, Tensor](
    [
        Backend("triton", _load_triton, triton_obstacle, needs_gpu=True),
        Backend("native", lambda device: NativeKernels()),
    ],
    is_gpu=lambda device: device.type not in ("cpu", "meta", "xla"),
    default_device=lambda: torch.device("cuda" if torch.cuda.is_available() else "cpu"),
)


def can_fuse(backend: str, device: torch.device) -> bool:
    return BACKENDS.load(backend, device).fused_matmul is not None


def attention_obstacle(dtype: torch.dtype, is_wide: bool) -> str | None:
    """Why Triton's attention cannot take such operands. `is_wide` says that a head has more than 256 columns."""
    if dtype not in (torch.bfloat16, torch.float16):
        return f"they take bfloat16 and float16, and query is {dtype}"
    return "they take heads of at most 256" if is_wide else None


def takes_attention_kernels(backend: object, device: torch.device, dtype: torch.dtype, is_wide: bool) -> bool:
    is_tuned = BACKENDS.choose(backend, device) == "triton"
    return is_tuned and not leaves_the_kernels(attention_obstacle(dtype, is_wide), "native")


def attention_kernels() -> ModuleType:
    from grpo_torch.kernels.triton import attention

    return attention


def select(backend: str | None, like: Tensor) -> Kernels[Tensor]:
    return BACKENDS.load(BACKENDS.choose(backend, like.device), like.device)
