"""A linear head over supports: a dot product for each entry, and weighted sums of rows for the gradients."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.mosaic import WARPGROUP, Blocks, Ref, launch
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels.support import RUN, Terms

DOT_ENTRIES = 4  # for each program
SUM_BLOCKS, SUM_DEPTH = 3, 4  # a program's blocks of each row, and the rows that it has in flight together


def _padded(table: Array) -> Array:
    return jnp.pad(table, ((0, 0), (0, max(-table.shape[1] % WARPGROUP, WARPGROUP - table.shape[1]))))


def _blocks(width: int) -> Blocks:
    """The largest that tile a padded row."""
    size = math.gcd(width, 8 * WARPGROUP)
    return Blocks(width, size, size // WARPGROUP)


def _as_operand(block: Array, dtype: jnp.dtype) -> Array:
    """In float32, as a matmul in `dtype` would round it."""
    wide = block.astype(jnp.float32)
    return wide if block.dtype == dtype else wide.astype(dtype).astype(jnp.float32)


def dots(states: Array, weight: Array, tokens: Array, columns: Array, used: Array, interpreted: bool) -> Array:
    """Only the first `used[0]` entries are computed."""
    states, weight = _padded(states), _padded(weight)
    blocks, programs = _blocks(states.shape[1]), pl.cdiv(len(tokens), DOT_ENTRIES)

    def dots_kernel(
        states_ref: Ref, weight_ref: Ref, tokens_ref: Ref, columns_ref: Ref, used_ref: Ref, out_ref: Ref
    ) -> None:
        first, count = lax.axis_index("program") * DOT_ENTRIES, used_ref[0]

        def products(entry: Array) -> Array:
            rows, total = (states_ref.at[tokens_ref[entry]], weight_ref.at[columns_ref[entry]]), blocks.full(0.0)
            for start in blocks.starts(0, blocks.width):
                own, other = (_as_operand(blocks.load(row, start), states.dtype) for row in rows)
                total += own * other
            return total

        @pl.when(first < count)
        def _() -> None:
            lanes = [products(jnp.minimum(first + i, count - 1)) for i in range(DOT_ENTRIES)]
            for i, values in enumerate(lanes):
                out_ref[first + i] = jnp.sum(values)

    output = jax.ShapeDtypeStruct((programs * DOT_ENTRIES,), jnp.float32)
    return launch(dots_kernel, programs, (states, weight, tokens, columns, used), [output], interpreted)[0][
        : len(tokens)
    ]


def weighted_sums(table: Array, operand: jnp.dtype, terms: Terms[Array], dtype: jnp.dtype, interpreted: bool) -> Array:
    padded, sums, runs = _padded(table), len(terms.offsets) - 1, len(terms.factors) // RUN
    blocks = _blocks(padded.shape[1])
    own_blocks = next(n for n in range(SUM_BLOCKS, 0, -1) if blocks.width % (n * blocks.size) == 0)
    parts = blocks.width // (own_blocks * blocks.size)

    def place() -> tuple[Array, list[Array]]:
        """This program's sum or run, and the starts of its blocks."""
        program = lax.axis_index("program")
        part = lax.rem(program, jnp.int32(parts))
        return lax.div(program, jnp.int32(parts)), [(part * own_blocks + i) * blocks.size for i in range(own_blocks)]

    def added(
        totals: list[Array],
        term: Callable[[Array], tuple[Ref, Array]],
        start: Array,
        end: Array,
        rounding: jnp.dtype = operand,
    ) -> list[Array]:
        """In order. `term` gives a row and its factor."""

        def add(totals: list[Array], first: Array, depth: int) -> list[Array]:
            for row, factor in [term(first + i) for i in range(depth)]:
                loaded = [_as_operand(blocks.load(row, at), rounding) for at in place()[1]]
                products = [chained(xp, blocks.full(1.0) * factor, x) for x in loaded]
                totals = [total + product for total, product in zip(totals, products, strict=True)]
            return totals

        steps = lax.div(end - start, jnp.int32(SUM_DEPTH))
        totals = lax.fori_loop(jnp.int32(0), steps, lambda i, own: add(own, start + i * SUM_DEPTH, SUM_DEPTH), totals)
        return lax.fori_loop(start + steps * SUM_DEPTH, end, lambda i, own: add(own, i, 1), totals)

    def store(out_ref: Ref, totals: list[Array]) -> None:
        index, starts = place()
        for start, total in zip(starts, totals, strict=True):
            blocks.store(out_ref.at[index], start, total)

    def run_sums_kernel(table_ref: Ref, rows_ref: Ref, factors_ref: Ref, sums_ref: Ref, out_ref: Ref) -> None:
        start, zeros = place()[0] * RUN, [blocks.full(0.0)] * own_blocks

        @pl.when((sums_ref[start] < sums) & (sums_ref[start] == sums_ref[start + RUN - 1]))
        def _() -> None:
            store(out_ref, added(zeros, lambda i: (table_ref.at[rows_ref[i]], factors_ref[i]), start, start + RUN))

    def weighted_sums_kernel(table_ref: Ref, rows_ref: Ref, factors_ref: Ref, offsets_ref: Ref, *refs: Ref) -> None:
        def term(i: Array) -> tuple[Ref, Array]:
            return table_ref.at[rows_ref[i]], factors_ref[i]

        start, end, totals = offsets_ref[place()[0]], offsets_ref[place()[0] + 1], [blocks.full(0.0)] * own_blocks
        if runs:
            first, last = lax.div(start + RUN - 1, jnp.int32(RUN)), lax.div(end, jnp.int32(RUN))
            totals = added(totals, term, start, jnp.where(first < last, first * RUN, start))
            totals = added(
                totals, lambda i: (refs[0].at[i], jnp.float32(1)), first, jnp.maximum(first, last), refs[0].dtype
            )
            start = jnp.where(first < last, last * RUN, start)
        store(refs[-1], added(totals, term, start, end))

    inputs = padded, jnp.minimum(terms.rows, len(table) - 1), terms.factors
    of_runs, output = [], jax.ShapeDtypeStruct((runs, blocks.width), jnp.float32)
    if runs:
        of_runs = launch(run_sums_kernel, runs * parts, (*inputs, terms.sums), [output], interpreted)
    output = jax.ShapeDtypeStruct((sums, blocks.width), dtype)
    (out,) = launch(weighted_sums_kernel, sums * parts, (*inputs, terms.offsets, *of_runs), [output], interpreted)
    return out[:, : table.shape[1]]
