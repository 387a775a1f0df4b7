"""Advantages from rewards."""

from collections.abc import Hashable, Sequence

import jax
from jax import Array

from grpo_jax import arrays, kernels, spmd
from grpo_jax.semantics import advantages as shared

_compute = jax.jit(kernels.load("xla").advantages, static_argnums=(1, 3))


def group_advantages(
    rewards: Array,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | Array | None = None,
    group_ids: Sequence[Hashable] | Array | None = None,
    std: str | None = "group",
    ddof: int = 0,
    eps: float = 1e-6,
    eps_mode: str = "floor",
    leave_one_out: bool = False,
    nan_policy: str = "propagate",
) -> Array:
    """(reward - group mean) / max(std, eps), as `[B]` float32. Equal rewards give exactly 0.

    Args:
        rewards: `[B]`, grouped by exactly one of `samples_per_prompt`, the offsets in `group_boundaries`,
            and the labels in `group_ids`, which may come in any order.
        std: Over each `"group"`, over the `"batch"`, or None to leave the differences unscaled.
        ddof: The variance divides by the count minus this.
        eps_mode: `"floor"` divides by max(std, eps) and `"add"` by std + eps.
        leave_one_out: Subtract the mean of the group's other rewards.
        nan_policy: `"omit"` leaves NaN rewards out of the statistics and gives them 0.

    >>> group_advantages(jax.numpy.array([0.0, 1.0, 5.0, 5.0]), samples_per_prompt=2).tolist()
    [-1.0, 1.0, 0.0, 0.0]
    """
    scaling = shared.Scaling(std, ddof, eps, eps_mode, leave_one_out, nan_policy)
    rewards, group_ids = spmd.replicated(rewards), spmd.replicated(group_ids)
    return shared.group_advantages(arrays, _compute, rewards, samples_per_prompt, group_boundaries, group_ids, scaling)
