"""The probe: it reads the model's trace, and runs the model only if that leaves a doubt."""

import functools
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from grpo_jax.arrays import to_numpy
from grpo_jax.models.attention import TreeAttention
from grpo_jax.models.layouts import Forward, PyTree, Trees, lay_out, rows_of
from grpo_jax.models.placement import Placement
from grpo_jax.models.probe.mixing import Mark, MixingReader, joined
from grpo_jax.semantics.tree.dealing import Room
from grpo_jax.semantics.tree.shapes import FixedPass, Shape

_SHORT, _LONG = 101, 32_771  # tokens in the two traces, or a little more
_ROWS, _PROMPT, _BRANCH = 24, 6, 3
_NOISE_MARGIN = 3  # over what two runs differ by, if the device adds in any order
_SHAPE = Shape(Room(128, _ROWS, 128), _PROMPT + _BRANCH)


class UnfitForTreeError(ValueError):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"forward would give a row on the tree something else than it gets alone: {reason}. Let only attend mix "
            "tokens, take every position from positions, and turn dropout off. Or else run the model on padded rows, "
            "and call linear_grpo_loss."
        )


class _Trace(NamedTuple):
    mark: Mark
    vocabulary: int


def _trace(forward: Forward, params: PyTree, placement: Placement, tokens: int) -> _Trace:
    def run(forward: Forward, params: PyTree, ids: Array, positions: Array) -> tuple[Array, Array, Array | None]:
        return Trees(ids, positions, ids, None, TreeAttention(placement, tokens, tokens, None)).run(forward, params)[:3]

    ids = jax.ShapeDtypeStruct((placement.shards, tokens), jnp.int32, sharding=placement.by_shard)
    program = jax.make_jaxpr(run)(forward, params, ids, ids)
    marks = MixingReader(tokens).follow(program, [Mark()] * len(program.in_avals))
    return _Trace(joined(*marks), program.out_avals[1].shape[0])  # type: ignore[attr-defined]


def _prime_from(least: int, arrays: PyTree) -> int:
    """That no axis of these arrays is a multiple of."""
    axes = {size for x in jax.tree.leaves(arrays) for size in np.shape(x) if size}
    return next(n for n in count(least) if (n % np.arange(2, n)).all() and all(size % n for size in axes))


def _changes_with_its_neighbours(
    forward: Forward, params: PyTree, placement: Placement, backend: object, vocabulary: int
) -> bool:
    """Runs every other row of a made-up group with and without the rest, in one program."""
    ids = np.random.default_rng(0).integers(vocabulary, size=(_ROWS, _PROMPT + _BRANCH))
    ids[:, :_PROMPT], attention = ids[0, :_PROMPT], TreeAttention(placement, _SHAPE.room.tokens, _SHAPE.width, backend)
    rows = rows_of(ids, None, np.ones((_ROWS, _BRANCH - 1)))
    run = jax.jit(lambda trees, *model: trees.head(*model).hidden)

    def states(chosen: slice) -> np.ndarray:
        trees, slots = lay_out(rows, FixedPass(_SHAPE, [np.arange(_ROWS)[chosen]] * placement.shards), attention)
        compared = (slots.tokens >= 0) & (slots.tokens // (_BRANCH - 1) % 2 == 1)
        return to_numpy(run(trees, forward, params))[0, compared]

    alone, again, among = states(slice(1, None, 2)), states(slice(1, None, 2)), states(slice(None))

    def change(other: np.ndarray) -> float:
        """Of most tokens, as a router may tip either way at a few."""
        moved, size = (
            np.linalg.norm(x, axis=1) for x in (other.astype(float) - alone.astype(float), alone.astype(float))
        )
        return float(np.quantile(moved / np.maximum(size, 1e-30), 0.75))

    return change(among) > max(float(jnp.finfo(among.dtype).eps), 1e-5, _NOISE_MARGIN * change(again))


def probe(forward: Forward, params: PyTree, placement: Placement, backend: object) -> int:
    """The vocabulary's size. `forward` is a pytree.

    Raises:
        UnfitForTreeError: With the reason.
    """
    trace: Callable[[int], _Trace] = functools.partial(_trace, forward, params, placement)
    traces = []
    for least in (_SHORT, _LONG):
        try:
            traces.append(trace(_prime_from(least, (forward, params))))
        except UnfitForTreeError:
            raise
        except Exception:  # it may need a multiple of some tile; any other error comes again below
            break
        if objection := traces[-1].mark.objection:
            raise UnfitForTreeError(objection)
    if len({x.mark.constants for x in traces}) > 1:
        raise UnfitForTreeError("it computes with the number of tokens")
    vocabulary = (traces[0] if traces else trace(_SHAPE.room.tokens)).vocabulary
    in_doubt = len(traces) < 2 or any(x.mark.opaque for x in traces)
    if in_doubt and _changes_with_its_neighbours(forward, params, placement, backend, vocabulary):
        raise UnfitForTreeError("on made-up rows, one branch of the tree changes another")
    return vocabulary
