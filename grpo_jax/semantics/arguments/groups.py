"""The three ways to say which rewards belong together, checked and reduced to consecutive groups."""

from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import Generic, NamedTuple

import numpy as np

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import integer, is_framework_array
from grpo_jax.semantics.namespace import A, Framework


class Groups(NamedTuple, Generic[A]):
    """Consecutive groups: of one `size`, or between `boundaries`."""

    size: int = 0
    boundaries: A | None = None
    known: tuple[int, ...] | None = None  # the boundaries, where they could be read
    valid: A | None = None  # where they could not: whether they are a partition


def require_one_grouping(**groupings: object) -> None:
    given = [name for name, value in groupings.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"rewards need exactly one of {', '.join(groupings)}; got {' and '.join(given) or 'none of them'}."
        )


def parse_groups(
    xp: Framework[A], count: int, samples_per_prompt: object, group_boundaries: object, like: A, read: bool
) -> Groups[A]:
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
        safe, valid = checks.safe_offsets(xp, values, count, partition=True)
        return Groups(boundaries=safe, valid=valid)
    checks.check_offsets("group_boundaries", values, count, partition=True)
    if len(values) > 1 and all(b - a == values[1] for a, b in pairwise(values)):
        return Groups(values[1], known=tuple(values))
    return Groups(boundaries=xp.upload(values, like), known=tuple(values))


def _plain(label: object) -> object:
    """With array scalars as Python's: a tensor hashes by its identity, so each would be a group of its own."""
    if isinstance(label, tuple):
        return tuple([_plain(part) for part in label])
    return label.tolist() if hasattr(label, "tolist") else label


def _numbered(group_ids: object) -> list[int]:
    """A number for each label. Python's equality decides, as NumPy would turn 1 and "1" into one string."""
    if not isinstance(group_ids, Iterable) or isinstance(group_ids, (str, bytes, set, frozenset, dict)):
        raise ValueError(f"group_ids must have shape [B] (one label for each reward), got {group_ids!r}.")
    labels = [_plain(label) for label in group_ids]
    numbers: dict[object, int] = {}
    for label in labels:
        if isinstance(label, list):
            raise ValueError(f"group_ids must have shape [B] (one label for each reward). Make {label} a tuple.")
        if isinstance(label, (float, bool)) or not isinstance(label, Hashable):
            raise TypeError(f"group_ids must hold integers, strings or tuples of them, got {label!r}.")
        numbers.setdefault(label, len(numbers))
    return [numbers[label] for label in labels]


def sorted_by_label(xp: Framework[A], group_ids: object, rewards: A) -> tuple[A, A]:
    """The order that makes groups consecutive, and their boundaries, padded with empty groups."""
    if is_framework_array(group_ids):
        labels = checks.array(xp, "group_ids", group_ids, "integer", rewards)
    else:
        labels = xp.upload(_numbered(group_ids.tolist() if isinstance(group_ids, np.ndarray) else group_ids), rewards)
    checks.require_shape("group_ids", labels, (rewards.shape[0],), "one label for each reward")
    order = xp.argsort(labels)
    ordered = labels[order]
    group = xp.concatenate([xp.zeros_like(order[:1]), xp.index(ordered[1:] != ordered[:-1])]).cumsum(0)
    return order, xp.searchsorted(group, xp.arange(rewards.shape[0] + 1, rewards), "left")
