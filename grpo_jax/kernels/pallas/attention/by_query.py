"""The forward pass and the queries' gradient.

Each program stays on its multiprocessor, and takes one tile of queries after another through its row's keys. One
warpgroup fetches, across the ends of tiles too, and the others compute.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.kernels.pallas.attention import tiles
from grpo_jax.kernels.pallas.attention.tiles import ROWS, STRIP, XP, Ring, Tiles, loop
from grpo_jax.kernels.pallas.attention.visits import SLAB, Slab, Visit, Visits, each_visit
from grpo_jax.kernels.pallas.mosaic import Ref
from grpo_jax.semantics.formulas import attention as att
from grpo_jax.semantics.formulas.attention import Packing
from grpo_jax.semantics.formulas.softmax import EXCLUDED, LOWEST
from grpo_jax.semantics.records import present
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import PAGE

T = TypeVar("T")


class Tiling(NamedTuple):
    groups: int  # that compute
    keys: int
    key_slots: int
    query_slots: int
    staged: int = 2  # strips of the result that are stored at once


class Given(NamedTuple):
    """Values of single queries are `[key heads, places]`, in the kernels' order."""

    queries: tuple[Ref, ...]  # and then the output's gradient
    keys: tuple[Ref, Ref]  # in the tree, and in seams
    values: tuple[Ref, Ref]
    pages: Ref
    visits: Visits
    sinks: Ref | None = None
    log2_totals: Ref | None = None
    means: Ref | None = None


class _Memory(NamedTuple):
    queries: list[Any]
    keys: Any
    values: Any
    staged: Any
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring


class _Softmax(NamedTuple):
    """After a step, whose weights have yet to meet their values."""

    top: Array
    total: Array
    totals: list[Array]
    weights: Array | None = None
    shrink: Array | None = None

    def shrunk(self) -> list[Array]:
        return [x * att.along(XP, present(self.shrink), x) for x in self.totals]


def _own_rows(start: Array | int = 0) -> Any:
    return pl.ds(start + lax.axis_index("warpgroup") * ROWS, ROWS)


def _own_slabs(at: Visit) -> list[Slab]:
    return [at.slab(lax.axis_index("warpgroup") * (ROWS // SLAB) + number) for number in range(ROWS // SLAB)]


def _by_slab(values: list[Array]) -> Array:
    """For each of a warpgroup's rows, the value of its slab."""
    row, found = tiles.iota((ROWS,), 0), values[0]
    for number, value in enumerate(values[1:], 1):
        found = jnp.where(row >= number * SLAB, value, found)
    return found


def _positions(at: Visit) -> Array:
    firsts = [slab.token + at.walk.shift - number * SLAB for number, slab in enumerate(_own_slabs(at))]
    return _by_slab(firsts) + tiles.iota((ROWS,), 0)


def _store(strips: list[Array], at: Visit, out: Ref, staged: Tiles) -> None:
    """A segment's last slab goes row by row, since the next tokens are another program's."""
    group, slabs = lax.axis_index("warpgroup"), _own_slabs(at)

    def store_slab(number: int, slab: Slab, some: range) -> None:
        def copy(row: Array | int, rows: int) -> None:
            for strip in some:
                window = out.at[pl.ds(slab.token + row, rows), pl.ds((slab.head * len(strips) + strip) * STRIP, STRIP)]
                source = staged.flat.at[group, strip - some.start, pl.ds(number * SLAB + row, rows)]
                plgpu.copy_smem_to_gmem(source, window, commit_group=False)

        lax.cond(slab.left >= SLAB, lambda: copy(0, SLAB), lambda: loop(0, slab.left, lambda row, _: copy(row, 1)))

    for first in range(0, len(strips), staged.strips):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for strip in (some := range(first, min(first + staged.strips, len(strips)))):
            staged.tiled[group, strip - first] = strips[strip].astype(out.dtype)
        plgpu.commit_smem()
        for number, slab in enumerate(slabs):
            store_slab(number, slab, some)
        plgpu.commit_smem_to_gmem_group()


@dataclasses.dataclass(frozen=True)
class ByQuery:
    heads: int
    key_heads: int
    attention: Attention
    tiling: Tiling
    programs: int
    interpreted: bool

    @property
    def packing(self) -> Packing:
        return Packing(self.tiling.groups * ROWS, SLAB, self.heads // self.key_heads)

    def _each_visit(self, given: Given, do: Callable[[Visit], None]) -> tuple[Array, Array]:
        return each_visit(given.visits, self.key_heads, self.packing.group, self.programs, do)

    def _load(self, given: Given, _: object, memory: _Memory) -> None:
        def fetch_queries(at: Visit) -> None:
            slot, barrier = memory.query_ring.claim(at.query_turn)

            def fetch_slab(number: Array, _: None) -> None:
                slab = at.slab(number)
                token = jnp.where(slab.left > 0, slab.token, 0)
                for source, views in zip(given.queries, memory.queries, strict=True):
                    Tiles(views).fetch(slot, pl.ds(number * SLAB, SLAB), source, token, slab.head, barrier)

            loop(0, self.packing.rows // SLAB, fetch_slab)

        def fetch_keys(at: Visit, step: Array, sources: tuple[Ref, Ref], views: Any, ring: Ring) -> None:
            """From the segment's last page on they are its seam, so not even a NaN comes from another branch."""
            positions = [step * self.tiling.keys + row for row in range(0, self.tiling.keys, PAGE)]
            entries = [given.pages[lax.div(at.walk.path + position, jnp.int32(PAGE))] for position in positions]
            slot, barrier = ring.claim(at.turn_of(step))
            for page, (position, listed) in enumerate(zip(positions, entries, strict=True)):
                entry = jnp.where(position + PAGE <= at.walk.segment_stop, listed, ~at.walk.segment)
                fetch = functools.partial(Tiles(views).fetch, slot, pl.ds(page * PAGE, PAGE))
                in_tree = functools.partial(fetch, sources[0], entry, at.key_head, barrier)
                lax.cond(entry >= 0, in_tree, functools.partial(fetch, sources[1], ~entry * PAGE, at.key_head, barrier))

        def visit(at: Visit) -> None:
            def fetch_step(step: Array, _: None) -> None:
                fetch_keys(at, step, given.keys, memory.keys, memory.key_ring)
                if self.tiling.query_slots == 1:  # which is free only after the keys' slot
                    pl.when(step == at.walk.first)(lambda: fetch_queries(at))
                fetch_keys(at, step, given.values, memory.values, memory.value_ring)

            if self.tiling.query_slots > 1:
                pl.when(at.walk.stop > at.walk.first)(lambda: fetch_queries(at))
            loop(at.walk.first, at.walk.stop, fetch_step)

        query_turns, key_turns = self._each_visit(given, visit)
        memory.query_ring.drain(query_turns)
        memory.key_ring.drain(key_turns)
        memory.value_ring.drain(key_turns)

    def _on_visible(self, use: Callable[[Array], T], z: Array, at: Visit, position: Array, step: Array) -> T:
        """`use` stays inside each branch, or the assembler would move the next wait for a matmul ahead of it."""

        def masked() -> Array:
            distance = att.along(XP, position - step * self.tiling.keys, z) - tiles.iota(z.shape, 1)
            return jnp.where(att.sees(distance, self.attention.window), z, EXCLUDED)

        is_edge = (step < at.walk.first_plain) | (step >= at.walk.stop_plain)
        if self.interpreted:  # where XLA would round the branches differently
            return use(lax.cond(is_edge, masked, lambda: z))
        return lax.cond(is_edge, lambda: use(masked()), lambda: lax.optimization_barrier(use(z)))

    def _attend(self, given: Given, results: tuple[Ref, Ref], memory: _Memory) -> None:
        """A step queues its scores and the last step's values together, and its softmax runs under the latter."""
        (output, log2_totals), (scale, _, softcap) = results, self.attention
        queries, keys, values = Tiles(memory.queries[0]), Tiles(memory.keys), Tiles(memory.values)

        def walk(at: Visit, start: _Softmax) -> _Softmax:
            position, query = _positions(at), queries.operand(memory.query_ring.wait(at.query_turn), _own_rows())

            def step(number: Array, last: _Softmax, dots: Ref, *accumulators: Ref) -> _Softmax:
                turn, totals = at.turn_of(number), last.totals
                if last.weights is not None:
                    sums = tiles.Sums(accumulators, last.shrunk(), self.interpreted)
                    value_slot = memory.value_ring.wait(turn - 1)
                tiles.queue_dots(dots, query, keys.operand(memory.key_ring.wait(turn)))
                if last.weights is not None:
                    sums.queue(last.weights, values.operand(value_slot))
                found = plgpu.wgmma_accumulator_load(dots, wait_n=len(accumulators))
                memory.key_ring.release(turn)
                z, factor = att.scores_of(XP, found, scale, softcap)
                update = functools.partial(att.softmax_step, XP, factor=factor, top=last.top, total=last.total)
                weights, shrink, top, total = self._on_visible(update, z, at, position, number)
                if last.weights is not None:
                    totals = sums.read()
                    memory.value_ring.release(turn - 1)
                return _Softmax(top, total, totals, weights.astype(output.dtype), shrink)

            def scoped_step(number: Array, last: _Softmax) -> _Softmax:
                scope = tiles.accumulators(STRIP, 0 if last.weights is None else values.strips)
                return pl.run_scoped(functools.partial(step, number, last), *tiles.accumulators(keys.rows, 1), *scope)

            last = loop(at.walk.first + 1, at.walk.stop, scoped_step, scoped_step(at.walk.first, start))
            memory.query_ring.release(at.query_turn)
            tile = values.operand(memory.value_ring.wait(turn := at.turn_of(at.walk.stop - 1)))
            totals = tiles.add_weighted(last.shrunk(), last.weights, tile, self.interpreted)
            memory.value_ring.release(turn)
            return _Softmax(last.top, last.total, totals)

        def visit(at: Visit) -> None:
            start = _Softmax(tiles.full((ROWS,), LOWEST), tiles.full((ROWS,), 0.0), tiles.zeros(values.strips))
            end = lax.cond(at.walk.stop > at.walk.first, lambda: walk(at, start), lambda: start)
            sink = None if given.sinks is None else _by_slab([given.sinks[slab.head] for slab in _own_slabs(at)])
            share, log2_total = att.softmax_end(XP, end.top, end.total, sink)
            _store([x * att.along(XP, share, x) for x in end.totals], at, output, Tiles(memory.staged))
            log2_totals[at.key_head, _own_rows(at.walk.place)] = log2_total  # last, or the store's fence would await it

        self._each_visit(given, visit)
        plgpu.wait_smem_to_gmem(0)

    def _differentiate(self, given: Given, out: Ref, memory: _Memory) -> None:
        keys, values, (scale, _, softcap) = Tiles(memory.keys), Tiles(memory.values), self.attention

        def visit(at: Visit) -> None:
            position, slot = _positions(at), memory.query_ring.slot(at.query_turn)
            query, upstream = (Tiles(views).operand(slot, _own_rows()) for views in memory.queries)
            log2_total, mean = (
                tiles.load_rows(present(ref).at[at.key_head, _own_rows(at.walk.place)])
                for ref in (given.log2_totals, given.means)
            )

            def slopes_of(number: Array, turn: Array, dots: Ref, by_weight: Ref) -> Array:
                tiles.queue_dots(dots, query, keys.operand(memory.key_ring.wait(turn)))
                tiles.queue_dots(by_weight, upstream, values.operand(memory.value_ring.wait(turn)))
                z, factor = att.scores_of(XP, plgpu.wgmma_accumulator_load(dots, wait_n=values.strips), scale, softcap)
                weigh = functools.partial(att.weights_of, XP, factor=factor, base=att.along(XP, log2_total, z))
                weights, pulled = self._on_visible(weigh, z, at, position, number), by_weight[...]
                memory.value_ring.release(turn)
                pl.when(number == at.walk.stop - 1)(lambda: memory.query_ring.release(at.query_turn))
                return att.dot_slopes(z, weights, pulled, att.along(XP, mean, z), softcap).astype(out.dtype)

            def step(number: Array, totals: list[Array]) -> list[Array]:
                turn = at.turn_of(number)
                slopes = pl.run_scoped(functools.partial(slopes_of, number, turn), *tiles.accumulators(keys.rows, 2))
                totals = tiles.add_weighted(totals, slopes, keys.operand(memory.key_ring.slot(turn)), self.interpreted)
                memory.key_ring.release(turn)
                return totals

            pl.when(at.walk.stop > at.walk.first)(lambda: plgpu.barrier_wait(memory.query_ring.loaded.at[slot]))
            totals = loop(at.walk.first, at.walk.stop, step, tiles.zeros(keys.strips))
            _store([x * scale for x in totals], at, out, Tiles(memory.staged))

        self._each_visit(given, visit)
        plgpu.wait_smem_to_gmem(0)

    def _launch(self, compute: Callable[..., None], given: Given, results: object, name: str) -> Any:
        (groups, keys, key_slots, query_slots, staged), rows = self.tiling, self.packing.rows
        memory = functools.partial(Tiles.memory, dtype=given.queries[0].dtype, interpreted=self.interpreted)
        query_widths = [x.shape[1] // self.heads for x in given.queries]
        width, value_width = (x[0].shape[1] // self.key_heads for x in (given.keys, given.values))
        scratch = _Memory(
            [memory(query_slots, rows, each) for each in query_widths],
            memory(key_slots, keys, width),
            memory(key_slots, keys, value_width),
            memory(groups, ROWS, staged * STRIP),
            Ring.memory(query_slots, sum(query_widths) // STRIP * rows // SLAB, groups),
            Ring.memory(key_slots, width // STRIP * keys // PAGE, groups),
            Ring.memory(key_slots, value_width // STRIP * keys // PAGE, groups),
        )
        return tiles.launch(self._load, compute, given, results, scratch, self.programs, groups, name, self.interpreted)

    def output(self, given: Given) -> tuple[Array, Array]:
        """With log2 of each softmax's sum."""
        (query,), width = given.queries, given.values[0].shape[1] * self.packing.group
        output = jax.ShapeDtypeStruct((len(query), width), query.dtype)
        log2_totals = jax.ShapeDtypeStruct((self.key_heads, len(given.visits.table) * self.packing.rows), jnp.float32)
        return self._launch(self._attend, given, (output, log2_totals), "attend_kernel")

    def gradient(self, given: Given) -> Array:
        like = jax.ShapeDtypeStruct(given.queries[0].shape, given.queries[0].dtype)
        return self._launch(self._differentiate, given, like, "query_gradient_kernel")
