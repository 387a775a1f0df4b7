"""JAX as the shared code sees it. `semantics.namespace.Framework` explains each function."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, ParamSpec, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike
from numpy.typing import NDArray

from grpo_jax import arrays
from grpo_jax.semantics.formulas.advantages import integer_addends
from grpo_jax.semantics.namespace import Framework

P = ParamSpec("P")
T = TypeVar("T")

xp: Framework[Array] = arrays
"""This module, checked against the protocol, for passing to the shared code."""

abs = jnp.abs
amax = jnp.amax
asarray = jnp.asarray
broadcast_to = jnp.broadcast_to
concatenate = jnp.concatenate
exp = jnp.exp
exp2 = jnp.exp2
log2 = jnp.log2
moveaxis = jnp.moveaxis
roll = jnp.roll
sqrt = jnp.sqrt
stack = jnp.stack
where = jnp.where
zeros_like = jnp.zeros_like

materialize = lax.optimization_barrier


def with_standard_promotion(function: Callable[P, T]) -> Callable[P, T]:
    """The shared code broadcasts and mixes dtypes as NumPy does, whatever the caller has JAX check in its own."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **keywords)

    return call


def _through_a_loop(x: Array) -> Array:
    never = lax.optimization_barrier(jnp.bool_(False))
    changed = jnp.invert if x.dtype == bool else jnp.negative
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], changed(state[1])), (never, x))[1]


def stored(x: Array) -> Array:
    """`x` in a buffer of its own, for a per-segment value that is about to be spread over its segment.

    XLA's CPU compiler drops barriers before it fuses. It then recomputes the segment's sum for each element,
    and may write the results over terms that it has yet to read. It cannot fuse through a loop.
    """
    return lax.platform_dependent(x, cpu=_through_a_loop, default=lambda value: value)


def varying_axes(tree: object) -> frozenset[Hashable]:
    """The axes of a caller's shard_map that any of these arrays differs along, if it tracks them."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def varying_like(tree: T, sources: object) -> T:
    """Marks arrays as differing wherever `sources` do. Left unmarked, their cotangents would be summed over shards."""
    axes = varying_axes(sources)
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree) if axes else tree


def maximum(a: Array, b: Array | float) -> Array:
    return jnp.maximum(a, b)


def fma(a: Array, b: Array | float, c: Array | float) -> Array:
    return a * b + c


def arange(size: int, like: Array) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def zeros(shape: tuple[int, ...], dtype: str, like: Array) -> Array:
    return jnp.zeros(shape, dtype)


def nonzero(flags: Array) -> Array:
    flags, places = materialize(flags), arange(len(flags), flags)  # XLA takes seconds to fold a constant's sums
    targets = jnp.where(flags, jnp.cumsum(flags, dtype=jnp.int32) - 1, len(flags) + places)
    return (len(flags) + places).at[targets].set(places, mode="drop", unique_indices=True)


def argsort(x: Array) -> Array:
    return jnp.argsort(x, stable=True)


def take_along(x: Array, places: Array) -> Array:
    return jnp.take_along_axis(x, places, -1, mode="promise_in_bounds")


def sort_by(keys: Array, values: Array) -> tuple[Array, Array]:
    return lax.sort_key_val(int32(keys), values)


def searchsorted(ascending: Array, values: Array, side: Literal["left", "right"]) -> Array:
    return jnp.searchsorted(ascending, values, side=side, method="scan_unrolled")


def pad_rows(x: Array, before: int, rows: int) -> Array:
    return jnp.pad(x, [(0, 0), (before, rows - before - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


def constant(x: Array) -> Array:
    return x if isinstance(x, np.ndarray) else lax.stop_gradient(x)


def cast_like(x: Array, like: Array) -> Array:
    return x.astype(like.dtype)


def float32(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.float32)


def int32(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.int32)


def index(x: Array) -> Array:
    """int32 that saturates, so that an id of 2³² + 5 stays invalid instead of becoming 5. -1 is padding."""
    if x.dtype.itemsize > 4 or x.dtype == np.uint32:
        x = x.clip(-2 if x.dtype.kind == "i" else 0, np.iinfo(np.int32).max)
    return int32(x)


def boolean(x: Array) -> Array:
    return jnp.asarray(x, bool)


def _float64_addends(rewards: NDArray[np.float64]) -> Array:
    """Three runs of 18 bits. As they are cut and not rounded, close rewards subtract exactly."""
    high, upper = ((rewards.view(np.int64) >> bits << bits).view(np.float64) for bits in (35, 17))
    with np.errstate(invalid="ignore", over="ignore"):
        return float32(np.stack([high, upper - high, rewards - upper], -1).astype(np.float32))


def precise(rewards: Array) -> Array:
    if rewards.dtype.itemsize < 4 or rewards.dtype == np.float32:
        return float32(rewards)
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return jnp.asarray(rewards, np.float64)
    if isinstance(rewards, np.ndarray):
        return _float64_addends(rewards.astype(np.float64))
    return integer_addends(xp, rewards) if rewards.dtype.kind in "iu" else float32(rewards)


def scalar(value: Array | float, like: Array) -> Array:
    return float32(value)


def coefficient(value: object, like: Array) -> Array:
    return float32(constant(require_array("A coefficient that is not a Python number", value, None)))


def schedulable(value: float, like: Array) -> Array:
    return cast(Array, np.float32(value))  # which jit takes as an argument


def upload(values: Sequence[int], like: Array) -> Array:
    return int32(np.asarray(values, np.int32))


def require_array(name: str, value: object, like: Array | None) -> Array:
    """A NumPy array passes for JAX's, until `asarray`, `index` or `precise` has read it at its own width."""
    if not isinstance(value, (jax.Array, np.ndarray)):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}. Use jnp.asarray.")
    here, there = _committed_devices(value), _committed_devices(like)
    if here and there and here != there:
        raise ValueError(
            f"{name} is on {sorted(map(str, here))}, but the call is on {sorted(map(str, there))}. "
            "Move it with jax.device_put."
        )
    return cast(Array, value)


def is_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, jax.Array)


def is_concrete(x: object) -> TypeGuard[Array]:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _committed_devices(x: object) -> set[object] | None:
    return set(x.sharding.device_set) if is_concrete(x) and x.committed else None


def platform(x: Array, mesh: Mesh | AbstractMesh | None = None) -> str:
    """Where `x` is or, if it is traced or about to go to `mesh`, where it will be."""
    if isinstance(mesh, Mesh):
        return mesh.devices.flat[0].platform
    if is_concrete(x):
        return next(iter(x.sharding.device_set)).platform  # type: ignore[attr-defined]
    if getattr(jax.typeof(x).sharding.mesh.abstract_device, "device_kind", None) == "cpu":
        return "cpu"
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if default is None else getattr(default, "platform", default)


def dtype_name(x: Array) -> str:
    return x.dtype.name


def name_of_dtype(value: object) -> str | None:
    return next((name for name in ("float32", "bfloat16", "float16") if jnp.dtype(name) == value), None)


def on_host(values: Sequence[object]) -> bool:
    return all(platform(x) == "cpu" and x.is_fully_addressable for x in values if is_concrete(x))


def is_traced(values: Sequence[object]) -> bool:
    # Under jit, even an operation on constants gives a tracer.
    return any(isinstance(x, jax.core.Tracer) for x in values) or not is_concrete(jnp.zeros(()))


def to_numpy(x: Array) -> NDArray[np.float64 | np.int64]:
    if is_concrete(x) and not x.is_fully_addressable:
        from jax.experimental import multihost_utils

        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
