"""The caller's surrogate, mapped over tokens and differentiated. Under vmap it cannot see another token."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax.arrays import varying_like, xp
from grpo_jax.semantics.custom import CALLING_RULE, Custom
from grpo_jax.semantics.records import CustomTerms


@dataclasses.dataclass(frozen=True)
class TracedSurrogate:
    """A static argument of jit, which compiles anew if a value that the function closes over has changed."""

    loss: Callable[..., Array] = dataclasses.field(compare=False)
    closed_over: Sequence[object] = dataclasses.field(compare=False)  # kept alive, as the key has their ids
    key: Hashable

    def __call__(self, arguments: Sequence[Array]) -> CustomTerms[Array]:
        # In a caller's shard_map, a slope would be summed over the axes that only the other arguments vary along.
        return CustomTerms(*jax.vmap(jax.value_and_grad(self.loss))(*varying_like(list(arguments), arguments)))


def trace(custom: Custom, extras: tuple[Array, ...]) -> tuple[TracedSurrogate, tuple[Array, ...]]:
    """The surrogate and its extras. Scalar arrays that it closes over join those, as they may be tracers."""
    loss = functools.partial(custom.loss, xp)
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in (*[jnp.float32] * 3, *(x.dtype for x in extras))]
    try:
        traced = jax.make_jaxpr(loss)(*scalars)
    except Exception as error:
        error.add_note(CALLING_RULE)
        raise
    if any(jnp.ndim(x) for x in traced.consts if isinstance(x, jax.core.Tracer)):
        raise ValueError("surrogate closes over a traced array that is not a scalar. Pass it in extras.")
    function = custom.function if isinstance(custom.function, Hashable) else id(custom.function)
    key = function, custom.names, str(traced)
    # Inside a shard_map, the trace above lacks the axes that the real arguments vary along.
    if not traced.consts or any(map(jnp.ndim, traced.consts)) or jax.sharding.get_abstract_mesh().manual_axes:
        return TracedSurrogate(loss, [custom, *traced.consts], (key, *map(id, traced.consts))), extras

    def replayed(*arguments: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, arguments[len(scalars) :], *arguments[: len(scalars)])[0]

    return TracedSurrogate(replayed, [custom], key), (
        *extras,
        *map(jax.lax.stop_gradient, traced.consts),
    )
