"""Inside the attention kernels: tiles of heads in shared memory, their products, and the warpgroups' roles.

Operands are `[N, heads · D]`. A tile is kept in **strips** of 64 columns, which is the width of a swizzle.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.arrays import varying_like, xp
from grpo_jax.kernels.pallas.mosaic import Position, Ref

Record = TypeVar("Record", bound=tuple[Array, ...])

STRIP = 64
ROWS = 64  # of a warpgroup's matmul
LOADING_REGISTERS, COMPUTING_REGISTERS = 24, 240
# No thread reads what another wrote, except across an explicit barrier.
_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0, unsafe_no_auto_barriers=True)
_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # it moved in jax 0.12

# Registers have no layout for an axis of length 1, so a row's value is broadcast in one step.
XP: Any = types.SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("exp2", "log2", "maximum", "minimum", "where", "max", "sum")},
    fma=xp.fma,
    zeros_like=lambda x: full(x.shape, 0.0),
    expand_dims=lambda x, axis: x,
    broadcast_to=lambda x, shape: lax.broadcast_in_dim(x, shape, (0,)),
)


def layout_of(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)


def full(shape: tuple[int, ...], value: float) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout_of(shape))


def zeros(strips: int) -> list[Array]:
    return [full((ROWS, STRIP), 0.0) for _ in range(strips)]


def load_rows(values: Ref) -> Array:
    """One for each of a warpgroup's rows."""
    return plgpu.load(values, layout=layout_of((ROWS,)), optimized=False)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout_of(shape))


def record(kind: Callable[..., Record], table: Ref, row: Position, first: Position = 0) -> Record:
    return kind(*(table[row, first + field] for field in range(len(kind._fields))))  # type: ignore[attr-defined]


def loop(first: Position, stop: Position, step: Callable[[Array, Any], Any], carry: Any = None) -> Any:
    # Under shard_map, jax 0.11 marks a loaded value as varying and a sum as not, and the counter must keep its type.
    return lax.fori_loop(jnp.int32(first) + 0, jnp.int32(stop), step, carry)


class Tiles:
    """`[slots, strips, rows, 64]`, in two views of the same bytes.

    A matmul needs `tiled`, which is in groups of 8 rows. A copy through that view would have to begin at a multiple
    of 8 tokens, and a branch begins anywhere. So copies go through `flat`, which for 64 columns has the same layout.
    """

    def __init__(self, views: Sequence[Ref]) -> None:
        self.tiled, self.flat = views[0], views[-1]
        self.slots, self.strips, self.rows, _ = self.flat.shape

    @staticmethod
    def memory(slots: int, rows: int, width: int, dtype: jnp.dtype, interpreted: bool) -> object:
        """The interpreter has no layouts, and keeps the members of a union apart."""
        swizzle, tiling = plgpu.SwizzleTransform(2 * STRIP), plgpu.TilingTransform((8, STRIP))  # type: ignore[abstract]
        view = functools.partial(plgpu.SMEM, (slots, width // STRIP, rows, STRIP), dtype)
        return [view()] if interpreted else _RefUnion(view(transforms=(tiling, swizzle)), view(transforms=(swizzle,)))

    def operand(self, slot: Position, rows: Any = slice(None)) -> list[Ref]:
        return [self.tiled.at[slot, strip, rows] for strip in range(self.strips)]

    def fetch(self, slot: Position, rows: Any, source: Ref, token: Array, head: Array, barrier: Ref) -> None:
        """It arrives at the barrier once for each strip."""
        for strip in range(self.strips):
            window = source.at[pl.ds(token, rows.size), pl.ds((head * self.strips + strip) * STRIP, STRIP)]
            plgpu.copy_gmem_to_smem(window, self.flat.at[slot, strip, rows], barrier)


class Ring(NamedTuple):
    """The barriers of slots that one warpgroup fills and the others read. A `turn` counts the slots used so far."""

    loaded: Ref
    free: Ref

    @staticmethod
    def memory(slots: int, copies: int, readers: int) -> "Ring":
        return Ring(*(plgpu.Barrier(num_arrivals=arrivals, num_barriers=slots) for arrivals in (copies, readers)))

    def slot(self, turn: Array) -> Array:
        return lax.rem(turn, jnp.int32(self.free.shape[0]))

    def claim(self, turn: Array) -> tuple[Array, Ref]:
        """The slot to fill, and the barrier for its copies."""
        slot = self.slot(turn)
        pl.when(turn >= self.free.shape[0])(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot, self.loaded.at[slot]

    def drain(self, turns: Array) -> None:
        loop(0, jnp.minimum(turns, self.free.shape[0]), lambda slot, _: plgpu.barrier_wait(self.free.at[slot]))

    def wait(self, turn: Array) -> Array:
        plgpu.barrier_wait(self.loaded.at[slot := self.slot(turn)])
        return slot

    def release(self, turn: Array) -> None:
        plgpu.barrier_arrive(self.free.at[self.slot(turn)])


def queue_dots(accumulator: Ref, left: list[Ref], right: list[Ref]) -> None:
    """Of each row of one tile with each row of another. Each strip counts as one matmul for `wgmma_wait`."""
    for a, b in zip(left, right, strict=True):
        plgpu.wgmma(accumulator, a, b.transpose((1, 0)))


class Sums:
    """Accumulators that go on from `totals`, one for each strip.

    The interpreter can neither set an accumulator nor multiply from registers, so there they are plain arrays.
    """

    def __init__(self, accumulators: Sequence[Ref], totals: list[Array], interpreted: bool) -> None:
        self.accumulators, self.totals, self.interpreted = accumulators, list(totals), interpreted
        for accumulator, x in zip(accumulators, () if interpreted else totals, strict=False):
            accumulator[...] = x

    def queue(self, weights: Array, tile: list[Ref]) -> None:
        for strip, values in enumerate(tile):
            if self.interpreted:
                self.totals[strip] += jnp.dot(weights, values[...], preferred_element_type=jnp.float32)
            else:
                plgpu.wgmma(self.accumulators[strip], weights, values)

    def read(self) -> list[Array]:
        """It waits for all matmuls."""
        return self.totals if self.interpreted else [accumulator[...] for accumulator in self.accumulators]


def add_weighted(totals: list[Array], weights: Array, tile: list[Ref], interpreted: bool) -> list[Array]:
    def add(*accumulators: Ref) -> list[Array]:
        (sums := Sums(accumulators, totals, interpreted)).queue(weights, tile)
        return sums.read()

    return pl.run_scoped(add, *accumulators(STRIP, len(totals)))


def accumulators(columns: int, count: int) -> list[Any]:
    return [plgpu.ACC((ROWS, columns), jnp.float32)] * count


def launch(
    load: Callable[..., None],
    compute: Callable[..., None],
    given: object,
    results: object,
    scratch: tuple[Any, ...],
    programs: int,
    groups: int,
    name: str,
    interpreted: bool,
) -> Any:
    """One warpgroup runs `load`, and `groups` others run `compute`. Each gets the three trees as references."""
    inputs, outputs, structure = jax.tree.leaves(given), jax.tree.leaves(results), jax.tree.structure((given, results))

    def body(*refs: Ref) -> None:
        trees = (*jax.tree.unflatten(structure, refs[:-1]), refs[-1])

        def role(work: Callable[..., None], registers: int, action: Any) -> None:
            if groups > 1:
                plgpu.set_max_registers(registers, action=action)
            work(*trees)

        loading = functools.partial(role, load, LOADING_REGISTERS, "decrease")
        computing = functools.partial(role, compute, COMPUTING_REGISTERS, "increase")
        lax.cond(lax.axis_index("warpgroup") == groups, loading, computing)

    body.__name__ = name
    call = plgpu.kernel(
        body,
        out_type=tuple(outputs),
        scratch_types=[scratch],
        grid=(programs,),
        grid_names=("program",),
        num_threads=groups + 1,
        thread_name="warpgroup",
        compiler_params=_PARAMS,
        interpret=interpreted and plgpu.InterpretGPUParams(),
    )
    found = jax.custom_batching.sequential_vmap(lambda *xs: call(*xs))(*inputs)
    return jax.tree.unflatten(jax.tree.structure(results), varying_like(list(found), inputs))
