"""PyTorch as the shared semantics see it: the `xp` of their checks and arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_jax.semantics.softmax import LN2

abs = torch.abs
amax = torch.amax
broadcast_to = torch.broadcast_to
concatenate = torch.cat
exp = torch.exp
log2 = torch.log2
moveaxis = torch.movedim
roll = torch.roll
sqrt = torch.sqrt
stack = torch.stack
where = torch.where
zeros_like = torch.zeros_like


def exp2(x: Tensor) -> Tensor:
    # On a CPU, torch.exp2 rounds the end of a tensor differently from its body.
    return torch.exp(x * LN2)


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    return a * b + c


def maximum(a: Tensor, b: Tensor | float) -> Tensor:
    return torch.maximum(a, b) if isinstance(b, Tensor) else a.clamp(min=b)


def arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def argsort(x: Tensor) -> Tensor:
    return torch.argsort(x, stable=True)


def searchsorted(ascending: Tensor, values: Tensor, side: str) -> Tensor:
    return torch.searchsorted(ascending, values, side=side)


def pad_rows(x: Tensor, before: int, rows: int) -> Tensor:
    return x if rows == x.shape[1] else torch.nn.functional.pad(x, (0, 0, before, rows - before - x.shape[1]))


def unflatten(x: Tensor, sequences: int, length: int) -> Tensor:
    return x.reshape(sequences, length, *x.shape[1:])


def materialize(x: Tensor) -> Tensor:
    """Eager operations never fuse, so there is nothing to hold apart."""
    return x


asarray = stored = materialize


def constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def astype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def float32(x: Tensor) -> Tensor:
    return astype(x, torch.float32)


def int32(x: Tensor) -> Tensor:
    return astype(x, torch.int32)


def index(x: Tensor) -> Tensor:
    return astype(x, torch.int64)


def boolean(x: Tensor) -> Tensor:
    return astype(x, torch.bool)


def precise(x: Tensor) -> Tensor:
    """Floats that keep float64's digits, for rewards that differ only there."""
    return x if x.dtype == torch.float64 else float32(x)


def scalar(value: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return float32(value)
    # A product, because torch.compile would specialise on a number given to a constructor.
    return torch.ones((), dtype=torch.float32, device=like.device) * value


def coefficient(value: Any, like: Tensor) -> Tensor | float | None:
    if value is None or isinstance(value, float):
        return value
    require_array("A coefficient that is not a Python number", value, None)
    if value.is_cpu and not like.is_cpu and not torch.compiler.is_compiling():
        return float(value.detach())
    return value.detach().to(like.device, torch.float32)


def is_capturing(like: Tensor) -> bool:
    return like.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def upload(values: Sequence[int], like: Tensor) -> Tensor:
    """Host integers on `like`'s device, without a sync."""
    if is_capturing(like):  # a captured copy would read freed host memory at each replay
        return torch.stack([torch.full((), value, device=like.device) for value in values])
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.int64, device=like.device)
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(like.device, non_blocking=like.is_cuda)


def require_array(name: str, value: object, like: Tensor | None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}. Use torch.as_tensor.")
    if type(value) is not Tensor and hasattr(value, "placements"):
        raise TypeError(
            f"{name} is a DTensor. Pass its full_tensor(); for a sharded vocabulary, pass each rank's local "
            "logits to distributed_grpo_loss."
        )
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but the call is on {like.device}. Move it with .to().")


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def on_host(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.is_cpu for tensor in tensors if isinstance(tensor, Tensor))


def is_traced(tensors: Sequence[Tensor]) -> bool:
    return torch.compiler.is_compiling() or any(isinstance(t, Tensor) and is_capturing(t) for t in tensors[:1])


def to_numpy(x: Tensor) -> np.ndarray:
    x = x.detach().cpu()
    return (x.double() if x.is_floating_point() else x).numpy()
