"""The smaller operators. Each runs the eager code, and so gives its bits, for tens of microseconds of host time."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from grpo_jax.semantics.formulas.advantages import Scaling
from grpo_jax.semantics.functions.rollouts import Rollout, weigh
from grpo_torch import kernels
from grpo_torch.arrays import xp
from grpo_torch.compile.operators import operator

P = ParamSpec("P")
R = TypeVar("R")


@torch.compiler.assume_constant_result
def choose_backend(name: object, device: torch.device) -> str:
    return kernels.BACKENDS.choose(name, device)


@torch.compiler.assume_constant_result
def can_fuse(backend: str, device: torch.device) -> bool:
    return kernels.can_fuse(backend, device)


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
