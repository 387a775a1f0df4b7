"""Finds a model's linear head by reading the program that the model traces to.

The logits are followed back to a matmul, through a bias, constant scales and a soft cap. Any other step means that
the head is not one of ours. So no name or config is trusted, and the model needs no way to return hidden states.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from grpo_jax.models.layouts import Head
from grpo_jax.models.program import Atom, Program, dtype_of, shape_of, summed_axis

_MATMUL_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32)


class OtherHead(NamedTuple):
    logits_at: Callable[[slice], Array]
    reason: str  # why this is not a `Head`. It completes "The model's logits …"


class _NotLinear(Exception):
    """Its message completes the sentence "The model's logits …"."""


class _Found(NamedTuple):
    matmul: JaxprEqn
    bias: Atom | None
    logit_scale: float
    softcap: float | None


def _keeps_the_logits(step: JaxprEqn) -> bool:
    before, after = step.invars[0], step.outvars[0]
    if step.primitive.name == "convert_element_type":
        return dtype_of(before) in _MATMUL_DTYPES and jnp.promote_types(dtype_of(before), dtype_of(after)) == dtype_of(
            after
        )
    if step.primitive.name == "reshape":
        return step.params["dimensions"] is None and shape_of(before)[-1:] == shape_of(after)[-1:]
    return step.primitive.name == "sharding_constraint"


def _last_step(program: Program, atom: Atom) -> JaxprEqn:
    """The last operation that changed the values of `atom`."""
    if (step := program.producer(atom)) is None:
        raise _NotLinear("do not come from a matmul")
    return _last_step(program, step.invars[0]) if step.invars and _keeps_the_logits(step) else step


def _constant(program: Program, atom: Atom) -> float | None:
    """The value of a scalar that is written into the program."""
    if isinstance(atom, Literal):
        return None if shape_of(atom) else float(atom.val)
    if (step := program.producer(atom)) is not None and step.primitive.name == "convert_element_type":
        value = _constant(program, step.invars[0])
        return None if value is None else float(dtype_of(atom).type(value))
    return None


def _before_scales(program: Program, atom: Atom) -> tuple[JaxprEqn, float]:
    """The last step that is not a positive constant factor, and the product of the factors after it."""
    step = _last_step(program, atom)
    name = step.primitive.name
    for scaled, other in {"mul": [(0, 1), (1, 0)], "div": [(0, 1)]}.get(name, []):
        factor = _constant(program, step.invars[other])
        if factor is not None and factor > 0:
            earlier, scale = _before_scales(program, step.invars[scaled])
            return earlier, scale * factor if name == "mul" else scale / factor
    return step, 1.0


def _before_bias(program: Program, step: JaxprEqn) -> tuple[JaxprEqn, Atom | None]:
    if step.primitive.name == "add":
        *tokens, vocab = shape_of(step.outvars[0])
        for product, bias in (step.invars, step.invars[::-1]):
            if shape_of(bias) == (*[1] * len(tokens), vocab) and shape_of(product) == (*tokens, vocab):
                return _last_step(program, product), bias
    return step, None


def _find(program: Program) -> _Found:
    (step, scale), softcap = _before_scales(program, program.logits), None
    if step.primitive.name == "tanh":
        softcap, (step, inner) = scale, _before_scales(program, step.invars[0])
        scale *= inner
    step, bias = _before_bias(program, step)
    if step.primitive.name != "dot_general":
        raise _NotLinear(f"pass through a `{step.primitive.name}` that is not a bias, a constant scale or a soft cap")
    hidden, weight = step.invars
    if summed_axis(step) != len(shape_of(hidden)) - 1 or shape_of(step.outvars[0])[-1] != shape_of(program.logits)[-1]:
        raise _NotLinear("come from a matmul that is not hidden states times a matrix")
    operands, product = jnp.promote_types(dtype_of(hidden), dtype_of(weight)), dtype_of(step.outvars[0])
    if not all(dtype_of(x) in _MATMUL_DTYPES for x in step.invars) or product not in (operands, jnp.float32):
        raise _NotLinear(f"come from a matmul of {dtype_of(hidden)} and {dtype_of(weight)} into {product}")
    if bias is not None and dtype_of(bias) != product:
        raise _NotLinear(f"are rounded to {product} before a {dtype_of(bias)} bias is added")
    return _Found(step, bias, scale, softcap)


def find_head(program: Program) -> Head | OtherHead:
    """A linear head comes with its operands, for which the program is run up to its matmul."""
    try:
        matmul, bias, logit_scale, softcap = _find(program)
    except _NotLinear as reason:
        return OtherHead(program.logits_at, str(reason))
    hidden, weight, *offsets = program.values(matmul.invars if bias is None else [*matmul.invars, bias])
    dtype = jnp.promote_types(hidden.dtype, weight.dtype)
    (_, (hidden_axis,)), _ = matmul.params["dimension_numbers"]
    # With float32 operands, `logits_dtype=float32` is what asks for the highest precision.
    asks_precision = dtype == jnp.float32 and matmul.params["precision"] not in (None, (lax.Precision.DEFAULT,) * 2)
    return Head(
        hidden.astype(dtype).reshape(*shape_of(program.logits)[:-1], -1),
        weight.T if hidden_axis == 0 else weight,
        offsets[0].reshape(-1) if offsets else None,
        logit_scale,
        softcap,
        jnp.float32 if asks_precision or dtype_of(matmul.outvars[0]) != dtype else None,
    )
