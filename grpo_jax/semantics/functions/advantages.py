"""Both twins' `group_advantages`, up to its arithmetic."""

from collections.abc import Callable

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.groups import parse_groups, require_one_grouping, sorted_by_label
from grpo_jax.semantics.arguments.validators import choice, flag, integer, number
from grpo_jax.semantics.formulas.advantages import Scaling
from grpo_jax.semantics.namespace import A, Framework


def _checked(given: Scaling) -> Scaling:
    if given.std is not None:
        choice("std", given.std, ("group", "batch"))
    choice("eps_mode", given.eps_mode, ("floor", "add"))
    choice("nan_policy", given.nan_policy, ("propagate", "omit"))
    return given._replace(
        ddof=integer("ddof", given.ddof, 0),
        eps=number("eps", given.eps, at_least=0.0),
        leave_one_out=flag("leave_one_out", given.leave_one_out),
    )


def checked_advantages(
    xp: Framework[A],
    compute: Callable[[A, int, A | None, Scaling], A],
    rewards: object,
    samples_per_prompt: object,
    group_boundaries: object,
    group_ids: object,
    scaling: Scaling,
) -> A:
    """`compute` is `normalize` or a kernel that equals it."""
    scaling, values = _checked(scaling), checks.array(xp, "rewards", rewards, "real")
    if values.ndim != 1:
        raise ValueError(f"rewards must have shape [B], one for each sequence, got {list(values.shape)}.")
    require_one_grouping(samples_per_prompt=samples_per_prompt, group_boundaries=group_boundaries, group_ids=group_ids)
    read = checks.reads_values(xp, None, [values, group_boundaries])
    values = xp.precise(xp.constant(values))
    if group_ids is not None:
        order, boundaries = sorted_by_label(xp, group_ids, values)
        return compute(values[order], 0, boundaries, scaling)[xp.argsort(order)]
    groups = parse_groups(xp, values.shape[0], samples_per_prompt, group_boundaries, values, read)
    return compute(checks.nan_unless(xp, groups.valid, values), groups.size, groups.boundaries, scaling)
