"""A pass's inputs, which have a fixed shape, and the way from them to the states that its tokens are scored from.

A pass has a fixed number of **slots** for scored tokens and of places for rows. Those of all shards lie end to end.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike
from numpy.typing import NDArray

from grpo_jax.arrays import xp
from grpo_jax.models.attention import TreeAttention
from grpo_jax.semantics import host
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.tree.builder import Ints, build_tree, offsets_of
from grpo_jax.semantics.tree.rows import TextRows, read_rows
from grpo_jax.semantics.tree.schedule import Tables, paging_of, schedule_of
from grpo_jax.semantics.tree.scheduler import NO_ROWS
from grpo_jax.semantics.tree.shapes import FixedPass, Shape

PyTree: TypeAlias = Any
Attend: TypeAlias = Callable[..., Array]
Forward: TypeAlias = Callable[
    [PyTree, Array, Array, Attend], "tuple[Array, Array] | tuple[Array, Array, Array | None] | Head"
]
"""From `(params, ids, positions, attend)` to the hidden states, the output layer's weight, and perhaps its bias."""


class Head(NamedTuple):
    """The logits are `softcap·tanh(logit_scale·(hidden @ weight.T + bias) / softcap)`."""

    hidden: Array
    weight: Array
    bias: Array | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    logits_dtype: DTypeLike | None = None  # as in the linear functions


class Slots(NamedTuple):
    """What a pass holds, on the host. -1 is an empty place."""

    tokens: Ints  # for each slot, its place in the flattened `completion_mask`
    actions: Ints
    rows: Ints
    offsets: Ints  # of each of those rows among the slots

    def packed(self, values: NDArray[Any], fill: float = 0) -> NDArray[Any]:
        """From `[B, T, ...]` to `[1, slots, ...]`."""
        packed = np.full((len(self.tokens), *values.shape[2:]), fill, values.dtype)
        packed[self.tokens >= 0] = values[np.divmod(self.tokens[self.tokens >= 0], max(values.shape[1], 1))]
        return packed[None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trees:
    """Each array has an entry for each shard."""

    ids: Array
    positions: Array
    places: Array  # of the token that predicts each slot's
    tables: Tables[Array] | None
    attention: TreeAttention = dataclasses.field(metadata={"static": True})

    def run(self, forward: Forward, params: PyTree) -> Head:
        """With the states of all tokens."""
        found = forward(params, self.ids, self.positions, Partial(self.attention, self.tables))
        if not isinstance(found, Head) and not (isinstance(found, tuple | list) and len(found) in (2, 3)):
            raise TypeError(
                "forward must return (hidden, weight) or (hidden, weight, bias), which are the final hidden states and "
                f"the output layer, and not the logits. Got {jax.tree.structure(found)}."
            )
        head = Head(*found)
        operands.from_head(xp, *head[:3], "forward's ")
        if head.hidden.shape[:-1] != self.ids.shape:
            raise ValueError(
                f"forward's hidden must have a state for each of ids, which are {list(self.ids.shape)}, got "
                f"{list(head.hidden.shape)}."
            )
        return head

    def head(self, forward: Forward, params: PyTree) -> Head:
        """With the states that predict the slots' tokens, as `[1, slots, H]`."""

        def gathered(hidden: Array, places: Array) -> Array:
            precise = hidden[0].astype(jnp.float32)  # in which the gradients of a state's copies are then added
            return precise.at[places].get(mode="fill", fill_value=0).astype(hidden.dtype)

        head, placement = self.run(forward, params), self.attention.placement
        by_slot, given = jax.P(None, *placement.spec()), [(x, placement.spec()) for x in (head.hidden, self.places)]
        return head._replace(hidden=placement.on_shards(gathered, by_slot, *given))


def rows_of(input_ids: object, attention_mask: object, completion_mask: object, cu_seqlens: object = None) -> TextRows:
    """From NumPy arrays, which are as `model_grpo_loss_and_grad` takes them."""
    ids = host.xp.require_array("input_ids", input_ids, None)
    present = None if attention_mask is None else host.xp.require_array("attention_mask", attention_mask, None)
    return read_rows(host.xp, ids, present, host.xp.require_array("completion_mask", completion_mask, None), cu_seqlens)


def _padded(values: Ints, size: int, fill: int) -> Ints:
    return np.pad(values, (0, size - len(values)), constant_values=fill)


def _one_tree(rows: TextRows, chosen: Ints, shape: Shape) -> tuple[tuple[Ints, Ints, Ints, Tables[Ints]], Slots]:
    (size, row_count, slots), lengths, counts = shape.room, rows.needed_lengths[chosen], rows.scored_counts[chosen]
    tree = build_tree(rows.cut(chosen, lengths) + [NO_ROWS] * (row_count - len(chosen)))
    schedule, scored = schedule_of(tree.branches, tree.paths, size, shape.width), rows.scored_in(chosen)
    places = tree.places[np.searchsorted(rows.tokens(chosen, lengths), rows.scored[scored] - 1)]
    ids = _padded(tree.ids, size, rows.ids[0] if len(rows.ids) else 0)  # the model may not be finite at other ids
    inputs = ids, _padded(tree.positions, size, 0), _padded(places, slots, size), Tables(schedule, paging_of(schedule))
    return inputs, Slots(
        _padded(rows.slots[scored], slots, -1),
        _padded(rows.ids[rows.scored[scored]], slots, 0),
        _padded(chosen, row_count, -1),
        offsets_of(_padded(counts, row_count, 0))[:-1],
    )


def lay_out(rows: TextRows, one: FixedPass, attention: TreeAttention) -> tuple[Trees, Slots]:
    inputs, slots = zip(*(_one_tree(rows, chosen, one.shape) for chosen in one.trees), strict=True)
    stacked = jax.tree.map(lambda *xs: np.stack(xs, dtype=np.int32), *inputs)
    if attention.placement.mesh is not None:
        stacked = jax.device_put(stacked, attention.placement.by_shard)
    whole, starts = Slots(*map(np.concatenate, zip(*slots, strict=True))), one.shape.room.scored * np.arange(len(slots))
    offsets = np.append(whole.offsets + starts.repeat(one.shape.room.rows), len(whole.tokens))
    ids, positions, places, tables = stacked
    return Trees(ids, positions, places, tables, attention), whole._replace(offsets=offsets)
