"""What all Mosaic GPU kernels share: blocks of a row in registers, and launching."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.arrays import varying_like, xp
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.kernels.vocabulary import inverse_temperatures
from grpo_jax.semantics.records import Batch, present

Ref: TypeAlias = Any
"""A buffer inside a kernel. Pallas has no public type that covers its views."""

Position: TypeAlias = Array | int
"""An index that is known while tracing, or only on the device."""

Carry = TypeVar("Carry")

WARPGROUP = 128
MASKED = -2  # in place of an action; -1 is an action that is not in the row

# No thread reads what another wrote, except across an explicit barrier.
_PARAMS = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=64)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A row of `width` columns, handled `size` at a time by one warpgroup in vectors of `vector`."""

    width: int
    size: int
    vector: int

    @classmethod
    def of(cls, width: int) -> "Blocks":
        size = min(8 * WARPGROUP, 1 << (width.bit_length() - 1))
        return cls(width, size, math.gcd(width, size // WARPGROUP))

    @property
    def layout(self) -> Any:
        # WG_STRIDED spelled as a tiling, whose accesses state their alignment. WG_STRIDED's leave the
        # compiler to infer it, and where that fails they fall apart into one access for each element.
        tiling = plgpu.Tiling(((WARPGROUP * self.vector,), (32 * self.vector,), (self.vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def load(self, row: Ref, start: Position) -> Array:
        return plgpu.load(row.at[pl.ds(start, self.size)], layout=self.layout, optimized=False)

    def store(self, row: Ref, start: Position, block: Array) -> None:
        if hasattr(plgpu, "store"):  # from jax 0.12, an assignment refuses narrow and bank-conflicting stores
            plgpu.store(row.at[pl.ds(start, self.size)], block.astype(row.dtype), optimized=False)
        else:
            row[pl.ds(start, self.size)] = block.astype(row.dtype)

    def full(self, value: float) -> Array:
        return plgpu.layout_cast(jnp.full((self.size,), value, jnp.float32), self.layout)

    def lanes(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout)

    def only(self, kept: Array, block: Array) -> Array:
        """The block with its other columns excluded."""
        return jnp.where(kept, block, EXCLUDED)

    def before(self, block: Array, start: Position, limit: Position | None) -> Array:
        """The block with the columns from `limit` on excluded. A limit of None excludes none."""
        if limit is None or (isinstance(start, int) and isinstance(limit, int) and start + self.size <= limit):
            return block
        return self.only(self.lanes() < limit - start, block)

    def without(self, block: Array, start: Position, column: Array) -> Array:
        """The block with one column excluded, if it has that column."""
        return self.only(self.lanes() != column - start, block)

    def starts(self, first: int, end: int) -> list[int]:
        """Blocks that cover these columns. The last may overlap its neighbour, so as not to leave the row."""
        return [min(start, self.width - self.size) for start in range(first, end, self.size)]


def as_rows(x: Array, width: int) -> Array:
    """`[rows, width]`, padded if a row is narrower than a warpgroup."""
    rows = x.reshape(-1, width)
    return jnp.pad(rows, ((0, 0), (0, WARPGROUP - width))) if width < WARPGROUP else rows


def row_inputs(batch: Batch[Array], first_column: Position, limit: Position) -> tuple[Array, Array]:
    """Each row's action among `limit` columns, and its inverse temperature."""
    actions = present(batch.actions) - first_column
    codes = jnp.where((actions >= 0) & (actions < limit), actions, -1)
    codes = codes if batch.mask is None else jnp.where(batch.mask, codes, MASKED)
    return codes.reshape(-1), inverse_temperatures(xp, batch).reshape(-1)


def repeat(first: int, end: int, step: Callable[[Position, Carry], Carry], carry: Carry) -> Carry:
    """`fori_loop`, without the loop where it would run at most once."""
    if end - first > 1:
        return lax.fori_loop(jnp.int32(first), jnp.int32(end), step, carry)
    return step(first, carry) if end > first else carry


def launch(
    body: Callable[..., None],
    programs: int,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    interpreted: bool,
    *,
    updated: Array | None = None,
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
) -> list[Array]:
    """Runs `body(*inputs, *outputs, [updated], *scratch)`, and returns the outputs and `updated`.

    `updated` keeps its contents and, if nothing else needs it, its buffer.
    """
    options: dict[str, Any] = {"compiler_params": _PARAMS, "interpret": interpreted and plgpu.InterpretGPUParams()}
    grid: dict[str, Any] = {
        "grid": (programs,),
        "grid_names": ("program",),
        "num_threads": warpgroups,
        "thread_name": "warpgroup",
    }
    if updated is None:
        call = plgpu.kernel(body, out_type=tuple(outputs), scratch_types=scratch, **grid, **options)
        return varying_like(list(call(*inputs)), inputs)

    @jax.custom_batching.sequential_vmap
    def in_place(buffer: Array, *operands: Array) -> list[Array]:
        # Each array has its own barrier, or XLA fuses a loop's slices into the call and loses the aliasing.
        ref = jax.new_ref(lax.optimization_barrier(buffer))

        def scoped(*refs: Ref) -> None:
            pl.run_scoped(lambda *own: body(*refs, ref, *own), *scratch, collective_axes="warpgroup")

        call = pl.kernel(scoped, out_type=tuple(outputs), mesh=plgpu.Mesh(**grid), name=body.__name__, **options)
        results = call(*map(lax.optimization_barrier, operands))
        return [*map(lax.optimization_barrier, (*results, jax.freeze(ref)))]

    return in_place(updated, *inputs)
