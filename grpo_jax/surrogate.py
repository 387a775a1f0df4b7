"""The caller's surrogate, mapped over tokens and differentiated. Under vmap it cannot see another token."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax.arrays import varying_like, xp
from grpo_jax.semantics.custom import CALLING_RULE, Custom
from grpo_jax.semantics.records import CustomTerms


@dataclasses.dataclass(frozen=True)
class TracedSurrogate:
    """A static argument of jit, which compiles anew if a value that the function closes over has changed."""

    custom: Custom = dataclasses.field(compare=False)
    closed_over: Sequence[object] = dataclasses.field(compare=False)  # kept alive, as the key has their ids
    key: Hashable

    @classmethod
    def of(cls, custom: Custom, extras: Sequence[Array]) -> "TracedSurrogate":
        scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in (*[jnp.float32] * 3, *(x.dtype for x in extras))]
        try:
            traced = jax.make_jaxpr(functools.partial(custom.loss, xp))(*scalars)
        except Exception as error:
            error.add_note(CALLING_RULE)
            raise
        function = custom.function if isinstance(custom.function, Hashable) else id(custom.function)
        return cls(custom, traced.consts, (function, custom.names, str(traced), tuple(map(id, traced.consts))))

    def __call__(self, arguments: Sequence[Array]) -> CustomTerms[Array]:
        # In a caller's shard_map, a slope would be summed over the axes that only the other arguments vary along.
        arguments = varying_like(list(arguments), arguments)
        return CustomTerms(*jax.vmap(jax.value_and_grad(functools.partial(self.custom.loss, xp)))(*arguments))
