"""The portable backend in jax.numpy, with its rounding pinned down."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from grpo_jax import arrays
from grpo_jax.semantics.portable import Kernels


def _unless_nan(x: Any, value: Any) -> Any:
    return jnp.where(x == x, value, jnp.nan)


def strict(method: Callable[..., Any], barrier: bool = True) -> Callable[..., Any]:
    """Makes a function's bits independent of the shapes, constants and code around it.

    XLA folds constants with arithmetic of its own, fuses a product into a sum wherever the two meet in a kernel,
    and may turn a divisor that many elements share into a reciprocal. So the inputs go behind a barrier, and
    each product and divisor through a select that changes no result.
    """

    @functools.wraps(method)
    def pinned(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: method(*arguments), return_shape=True)()
        inputs = map(lax.optimization_barrier, traced.consts) if barrier else traced.consts
        values = dict(zip(traced.jaxpr.constvars, inputs, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in traced.jaxpr.eqns:
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            rounds = name in ("mul", "div") and jnp.issubdtype(jnp.result_type(*operands), jnp.floating)
            if rounds and name == "div":
                operands[1] = _unless_nan(*operands)
            out = equation.primitive.bind(*operands, **equation.params)
            out = _unless_nan(out, out) if rounds else out
            values.update(zip(equation.outvars, out if equation.primitive.multiple_results else [out], strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), [read(atom) for atom in traced.jaxpr.outvars])

    return pinned


class XlaKernels(Kernels):
    name = "xla"
    interpreted = False

    tile_stats = strict(Kernels.tile_stats)
    merge_tiles = strict(Kernels.merge_tiles)
    row_gradient = strict(Kernels.row_gradient)
    advantages = strict(Kernels.advantages)
    sequence_terms = strict(Kernels.sequence_terms)
    # These take the results of the others, which are never constants, and a barrier would cost a launch.
    summarize = strict(Kernels.summarize, barrier=False)
    row_factors = strict(Kernels.row_factors, barrier=False)

    def __init__(self) -> None:
        super().__init__(arrays)
