"""Advantages from rewards."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from grpo_jax.semantics.formulas import advantages as shared
from grpo_jax.semantics.functions.advantages import checked_advantages
from grpo_torch import kernels
from grpo_torch.arrays import xp


def _compute(rewards: Tensor, size: int, boundaries: Tensor | None, scaling: shared.Scaling) -> Tensor:
    if torch.compiler.is_compiling():
        from grpo_torch.compile.custom_ops import advantages

        return advantages(rewards, size, boundaries, scaling)
    return kernels.select(None, rewards).advantages(rewards, size, boundaries, scaling)


def group_advantages(
    rewards: Tensor,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | Tensor | None = None,
    group_ids: Sequence[Hashable] | Tensor | None = None,
    std: shared.StdScope | None = "group",
    ddof: int = 0,
    eps: float = 1e-6,
    eps_mode: shared.EpsMode = "floor",
    leave_one_out: bool = False,
    nan_policy: shared.NanPolicy = "propagate",
) -> Tensor:
    """(reward - group mean) / max(std, eps), as `[B]` float32. Equal rewards give exactly 0.

    Args:
        rewards: `[B]`, grouped by exactly one of `samples_per_prompt`, the offsets in `group_boundaries`,
            and the labels in `group_ids`, which may come in any order. Outside an array, a label may be an
            integer, a string or a tuple.
        std: Over each `"group"`, over the `"batch"`, or None to leave the differences unscaled.
        ddof: The variance divides by the count minus this.
        eps: Keeps a group with almost equal rewards from dividing by almost 0.
        eps_mode: `"floor"` divides by max(std, eps) and `"add"` by std + eps.
        leave_one_out: Subtract the mean of the group's other rewards.
        nan_policy: `"omit"` leaves NaN rewards out of the statistics and gives them 0.

    >>> group_advantages(torch.tensor([0.0, 1.0, 5.0, 5.0]), samples_per_prompt=2).tolist()
    [-1.0, 1.0, 0.0, 0.0]
    """
    scaling = shared.Scaling(std, ddof, eps, eps_mode, leave_one_out, nan_policy)
    return checked_advantages(xp, _compute, rewards, samples_per_prompt, group_boundaries, group_ids, scaling)
