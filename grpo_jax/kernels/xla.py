"""The portable backend in jax.numpy, a block of rows at a time to bound its float32 temporaries."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from grpo_jax import arrays
from grpo_jax.arrays import xp
from grpo_jax.kernels.rounding import with_pinned_rounding
from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.kernels.head import Chunk
from grpo_jax.semantics.kernels.score_ids import Sparse
from grpo_jax.semantics.kernels.support import Terms
from grpo_jax.semantics.kernels.vocabulary import block_shape, has_slope
from grpo_jax.semantics.records import Backward, Batch, Softmax

Tree = TypeVar("Tree")

CPU_BLOCK_ELEMENTS = 1 << 20  # stays in cache
DEVICE_BLOCK_ELEMENTS = 1 << 24  # amortises the launches
LEAST_BLOCKS = 64  # a block's temporaries are up to 8 times its own size, and most rows may be the prompt's
LEAST_BLOCK_ELEMENTS = 1 << 15


def _laid_out_like(block: Array, logits: Array) -> Array:
    """Without this, a TPU's compiler transposes all the logits to suit the sum over one block's columns.

    It stores an array in tiles of 2, 4 or 8 rows, and takes them along the axis that needs the least padding.
    """
    by_sequence, by_token = (0 if size in (2, 4) else -size % 8 / size for size in logits.shape[:2])
    layout = Layout((1, 0, 2) if by_sequence < by_token else (0, 1, 2))
    return lax.platform_dependent(block, tpu=lambda x: with_layout_constraint(x, layout), default=lambda x: x)


class XlaKernels(Kernels[Array]):
    """Like every JAX backend, it is given one token for each row of logits, and so an offset of 0."""

    merge_tiles = with_pinned_rounding(Kernels.merge_tiles)
    merge_pairs = with_pinned_rounding(Kernels.merge_pairs)
    score_id_stats = with_pinned_rounding(Kernels.score_id_stats)
    sparse_terms = with_pinned_rounding(Kernels.sparse_terms)
    entry_pairs = with_pinned_rounding(Kernels.entry_pairs)
    entry_kl_gradient = with_pinned_rounding(Kernels.entry_kl_gradient)
    entry_stats = with_pinned_rounding(Kernels.entry_stats)
    entry_gradient = with_pinned_rounding(Kernels.entry_gradient)
    advantages = with_pinned_rounding(Kernels.advantages)
    sequence_terms = with_pinned_rounding(Kernels.sequence_terms)
    # These take the results of the others, which are never constants, and a barrier would cost a launch.
    summarize = with_pinned_rounding(Kernels.summarize, barrier=False)
    row_factors = with_pinned_rounding(Kernels.row_factors, barrier=False)
    kl_pull = with_pinned_rounding(Kernels.kl_pull, barrier=False)

    def __init__(self, platform: str) -> None:
        super().__init__(xp)
        self.block_elements = CPU_BLOCK_ELEMENTS if platform == "cpu" else DEVICE_BLOCK_ELEMENTS

    def _by_blocks(
        self, compute: Callable[[Array, Tree], Array], logits: Array, rows: Tree, needed: Array | None, axis: int
    ) -> Array:
        """`compute(logits, rows)`, whose result has its B and T from `axis` on, and is 0 where a row is not needed."""
        elements = max(min(self.block_elements, logits.size // LEAST_BLOCKS), LEAST_BLOCK_ELEMENTS)
        context = jax.sharding.get_abstract_mesh()
        # Under a shard_map that leaves Auto axes the compiler may still split the logits, and would gather to slice.
        if logits.size <= elements or (context.manual_axes and context.auto_axes):
            return compute(logits, rows)
        rows = arrays.varying_like(rows, (logits, rows))
        block = block_shape(logits.shape, elements)
        grid = [math.ceil(size / step) for size, step in zip(logits.shape, block, strict=False)]

        def step(index: Array, out: Array) -> Array:
            # A slice that would overhang is moved back, and so repeats some rows with the same result.
            start = [place * size for place, size in zip(jnp.divmod(index, grid[1]), block, strict=True)]
            # Under vmap, a cond's operands come to vary wherever its condition does, so they must already.
            *start, zero = arrays.varying_like([*start, jnp.zeros_like(index)], out)

            def cut(x: Array) -> Array:
                return lax.dynamic_slice(x, [*start, zero][: x.ndim], (*block, *x.shape[2:])) if x.ndim else x

            def computed() -> Array:
                return compute(_laid_out_like(cut(logits), logits), jax.tree.map(cut, rows))

            def skipped() -> Array:
                shape = (*out.shape[:axis], *block, *out.shape[axis + 2 :])
                return arrays.varying_like(jnp.zeros(shape, out.dtype), out)

            part = computed() if needed is None else lax.cond(cut(needed).any(), computed, skipped)
            return lax.dynamic_update_slice(out, part, [*[zero] * axis, *start, zero][: out.ndim])

        whole = jax.eval_shape(compute, logits, rows)
        zeros = arrays.varying_like(jnp.zeros(whole.shape, whole.dtype), (logits, rows))
        return lax.fori_loop(0, math.prod(grid), step, zeros)

    def tile_stats(
        self, logits: Array, batch: Batch[Array], softmax: Softmax, first_column: Array | int, tiles: int
    ) -> Array:
        def compute(logits: Array, rows: Batch[Array]) -> Array:
            return with_pinned_rounding(Kernels.tile_stats)(self, logits, rows, softmax, first_column, tiles)

        return self._by_blocks(compute, logits, batch.for_scoring(), batch.mask, axis=2)

    def pair_fields(
        self,
        logits: Array,
        ref_logits: Array,
        batch: Batch[Array],
        softmax: Softmax,
        first_column: Array | int,
        tiles: int,
    ) -> Array:
        def compute(logits: Array, rows: tuple[Array, Batch[Array]]) -> Array:
            return with_pinned_rounding(Kernels.pair_fields)(self, logits, *rows, softmax, first_column, tiles)

        return self._by_blocks(compute, logits, (ref_logits, batch.for_scoring()), batch.mask, axis=2)

    def row_gradient(
        self,
        logits: Array,
        done: Backward[Array],
        softmax: Softmax,
        first_column: Array | int = 0,
        overwrite: bool = False,
        ref_logits: Array | None = None,
    ) -> Array:
        def compute(logits: Array, rows: tuple[Backward[Array], Array | None]) -> Array:
            whole = with_pinned_rounding(Kernels.row_gradient)
            return whole(self, logits, rows[0], softmax, first_column, False, rows[1])

        rows = done._replace(batch=done.batch.for_scoring()), ref_logits
        return self._by_blocks(compute, logits, rows, has_slope(done.slopes), axis=0)

    def overwritten(self, gradient: Array, sparse: Sparse[Array], first_column: Array | int, offset: int) -> Array:
        (sequences, tokens, slots), width = jnp.indices(sparse.columns.shape, jnp.int32), gradient.shape[2]
        columns = sparse.columns - first_column
        columns = jnp.where((sparse.columns >= 0) & (columns >= 0) & (columns < width), columns, width + slots)
        places = gradient.at[sequences, tokens + offset, columns]
        return places.set(sparse.gradients.astype(gradient.dtype), mode="drop", unique_indices=True)

    def _by_stretches(
        self, step: Callable[[Array, Array], Array], offsets: Array, size: int, width: int, out: Array
    ) -> Array:
        """`step(positions, out)` over the entries in use, each of which takes `width` elements."""
        length = min(max(self.block_elements // max(width, 1), 1), size)
        if length == size:
            return step(jnp.arange(size), out)
        steps = (offsets[-1] + length - 1) // length
        return lax.fori_loop(0, steps, lambda i, out: step(i * length + jnp.arange(length), out), out)

    def dots(self, states: Array, weight: Array, entries: Entries[Array]) -> Array:
        def step(at: Array, out: Array) -> Array:
            own = Entries(entries.segments[at], entries.columns[at], entries.offsets)
            return out.at[at].set(with_pinned_rounding(Kernels.dots)(self, states, weight, own), mode="drop")

        out = arrays.varying_like(jnp.zeros(entries.columns.shape, jnp.float32), (states, weight, entries))
        return self._by_stretches(step, entries.offsets, len(out), states.shape[1], out)

    def weighted_sums(self, table: Array, operand: Array, terms: Terms[Array], like: Array) -> Array:
        count = len(terms.offsets) - 1

        def joined(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            return right[0], jnp.where((left[0] == right[0])[:, None], left[1] + right[1], right[1])

        def step(at: Array, out: Array) -> Array:
            sums = terms.sums.at[at].get(mode="fill", fill_value=count)
            products = chained(xp, terms.factors[at, None], self.rows_as(table, terms.rows[at], operand))
            # A GPU adds to a repeated index in no fixed order, so each sum is added once, from its last term.
            _, running = lax.associative_scan(joined, (sums, products))
            return out.at[jnp.where(sums == jnp.append(sums[1:], count), count, sums)].add(running, mode="drop")

        out = arrays.varying_like(jnp.zeros((count, table.shape[1]), jnp.float32), (table, terms))
        return self._by_stretches(step, terms.offsets, len(terms.sums), table.shape[1], out).astype(like.dtype)

    def filled(self, logits: Array, values: Array, softmax: Softmax, overwrite: bool) -> Array:
        return jnp.broadcast_to(values.astype(logits.dtype)[..., None], logits.shape)

    def scattered(self, target: Array, entries: Entries[Array], values: Array, length: int, offset: int) -> Array:
        tokens, columns, used = self.located(entries, len(target) * length)
        sequences = jnp.where(used, tokens // length, len(target) + jnp.arange(len(used)))
        places = target.at[sequences, tokens % length + offset, columns]
        return places.set(values.astype(target.dtype), mode="drop", unique_indices=True)

    def take(self, chunk: Chunk[Array], x: Array) -> Array:
        x = jnp.broadcast_to(x[:, None], chunk.shape) if x.ndim == 1 else x
        values = x.reshape(math.prod(chunk.shape), *x.shape[2:]).at[chunk.indices].get(mode="fill", fill_value=0)
        return values if x.ndim == 3 else values[None]

    def put(self, chunk: Chunk[Array], target: Array, values: Array) -> Array:
        places = target.reshape(math.prod(chunk.shape), *target.shape[2:]).at[chunk.indices]
        rows = values if target.ndim == 3 else values[0]
        return places.set(rows, mode="drop", unique_indices=True).reshape(target.shape)
