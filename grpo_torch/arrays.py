"""PyTorch as the shared code sees it. `semantics.namespace.Framework` explains each function."""

from collections.abc import Sequence
from typing import Literal, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from grpo_jax.semantics.formulas.advantages import integer_addends
from grpo_jax.semantics.formulas.softmax import LN2
from grpo_jax.semantics.namespace import Framework
from grpo_torch import arrays

xp: Framework[Tensor] = arrays
"""This module, checked against the protocol, for passing to the shared code."""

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
zeros_like = torch.zeros_like

_DTYPE_NAMES = {x: str(x).removeprefix("torch.") for x in vars(torch).values() if isinstance(x, torch.dtype)}
_WIDE_INTEGERS = (torch.int32, torch.int64, torch.uint32, torch.uint64)  # float32 would round these

WEIGHT_ADVICE = (
    "Gather it with {name}.full_tensor(grad_placements=[...]), which takes one entry for each dimension of its mesh: "
    "Partial('avg') where the ranks hold different tokens, as under FSDP, and Replicate() where they hold the same "
    "tokens, as under tensor parallelism. Without grad_placements, FSDP's ranks would lose each other's gradients."
)
_HEAD_ADVICE = "If tensor parallelism splits its vocabulary, pass tp_group. Otherwise: " + WEIGHT_ADVICE
_HIDDEN_ADVICE = (
    "If it is split by sequence, pass {name}.to_local() with dp_group or a denominator for the global batch. The ranks "
    "of a tp_group must all pass the same tokens: there, pass {name}.full_tensor()."
)
_TOKENS_ADVICE = (
    "If it is split by sequence or not at all, pass {name}.to_local() and a denominator for the global batch. If it "
    "is split along the vocabulary, pass {name}.to_local() to distributed_grpo_loss or distributed_token_logps."
)


def where(condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
    return torch.where(condition, chosen, otherwise)


def exp2(x: Tensor) -> Tensor:
    # On a CPU, torch.exp2 rounds the end of a tensor differently from its body.
    return torch.exp(x * LN2)


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    return a * b + c


def maximum(a: Tensor, b: Tensor | float) -> Tensor:
    return torch.maximum(a, b) if isinstance(b, Tensor) else a.clamp(min=b)


def arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def from_host(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def zeros(shape: tuple[int, ...], dtype: str, like: Tensor) -> Tensor:
    return like.new_zeros(shape, dtype=getattr(torch, dtype))


def nonzero(flags: Tensor) -> Tensor:
    return torch.nonzero_static(flags, size=len(flags), fill_value=len(flags))[:, 0]


def argsort(x: Tensor) -> Tensor:
    return torch.argsort(x, stable=True)


def take_along(x: Tensor, places: Tensor) -> Tensor:
    return x.gather(-1, places)


def sort_by(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    ascending, order = torch.sort(keys.int(), stable=True)
    return ascending, values[order]


def searchsorted(ascending: Tensor, values: Tensor, side: Literal["left", "right"]) -> Tensor:
    if torch.compiler.is_compiling():
        from grpo_torch.compile import search

        return search.searchsorted(ascending, values, side)
    return torch.searchsorted(ascending, values, side=side)


def pad_rows(x: Tensor, before: int, rows: int) -> Tensor:
    return x if rows == x.shape[1] else torch.nn.functional.pad(x, (0, 0, before, rows - before - x.shape[1]))


def empty_aligned(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A matrix whose rows start on 16 bytes, which the fast matmul kernels need."""
    matrix = like.new_empty((rows, columns + -columns % 8), dtype=dtype)
    return matrix[:, :columns] if columns % 8 else matrix


def aligned(matrix: Tensor) -> Tensor:
    """Laid out as by `empty_aligned`, and copied only if it is not already."""
    (rows, columns), (stride, step) = matrix.shape, matrix.stride()
    if step == 1 and stride >= columns and stride % 8 == 0 and matrix.data_ptr() % 16 == 0:
        return matrix
    return empty_aligned(matrix, rows, columns, matrix.dtype).copy_(matrix)


def materialize(x: Tensor) -> Tensor:
    """Eager operations never fuse, so there is nothing to hold apart."""
    return x


asarray = stored = materialize


def constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def cast_like(x: Tensor, like: Tensor) -> Tensor:
    return x if x.dtype is like.dtype else x.to(like.dtype)


def float32(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 else x.float()


def int32(x: Tensor) -> Tensor:
    return x.int()


def index(x: Tensor) -> Tensor:
    return x if x.dtype is torch.int64 else x.long()


def boolean(x: Tensor) -> Tensor:
    return x if x.dtype is torch.bool else x.bool()


def precise(rewards: Tensor) -> Tensor:
    if rewards.dtype in _WIDE_INTEGERS:
        return integer_addends(xp, rewards) if rewards.is_mps else rewards.double()
    return rewards if rewards.dtype is torch.float64 else float32(rewards)


def scalar(value: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return float32(value)
    # A product, because torch.compile would specialise on a number given to a constructor.
    return torch.ones((), dtype=torch.float32, device=like.device) * value


def coefficient(value: object, like: Tensor) -> Tensor | float:
    number = constant(require_array("A coefficient that is not a Python number", value, None))
    if number.is_cpu and not like.is_cpu and not torch.compiler.is_compiling():
        return float(number)
    return number.to(like.device, torch.float32)


def schedulable(value: float, like: Tensor) -> Tensor | float:
    return scalar(value, like) if torch.compiler.is_compiling() else value


def is_capturing(like: Tensor) -> bool:
    return like.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def upload(values: Sequence[int], like: Tensor) -> Tensor:
    if is_capturing(like):  # a captured copy would read freed host memory at each replay
        return torch.stack([torch.full((), value, device=like.device) for value in values])
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.int64, device=like.device)
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(like.device, non_blocking=like.is_cuda)


def is_distributed(value: object) -> bool:
    return type(value) is not Tensor and hasattr(value, "placements")


def require_local_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}. Use torch.as_tensor.")
    if is_distributed(value):
        role = name.removeprefix("ref_")
        advice = _HEAD_ADVICE if role in ("weight", "bias") else _HIDDEN_ADVICE if role == "hidden" else _TOKENS_ADVICE
        raise TypeError(f"{name} is a DTensor. {advice.format(name=name)}")
    return value


def require_array(name: str, value: object, like: Tensor | None) -> Tensor:
    tensor = require_local_tensor(name, value)
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the call is on {like.device}. Move it with .to().")
    if tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None:  # kernels would drop it
        raise NotImplementedError(
            f"{name} is a dual tensor, but forward-mode differentiation is not supported. Use reverse mode, or "
            "detach it if it is a constant."
        )
    return tensor


def is_array(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor)


def dtype_name(x: Tensor) -> str:
    return _DTYPE_NAMES[x.dtype]


def name_of_dtype(value: object) -> str | None:
    return value if isinstance(value, str) else _DTYPE_NAMES[value] if isinstance(value, torch.dtype) else None


def on_host(values: Sequence[object]) -> bool:
    return all(value.is_cpu for value in values if isinstance(value, Tensor))


def is_traced(values: Sequence[object]) -> bool:
    return torch.compiler.is_compiling() or (isinstance(values[0], Tensor) and is_capturing(values[0]))


def to_numpy(x: Tensor) -> NDArray[np.float64 | np.int64]:
    x = x.detach().cpu()
    return (x.double() if x.is_floating_point() else x).numpy()
