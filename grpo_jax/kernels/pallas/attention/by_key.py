"""The gradient of keys and values. A program takes a tile of them through one part of their queries.

One warpgroup fetches, and two compute: each for half of the tile, or with wide heads, whose two sums would not fit in
registers, one for the keys and one for the values of the same half.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.kernels.pallas import mosaic
from grpo_jax.kernels.pallas.attention import tiles
from grpo_jax.kernels.pallas.attention.tiles import ROWS, STRIP, XP, Ring, Tiles, loop
from grpo_jax.kernels.pallas.mosaic import Ref
from grpo_jax.semantics.formulas import attention as att
from grpo_jax.semantics.formulas.attention import TILE, Branch, Part
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule, merged_parts, partial_sums

QUERIES = 64
_GROUPS = 2


class Given(NamedTuple):
    queries: tuple[Ref, Ref]  # and the output's gradient
    keys: tuple[Ref, Ref]  # and the values
    per_query: Ref  # [heads, tiles, fields · QUERIES]: log2 of the softmax's sum, output · upstream, and the position
    schedule: Schedule[Ref]


class _Memory(NamedTuple):
    queries: list[Any]
    keys: list[Any]
    per_query: Ref
    ring: Ring
    keys_loaded: Ref
    finished: Ref


class _Work(NamedTuple):
    part: Part[Array]
    key_head: Array
    slot: Array  # among the sums of parts
    row: Array  # the program's first, in the tile
    first: Array  # tile of queries
    stop: Array  # token


@dataclasses.dataclass(frozen=True)
class ByKey:
    heads: int
    key_heads: int
    attention: Attention
    wide: bool
    interpreted: bool

    @property
    def _keys(self) -> int:
        return ROWS if self.wide else TILE

    def _if_any_work(self, given: Given, do: Callable[[_Work], None]) -> None:
        program, merged = lax.axis_index("program"), merged_parts(self.key_heads)
        piece, key_head = program // self.key_heads, program % self.key_heads
        number, row = piece // (TILE // self._keys), piece % (TILE // self._keys) * self._keys
        part = tiles.record(Part, given.schedule.parts, number)

        @pl.when(att.leads(part, merged))
        def _() -> None:
            first, stop = att.queries_of(XP, part, merged)
            if self.wide:
                stop = jnp.minimum(stop, jnp.where(row == 0, part.early_stop, part.late_stop))
            do(_Work(part, key_head, number // merged, row, jnp.maximum(first, part.key + row) // QUERIES, stop))

    def _each_step(self, given: Given, work: _Work, step: Callable[..., Any], carry: Any) -> tuple[Array, Any]:
        """`step` gets a tile of queries, a head, the turn and the carry. Returns the last two."""
        group, window = jnp.int32(self.heads // self.key_heads), self.attention.window

        def one(index: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            return state[0] + 1, step(lax.div(index, group), work.key_head * group + lax.rem(index, group), *state)

        if window is None:
            return loop(work.first * group, (work.stop + QUERIES - 1) // QUERIES * group, one, (jnp.int32(0), carry))

        def branch_step(index: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            branch = tiles.record(Branch, given.schedule.branches, index)
            first, stop = att.queries_in_window(XP, work.part, branch, state[0], work.stop, window, QUERIES)
            return stop, loop(first * group, stop * group, one, state[1])

        return loop(work.part.first_branch, work.part.stop_branch, branch_step, (work.first, (jnp.int32(0), carry)))[1]

    def _load(self, given: Given, _: object, memory: _Memory) -> None:
        def fetch(tile: Array, head: Array, turn: Array, _: None) -> None:
            slot, barrier = memory.ring.claim(turn)
            for source, views in zip(given.queries, memory.queries, strict=True):
                Tiles(views).fetch(slot, pl.ds(0, QUERIES), source, tile * QUERIES, head, barrier)
            plgpu.copy_gmem_to_smem(given.per_query.at[head, tile], memory.per_query.at[slot], barrier)

        def load(work: _Work) -> None:
            token = work.part.key + work.row
            for source, views in zip(given.keys, memory.keys, strict=True):
                Tiles(views).fetch(0, pl.ds(0, self._keys), source, token, work.key_head, memory.keys_loaded)
            memory.ring.drain(self._each_step(given, work, fetch, None)[0])

        self._if_any_work(given, load)

    def _sum(self, given: Given, results: Any, memory: _Memory, work: _Work, wanted: tuple[bool, bool]) -> None:
        """`wanted` says whether this warpgroup sums for the keys, and for the values."""
        (scale, window, softcap), shape, dtype = self.attention, (ROWS, QUERIES), given.keys[0].dtype
        rows = pl.ds(0 if self.wide else lax.axis_index("warpgroup") * ROWS, ROWS)
        row, queries, keys = work.row + rows.start, [*map(Tiles, memory.queries)], [*map(Tiles, memory.keys)]
        end, position = (
            tiles.load_rows(ref.at[pl.ds(work.part.key + row, ROWS)])
            for ref in (given.schedule.ends, given.schedule.positions)
        )

        def of_queries(slot: Array, field: int) -> Array:
            values = memory.per_query.at[slot, pl.ds(field * QUERIES, QUERIES)]
            loaded = plgpu.load(values, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            return lax.broadcast_in_dim(loaded, shape, (1,))

        def masked(z: Array, start: Array, slot: Array) -> Array:
            query = tiles.iota(shape, 1)
            seen = (query >= tiles.iota(shape, 0) + (work.part.key + row - start)) & (
                query < att.along(XP, end - start, z)
            )
            if window is not None:
                seen &= of_queries(slot, 2) < att.along(XP, (position + window).astype(jnp.float32), z)
            return jnp.where(seen, z, EXCLUDED)

        def step(tile: Array, turn: Array, totals: list[list[Array]], dots: Ref, by_weight: Ref, sums: Any) -> Any:
            slot, start = memory.ring.wait(turn), tile * QUERIES
            query, upstream = (x.operand(slot) for x in queries)
            tiles.queue_dots(dots, keys[0].operand(0, rows), query)
            if wanted[0]:
                tiles.queue_dots(by_weight, keys[1].operand(0, rows), upstream)
            found = plgpu.wgmma_accumulator_load(dots, wait_n=len(upstream) * wanted[0])
            z, factor = att.scores_of(XP, found, scale, softcap)

            def weigh(visible: Array) -> Array:
                """It is inside the branch, or the assembler would move the next wait for a matmul ahead of it."""
                return lax.optimization_barrier(att.weights_of(XP, visible, factor, of_queries(slot, 0)))

            is_edge = (start < work.part.key + row + ROWS) | (start + QUERIES > work.part.nearest_end)
            weights = lax.cond(is_edge | (window is not None), lambda: weigh(masked(z, start, slot)), lambda: weigh(z))
            if wanted[0]:
                slopes = att.dot_slopes(z, weights, by_weight[...], of_queries(slot, 1), softcap).astype(dtype)
            by_key, by_value = (tiles.Sums(*pair, self.interpreted) for pair in zip(sums, totals, strict=True))
            if wanted[1]:
                by_value.queue(weights.astype(dtype), upstream)
            if wanted[0]:
                by_key.queue(slopes, query)
            totals = [by_key.read(), by_value.read()]
            memory.ring.release(turn)
            return totals

        counts = [x.strips * is_wanted for x, is_wanted in zip(keys, wanted, strict=True)]
        scope = *tiles.accumulators(QUERIES, 2), [tiles.accumulators(STRIP, count) for count in counts]
        plgpu.barrier_wait(memory.keys_loaded)
        _, totals = self._each_step(
            given,
            work,
            lambda tile, _, turn, totals: pl.run_scoped(functools.partial(step, tile, turn, totals), *scope),
            [*map(tiles.zeros, counts)],
        )
        totals[0] = [x * scale for x in totals[0]]

        def each_strip(store: Callable[[int, int, Any, Array], None]) -> None:
            for which, strips in enumerate(totals):
                for strip, x in enumerate(strips):
                    store(which, strip, pl.ds((work.key_head * len(strips) + strip) * STRIP, STRIP), x)

        def store_part(which: int, _: int, columns: Any, x: Array) -> None:
            results[1][which][pl.ds(work.slot * TILE + row, ROWS), columns] = x

        def store_whole(which: int, strip: int, columns: Any, x: Array) -> None:
            """Through the tile's own memory, and so without the rows past the last token."""
            keys[which].tiled[0, strip, rows] = x.astype(dtype)
            plgpu.commit_smem()
            window = results[0][which].at[pl.ds(work.part.key + row, ROWS), columns]
            plgpu.copy_smem_to_gmem(keys[which].flat.at[0, strip, rows], window)

        if self.wide:  # the other warpgroup may still read that memory
            plgpu.barrier_arrive(memory.finished)
            plgpu.barrier_wait(memory.finished)
        is_whole = work.part.parts <= merged_parts(self.key_heads)
        lax.cond(is_whole, lambda: each_strip(store_whole), lambda: each_strip(store_part))
        plgpu.wait_smem_to_gmem(0)

    def _compute(self, given: Given, results: Any, memory: _Memory) -> None:
        def compute(work: _Work) -> None:
            total = functools.partial(self._sum, given, results, memory, work)
            if self.wide:
                lax.cond(lax.axis_index("warpgroup") == 0, lambda: total((True, False)), lambda: total((False, True)))
            else:
                total((True, True))

        self._if_any_work(given, compute)

    def gradients(self, given: Given) -> list[Array]:
        parts, dtype = given.schedule.parts, given.keys[0].dtype
        widths, stages = [x.shape[1] // self.key_heads for x in given.keys], 2 if self.wide else 3
        scratch = _Memory(
            [Tiles.memory(stages, QUERIES, width, dtype, self.interpreted) for width in widths],
            [Tiles.memory(1, self._keys, width, dtype, self.interpreted) for width in widths],
            plgpu.SMEM((stages, given.per_query.shape[-1]), jnp.float32),
            Ring.memory(stages, sum(widths) // STRIP + 1, _GROUPS),
            plgpu.Barrier(num_arrivals=sum(widths) // STRIP),
            plgpu.Barrier(num_arrivals=_GROUPS),
        )
        rows = partial_sums(len(parts), self.key_heads) * TILE
        results = (
            [jax.ShapeDtypeStruct(x.shape, dtype) for x in given.keys],
            [jax.ShapeDtypeStruct((rows, x.shape[1]), jnp.float32) for x in given.keys],
        )
        work = self._load, self._compute, given, results, scratch, len(parts) * self.key_heads * TILE // self._keys
        whole, partial = tiles.launch(*work, _GROUPS, "key_gradient_kernel", self.interpreted)
        leaders = parts[:: merged_parts(self.key_heads)][: rows // TILE]
        return [self._with_parts(*pair, leaders) for pair in zip(whole, partial, strict=True)]

    def _with_parts(self, whole: Array, partial: Array, leaders: Array) -> Array:
        """Adds each split tile's parts in order, so that the bits are the same from run to run."""
        merged, size = merged_parts(self.key_heads), TILE * STRIP
        pieces = whole.shape[1] // STRIP
        blocks = mosaic.Blocks(size * pieces, size, 4)

        def add_parts_kernel(table: Ref, sums: Ref, out: Ref) -> None:
            slot, start = lax.axis_index("program") // pieces, lax.axis_index("program") % pieces * size
            part = tiles.record(Part, table, slot)

            @pl.when((part.number == 0) & (part.parts > merged))
            def _() -> None:
                stop = slot + part.parts // merged
                total = loop(slot, stop, lambda index, x: x + blocks.load(sums.at[index], start), blocks.full(0.0))
                blocks.store(out.at[slot], start, total)

        shape = jax.ShapeDtypeStruct((len(leaders), blocks.width), whole.dtype)
        operands = leaders, partial.reshape(shape.shape)
        (added,) = mosaic.launch(add_parts_kernel, len(leaders) * pieces, operands, [shape], self.interpreted)
        part = Part(*leaders.T)
        starts = jnp.where((part.number == 0) & (part.parts > merged), part.key, len(whole))
        by_tile = lax.ScatterDimensionNumbers((1, 2), (), (0,))
        added = added.reshape(len(leaders), TILE, -1)
        return (
            lax.scatter(whole, starts[:, None], added, by_tile, unique_indices=True, mode="drop")
            if len(whole) > TILE
            else whole
        )
