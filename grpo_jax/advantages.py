"""Advantages from rewards."""

import functools
from collections.abc import Hashable, Sequence

import jax
from jax import Array

from grpo_jax import arrays, kernels
from grpo_jax.arrays import xp
from grpo_jax.distributed import spmd
from grpo_jax.keywords import ArrayLike
from grpo_jax.semantics.formulas import advantages as shared
from grpo_jax.semantics.functions.advantages import checked_advantages


@functools.partial(jax.jit, static_argnums=(1, 3))
def _compute(rewards: Array, size: int, boundaries: Array | None, scaling: shared.Scaling) -> Array:
    return kernels.BACKENDS.load("xla", arrays.platform(rewards)).advantages(rewards, size, boundaries, scaling)


@arrays.with_standard_promotion
def group_advantages(
    rewards: ArrayLike,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | ArrayLike | None = None,
    group_ids: Sequence[Hashable] | ArrayLike | None = None,
    std: shared.StdScope | None = "group",
    ddof: int = 0,
    eps: float = 1e-6,
    eps_mode: shared.EpsMode = "floor",
    leave_one_out: bool = False,
    nan_policy: shared.NanPolicy = "propagate",
) -> Array:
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

    >>> group_advantages(jax.numpy.array([0.0, 1.0, 5.0, 5.0]), samples_per_prompt=2).tolist()
    [-1.0, 1.0, 0.0, 0.0]
    """
    scaling = shared.Scaling(std, ddof, eps, eps_mode, leave_one_out, nan_policy)
    rewards, group_ids = spmd.replicated(rewards), spmd.replicated(group_ids)
    return checked_advantages(xp, _compute, rewards, samples_per_prompt, group_boundaries, group_ids, scaling)
