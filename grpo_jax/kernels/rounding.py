"""Keeps XLA's optimisations from changing the bits of the portable kernels."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Var

P = ParamSpec("P")
R = TypeVar("R")


def _unless_nan(x: Array, value: Array) -> Array:
    return jnp.where(x == x, value, jnp.nan)


def with_pinned_rounding(method: Callable[P, R], barrier: bool = True) -> Callable[P, R]:
    """Makes a function's bits independent of the shapes, constants and code around it.

    XLA folds constants with arithmetic of its own, fuses a product into a sum wherever the two meet in a kernel,
    and may turn a divisor that many elements share into a reciprocal. So the inputs go behind a barrier, and
    each product and divisor through a select that changes no result.
    """

    @functools.wraps(method)
    def pinned(*arguments: P.args, **keywords: P.kwargs) -> R:
        traced, shapes = jax.make_jaxpr(lambda: method(*arguments, **keywords), return_shape=True)()
        inputs = map(lax.optimization_barrier, traced.consts) if barrier else traced.consts
        values = dict(zip(traced.jaxpr.constvars, inputs, strict=True))

        def read(atom: Var | Literal) -> Array:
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
