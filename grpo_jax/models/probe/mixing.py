"""Reading a traced model for any step that cares where a token lies.

Values cannot show all such steps, as a weight may still be 0. The trace has a prime number of tokens, which tells the
token axis from all others, even where it is merged with one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from grpo_jax.models.program import Atom, dtype_of, shape_of

_ELEMENTWISE = """abs add add_any and atan2 bitcast_convert_type cbrt ceil clamp complex conj convert_element_type cos
    cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min
    mul ne neg not or pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor"""
_MOVING = """broadcast_in_dim copy device_put dot_general dynamic_slice name optimization_barrier pcast pvary reshard
    sharding_constraint slice squeeze stack stop_gradient tile transpose unstack"""
_PLAIN = {*_ELEMENTWISE.split(), *_MOVING.split()}  # harmless, as long as they keep the token axis
_ALONG_AXES = ("cum", "rev", "reduce_", "concatenate", "split", "argm", "top_k")
_CHOOSING = ("sort", "top_k", "argmax", "argmin")
_LARGEST_CONSTANT = 1024  # of those that might have been worked out from the number of tokens


class Mark(NamedTuple):
    """What has gone into a value. An objection counts only if it reaches the model's result."""

    objection: str | None = None
    opaque: bool = False  # it came through a kernel or a router, which only values can judge
    constants: frozenset[float | bytes] = frozenset()


def joined(*marks: Mark) -> Mark:
    objection = next((mark.objection for mark in marks if mark.objection), None)
    return Mark(objection, any(mark.opaque for mark in marks), frozenset().union(*(mark.constants for mark in marks)))


def _is_float(atom: Atom) -> bool:
    return bool(jnp.issubdtype(dtype_of(atom), jnp.inexact))


class MixingReader(NamedTuple):
    tokens: int

    def _axes(self, atom: Atom) -> list[int]:
        """Those that hold the tokens."""
        return [axis for axis, size in enumerate(shape_of(atom)) if size and size % self.tokens == 0]

    def _of_constant(self, atom: Atom, value: object, is_used_as_float: bool) -> Mark:
        if axes := self._axes(atom):
            counts = (np.asarray(value) != np.take(np.asarray(value), [0], axes[0])).any()
            return Mark("it numbers the tokens itself, with a constant array" if counts else None)
        if not is_used_as_float or math.prod(shape_of(atom)) > _LARGEST_CONSTANT:
            return Mark()
        return Mark(constants=frozenset([np.asarray(value).tobytes()]))

    def _crosses(self, step: JaxprEqn) -> bool | None:
        """Whether a step that reads tokens lets one reach another. None if it is not known."""
        name, given, (first, *_), result = step.primitive.name, step.params, step.invars, step.outvars[0]
        axes = self._axes(first)
        if name == "gather":
            return bool(set(axes) & set(given["dimension_numbers"].start_index_map))
        if name.startswith("scatter"):
            return not axes or bool(set(axes) & set(given["dimension_numbers"].scatter_dims_to_operand_dims))
        if name == "dynamic_update_slice":
            return not self._axes(step.invars[1])
        if name == "pad":  # at the end, to fill a kernel's tiles
            widths = [given["padding_config"][axis] for axis in axes]
            return any(low or inner for low, _, inner in widths) or (None if any(map(any, widths)) else False)
        if name == "conv_general_dilated":
            (_, _, *spatial), (_, _, *taps), _ = given["dimension_numbers"]
            return any(
                axis in axes and shape_of(step.invars[1])[tap] > 1 for axis, tap in zip(spatial, taps, strict=True)
            )
        if name.startswith("reduce_window"):
            return any(given["window_dimensions"][axis] > 1 for axis in axes)
        if name == "reshape":
            before = [math.prod(x[: x.index(self.tokens)]) for x in map(shape_of, (first, result)) if self.tokens in x]
            return given["dimensions"] is None and len(set(before)) > 1
        if name in _PLAIN:
            return len(self._axes(result)) != 1
        if name.startswith(_ALONG_AXES):
            along = next((given[key] for key in ("axis", "axes", "dimension", "dimensions") if key in given), -1)
            return bool(set(axes) & set(np.mod(np.ravel(along), len(shape_of(first))).tolist()))
        return None

    def _step(self, step: JaxprEqn, marks: list[Mark]) -> list[Mark]:
        name, mark = step.primitive.name, joined(*marks)
        is_lookup = name == "gather" or name.startswith("scatter")
        # Experts sort, count and number their tokens. A wrong pick shows in the values.
        routes = marks[1].opaque if is_lookup else (mark.opaque or name == "sort") and not _is_float(step.outvars[0])
        if routes:
            data = [x for x, atom in zip(marks, step.invars, strict=True) if _is_float(atom)]
            mark = joined(*data, Mark(opaque=True))
        elif any(map(self._axes, step.invars)):
            crosses = self._crosses(step)
            own = f"it applies `{name}` across tokens, outside attend" if crosses else None
            mark = joined(mark, Mark(own, crosses is None or name in _CHOOSING))
        elif any(map(self._axes, step.outvars)) and name != "broadcast_in_dim" and not mark.opaque:
            what = "draws noise for each token" if "random" in name else f"numbers the tokens itself, with `{name}`"
            mark = joined(mark, Mark(f"it {what}"))
        return [mark] * len(step.outvars)

    def _scan(self, step: JaxprEqn, body: ClosedJaxpr | Jaxpr, marks: list[Mark]) -> list[Mark]:
        """The carry is what keeps its shape, and among the inputs it follows the constants."""
        inner = body.jaxpr if isinstance(body, ClosedJaxpr) else body
        stop, count = (
            sum(shape_of(a) == shape_of(b) for a, b in zip(*pair, strict=True))
            for pair in ((step.invars, inner.invars), (step.outvars, inner.outvars))
        )
        if count and step.params["length"] % self.tokens == 0:
            return [joined(*marks, Mark("it applies `scan` across tokens, outside attend"))] * len(step.outvars)
        while True:
            results = self.follow(body, marks)
            carry = list(map(joined, marks[stop - count : stop], results))
            if carry == marks[stop - count : stop]:
                return results
            marks = [*marks[: stop - count], *carry, *marks[stop:]]

    def _nested(self, step: JaxprEqn, bodies: list[ClosedJaxpr | Jaxpr], marks: list[Mark]) -> list[Mark]:
        inner = [body.jaxpr if isinstance(body, ClosedJaxpr) else body for body in bodies]
        if step.primitive.name == "scan":
            return self._scan(step, bodies[0], marks)
        if [(len(x.invars), len(x.outvars)) for x in inner] == [(len(marks), len(step.outvars))]:
            return self.follow(bodies[0], marks)
        mark = joined(*marks, Mark(opaque=step.primitive.name != "cond"))
        results = [self.follow(body, [mark] * len(x.invars)) for body, x in zip(bodies, inner, strict=True)]
        return [joined(mark, *(x for each in results for x in each))] * len(step.outvars)

    def follow(self, program: ClosedJaxpr | Jaxpr, inputs: Sequence[Mark]) -> list[Mark]:
        """The marks of its results."""
        jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])
        marks: dict[Var, Mark] = dict(zip(jaxpr.invars, inputs, strict=True))
        marks |= {
            x: self._of_constant(x, value, _is_float(x)) for x, value in zip(jaxpr.constvars, constants, strict=False)
        }

        def read(atom: Atom, as_float: bool = False) -> Mark:
            return self._of_constant(atom, atom.val, as_float) if isinstance(atom, Literal) else marks.get(atom, Mark())

        for step in (step for step in jaxpr.eqns if step.outvars):
            given = [read(x, _is_float(x) or step.primitive.name == "convert_element_type") for x in step.invars]
            values = (x for value in step.params.values() for x in (value if isinstance(value, tuple) else [value]))
            bodies = [x for x in values if isinstance(x, ClosedJaxpr | Jaxpr)]
            if step.primitive.name.startswith(("pallas", "mpmd", "scatter", "reduce")) or not bodies:
                results = self._step(step, given)
            else:
                results = self._nested(step, bodies, given)
            marks.update(zip(step.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]
