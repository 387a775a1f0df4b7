"""The linear head's first matmul with the softmax in its epilogue, for Hopper. `formulas.fused` has the method.

Each program stays on its multiprocessor. One warpgroup keeps a ring of operand tiles full, across the ends of tiles
too, and the other two multiply half a tile's rows each.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.arrays import varying_like, xp
from grpo_jax.kernels.pallas.mosaic import Ref
from grpo_jax.semantics.formulas import fused
from grpo_jax.semantics.formulas import softmax as sm
from grpo_jax.semantics.formulas.fused import STAGES, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from grpo_jax.semantics.kernels.head import Hold, Linear
from grpo_jax.semantics.records import Softmax

CLUSTER = 2  # programs that take the same tile of the weight, and load half of it each for both
GROUPS = 2
GROUP_ROWS = TILE_ROWS // GROUPS
SWIZZLE_BYTES = 128
PART_COLUMNS = SWIZZLE_BYTES // 2
LOADING_REGISTERS, MULTIPLYING_REGISTERS = 40, 232
_SHAPE = GROUP_ROWS, TILE_COLUMNS

Output: TypeAlias = Hold | Literal["gradient"]


class PerToken(NamedTuple):
    actions: Array
    inverse_temperature: Array
    guesses: Array | None
    known: tuple[Array, ...]  # for a gradient: top, log2_total, and the `row_factors` that are not 0


class _Operands(NamedTuple):
    states: Ref
    weight: Ref
    bias: Ref | None
    marked: Ref  # for each warpgroup's rows and each tile: whether it holds an action
    actions: Ref
    inverse_temperature: Ref
    guesses: Ref | None
    known: tuple[Ref, ...]


class _Ring(NamedTuple):
    states: Ref
    weight: Ref
    loaded: Ref
    consumed: Ref


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> pl.MemoryRef:
    transforms = plgpu.TilingTransform((8, shape[-1])), plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _along_rows(x: Array, columns: int = TILE_COLUMNS) -> Array:
    return lax.broadcast_in_dim(x, (GROUP_ROWS, columns), (0,))


def _parts(x: Array, columns: int) -> list[Array]:
    return [x[:, start : start + columns] for start in range(0, TILE_COLUMNS, columns)]


def _load(ref: Ref, start: Array, axis: int) -> Array:
    """A value for each of a tile's rows (axis 0) or columns."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    return plgpu.load(ref.at[pl.ds(start, _SHAPE[axis])], layout=layout, optimized=False)


@dataclasses.dataclass(frozen=True)
class _Product:
    rows: int
    tiles: int
    depths: int
    programs: int
    softmax: Softmax
    rounded: bool
    hold: Output

    def visits(self) -> Array:
        """How many tiles this program takes."""
        later = self.rows // (CLUSTER * TILE_ROWS) * self.tiles - lax.axis_index("program")
        return lax.div(later + self.programs - 1, jnp.int32(self.programs))

    def locate(self, visit: Array) -> tuple[Array, Array]:
        """A visit's tile, among the rows' and among the columns'."""
        band = pl.cdiv(fused.band_tiles(self.rows, self.depths * TILE_DEPTH), CLUSTER)
        index, size = lax.axis_index("program") + visit * self.programs, jnp.int32(band * self.tiles)
        first, within = lax.div(index, size) * band, lax.rem(index, size)
        height = jnp.minimum(self.rows // (CLUSTER * TILE_ROWS) - first, band)
        return (first + lax.rem(within, height)) * CLUSTER + lax.axis_index("member"), lax.div(within, height)

    def slot(self, visit: Array, depth: Array | int) -> Array:
        return lax.rem(visit * self.depths + depth, jnp.int32(STAGES))

    def load(self, given: _Operands, ring: _Ring) -> None:
        plgpu.set_max_registers(LOADING_REGISTERS, action="decrease")
        visits = self.visits()

        @pl.loop(jnp.int32(0), visits)
        def _(visit: Array) -> None:
            row_tile, tile = self.locate(visit)

            @pl.loop(jnp.int32(0), jnp.int32(self.depths))
            def _(depth: Array) -> None:
                slot, across = self.slot(visit, depth), pl.ds(depth * TILE_DEPTH, TILE_DEPTH)
                pl.when(visit * self.depths + depth >= STAGES)(lambda: plgpu.barrier_wait(ring.consumed.at[slot]))
                states = given.states.at[pl.ds(row_tile * TILE_ROWS, TILE_ROWS), across]
                weight = given.weight.at[pl.ds(tile * TILE_COLUMNS, TILE_COLUMNS), across]
                plgpu.copy_gmem_to_smem(states, ring.states.at[slot], ring.loaded.at[slot])
                plgpu.copy_gmem_to_smem(weight, ring.weight.at[slot], ring.loaded.at[slot], collective_axes="member")

        used = jnp.minimum(visits * self.depths, STAGES)
        pl.loop(jnp.int32(0), used)(lambda slot: plgpu.barrier_wait(ring.consumed.at[slot]))

    def multiply(self, ring: _Ring, visit: Array, accumulator: Ref) -> Array:
        """Each step is queued before the last one is awaited and its slot given back."""
        rows = pl.ds(lax.axis_index("warpgroup") * GROUP_ROWS, GROUP_ROWS)

        @pl.loop(jnp.int32(0), jnp.int32(self.depths))
        def _(depth: Array) -> None:
            slot = self.slot(visit, depth)
            plgpu.barrier_wait(ring.loaded.at[slot])
            plgpu.wgmma(accumulator, ring.states.at[slot, rows], ring.weight.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(depth > 0)(lambda: plgpu.barrier_arrive(ring.consumed.at[self.slot(visit, depth - 1)]))

        x = accumulator[...]
        plgpu.barrier_arrive(ring.consumed.at[self.slot(visit, self.depths - 1)])
        return x

    def store(self, x: Array, out: Ref, staged: Ref, row: Array, column: Array, part: int) -> None:
        """`x` is one part of a tile's columns, as wide as a staging buffer."""
        buffer, width = staged.at[lax.axis_index("warpgroup"), part % 2], staged.shape[-1]
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        buffer[...] = x.astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, out.at[pl.ds(row, GROUP_ROWS), pl.ds(column + part * width, width)])

    def store_gradient(
        self, x: Array, by_row: tuple[Array, ...], out: Ref, staged: Ref, row: Array, column: Array
    ) -> None:
        action, inverse_temperature, top, log2_total, *factors = (_along_rows(each, PART_COLUMNS) for each in by_row)
        lanes = plgpu.broadcasted_iota(jnp.int32, (GROUP_ROWS, PART_COLUMNS), 1, layout=plgpu.Layout.WGMMA)
        for part, piece in enumerate(_parts(x, PART_COLUMNS)):
            first = column + part * PART_COLUMNS
            if self.softmax.vocab_size < self.tiles * TILE_COLUMNS:
                piece = jnp.where(lanes < self.softmax.vocab_size - first, piece, sm.EXCLUDED)
            rest = top, log2_total, (*factors, None)[:3], inverse_temperature, self.softmax.softcap
            self.store(sm.logit_gradient(xp, piece, lanes == action - first, *rest), out, staged, row, column, part)  # type: ignore[arg-type]

    def visit(self, given: _Operands, ring: _Ring, tiles: Ref, out: Ref, staged: Ref, visit: Array) -> None:
        (row_tile, tile), softcap = self.locate(visit), self.softmax.softcap
        group = row_tile * GROUPS + lax.axis_index("warpgroup")
        row, column = group * GROUP_ROWS, tile * TILE_COLUMNS
        # These loads go out first, so that the matmul hides them.
        marked, action = given.marked[group, tile], _load(given.actions, row, 0)
        inverse_temperature = _load(given.inverse_temperature, row, 0)
        guess = None if given.guesses is None else _load(given.guesses, row, 0)
        known = [_load(ref, row, 0) for ref in given.known]
        x = pl.run_scoped(functools.partial(self.multiply, ring, visit), plgpu.ACC(_SHAPE, jnp.float32))
        if given.bias is not None:
            x += lax.broadcast_in_dim(_load(given.bias, column, 1), _SHAPE, (1,))
        if self.rounded:
            # The barrier keeps the conversion in pairs. One at a time, it would queue behind exp2.
            x = lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(jnp.float32)
        if known:
            return self.store_gradient(x, (action, inverse_temperature, *known), out, staged, row, column)
        if self.hold == "logits":
            for part, piece in enumerate(_parts(x, staged.shape[-1])):
                self.store(piece, out, staged, row, column, part)

        def lanes() -> Array:
            return plgpu.broadcasted_iota(jnp.int32, _SHAPE, 1, layout=plgpu.Layout.WGMMA)

        def without_action() -> tuple[Array, Array]:
            is_action = lanes() == _along_rows(action - column)
            return jnp.where(is_action, sm.EXCLUDED, x), jnp.where(is_action, x, 0.0).sum(1)

        # Few tiles hold an action or padding, and the others are spared the comparisons.
        others, picked = lax.cond(marked != 0, without_action, lambda: (x, (action * 0).astype(jnp.float32)))
        limit = self.softmax.vocab_size - column
        x = lax.cond(limit < TILE_COLUMNS, lambda: jnp.where(lanes() < limit, others, sm.EXCLUDED), lambda: others)
        top = jnp.maximum(sm.capped(xp, x.max(1), softcap), sm.LOWEST)
        factor = None if guess is None else fused.tile_factor(xp, top, guess, inverse_temperature)
        totals, weighteds = [], []
        for part, piece in enumerate(_parts(x, PART_COLUMNS)):  # each one's store runs under the next one's arithmetic
            by_row = (_along_rows(values, PART_COLUMNS) for values in (top, inverse_temperature))
            exponent = sm.exponents(xp, sm.capped(xp, piece, softcap), *by_row)
            power = jnp.exp2(exponent)
            totals.append(power.sum(1))
            if self.softmax.entropy:
                weighteds.append(sm.entropy_terms(xp, exponent, power).sum(1))
            if factor is not None:
                power *= _along_rows(factor, PART_COLUMNS)
                if softcap is not None:
                    power *= sm.tanh_and_slope(xp, piece * (1.0 / softcap))[1]
                self.store(power, out, staged, row, column, part)
        for field, terms in enumerate([[top], totals, [picked], weighteds][: tiles.shape[1]]):
            tiles[tile, field, pl.ds(row, GROUP_ROWS)] = sum(terms[1:], terms[0])


def launch(
    head: Linear[Array],
    per_token: PerToken,
    softmax: Softmax,
    rounded: bool,
    hold: Output,
    programs: int,
    interpreted: bool,
) -> list[Array]:
    """`[tiles, K, n]` statistics, unless it gives a gradient, then the matrix. The weight has its `padded_shape`."""
    tokens, (width, hidden_size) = len(head.hidden), head.weight.shape
    rows, tiles = pl.cdiv(tokens, CLUSTER * TILE_ROWS) * CLUSTER * TILE_ROWS, pl.cdiv(width, TILE_COLUMNS)
    programs = min(programs, rows // TILE_ROWS * tiles) // CLUSTER
    product = _Product(rows, tiles, hidden_size // TILE_DEPTH, programs, softmax, rounded, hold)
    dtype = jnp.dtype(jnp.float32 if hold == "logits" and not rounded else jnp.bfloat16)

    def padded(x: Array | None, size: int) -> Array | None:
        return None if x is None else jnp.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1))

    bias = None if head.bias is None else padded(head.bias.astype(jnp.float32), tiles * TILE_COLUMNS)
    per_token = jax.tree.map(lambda x: padded(x.reshape(-1), rows), per_token)
    marked = xp.int32((per_token.actions.reshape(-1, GROUP_ROWS, 1) // TILE_COLUMNS == jnp.arange(tiles)).any(1))
    operands = _Operands(padded(head.hidden, rows), head.weight, bias, marked, **per_token._asdict())
    inputs, structure = jax.tree.flatten(operands)
    outputs = [jax.ShapeDtypeStruct((tiles, 3 + softmax.entropy, rows), jnp.float32)] * (hold != "gradient")
    outputs += [jax.ShapeDtypeStruct((rows, width), dtype)] * (hold != "nothing")

    def fused_matmul_kernel(*refs: Ref) -> None:
        given, ring, staged = jax.tree.unflatten(structure, refs[: len(inputs)]), _Ring(*refs[-5:-1]), refs[-1]
        tiles_ref, out_ref = refs[len(inputs)], refs[-6]

        def multiply_all() -> None:
            plgpu.set_max_registers(MULTIPLYING_REGISTERS, action="increase")
            visit = functools.partial(product.visit, given, ring, tiles_ref, out_ref, staged)
            pl.loop(jnp.int32(0), product.visits())(visit)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(lax.axis_index("warpgroup") == GROUPS, lambda: product.load(given, ring), multiply_all)

    call = plgpu.kernel(
        fused_matmul_kernel,
        out_type=tuple(outputs),
        scratch_types=[
            _swizzled((STAGES, TILE_ROWS, TILE_DEPTH), head.hidden.dtype),
            _swizzled((STAGES, TILE_COLUMNS, TILE_DEPTH), head.hidden.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            plgpu.ClusterBarrier(collective_axes=("member",), num_arrivals=GROUPS, num_barriers=STAGES),
            _swizzled((GROUPS, 2, GROUP_ROWS, SWIZZLE_BYTES // dtype.itemsize), dtype),
        ],
        grid=(programs,),
        grid_names=("program",),
        cluster=(CLUSTER,),
        cluster_names=("member",),
        num_threads=GROUPS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreted and plgpu.InterpretGPUParams(),
    )
    results = varying_like(list(jax.custom_batching.sequential_vmap(lambda *xs: call(*xs))(*inputs)), inputs)
    return [x[..., :tokens] if x.ndim == 3 else x[:tokens] for x in results]
