"""Attention on a tree, tile by tile, under the same rules as `terms`. `tree.schedule` builds the records.

Scores are held in bits: 2^(z · factor) is a score's weight, where z is a dot product or, under a cap, its tanh.
"""

import dataclasses
from typing import Generic, NamedTuple, Protocol, TypeVar

from grpo_jax.semantics.formulas.softmax import LOG2E
from grpo_jax.semantics.namespace import A, Elementwise

T = TypeVar("T")

TILE = 128  # tokens in a block of queries, and in a tile of the keys' gradient


class TileOps(Elementwise[A], Protocol[A]):
    def minimum(self, a: A, b: A | float, /) -> A: ...
    def max(self, x: A, axis: int, /) -> A: ...
    def sum(self, x: A, axis: int, /) -> A: ...
    def expand_dims(self, x: A, axis: int, /) -> A: ...
    def broadcast_to(self, x: A, shape: tuple[int, ...], /) -> A: ...


class Block(NamedTuple, Generic[T]):
    start: T
    count: T  # type: ignore[assignment]  # 0 in an unused row of the table
    position: T  # of its first token
    stop: T  # the position after its segment's last token, or 0 if no row has these tokens
    path: T  # where its row begins in `paths`
    segment: T


class Part(NamedTuple, Generic[T]):
    number: T  # among its tile's; -1 in an unused row of the table
    key: T  # the tile's first
    parts: T  # how many the tile has
    early_stop: T  # where the queries of the tile's first half end
    late_stop: T
    nearest_end: T  # up to here, the queries after the tile see all its keys
    reach: T  # the highest position of a key that is seen from beyond the tile
    first_branch: T  # of its queries
    stop_branch: T


class Branch(NamedTuple, Generic[T]):
    start: T
    stop: T
    position: T  # of its first token
    path: T


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a block's queries fill tiles. The `group` heads of one key head take turns, each with a `slab` of tokens."""

    rows: int
    slab: int
    group: int


def query_tiles(count: A, packing: Packing) -> A:
    slabs = (count + (packing.slab - 1)) // packing.slab * packing.group
    return (slabs * packing.slab + (packing.rows - 1)) // packing.rows


def query_of(tile: A, row: A | int, packing: Packing) -> tuple[A, A]:
    """A row's token in its block, and its head in the group."""
    place = tile * packing.rows + row
    slab = place // packing.slab
    return slab // packing.group * packing.slab + place % packing.slab, slab % packing.group


def key_tiles(
    xp: TileOps[A], block: Block[A], tile: A, packing: Packing, keys: int, window: A | int | None
) -> tuple[A, A, A, A]:
    """The first tile of `keys` positions that has a score, and the one after the last; then those without a mask."""
    lowest = block.position + query_of(tile, 0, packing)[0]
    above = block.position + xp.minimum(query_of(tile, packing.rows - 1, packing)[0] + 1, block.count)
    stop = (xp.minimum(above, block.stop) + (keys - 1)) // keys
    first, first_plain = stop * 0, stop * 0
    if window is not None:
        first = xp.minimum(xp.maximum(lowest - window + 1, 0) // keys, stop)
        first_plain = (xp.maximum(above - window, 0) + (keys - 1)) // keys
    return first, stop, first_plain, (lowest + 1) // keys


def sees(distance: A, window: A | int | None) -> A:
    """`distance` is from a key's position up to its query's, in one row."""
    seen = distance >= 0
    if window is not None:
        seen = seen & (distance < window)
    return seen


def queries_of(xp: TileOps[A], part: Part[A], merged: int) -> tuple[A, A]:
    """The tokens of this part and the next `merged` - 1. With more key heads, fewer parts keep a GPU as busy."""
    stop = xp.maximum(xp.maximum(part.early_stop, part.late_stop), part.key)
    tiles, after = (stop - part.key + (TILE - 1)) // TILE, xp.minimum(part.number + merged, part.parts)
    first = part.key + tiles * part.number // part.parts * TILE
    return first, xp.minimum(part.key + tiles * after // part.parts * TILE, stop)


def leads(part: Part[A], merged: int) -> A:
    """Whether it is the first of those that are merged."""
    return (part.number >= 0) & (part.number % merged == 0)


def queries_in_window(
    xp: TileOps[A], part: Part[A], branch: Branch[A], done: A, stop: A, window: A | int, queries: int
) -> tuple[A, A]:
    """The tiles of `queries` tokens, from tile `done` up to token `stop`, where this branch sees the part's keys."""
    beyond = xp.maximum(branch.start + (part.reach - branch.position) + window, part.key + TILE)
    end, first = xp.minimum(xp.minimum(beyond, branch.stop), stop), xp.maximum(branch.start // queries, done)
    return first, xp.where(end > branch.start, xp.maximum((end + (queries - 1)) // queries, first), first)


def scores_of(xp: Elementwise[A], dots: A, scale: A | float, softcap: A | float | None) -> tuple[A, A | float]:
    """z and its factor. Only the tanh's absolute error reaches a softmax, so its plainest form is exact enough."""
    z, factor = dots, scale * LOG2E
    if softcap is not None:
        z, factor = 1.0 - 2.0 / (1.0 + xp.exp2(dots * (2.0 * factor / softcap))), softcap * LOG2E
    return z, factor


def along(xp: TileOps[A], x: A, tile: A) -> A:
    """A value for each row of a tile."""
    return xp.broadcast_to(xp.expand_dims(x, 1), tile.shape)


def weights_of(xp: Elementwise[A], z: A, factor: A | float, base: A) -> A:
    return xp.exp2(xp.fma(z, factor, -base))


def softmax_step(xp: TileOps[A], z: A, factor: A | float, top: A, total: A) -> tuple[A, A, A, A]:
    """The tile's weights, what shrinks the earlier ones, and the new top and total. An unseen tile changes no bit."""
    higher = xp.maximum(top, xp.max(z, 1) * factor)
    weights, shrink = weights_of(xp, z, factor, along(xp, higher, z)), xp.exp2(top - higher)
    return weights, shrink, higher, xp.fma(total, shrink, xp.sum(weights, 1))


def softmax_end(xp: Elementwise[A], top: A, total: A, sink: A | None) -> tuple[A, A]:
    """What normalises the output, and log2 of the softmax's sum. A token without keys gets zeros."""
    higher, shrink, whole = top, xp.zeros_like(top) + 1.0, total
    if sink is not None:
        higher = xp.maximum(top, sink * LOG2E)
        shrink = xp.exp2(top - higher)
        whole = xp.fma(total, shrink, xp.exp2(sink * LOG2E - higher))
    return xp.where(whole == 0, 0.0, shrink / whole), xp.where(whole == 0, 0.0, higher + xp.log2(whole))


def dot_slopes(z: A, weights: A, by_weight: A, mean: A, softcap: A | float | None) -> A:
    """By the dot products, but for the scale. `mean` is that of `by_weight`, which is output · its gradient."""
    slopes = weights * (by_weight - mean)
    if softcap is not None:
        slopes = slopes * (1.0 - z * z)
    return slopes


def sink_slopes(xp: Elementwise[A], sinks: A, log2_total: A, mean: A) -> A:
    """From `[heads, N]`."""
    return -(xp.exp2(sinks[:, None] * LOG2E - log2_total) * mean).sum(1)
