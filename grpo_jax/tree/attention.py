"""Chooses how to attend on a tree, and ties that to JAX's differentiation."""

import functools
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax import arrays
from grpo_jax.arrays import varying_like, xp
from grpo_jax.kernels import BACKENDS
from grpo_jax.semantics.formulas.attention import sink_slopes
from grpo_jax.semantics.kernels.backends import leaves_the_kernels
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Tables
from grpo_jax.tree.on_rows import attend_on_rows, fits_cudnn
from grpo_jax.tree.tiled import TiledAttention

Operands: TypeAlias = tuple[Array, ...]
"""The queries, keys and values."""


class Method(Protocol):
    def forward(self, operands: Operands, sinks: Array | None, tables: Tables[Array]) -> tuple[Array, Array]:
        """The output, and log2 of each softmax's sum in an order of its own."""

    def backward(
        self, operands: Operands, log2_totals: Array, upstream: Array, means: Array, tables: Tables[Array]
    ) -> tuple[list[Array], Array]:
        """The operands' gradients, and `log2_totals` as `[heads, N]`. So are `means`, which are output · upstream."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(method: Method, operands: Operands, sinks: Array | None, tables: Tables[Array]) -> Array:
    return method.forward(operands, sinks, tables)[0]


_Saved: TypeAlias = tuple[Operands, Array | None, Tables[Array], Array, Array]


@arrays.with_standard_promotion
def _forward(method: Method, operands: Operands, sinks: Array | None, tables: Tables[Array]) -> tuple[Array, _Saved]:
    output, log2_totals = method.forward(operands, sinks, tables)
    return output, (operands, sinks, tables, output, log2_totals)


@arrays.with_standard_promotion
def _backward(method: Method, saved: _Saved, upstream: Array) -> tuple[Operands, Array | None, None]:
    operands, sinks, tables, output, log2_totals = saved
    means = (output.astype(log2_totals.dtype) * upstream).sum(2).T
    gradients, log2_totals = method.backward(operands, log2_totals, upstream, means, tables)
    return tuple(gradients), None if sinks is None else sink_slopes(xp, sinks, log2_totals, means), None


_attend.defvjp(_forward, _backward)
_attend_jitted = jax.jit(_attend, static_argnums=0)
_on_rows_jitted = jax.jit(attend_on_rows, static_argnums=(2, 3))


def _generation(platform: str) -> int:
    """Of an NVIDIA GPU, and otherwise 0."""
    device = jax.local_devices(backend=platform)[0]
    is_nvidia = platform != "cpu" and "cuda" in device.client.platform_version.lower()
    return int(device.compute_capability.partition(".")[0]) if is_nvidia else 0


def _kernels_obstacle(query: Array, value: Array, platform: str) -> str | None:
    if platform != "cpu" and _generation(platform) != 9:
        return "they are written for Hopper GPUs"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"they take bfloat16 and float16, and query is {query.dtype}"
    if (query.shape[2], value.shape[2]) not in ((64, 64), (128, 128), (192, 128), (256, 256)):
        return "they take heads of 64, 128 or 256, or of 192 with values of 128"
    return None


def _on_one_device(
    operands: Operands, sinks: Array | None, tables: Tables[Array], longest: int, attention: Attention, backend: object
) -> Array:
    """No row has more than `longest` tokens."""
    (query, _, value), platform = operands, arrays.platform(operands[0])
    is_tuned = BACKENDS.choose(backend, platform) == "pallas"
    if not tables.schedule.paths.size or not len(query):
        return jnp.zeros((*query.shape[:2], value.shape[2]), query.dtype)
    if sinks is not None:
        sinks = sinks.astype(jnp.promote_types(query.dtype, jnp.float32))
    operands, sinks = varying_like((operands, sinks), (operands, sinks, tables))
    if is_tuned and not leaves_the_kernels(_kernels_obstacle(query, value, platform), "xla"):
        from grpo_jax.kernels.pallas.attention import PallasAttention

        return _attend_jitted(PallasAttention(attention, platform == "cpu"), operands, sinks, tables)
    if sinks is None and fits_cudnn(query, value, tables.schedule, attention.softcap, _generation(platform)):
        return _on_rows_jitted(operands, tables.schedule, attention, "cudnn")
    return _attend_jitted(TiledAttention.fitted(attention, tables.schedule, longest, platform), operands, sinks, tables)


@arrays.with_standard_promotion
def attend(
    operands: Operands, sinks: Array | None, tables: Tables[Array], longest: int, attention: Attention, backend: object
) -> Array:
    """On an Explicit mesh, each device takes the heads that it has of the queries, and all the tokens."""
    local = functools.partial(_on_one_device, longest=longest, attention=attention, backend=backend)
    (query, key, _), sharding = operands, jax.typeof(operands[0]).sharding
    if not (axes := sharding.mesh.explicit_axes):
        return local(operands, sinks, tables)
    mesh, (tokens, heads, _) = getattr(query, "sharding", sharding).mesh, sharding.spec  # a tracer has no `sharding`
    kept = None if key.shape[1] % (query.shape[1] // sharding.shard_shape(query.shape)[1]) else heads
    specs = jax.P(None, kept), jax.P(kept), jax.P()
    given = jax.reshard((operands, sinks, tables), tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    output = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names=set(axes))(*given)
    return jax.reshard(output, jax.NamedSharding(mesh, jax.P(tokens, heads)))
