"""A model's forward pass as a traced program, which can be read backwards and run up to any of its values."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

Tree = TypeVar("Tree")
Atom: TypeAlias = Var | Literal

# Each element of their result comes from the operands' elements at the same place.
_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "max", "min", "tanh", "logistic", "exp"}
_ELEMENTWISE |= {"convert_element_type", "stop_gradient", "sharding_constraint"}


def shape_of(atom: Atom) -> tuple[int, ...]:
    return atom.aval.shape  # type: ignore[attr-defined]


def dtype_of(atom: Atom) -> jnp.dtype:
    return atom.aval.dtype  # type: ignore[attr-defined]


def summed_axis(step: JaxprEqn) -> int | None:
    """If this step multiplies an array by a matrix, the array's axis that it sums over."""
    if step.primitive.name != "dot_general":
        return None
    (summed, _), (batched, _) = step.params["dimension_numbers"]
    return summed[0] if len(summed) == 1 and not batched and len(shape_of(step.invars[1])) == 2 else None


class Program(Generic[Tree]):
    """Use it under `jit`, which drops the steps that a requested value does not need."""

    def __init__(self, logits_of: Callable[[Tree], Array], inputs: Tree) -> None:
        self._traced, self._inputs = jax.make_jaxpr(logits_of)(inputs), inputs
        self._producers = {result: step for step in self._traced.jaxpr.eqns for result in step.outvars}
        self.logits = cast(Var, self._traced.jaxpr.outvars[0])

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def values(self, atoms: Sequence[Atom]) -> list[Array]:
        shortened = ClosedJaxpr(self._traced.jaxpr.replace(outvars=list(atoms)), self._traced.consts)
        return list(jaxpr_as_fun(shortened)(*jax.tree.leaves(self._inputs)))

    def logits_at(self, rows: slice) -> Array:
        """`logits[:, rows]`. The slice is taken as early as it can be, so that the other rows are never computed."""
        steps: dict[Var, JaxprEqn] = {}  # each after those that it reads
        row_axes: dict[Var, int | None] = {}  # of the values that those steps start from

        def follow(var: Var) -> None:
            shape = shape_of(var)
            step = self.producer(var) if shape == shape_of(self.logits) else None
            if var in steps:
                return
            if step is not None and step.primitive.name in _ELEMENTWISE:
                for operand in step.invars:
                    if isinstance(operand, Var):
                        follow(operand)
            elif step is not None and summed_axis(step) is not None and all(isinstance(x, Var) for x in step.invars):
                array, matrix = cast(list[Var], step.invars)
                row_axes.update({array: 1 if summed_axis(step) == 2 else 2, matrix: None})
            else:
                row_axes[var] = 1 if shape and shape[1] > 1 else None
                return
            steps[var] = step

        follow(self.logits)
        values = {
            var: value if axis is None else value[(slice(None),) * axis + (rows,)]
            for (var, axis), value in zip(row_axes.items(), self.values(list(row_axes)), strict=True)
        }
        for var, step in steps.items():
            operands = (x.val if isinstance(x, Literal) else values[x] for x in step.invars)
            values[var] = step.primitive.bind(*operands, **step.params)
        return values[self.logits]
