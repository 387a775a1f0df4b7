"""What torch.compile traces in place of the eager code: operators that run that code, and so give its bits.

An operator costs tens of microseconds of host time, and this module imports the compiler, so eager calls use
neither. Traced code imports it when it is first needed.
"""

from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from grpo_jax.semantics.advantages import Scaling
from grpo_jax.semantics.rollouts import Rollout, weigh
from grpo_torch import kernels
from grpo_torch.arrays import xp
from grpo_torch.operators import operator

P = ParamSpec("P")
R = TypeVar("R")


@torch.compiler.assume_constant_result
def choose_backend(name: object, device: torch.device) -> str:
    return kernels.BACKENDS.choose(name, device)


@torch.compiler.assume_constant_result
def can_fuse(backend: str, device: torch.device) -> bool:
    return kernels.can_fuse(backend, device)


@torch.compiler.assume_constant_result
def is_checking_for_nan() -> bool:
    return torch.is_anomaly_check_nan_enabled()


@torch.compiler.assume_constant_result
def check_for_nan(on: bool) -> bool:
    """Takes effect while the code is traced, and leaves nothing in the graph."""
    torch.set_anomaly_enabled(torch.is_anomaly_enabled(), on)
    return on


@torch.compiler.disable
def call_eagerly(function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
    return function(*arguments, **keywords)


def _advantages_shapes(rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
    return rewards.new_empty(rewards.shape[0], dtype=torch.float32)


@operator(_advantages_shapes)
def advantages(rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
    """Traced, the sums' loops would compile anew for each batch size."""
    return kernels.select(None, rewards).advantages(rewards, size, boundaries, scaling)


@operator(lambda rollout, low, high, level, mode: rollout.logps.new_empty(rollout.logps.shape))
def weigh_rollout(rollout: Rollout[Tensor], low: Tensor, high: Tensor, level: str, mode: str) -> Tensor:
    """And these for each length."""
    return weigh(xp, rollout, low, high, level, mode)


@operator(lambda ascending, values, side: values.new_empty(values.shape, dtype=torch.int64))
def searchsorted(ascending: Tensor, values: Tensor, side: Literal["left", "right"]) -> Tensor:
    """On a GPU, Inductor's own searches a slice from the start of its storage."""
    return torch.searchsorted(ascending.contiguous(), values.contiguous(), side=side)
