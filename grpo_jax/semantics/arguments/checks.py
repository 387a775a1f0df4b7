"""Checks on single arrays: their type, shape and, where reading them is free or asked for, values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from grpo_jax.semantics.arguments.validators import flag, is_framework_array
from grpo_jax.semantics.namespace import A, Framework, Ops, Shaped

# For each kind of argument: how its dtypes' names begin, and how an error describes them.
_DTYPES = {
    "logits": (("float16", "bfloat16", "float32"), "float16, bfloat16 or float32"),
    "floating": (("float", "bfloat"), "a floating-point dtype"),
    "integer": (("int", "uint"), "an integer dtype"),
    "real": (("float", "bfloat", "int", "uint", "bool"), "a real dtype"),
}


def array(
    xp: Framework[A],
    name: str,
    value: object,
    kind: Literal["logits", "floating", "integer", "real"],
    like: A | None = None,
) -> A:
    """`value`, once it is known to be the framework's array, of this kind of dtype and beside `like`."""
    if value is None:
        raise TypeError(f"{name} is required, got None.")
    checked, (prefixes, description) = xp.require_array(name, value, like), _DTYPES[kind]
    if not xp.dtype_name(checked).startswith(prefixes):
        raise TypeError(f"{name} must have {description}, got {xp.dtype_name(checked)}. Cast it first.")
    return checked


def has_shape(value: Shaped, shape: tuple[int, ...]) -> bool:
    return value.ndim == len(shape) and value.shape == shape


def require_shape(name: str, value: Shaped, shape: tuple[int, ...], meaning: str) -> None:
    if not has_shape(value, shape):
        raise ValueError(f"{name} must have shape {list(shape)} ({meaning}), got {list(value.shape)}.")


def reads_values(xp: Framework[A], check: object, arguments: Sequence[object]) -> bool:
    """What `check` means for these arguments, of which only the arrays count."""
    if check is None:
        return xp.on_host(arguments) and not xp.is_traced(arguments)
    if flag("check", check) and xp.is_traced(arguments):
        raise ValueError("check=True reads values, which tracing does not allow. Use check=None or False here.")
    return bool(check)


def check_mask(xp: Framework[A], name: str, mask: A) -> None:
    if xp.dtype_name(mask) != "bool":
        values = xp.to_numpy(mask)
        wrong = np.argwhere((values != 0) & (values != 1))
        if len(wrong):
            raise ValueError(
                f"{name} must hold only 0 and 1, got {values[tuple(wrong[0])]} at {wrong[0].tolist()}. "
                "Pass fractional weights as token_weights."
            )


def check_actions(xp: Framework[A], action_ids: A, mask: A | None, vocab_size: int) -> None:
    ids = xp.to_numpy(action_ids)
    wrong = (ids < 0) | (ids >= vocab_size)
    if mask is not None:
        wrong &= xp.to_numpy(mask).reshape(ids.shape) != 0
    if wrong.any():
        position = np.argwhere(wrong)[0]
        raise ValueError(
            f"action_ids{position.tolist()} is {ids[tuple(position)]}, outside the vocabulary "
            f"[0, {vocab_size}). Mask that position, or check vocab_size and the tokenizer."
        )


def check_temperature(xp: Framework[A], temperature: A, mask: A | None) -> None:
    values = xp.to_numpy(temperature)
    wrong = ~((values > 0) & (values < np.inf))
    if mask is not None and values.ndim:
        wrong &= xp.to_numpy(mask) != 0
    if wrong.any():
        raise ValueError(
            f"temperature must be finite and above 0 at every active token, got {values[wrong].flat[0]}. Mask the "
            "tokens that were decoded greedily, or give them a temperature of 1."
        )


def offsets(xp: Framework[A], name: str, value: object, like: A, read: bool) -> list[int] | A:
    """Offsets as a list where their values can be had, else as the array that they came in."""
    if not is_framework_array(value):
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(value, (list, tuple, range)) or not all(
            isinstance(item, (int, np.integer)) and not isinstance(item, bool) for item in value
        ):
            raise TypeError(f"{name} must be a flat sequence or array of integers, got {value!r}.")
        return [item if isinstance(item, int) else int(item) for item in value]
    values = array(xp, name, value, "integer")
    if values.ndim != 1 or values.shape[0] == 0:
        raise ValueError(f"{name} must be a 1-D array of offsets that starts with 0, got shape {list(values.shape)}.")
    if read or (xp.on_host([values]) and not xp.on_host([like]) and not xp.is_traced([values, like])):
        return xp.to_numpy(values).tolist()
    return xp.require_array(name, values, like)


def check_offsets(name: str, values: Sequence[int], size: int, *, partition: bool) -> None:
    """A partition has no empty part and ends at `size`; other offsets may repeat and end early."""
    gap = 1 if partition else 0
    ascending = len(values) > 0 and values[0] == 0 and all(b - a >= gap for a, b in pairwise(values))
    if not ascending or values[-1] > size or (partition and values[-1] != size):
        rule = f"rise strictly and end at {size}" if partition else f"never fall, and end at or before {size}"
        raise ValueError(f"{name} must start at 0, {rule}; got {np.array2string(np.array(values), threshold=24)}.")


def packing(xp: Framework[A], cu_seqlens: object, like: A, tokens: int, read: bool) -> A:
    """The offsets, checked if they can be read. Otherwise the pipeline checks them on the device."""
    values = offsets(xp, "cu_seqlens", cu_seqlens, like, read)
    if (len(values) if isinstance(values, list) else values.shape[0]) < 2 and tokens:
        raise ValueError("cu_seqlens must hold at least one sequence: [0, end of the first, ...].")
    if isinstance(values, list):
        check_offsets("cu_seqlens", values, tokens, partition=False)
        return xp.upload(values, like)
    return values


def safe_offsets(xp: Ops[A], values: A, size: int, *, partition: bool) -> tuple[A, A]:
    """`check_offsets` without a sync: offsets that are safe to index with, and whether the given ones were."""
    values = xp.index(values)
    rising = values[1:] > values[:-1] if partition else values[1:] >= values[:-1]
    valid = rising.all() & (values[0] == 0) & (values[-1] == size if partition else values[-1] <= size)
    return xp.where(valid, values, xp.index(xp.arange(values.shape[0], values) > 0) * size), valid


def active(xp: Ops[A], mask: A | None, cu_seqlens: A | None, tokens: int) -> A | None:
    """The mask, less the packed rows after the last sequence."""
    if cu_seqlens is None:
        return mask
    owned = (xp.arange(tokens, cu_seqlens) < xp.index(cu_seqlens)[-1])[None]
    return owned if mask is None else mask & owned


def nan_unless(xp: Ops[A], valid: A | None, values: A) -> A:
    """NaN if unread offsets turn out wrong, which is how the error surfaces without a sync."""
    return values if valid is None else xp.where(valid, values, float("nan"))
