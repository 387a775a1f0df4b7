"""Rewards to advantages: the group arguments, the options and the portable arithmetic."""

from collections.abc import Callable
from itertools import pairwise
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from grpo_jax.semantics import checks
from grpo_jax.semantics.options import choice, flag, integer, is_dynamic, number
from grpo_jax.semantics.records import Array, Ops
from grpo_jax.semantics.sums import Ragged, Rows, Segments


class Scaling(NamedTuple):
    """`group_advantages`' options. The defaults are what the loss applies to `rewards`."""

    std: str | None = "group"
    ddof: int = 0
    eps: float = 1e-6
    eps_mode: str = "floor"
    leave_one_out: bool = False
    nan_policy: str = "propagate"


DEFAULT_SCALING = Scaling()


class Groups(NamedTuple):
    """Consecutive groups: of one `size`, or between `boundaries`."""

    size: int = 0
    boundaries: Array | None = None
    known: tuple[int, ...] | None = None  # the boundaries, where they could be read
    valid: Array | None = None  # where they could not: whether they are a partition


def parse_scaling(given: Scaling) -> Scaling:
    if given.std is not None:
        choice("std", given.std, ("group", "batch"))
    return Scaling(
        given.std,
        integer("ddof", given.ddof, 0),
        number("eps", given.eps, at_least=0.0),
        choice("eps_mode", given.eps_mode, ("floor", "add")),
        flag("leave_one_out", given.leave_one_out),
        choice("nan_policy", given.nan_policy, ("propagate", "omit")),
    )


def require_one_grouping(**groupings: Any) -> None:
    given = [name for name, value in groupings.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"rewards need exactly one of {', '.join(groupings)}; got {' and '.join(given) or 'none of them'}."
        )


def parse_groups(
    xp: Ops, count: int, samples_per_prompt: Any, group_boundaries: Any, like: Array, read: bool
) -> Groups:
    """Checks that the groups cover `count` sequences."""
    if samples_per_prompt is not None:
        size = integer("samples_per_prompt", samples_per_prompt, 1)
        if size == 1:
            raise ValueError(
                "samples_per_prompt=1 makes every advantage 0. Sample at least 2 completions for each prompt, "
                "or pass advantages."
            )
        if count % size:
            raise ValueError(
                f"samples_per_prompt={size} does not divide the {count} sequences. "
                "Use group_boundaries for groups of different sizes."
            )
        return Groups(size)
    values = checks.offsets(xp, "group_boundaries", group_boundaries, like, read)
    if not isinstance(values, list):
        if values.shape[0] == 1 and count:
            raise ValueError(f"group_boundaries must run from 0 to {count}, got a single offset.")
        safe, valid = checks.defused(xp, values, count, partition=True)
        return Groups(boundaries=safe, valid=valid)
    checks.check_offsets("group_boundaries", values, count, partition=True)
    if len(values) > 1 and all(b - a == values[1] for a, b in pairwise(values)):
        return Groups(values[1], known=tuple(values))
    return Groups(boundaries=xp.upload(values, like), known=tuple(values))


def poisoned(xp: Ops, values: Array, valid: Array | None) -> Array:
    """NaN if unread offsets turn out wrong, which is how the error surfaces without a sync."""
    return values if valid is None else xp.where(valid, values, nan)


def _deviations(xp: Ops, rewards: Array, groups: Segments, omit_nan: bool) -> tuple[Array, Array]:
    """Each reward minus its group's mean, and the group's size."""
    # Measuring from one of the group's own rewards makes equal rewards cancel exactly.
    keep = (rewards == rewards) | (not omit_nan)
    if omit_nan:
        anchor, count = groups.largest(xp.where(keep, rewards, -inf)), groups.total(xp.float32(keep))
    else:
        anchor, count = groups.first_and_size(rewards)
    shifted = xp.where(keep, xp.float32(rewards - groups.spread(anchor)), 0.0)
    return xp.where(keep, shifted - groups.spread(groups.total(shifted) / count), 0.0), groups.spread(count)


def _std(xp: Ops, deviations: Array, count: Array, groups: Segments, ddof: int) -> Array:
    return xp.sqrt(groups.spread(groups.total(deviations * deviations)) / xp.maximum(count - ddof, 1.0))


def normalize(xp: Ops, rewards: Array, size: int, boundaries: Array | None, scaling: Scaling) -> Array:
    """Advantages for consecutive groups."""
    if rewards.shape[0] == 0:
        return xp.float32(rewards)
    groups: Segments = Rows(xp) if boundaries is None else Ragged(xp, boundaries, rewards.shape[0])
    grouped = rewards.reshape(-1, size) if boundaries is None else rewards[None]
    omit_nan = scaling.nan_policy == "omit"
    deviations, count = _deviations(xp, grouped, groups, omit_nan)
    advantages = deviations * count / xp.maximum(count - 1, 1.0) if scaling.leave_one_out else deviations
    if scaling.std is not None:
        if scaling.std == "batch":
            groups = Rows(xp)
            deviations, count = _deviations(xp, rewards[None], groups, omit_nan)
        std = _std(xp, deviations, count, groups, scaling.ddof)
        divisor = std + scaling.eps if scaling.eps_mode == "add" else xp.maximum(std, scaling.eps)
        advantages = xp.where((advantages == 0) & (divisor == 0), 0.0, advantages / divisor)
    return (xp.where(grouped == grouped, advantages, 0.0) if omit_nan else advantages).reshape(-1)


def _sorted_by_label(xp: Ops, group_ids: Any, rewards: Array) -> tuple[Array, Array]:
    """The order that makes groups consecutive, and their boundaries, padded with empty groups."""
    if is_dynamic(group_ids):
        labels = checks.array(xp, "group_ids", group_ids, "integer", rewards)
    else:
        values = np.asarray(group_ids)
        if values.size and values.dtype.kind not in "iuUSO":
            raise TypeError(f"group_ids must hold integers or strings, got {values.dtype}.")
        checks.require_shape("group_ids", values, rewards.shape, "one label for each reward")
        labels = xp.upload(np.unique(values, return_inverse=True)[1].tolist(), rewards)
    checks.require_shape("group_ids", labels, rewards.shape, "one label for each reward")
    order = xp.argsort(labels)
    ordered = labels[order]
    group = xp.concatenate([xp.zeros_like(order[:1]), xp.index(ordered[1:] != ordered[:-1])]).cumsum(0)
    return order, xp.searchsorted(group, xp.arange(rewards.shape[0] + 1, rewards), "left")


def group_advantages(
    xp: Ops,
    compute: Callable[[Array, int, Array | None, Scaling], Array],
    rewards: Any,
    samples_per_prompt: Any,
    group_boundaries: Any,
    group_ids: Any,
    scaling: Scaling,
) -> Array:
    """Both twins' public function; `compute` is `normalize` or a kernel that equals it."""
    scaling = parse_scaling(scaling)
    checks.array(xp, "rewards", rewards, "real")
    if rewards.ndim != 1:
        raise ValueError(f"rewards must have shape [B], one for each sequence, got {list(rewards.shape)}.")
    require_one_grouping(samples_per_prompt=samples_per_prompt, group_boundaries=group_boundaries, group_ids=group_ids)
    read = checks.reads_values(xp, None, [rewards, group_boundaries if is_dynamic(group_boundaries) else None])
    rewards = xp.precise(xp.constant(rewards))
    if group_ids is not None:
        order, boundaries = _sorted_by_label(xp, group_ids, rewards)
        return compute(rewards[order], 0, boundaries, scaling)[xp.argsort(order)]
    groups = parse_groups(xp, rewards.shape[0], samples_per_prompt, group_boundaries, rewards, read)
    return compute(poisoned(xp, rewards, groups.valid), groups.size, groups.boundaries, scaling)
