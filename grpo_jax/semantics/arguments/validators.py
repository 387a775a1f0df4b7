"""Checks on plain Python arguments. Each returns the value in its usual type, or raises an error that names it."""

import difflib
from collections.abc import Collection
from math import inf
from typing import TypeGuard

import numpy as np

from grpo_jax.semantics.namespace import Shaped

_HOST_VALUES = (int, float, np.generic, np.ndarray)


class LossContractError(ValueError):
    """A parallel layout that is invalid, or that the ranks disagree on."""


def nearest(name: object, known: Collection[str]) -> str:
    """The end of an error message: the closest known name, or all of them."""
    close = difflib.get_close_matches(str(name), known, n=1)
    choices = ", ".join(map(repr, known))
    return f"Did you mean {close[0]!r}? Choose from {choices}." if close else f"Choose from {choices}."


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"Unknown {name} {value!r}. {nearest(value, known)}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be a Python int, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return value if isinstance(value, int) else int(value)


def number(name: str, value: object, *, above: float = -inf, at_least: float = -inf, finite: bool = True) -> float:
    if type(value) is float and above < value < inf and value >= at_least:  # as most are
        return value
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, got {value!r}.")
    if not (value > above and value >= at_least and (value < inf or not finite)):
        bound = f" above {above:g}" if above > -inf else f" of at least {at_least:g}" if at_least > -inf else ""
        raise ValueError(f"{name} must be a {'finite ' if finite else ''}number{bound}, got {value}.")
    return value if type(value) is float else float(value)  # a conversion makes torch.compile specialise on the value


def is_framework_array(value: object) -> TypeGuard[Shaped]:
    """Unlike a Python or NumPy value, such an array may be traced, or cost a sync to read."""
    return not isinstance(value, _HOST_VALUES) and hasattr(value, "ndim")


def has_values(value: object) -> TypeGuard[Shaped]:
    """Whether it is an array that cannot be taken as a Python number."""
    return value.ndim > 0 if isinstance(value, np.ndarray) else is_framework_array(value)


def scalar(name: str, value: object, *, at_least: float = -inf, finite: bool = True) -> float | Shaped:
    """A number, or a framework's scalar array, whose range is not checked."""
    if not is_framework_array(value):
        return number(name, value, at_least=at_least, finite=finite)
    if value.ndim != 0:
        raise ValueError(f"{name} must be a scalar, got an array of shape {list(value.shape)}.")
    return value


def pair(name: str, value: object, meaning: str) -> tuple[object, object]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ValueError(f"{name} must be a pair {meaning}, got {value!r}.")
    return value[0], value[1]
