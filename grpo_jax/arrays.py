"""JAX as the shared semantics see it: the `xp` of their checks and arithmetic."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

abs = jnp.abs
amax = jnp.amax
asarray = jnp.asarray
broadcast_to = jnp.broadcast_to
concatenate = jnp.concatenate
exp = jnp.exp
exp2 = jnp.exp2
log2 = jnp.log2
maximum = jnp.maximum
moveaxis = jnp.moveaxis
roll = jnp.roll
sqrt = jnp.sqrt
stack = jnp.stack
where = jnp.where
zeros_like = jnp.zeros_like

materialize = lax.optimization_barrier


def _through_a_loop(x: Array) -> Array:
    never = lax.optimization_barrier(jnp.bool_(False))
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))[1]


def stored(x: Array) -> Array:
    """`x` in a buffer of its own, for a per-segment value that is about to be spread over its segment.

    XLA's CPU compiler drops barriers before it fuses. It then recomputes the segment's sum for each element,
    and may write the results over terms that it has yet to read. It cannot fuse through a loop.
    """
    return lax.platform_dependent(x, cpu=_through_a_loop, default=lambda value: value)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of a caller's shard_map that any of these arrays differs along, if it tracks them."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def varying_like(tree: Any, sources: Any) -> Any:
    """Marks arrays as differing wherever `sources` do. Left unmarked, their cotangents would be summed over shards."""
    axes = varying_axes(sources)
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree) if axes else tree


def fma(a: Array, b: Array | float, c: Array | float) -> Array:
    return a * b + c


def arange(size: int, like: Array) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def argsort(x: Array) -> Array:
    return jnp.argsort(x, stable=True)


def searchsorted(ascending: Array, values: Array, side: str) -> Array:
    return jnp.searchsorted(ascending, values, side=side, method="scan_unrolled")


def pad_rows(x: Array, before: int, rows: int) -> Array:
    return jnp.pad(x, [(0, 0), (before, rows - before - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


def unflatten(x: Array, sequences: int, length: int) -> Array:
    return x.reshape(sequences, length, *x.shape[1:])


def constant(x: Any) -> Any:
    return x if isinstance(x, np.ndarray) else lax.stop_gradient(x)


def astype(x: Any, dtype: Any) -> Array:
    return jnp.asarray(x, dtype)


def float32(x: Any) -> Array:
    return jnp.asarray(x, jnp.float32)


def int32(x: Any) -> Array:
    return jnp.asarray(x, jnp.int32)


def index(x: Any) -> Array:
    """int32 that saturates, so that an id of 2³² + 5 stays invalid instead of becoming 5."""
    if x.dtype.itemsize > 4 or x.dtype == np.uint32:
        x = x.clip(-1 if x.dtype.kind == "i" else 0, np.iinfo(np.int32).max)
    return int32(x)


def boolean(x: Any) -> Array:
    return jnp.asarray(x, bool)


def precise(x: Any) -> Array:
    """Floats that keep float64's digits where JAX has them, for rewards that differ only there."""
    return jnp.asarray(x) if x.dtype == np.float64 else float32(x)


def scalar(value: Array | float, like: Array) -> Array:
    return float32(value)


def coefficient(value: Any, like: Array) -> Any:
    if value is None or isinstance(value, float):
        return value
    require_array("A coefficient that is not a Python number", value, None)
    return float32(constant(value))


def upload(values: Sequence[int], like: Array) -> Array:
    return int32(np.asarray(values, np.int32))


def require_array(name: str, value: object, like: Array | None) -> None:
    if not isinstance(value, (jax.Array, np.ndarray)):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}. Use jnp.asarray.")
    here, there = _committed_devices(value), _committed_devices(like)
    if here and there and here != there:
        raise ValueError(
            f"{name} is on {sorted(map(str, here))}, but the call is on {sorted(map(str, there))}. "
            "Move it with jax.device_put."
        )


def is_concrete(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _committed_devices(x: Any) -> set[Any] | None:
    return x.sharding.device_set if is_concrete(x) and x.committed else None


def platform(x: Any) -> str:
    """Where `x` is or, if it is traced or a NumPy array, where it will be."""
    if is_concrete(x):
        return next(iter(x.sharding.device_set)).platform
    if getattr(jax.typeof(x).sharding.mesh.abstract_device, "device_kind", None) == "cpu":
        return "cpu"
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if default is None else getattr(default, "platform", default)


def dtype_name(x: Any) -> str:
    return x.dtype.name


def on_host(values: Sequence[Any]) -> bool:
    return all(platform(x) == "cpu" and x.is_fully_addressable for x in values if is_concrete(x))


def is_traced(values: Sequence[Any]) -> bool:
    # Under jit, even an operation on constants gives a tracer.
    return any(isinstance(x, jax.core.Tracer) for x in values) or not is_concrete(jnp.zeros(()))


def to_numpy(x: Any) -> np.ndarray:
    if is_concrete(x) and not x.is_fully_addressable:
        from jax.experimental import multihost_utils

        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
