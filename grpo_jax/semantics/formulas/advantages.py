"""Rewards to advantages: the options and the portable arithmetic."""

from math import inf
from typing import Literal, NamedTuple, TypeAlias

from grpo_jax.semantics.formulas.sums import Ragged, Rows, Segments
from grpo_jax.semantics.namespace import A, Ops

StdScope: TypeAlias = Literal["group", "batch"]
EpsMode: TypeAlias = Literal["floor", "add"]
NanPolicy: TypeAlias = Literal["propagate", "omit"]


class Scaling(NamedTuple):
    """`group_advantages`' options. The defaults are what the loss applies to `rewards`."""

    std: StdScope | None = "group"
    ddof: int = 0
    eps: float = 1e-6
    eps_mode: EpsMode = "floor"
    leave_one_out: bool = False
    nan_policy: NanPolicy = "propagate"


DEFAULT_SCALING = Scaling()


def integer_addends(xp: Ops[A], rewards: A) -> A:
    """Integers of up to 40 bits as two exact float32 addends, for a device that has no float64."""
    low = rewards & 0xFFFF
    return xp.moveaxis(xp.stack([xp.float32(rewards - low), xp.float32(low)]), 0, 1)


def _deviations(xp: Ops[A], addends: list[A], groups: Segments[A], omit_nan: bool) -> tuple[A, A]:
    """Each reward minus its group's mean, and the group's size."""
    keep = (addends[0] == addends[0]) | (not omit_nan)
    count = groups.total(xp.float32(keep)) if omit_nan else groups.size(addends[0])
    # Measuring from one of the group's own rewards makes equal rewards cancel exactly.
    parts, tied = [], keep
    for x in addends:
        anchor = groups.spread(groups.largest(xp.where(tied, x, -inf)) if omit_nan else groups.first(x))
        parts.append(xp.float32(x - anchor))
        tied = tied & (x == anchor)  # so that all the anchors are addends of the same reward
    shifted = xp.where(keep, sum(parts[1:], parts[0]), 0.0)
    return xp.where(keep, shifted - groups.spread(groups.total(shifted) / count), 0.0), groups.spread(count)


def _std(xp: Ops[A], deviations: A, count: A, groups: Segments[A], ddof: int) -> A:
    return xp.sqrt(groups.spread(groups.total(deviations * deviations)) / xp.maximum(count - ddof, 1.0))


def normalize(xp: Ops[A], rewards: A, size: int, boundaries: A | None, scaling: Scaling) -> A:
    """Advantages for consecutive groups. `rewards` are as `Framework.precise` gives them."""
    addends = [rewards] if rewards.ndim == 1 else [rewards[:, part] for part in range(rewards.shape[1])]
    if rewards.shape[0] == 0:
        return xp.float32(addends[0])
    groups: Segments[A] = Rows(xp) if boundaries is None else Ragged(xp, boundaries, rewards.shape[0])
    grouped = [x.reshape((-1, size)) if boundaries is None else x[None] for x in addends]
    omit_nan = scaling.nan_policy == "omit"
    deviations, count = _deviations(xp, grouped, groups, omit_nan)
    advantages = deviations * count / xp.maximum(count - 1, 1.0) if scaling.leave_one_out else deviations
    if scaling.std is not None:
        if scaling.std == "batch":
            groups = Rows(xp)
            deviations, count = _deviations(xp, [x[None] for x in addends], groups, omit_nan)
        std = _std(xp, deviations, count, groups, scaling.ddof)
        divisor = std + scaling.eps if scaling.eps_mode == "add" else xp.maximum(std, scaling.eps)
        advantages = xp.where((advantages == 0) & (divisor == 0), 0.0, advantages / divisor)
    return (xp.where(grouped[0] == grouped[0], advantages, 0.0) if omit_nan else advantages).reshape((-1,))
