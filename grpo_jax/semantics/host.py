"""NumPy as the shared code sees it, for reading a call's arguments without compiling anything.

`namespace.Framework` explains each function.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeGuard, cast

import numpy as np
from numpy.typing import ArrayLike

from grpo_jax.semantics.namespace import Framework

Array: TypeAlias = Any
"""NumPy's, whose overloads do not match the protocol of that name."""


class _Host:
    def __getattr__(self, name: str) -> object:
        return getattr(np, name)

    asarray = constant = materialize = stored = to_numpy = staticmethod(np.asarray)

    def arange(self, size: int, like: Array) -> Array:
        return np.arange(size)

    def zeros(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return np.zeros(shape, dtype)

    def searchsorted(self, ascending: Array, values: Array, side: Literal["left", "right"]) -> Array:
        return np.searchsorted(ascending, values, side)

    def pad_rows(self, x: Array, before: int, rows: int) -> Array:
        return np.pad(x, [(0, 0), (before, rows - before - x.shape[1])] + [(0, 0)] * (x.ndim - 2))

    def boolean(self, x: ArrayLike) -> Array:
        return np.asarray(x, bool)

    def float32(self, x: ArrayLike, like: Array | None = None) -> Array:
        return np.asarray(x, np.float32)

    scalar = coefficient = schedulable = float32

    def index(self, x: ArrayLike, like: Array | None = None) -> Array:
        return np.asarray(x).astype(np.int64)

    upload = index

    def precise(self, rewards: Array) -> Array:
        return rewards.astype(np.float64)

    def dtype_name(self, x: Array) -> str:
        return x.dtype.name

    def is_array(self, value: object) -> TypeGuard[Array]:
        return isinstance(value, np.ndarray)

    def require_array(self, name: str, value: object, like: Array | None) -> Array:
        if not self.is_array(value):
            raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}. Use np.asarray.")
        return value

    def on_host(self, values: Sequence[object]) -> bool:
        return True

    def is_traced(self, values: Sequence[object]) -> bool:
        return False


xp = cast(Framework[Array], _Host())
"""It has what the argument checks and the advantages call."""
