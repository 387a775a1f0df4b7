"""The one reduction over the vocabulary, which every Mosaic GPU kernel that needs a softmax calls.

A row is a few equal parts and a short remainder. Each lane keeps a running maximum and sum over a part;
the parts are merged in order, then the remainder, then the lanes. One warpgroup can take the parts in
turn or several can take one each, with the same bits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import add

import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.mosaic import Blocks, Position, Ref, repeat
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.records import Softmax

Lanes = tuple[Array, ...]
"""Each lane's top and total and, for entropy, its weighted total."""

# (least width, parts). A single pass needs several warpgroups to keep a wide row moving.
PARTS = ((81920, 4), (24576, 2), (0, 1))


@dataclasses.dataclass(frozen=True)
class Scan:
    """How the first `limit` columns of a row are reduced."""

    blocks: Blocks
    limit: int
    parts: int
    softmax: Softmax
    inverse_temperature: Array | float = 1.0

    @classmethod
    def of(cls, width: int, limit: int, softmax: Softmax) -> "Scan":
        return cls(Blocks.of(width), limit, next(parts for least, parts in PARTS if width >= least), softmax)

    def at(self, inverse_temperature: Array) -> "Scan":
        """For one token's row."""
        return dataclasses.replace(self, inverse_temperature=inverse_temperature)

    @property
    def part_blocks(self) -> int:
        # An overlapping last block must lie within the remainder, or writing in place would race.
        width, size = self.blocks.width, self.blocks.size
        return min(self.limit // size, width // size - bool(width % size)) // self.parts

    @property
    def depth(self) -> int:
        """Blocks loaded together: as many as the registers hold, and if possible with no short step."""
        if self.parts == 1 or self.blocks.vector < 8:
            return 4
        return next((depth for depth in (9, 7) if self.part_blocks % depth == 0), 8)

    @property
    def remainder(self) -> int:
        """The first column after the parts."""
        return self.parts * self.part_blocks * self.blocks.size

    @property
    def steps(self) -> int:
        """The whole steps in a part. A shorter one may follow."""
        return self.part_blocks // self.depth

    def step_starts(self, part: Position, step: Position, last: bool = False) -> list[Position]:
        first = (part * self.part_blocks + step * self.depth) * self.blocks.size
        return [first + i * self.blocks.size for i in range(self.part_blocks % self.depth if last else self.depth)]

    def empty(self) -> Lanes:
        return tuple(map(self.blocks.full, (sm.LOWEST, 0.0, 0.0)[: 2 + self.softmax.entropy]))

    def _rebased(self, lanes: Lanes, top: Array) -> Lanes:
        return sm.rebased(xp, lanes[0], lanes[1], lanes[-1], top, self.inverse_temperature)[: len(lanes) - 1]

    def capped(self, logits: Array) -> Array:
        return sm.capped(xp, logits.astype(jnp.float32), self.softmax.softcap)

    def absorb(self, lanes: Lanes, blocks: Sequence[Array]) -> Lanes:
        if not blocks:
            return lanes
        # The maximum is exact in the logits' own dtype, where it takes half the instructions and registers.
        top = jnp.maximum(lanes[0], self.capped(functools.reduce(jnp.maximum, blocks)))
        sums = self._rebased(lanes, top)
        for block in blocks:
            exponent = sm.exponents(xp, self.capped(block), top, self.inverse_temperature)
            power = jnp.exp2(exponent)
            terms = (power, sm.entropy_terms(xp, exponent, power)) if self.softmax.entropy else (power,)
            sums = tuple(map(add, sums, terms))
        return top, *sums

    def joined(self, lanes: Lanes, more: Lanes) -> Lanes:
        top = jnp.maximum(lanes[0], more[0])
        return top, *map(add, self._rebased(lanes, top), self._rebased(more, top))

    def across_lanes(self, lanes: Lanes) -> Lanes:
        """(top, total, weighted). One warpgroup only: Mosaic gives all the same reduction scratch."""
        top = jnp.max(lanes[0])
        sums = [jnp.sum(values) for values in self._rebased(lanes, top)]
        return top, sums[0], sums[1] if self.softmax.entropy else jnp.float32(0)

    def merge(self, part_lanes: Callable[[Position], Lanes]) -> Lanes:
        if self.parts == 1:
            return part_lanes(0)
        return repeat(0, self.parts, lambda part, lanes: self.joined(lanes, part_lanes(part)), self.empty())

    def scan_part(
        self,
        row: Ref,
        part: Position,
        action: Array,
        limit: Position | None = None,
        keep: Callable[[Position, list[Array]], None] | None = None,
    ) -> Lanes:
        """`limit` excludes columns at run time. `keep(step, blocks)` sees each whole step as it was loaded."""

        def step(index: Position, lanes: Lanes, last: bool = False) -> Lanes:
            starts = self.step_starts(part, index, last)
            loaded = [self.blocks.load(row, start) for start in starts]
            if keep is not None and not last:
                keep(index, loaded)
            if not starts:
                return lanes
            others = lax.cond(  # which spares most steps a comparison for each column
                (action >= starts[0]) & (action < starts[-1] + self.blocks.size),
                lambda: [self.blocks.without(*pair, action) for pair in zip(loaded, starts, strict=True)],
                lambda: loaded,
            )
            return self.absorb(lanes, [self.blocks.before(*pair, limit) for pair in zip(others, starts, strict=True)])

        return step(self.steps, repeat(0, self.steps, step, self.empty()), True)

    def load_remainder(self, row: Ref, end: int) -> list[tuple[Array, int]]:
        return [(self.blocks.load(row, start), start) for start in self.blocks.starts(self.remainder, end)]

    def finish(
        self, lanes: Lanes, remainder: Sequence[tuple[Array, int]], action: Array, limit: Position | None = None
    ) -> Lanes:
        fresh = []
        for (block, start), due in zip(remainder, range(self.remainder, self.limit, self.blocks.size), strict=False):
            block = self.blocks.before(block, start, self.limit if limit is None else limit)
            block = self.blocks.without(block, start, action)
            fresh.append(block if start == due else self.blocks.only(self.blocks.lanes() >= due - start, block))
        return self.across_lanes(self.absorb(lanes, fresh))

    def whole_row(self, row: Ref, action: Array, limit: Position | None = None) -> Lanes:
        lanes = self.merge(lambda part: self.scan_part(row, part, action, limit))
        return self.finish(lanes, self.load_remainder(row, self.limit), action, limit)

    def picked(self, row: Ref, action: Array) -> Array:
        return row[jnp.maximum(action, 0)].astype(jnp.float32)

    def picked_if_inside(self, tile: Ref, column: Array, width: int) -> Array:
        return jnp.where((column >= 0) & (column < width), self.picked(tile, jnp.minimum(column, width - 1)), 0.0)

    def token_stats(self, picked: Array, action: Array, others: Lanes) -> tuple[Array, ...]:
        """A row's fields of `RowStats`."""
        logp, entropy, top, log2_total = sm.token_stats(
            xp, picked, action >= 0, (others[0], others[1], others[2]), self.inverse_temperature, self.softmax.softcap
        )
        return logp, entropy if self.softmax.entropy else jnp.float32(0), top, log2_total


def store_all(refs: Sequence[Ref], at: Position, values: Sequence[Array | float]) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref[at] = jnp.float32(value)
