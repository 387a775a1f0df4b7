"""The table by which the kernels go through the tiles of queries.

XLA works it out, once for all layers that are alike. In a kernel, the same arithmetic would idle the tensor cores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.kernels.pallas.attention.tiles import loop, record
from grpo_jax.kernels.pallas.mosaic import Position, Ref
from grpo_jax.semantics.formulas import attention as att
from grpo_jax.semantics.formulas.attention import TILE, Block, Packing

SLAB = 16  # tokens of one head, which one warp holds


class Walk(NamedTuple):
    """What a tile of queries has to do. The first four are tiles of keys, as `key_tiles` gives them."""

    first: Array
    stop: Array
    first_plain: Array
    stop_plain: Array
    path: Array
    segment_stop: Array
    segment: Array
    shift: Array  # from a token to its position
    place: Array  # of its first row, in the kernels' order within a key head: by block, tile and row


class Slab(NamedTuple):
    token: Array
    head: Array  # in the table, counted within the group
    left: Array  # tokens of the block from here on, which may be none


class Visits(NamedTuple):
    """Only tiles that have a query. With the empty ones among them, some programs would get far less to do."""

    table: Ref  # a `Walk`, and then each `Slab`
    stops: Ref  # the row after each block's last

    @staticmethod
    def of(blocks: Array, packing: Packing, keys: int, window: int | None) -> "Visits":
        counts = att.query_tiles(Block(*blocks.T).count, packing)
        rows = jnp.arange(len(blocks) * TILE * packing.group // packing.rows, dtype=jnp.int32)
        stops = jnp.where(jnp.tri(len(blocks), dtype=bool), counts, 0).sum(1, dtype=jnp.int32)  # cumsum takes 3 kernels
        passed = stops <= rows[:, None]
        number, tile = passed.sum(1, dtype=jnp.int32), rows - jnp.where(passed, counts, 0).sum(1, dtype=jnp.int32)
        block = Block(*blocks.at[number].get(mode="clip").T)
        xp: Any = jnp
        walk = Walk(
            *att.key_tiles(xp, block, tile, packing, keys, window),
            *(block.path, block.stop, block.segment, block.position - block.start),
            number * (TILE * packing.group) + tile * packing.rows,
        )
        offsets, heads = att.query_of(tile[:, None], jnp.arange(0, packing.rows, SLAB, dtype=jnp.int32), packing)
        slabs = jnp.stack(Slab(block.start[:, None] + offsets, heads, block.count[:, None] - offsets), 2)
        return Visits(jnp.concatenate([jnp.stack(walk, 1), slabs.reshape(len(rows), -1)], 1), stops)


class Visit(NamedTuple):
    """Inside a kernel. A turn counts the tiles that this program has fetched before."""

    walk: Walk
    key_head: Array
    slab: Callable[[Position], Slab]
    query_turn: Array
    key_turn: Array

    def turn_of(self, step: Array) -> Array:
        return self.key_turn + step - self.walk.first


def each_visit(
    visits: Visits, key_heads: int, group: int, programs: int, do: Callable[[Visit], None]
) -> tuple[Array, Array]:
    """Returns the turns of queries and of keys at the end.

    The key heads go one by one, so that their keys stay in L2. The programs deal tiles forth and back, which evens out
    their falling cost.
    """
    program, used = lax.axis_index("program"), visits.stops[visits.stops.shape[0] - 1]

    def dealt(deal: Array) -> Array:
        return deal * programs + jnp.where(deal & 1 == 0, program, programs - 1 - program)

    def step(deal: Array, turns: tuple[Array, Array]) -> tuple[Array, Array]:
        key_head = lax.div(dealt(deal), used)
        row = dealt(deal) - key_head * used

        def slab(number: Position) -> Slab:
            found = record(Slab, visits.table, row, len(Walk._fields) + number * len(Slab._fields))
            return found._replace(head=key_head * group + found.head)

        walk = record(Walk, visits.table, row)
        do(Visit(walk, key_head, slab, *turns))
        return turns[0] + (walk.stop > walk.first).astype(jnp.int32), turns[1] + walk.stop - walk.first

    whole = lax.div(used * key_heads, jnp.int32(programs))
    return loop(0, whole + (dealt(whole) < used * key_heads).astype(jnp.int32), step, (jnp.int32(0), jnp.int32(0)))
