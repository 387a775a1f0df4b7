"""The caller's surrogate, mapped over tokens and differentiated. Under vmap it cannot see another token."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from grpo_jax.arrays import varying_like, xp
from grpo_jax.semantics.arguments.surrogate import CALLING_RULE, CustomSurrogate
from grpo_jax.semantics.records import Batch, CustomTerms


@dataclasses.dataclass(frozen=True)
class TracedSurrogate:
    """A static argument of jit, which compiles anew if a value that the function closes over has changed."""

    loss: Callable[..., Array] = dataclasses.field(compare=False)
    closed_over: Sequence[object] = dataclasses.field(compare=False)  # kept alive, as the key has their ids
    key: Hashable
    differentiated: tuple[int, ...]

    def __call__(self, arguments: Sequence[Array]) -> CustomTerms[Array]:
        # In a caller's shard_map, a slope would be summed over the axes that only the other arguments vary along.
        arguments = varying_like(list(arguments), arguments)
        # The jit keeps an array that the function closes over from the partitioner, which takes no constants.
        loss, slopes = jax.jit(jax.vmap(jax.value_and_grad(self.loss, self.differentiated)))(*arguments)
        return CustomTerms(loss, *slopes)


def _constants_of(closed: ClosedJaxpr) -> list[Array]:
    """At any depth. A jaxpr's text does not show their values."""
    inner = [x for equation in closed.eqns for x in jax.tree.leaves(equation.params) if isinstance(x, ClosedJaxpr)]
    return [*closed.consts, *(constant for x in inner for constant in _constants_of(x))]


def trace(custom: CustomSurrogate, batch: Batch[Array]) -> tuple[TracedSurrogate, tuple[Array, ...]]:
    """The surrogate and its extras. Scalar arrays that it closes over join those, as they may be tracers."""
    loss, extras = functools.partial(custom.loss, xp), batch.extras or ()
    of_ids = [] if batch.score_ids is None else [(batch.score_ids.shape[2] - 1,)]
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((), (), (), *of_ids)]
    types += [jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for x in extras]
    try:
        traced = jax.make_jaxpr(loss)(*types)
        # Only this shows a custom derivative.
        with_slope = jax.make_jaxpr(jax.value_and_grad(loss, custom.differentiated))(*types)
    except Exception as error:
        error.add_note(CALLING_RULE)
        raise
    if any(jnp.ndim(x) for x in traced.consts if isinstance(x, jax.core.Tracer)):
        raise ValueError("surrogate closes over a traced array that is not a scalar. Pass it in extras.")

    def replayed(*arguments: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, arguments[len(types) :], *arguments[: len(types)])[0]

    # Inside a shard_map, the trace above lacks the axes that the real arguments vary along.
    replayable = not any(map(jnp.ndim, traced.consts)) and not jax.sharding.get_abstract_mesh().manual_axes
    passed = traced.consts if replayable else []
    kept = [x for x in _constants_of(with_slope) if not any(x is other for other in passed)]
    values = [id(x) if isinstance(x, jax.core.Tracer) else np.asarray(x).tobytes() for x in kept]
    function = custom.function if isinstance(custom.function, Hashable) else id(custom.function)
    key = function, custom.names, str(with_slope), *values
    constants = map(jax.lax.stop_gradient, passed)
    surrogate = TracedSurrogate(replayed if passed else loss, [custom, *kept], key, custom.differentiated)
    return surrogate, (*extras, *constants)
