"""Checks on single arguments: their type, shape and, where reading them is free or asked for, values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from grpo_jax.semantics.options import flag, is_dynamic
from grpo_jax.semantics.records import Array, Ops

_DTYPES = {
    "logits": ("float16", "bfloat16", "float32"),
    "floating": ("float", "bfloat"),
    "integer": ("int", "uint"),
    "real": ("float", "bfloat", "int", "uint", "bool"),
}
_DTYPE_ADVICE = {
    "logits": "float16, bfloat16 or float32",
    "floating": "a floating-point dtype",
    "integer": "an integer dtype",
    "real": "a real dtype",
}


def array(xp: Ops, name: str, value: Any, kind: str, like: Array | None = None) -> Array:
    """`value`, once it is known to be the framework's array, of this kind of dtype and beside `like`."""
    if value is None:
        raise TypeError(f"{name} is required, got None.")
    xp.require_array(name, value, like)
    if not xp.dtype_name(value).startswith(_DTYPES[kind]):
        raise TypeError(f"{name} must have {_DTYPE_ADVICE[kind]}, got {xp.dtype_name(value)}. Cast it first.")
    return value


def has_shape(value: Array, shape: Sequence[int]) -> bool:
    return value.ndim == len(shape) and tuple(value.shape) == tuple(shape)


def require_shape(name: str, value: Array, shape: Sequence[int], meaning: str) -> Array:
    if not has_shape(value, shape):
        raise ValueError(f"{name} must have shape {list(shape)} ({meaning}), got {list(value.shape)}.")
    return value


def reads_values(xp: Ops, check: bool | None, arrays: Sequence[Array | None]) -> bool:
    """What `check` means for these arguments."""
    if check is not None and not flag("check", check):
        return False
    present = [value for value in arrays if value is not None]
    if check is None:
        return xp.on_host(present) and not xp.is_traced(present)
    if xp.is_traced(present):
        raise ValueError("check=True reads values, which tracing does not allow. Use check=None or False here.")
    return True


def check_mask(xp: Ops, name: str, mask: Array | None) -> None:
    if mask is not None and xp.dtype_name(mask) != "bool":
        values = xp.to_numpy(mask)
        wrong = np.argwhere((values != 0) & (values != 1))
        if len(wrong):
            raise ValueError(
                f"{name} must hold only 0 and 1, got {values[tuple(wrong[0])]} at {wrong[0].tolist()}. "
                "Pass fractional weights as token_weights."
            )


def check_actions(xp: Ops, action_ids: Array, mask: Array | None, vocab_size: int) -> None:
    ids = xp.to_numpy(action_ids)
    wrong = (ids < 0) | (ids >= vocab_size)
    if mask is not None:
        wrong &= xp.to_numpy(mask).reshape(ids.shape)
    if wrong.any():
        position = np.argwhere(wrong)[0]
        raise ValueError(
            f"action_ids{position.tolist()} is {ids[tuple(position)]}, outside the vocabulary "
            f"[0, {vocab_size}). Mask that position, or check vocab_size and the tokenizer."
        )


def offsets(xp: Ops, name: str, value: Any, like: Array, read: bool) -> list[int] | Array:
    """Offsets as a list where their values can be had, else as the array that they came in."""
    if not is_dynamic(value):
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(value, (list, tuple, range)) or not all(
            isinstance(item, (int, np.integer)) and not isinstance(item, bool) for item in value
        ):
            raise TypeError(f"{name} must be a flat sequence or array of integers, got {value!r}.")
        return [item if isinstance(item, int) else int(item) for item in value]
    array(xp, name, value, "integer")
    if value.ndim != 1 or value.shape[0] == 0:
        raise ValueError(f"{name} must be a 1-D array of offsets that starts with 0, got shape {list(value.shape)}.")
    if read or (xp.on_host([value]) and not xp.on_host([like]) and not xp.is_traced([value, like])):
        return xp.to_numpy(value).tolist()
    xp.require_array(name, value, like)
    return value


def check_offsets(name: str, values: Sequence[int], size: int, *, partition: bool) -> None:
    """A partition has no empty part and ends at `size`; other offsets may repeat and end early."""
    gap = 1 if partition else 0
    ascending = len(values) > 0 and values[0] == 0 and all(b - a >= gap for a, b in pairwise(values))
    if not ascending or values[-1] > size or (partition and values[-1] != size):
        rule = f"rise strictly and end at {size}" if partition else f"never fall, and end at or before {size}"
        raise ValueError(f"{name} must start at 0, {rule}; got {np.array2string(np.array(values), threshold=24)}.")


def defused(xp: Ops, values: Array, size: int, *, partition: bool) -> tuple[Array, Array]:
    """`check_offsets` without a sync: offsets that are safe to index with, and whether the given ones were."""
    values = xp.index(values)
    rising = values[1:] > values[:-1] if partition else values[1:] >= values[:-1]
    valid = rising.all() & (values[0] == 0) & (values[-1] == size if partition else values[-1] <= size)
    return xp.where(valid, values, xp.index(xp.arange(values.shape[0], values) > 0) * size), valid
