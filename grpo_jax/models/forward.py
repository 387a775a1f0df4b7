"""A batch's passes through a model, with a program for each shape of pass and the sum of their gradients."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.tree_util import Partial, PyTreeDef

from grpo_jax import arrays
from grpo_jax.models.attention import TreeAttention
from grpo_jax.models.layouts import Forward, Head, PyTree, Slots, Trees, lay_out
from grpo_jax.models.placement import Placement, effect_of
from grpo_jax.models.probe.tree import UnfitForTreeError, probe
from grpo_jax.semantics.arguments.validators import integer
from grpo_jax.semantics.tree.builder import Flags
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import Cost
from grpo_jax.semantics.tree.shapes import Job, Shapes, expected_width

Output = TypeVar("Output")
Output_co = TypeVar("Output_co", covariant=True)

_LEAST_TOKENS = 1024  # on an accelerator, a smaller pass mostly moves weights and gradients
_WORK_OF_LAUNCHING = 4e10  # or mostly launches kernels, if it has fewer tokens × parameters than this
_LEAST_TOKENS_ON_A_CPU = 16
_REMEMBERED_MODELS = 16


class Scorer(Protocol[Output_co]):
    """What a pass does with the model's head. Equal scorers share their programs, so it must be hashable."""

    def __call__(self, head: Head, given: Any, trees: Trees, /) -> tuple[Array | None, Output_co]:
        """The number to differentiate, and the pass's output."""


class Run(NamedTuple, Generic[Output]):
    slots: list[Slots]  # of each pass; those with a gradient come last
    outputs: list[Output]
    gradients: PyTree
    tokens: int  # that the model computed, with the padding
    backward_tokens: int


@functools.cache
def _has_gradient(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@dataclasses.dataclass(frozen=True)
class _Identity:
    """Of a model, whose parameters are two lists: those that have a gradient, and the others."""

    structure: PyTreeDef
    trained: tuple[bool, ...]
    shardings: list[Sharding | None] = dataclasses.field(compare=False)  # which a step may respell
    others: Hashable


class _Programs:
    """All that is remembered of a model."""

    def __init__(self, model: _Identity) -> None:
        structure, trained, shardings = model.structure, model.trained, model.shardings

        def whole(floats: list[Array], others: list[Array]) -> PyTree:
            parts = iter(others), iter(floats)
            return jax.tree.unflatten(structure, [next(parts[flag]) for flag in trained])

        def score(scorer: Scorer[Output], floats: list[Array], *rest: Any) -> tuple[Array | None, Output]:
            others, forward, trees, given = rest
            return scorer(trees.head(forward, whole(floats, others)), given, trees)

        def only_score(scorer: Scorer[Output], *rest: Any) -> Output:
            return score(scorer, *rest)[1]

        def add_gradient(scorer: Scorer[Output], totals: list[Array], *rest: Any) -> tuple[list[Array], Output]:
            gradients, output = jax.grad(functools.partial(score, scorer), has_aux=True)(*rest)
            return [total + x.astype(total.dtype) for total, x in zip(totals, gradients, strict=True)], output

        def zeros(floats: list[Array]) -> list[Array]:
            return [jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)) for x in floats]

        def rounded(totals: list[Array], floats: list[Array]) -> list[Array]:
            return [total.astype(x.dtype) for total, x in zip(totals, floats, strict=True)]

        self.whole, self.lock = whole, threading.Lock()
        self.score = jax.jit(only_score, static_argnums=0)
        self.add_gradient = jax.jit(add_gradient, static_argnums=0, donate_argnums=1, out_shardings=(shardings, None))
        self.zeros, self.rounded = (jax.jit(x, out_shardings=shardings) for x in (zeros, rounded))
        self.shapes = {False: Shapes(), True: Shapes()}  # by whether there is a gradient
        self.verdict: int | str | None = None  # the probe's


_programs_for = functools.lru_cache(_REMEMBERED_MODELS)(_Programs)


class Model:
    """A `forward` that is a `Partial` has its arrays passed to the programs, and not compiled into them.

    Raises:
        UnfitForTreeError: If the tree would change its results.
    """

    def __init__(self, forward: Forward, params: PyTree, placement: Placement, backend: object = None) -> None:
        if not callable(forward):
            raise TypeError(f"forward must be a function of (params, ids, positions, attend), got {type(forward)}.")
        self.forward = forward if isinstance(forward, Partial) else Partial(forward)
        self.placement, self.backend = placement, backend
        (leaves, structure), (bound, function) = jax.tree.flatten(params), jax.tree.flatten(self.forward)
        types = [(x.shape, x.dtype) for x in map(jax.typeof, (*leaves, *bound))]
        trained = tuple(_has_gradient(dtype) for _, dtype in types[: len(leaves)])
        self._floats, self._others = (
            [x for x, y in zip(leaves, trained, strict=True) if y == z] for z in (True, False)
        )
        shardings = placement.gradient_shardings(self._floats)
        others = function, placement, *map(effect_of, shardings), *types
        self._programs = programs = _programs_for(_Identity(structure, trained, shardings, others))
        with programs.lock:
            try:
                programs.verdict = programs.verdict or probe(self.forward, params, placement, backend)
            except UnfitForTreeError as error:
                programs.verdict = error.reason
        if isinstance(programs.verdict, str):
            raise UnfitForTreeError(programs.verdict)
        self.vocabulary = programs.verdict
        platform = arrays.platform(next(filter(arrays.is_concrete, leaves), np.zeros(())), placement.mesh)  # type: ignore[arg-type]
        least = max(_LEAST_TOKENS, _WORK_OF_LAUNCHING / max(sum(math.prod(shape) for shape, _ in types), 1))
        self._cost = Cost(_LEAST_TOKENS_ON_A_CPU if platform == "cpu" else least)

    def _gradients(self, totals: list[Array]) -> PyTree:
        """As `jax.grad` gives them."""
        if any(total.dtype != jax.typeof(x).dtype for total, x in zip(totals, self._floats, strict=True)):
            totals = self._programs.rounded(totals, self._floats)
        return self._programs.whole(totals, [np.zeros(np.shape(x), jax.dtypes.float0) for x in self._others])  # type: ignore[misc]

    def run(
        self,
        scorer: Scorer[Output],
        rows: TextRows,
        given_for: Callable[[Slots], PyTree],
        *,
        max_tokens: object,
        differentiate: bool,
        width: int | None = None,
        silent: Flags | None = None,
    ) -> Run[Output]:
        """Queues the passes, of which there is at least one, and waits for none.

        Args:
            given_for: What `scorer` is given in a pass that holds these slots.
            width: What no batch's rows will exceed, if that is known.
            silent: The rows that need no gradient.
        """
        limit = None if max_tokens is None else integer("max_tokens", max_tokens, 1)
        if limit is not None and (longest := rows.needed_lengths.max(initial=0)) > limit:
            raise ValueError(
                f"Row {rows.needed_lengths.argmax()} of input_ids needs {longest} tokens in one pass, which is more "
                f"than max_tokens={limit}. Raise max_tokens, or shorten the row."
            )
        programs = self._programs
        job = Job(rows, silent, self.placement.shards, self._cost, width or expected_width(rows))
        with programs.lock:
            scored, live = programs.shapes[differentiate].schedule(job, limit)
        if not differentiate:
            scored, live = [*scored, *live], []
        slots, outputs, totals = list[Slots](), list[Output](), None
        for number, one in enumerate([*scored, *live]):
            attention = TreeAttention(self.placement, one.shape.room.tokens, one.shape.width, self.backend)
            trees, held = lay_out(rows, one, attention)
            arguments = self._floats, self._others, self.forward, trees, given_for(held)
            if number < len(scored):
                output = programs.score(scorer, *arguments)
            else:
                totals, output = programs.add_gradient(scorer, totals or programs.zeros(self._floats), *arguments)
            slots.append(held)
            outputs.append(output)
        gradients = self._gradients(totals or programs.zeros(self._floats)) if differentiate else None
        return Run(slots, outputs, gradients, *(sum(one.size for one in kind) for kind in ([*scored, *live], live)))
