"""One shard's work: its rows of logits or hidden states, and its place in the global batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax import arrays
from grpo_jax.kernels.xla import XlaKernels
from grpo_jax.semantics.advantages import Scaling
from grpo_jax.semantics.pipeline import Inputs
from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import Batch, Coefficients, Plan, RowStats, Slopes, Softmax, Summary, Totals
from grpo_jax.spmd import Layout

SMALL_CHUNK_ROWS = 1024  # shapes are static, so what is left over takes these rather than a whole chunk

SHARDED_HEAD = (
    "weight is sharded along the vocabulary, which the linear head does not support. Gather it with "
    "jax.lax.with_sharding_constraint or jax.sharding.reshard, or pass sharded logits to distributed_grpo_loss."
)


def chunk_rows(hidden_size: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to `hidden_size` rows cost no
    memory: XLA keeps their logits in the buffer of the final dW.
    """
    return max(1536, hidden_size // 512 * 512)


class GlobalBatch(XlaKernels):
    """A backend's objective over all shards of the batch: each repeats the same arithmetic on the same values."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def advantages(self, rewards: Array, size: int, boundaries: Array | None, scaling: Scaling) -> Array:
        return self.layout.own(super().advantages(rewards, size, boundaries, scaling), "b", 0)

    def count_active(self, batch: Batch, sequence_mean: bool) -> tuple[Array | None, Array]:
        lengths, count = super().count_active(batch, sequence_mean)
        return lengths, self.layout.total(arrays.int32(count), "b")

    def summarize(self, totals: Totals, c: Coefficients, plan: Plan) -> Summary:
        return super().summarize(Totals(*(self.layout.gather(x, "b", 1) for x in totals)), c, plan)


@dataclasses.dataclass(frozen=True)
class ByRow:
    """Lines tokens up with this shard's rows, so that the scorer inside sees one token for each row.

    Padding the small arrays to the rows, instead of slicing the logits to the tokens, avoids a copy.
    """

    inner: Any
    layout: Layout

    def _to_rows(self, record: Any, inputs: Inputs, offset: int) -> Any:
        rows = jax.tree.leaves(inputs)[0].shape[1] * self.layout.degree("t")
        return jax.tree.map(
            lambda x: self.layout.own(arrays.pad_rows(x, offset, rows), "t", 1) if x.ndim == 2 else x, record
        )

    def _to_tokens(self, stats: RowStats, actions: Array, offset: int) -> RowStats:
        return RowStats(*(self.layout.gather(x, "t", 1)[:, offset : offset + actions.shape[1]] for x in stats))

    def stats(self, inputs: Inputs, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        rows = self._to_rows((actions, _or_all(mask, actions)), inputs, softmax.offset)
        return self._to_tokens(self.inner.stats(inputs, *rows, softmax._replace(offset=0)), actions, softmax.offset)

    def single_pass(self, inputs: Inputs, batch: Batch, c: Coefficients, plan: Plan) -> tuple[RowStats, Any]:
        offset, plan = plan.softmax.offset, plan._replace(softmax=plan.softmax._replace(offset=0))
        rows = self._to_rows(batch._replace(mask=_or_all(batch.mask, batch.actions)), inputs, offset)
        stats, early = self.inner.single_pass(inputs, rows, c, plan)
        return self._to_tokens(stats, batch.actions, offset), early

    def gradient(
        self, inputs: Inputs, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        rows = self._to_rows((actions, stats, slopes), inputs, softmax.offset)
        return self.inner.gradient(inputs, *rows, softmax._replace(offset=0), early)


def _or_all(mask: Array | None, actions: Array) -> Array:
    return jnp.ones(actions.shape, bool) if mask is None else mask


@dataclasses.dataclass(frozen=True)
class Logits:
    """Scores `(logits,)`. With `tiles`, or a split vocabulary, it goes by tiles and gathers their statistics."""

    kernels: Kernels
    layout: Layout
    tiles: int | None

    def stats(self, inputs: Inputs, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        logits: Any = inputs[0]
        degree = self.layout.degree("v")
        if self.tiles is None and degree == 1:
            return self.kernels.row_stats(logits, actions, mask, softmax)
        first_column, tiles = self.layout.start("v", logits.shape[2]), (self.tiles or degree) // degree
        own = self.kernels.tile_stats(logits, actions, mask, softmax, first_column, tiles)
        return self.kernels.merge_tiles(self.layout.gather(own, "v", 0), actions, mask, softmax)

    def single_pass(self, inputs: Inputs, batch: Batch, c: Coefficients, plan: Plan) -> tuple[RowStats, Any]:
        if self.layout.degree("v") > 1:  # the compiler split it after the plan was made; `early` goes unused
            return self.stats(inputs, batch.actions, batch.mask, plan.softmax), inputs
        stats, early = self.kernels.single_pass(inputs[0], batch, c, plan)
        return stats, (early,)

    def gradient(
        self, inputs: Inputs, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        logits: Any = inputs[0]
        if early is not None and self.layout.degree("v") == 1:
            return (self.kernels.settle_gradient(early[0], logits, actions, stats, slopes, softmax),)
        first_column = self.layout.start("v", logits.shape[2])
        return (self.kernels.row_gradient(logits, actions, stats, slopes, softmax, first_column),)


Visit = Callable[[Array, Any, Array], tuple[RowStats | None, Array | None]]
"""(a chunk's logits, its per-token values, which of its rows are real) to its statistics and gradient."""


@dataclasses.dataclass(frozen=True)
class Head:
    """Scores `(hidden, weight, bias)`, in the hidden states' dtype. `wanted` says which need a gradient."""

    kernels: Kernels
    layout: Layout
    wanted: tuple[bool, ...]

    def _sweep(
        self, inputs: Any, needed: Array, record: Any, visit: Visit, wanted: tuple[bool, ...]
    ) -> tuple[RowStats, Inputs]:
        """Visits the `needed` tokens, packed into chunks by a loop whose length the device decides."""
        if self.layout.degree("v") > 1:
            raise ValueError(SHARDED_HEAD)
        shape, size = needed.shape, needed.size
        large = min(chunk_rows(inputs[1].shape[1]), size)
        hidden, weight, bias = (
            inputs[0].reshape(size, inputs[0].shape[2]),
            inputs[1].astype(inputs[0].dtype),
            inputs[2],
        )
        record = jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], shape) if x.ndim == 1 else x, record)
        count, slots = needed.sum(dtype=jnp.int32), jnp.arange(size + large, dtype=jnp.int32)
        order = jnp.pad(jnp.argsort(~needed.reshape(-1), stable=True).astype(jnp.int32), (0, large))
        order = jnp.where(slots < count, order, size + slots)  # out of range: reads give 0 and writes are dropped

        def chunk(start: Array, rows: int, carry: tuple[RowStats, Any]) -> tuple[RowStats, Any]:
            tokens = lax.dynamic_slice_in_dim(order, start, rows)

            def take(x: Array) -> Array:
                return x.at[tokens].get(mode="fill", fill_value=0)

            def put(x: Array, values: Array) -> Array:
                return x.at[tokens].set(values.astype(x.dtype), mode="drop", unique_indices=True)

            (stats, (of_hidden, of_weight, of_bias)), states = carry, take(hidden)
            logits = jnp.einsum("nh,vh->nv", states, weight)
            logits = logits if bias is None else logits + bias.astype(logits.dtype)
            values = jax.tree.map(lambda x: take(x.reshape(-1))[None] if x.ndim else x, record)
            new_stats, gradient = visit(logits[None], values, (tokens < size)[None])
            if new_stats is not None:
                stats = RowStats(*(put(old, new[0]) for old, new in zip(stats, new_stats, strict=True)))
            if gradient is not None:
                if of_hidden is not None:
                    of_hidden = put(of_hidden, jnp.dot(gradient[0], weight, preferred_element_type=jnp.float32))
                if of_weight is not None:
                    of_weight += jnp.einsum("nv,nh->vh", gradient[0], states, preferred_element_type=jnp.float32)
                if of_bias is not None:
                    of_bias += gradient[0].sum(0, dtype=jnp.float32)
            return stats, (of_hidden, of_weight, of_bias)

        totals = ((hidden.shape, hidden.dtype), (weight.shape, jnp.float32), (weight.shape[:1], jnp.float32))
        gradients = tuple(jnp.zeros(*total) if keep else None for total, keep in zip(totals, wanted, strict=True))
        carry = arrays.varying_like(
            (RowStats(*[jnp.zeros(size, jnp.float32)] * 4), gradients), (inputs, needed, record)
        )
        small, done = min(SMALL_CHUNK_ROWS, size), 0 * count
        if large > small:
            chunks = count // large + (count % large > large - small // 2)
            carry = lax.fori_loop(0, chunks, lambda i, c: chunk(i * large, large, c), carry)
            done = chunks * large
        if size:
            chunks = (count - done + small - 1) // small
            carry = lax.fori_loop(0, chunks, lambda i, c: chunk(done + i * small, small, c), carry)
        stats, (of_hidden, *of_head) = carry
        of_hidden = None if of_hidden is None else of_hidden.reshape(inputs[0].shape)
        return RowStats(*(x.reshape(shape) for x in stats)), (of_hidden, *self.layout.total(of_head, "bt"))

    def stats(self, inputs: Inputs, actions: Array, mask: Array, softmax: Softmax) -> RowStats:
        def visit(logits: Array, ids: Array, real: Array) -> tuple[RowStats, None]:
            return self.kernels.row_stats(logits, ids, real, softmax), None

        return self._sweep(inputs, mask, actions, visit, (False,) * 3)[0]

    def single_pass(self, inputs: Inputs, batch: Batch, c: Coefficients, plan: Plan) -> tuple[RowStats, Any]:
        def visit(logits: Array, rows: Batch, real: Array) -> tuple[RowStats, Array]:
            return self.kernels.single_pass(logits, rows._replace(mask=real), c, plan, True)

        return self._sweep(inputs, batch.mask, batch._replace(mask=None), visit, self.wanted)

    def gradient(
        self, inputs: Inputs, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        def visit(logits: Array, rows: Any, real: Array) -> tuple[None, Array]:
            return None, self.kernels.row_gradient(logits, rows[0], rows[1], rows[2], softmax)

        if early is None:
            moving = slopes.logp != 0 if slopes.entropy is None else (slopes.logp != 0) | (slopes.entropy != 0)
            gradients = self._sweep(inputs, moving, (actions, stats, slopes), visit, self.wanted)[1]
        else:
            gradients = jax.tree.map(lambda gradient: gradient * slopes.upstream, early)
        return tuple(
            None if g is None or x is None else g.astype(x.dtype) for g, x in zip(gradients, inputs, strict=True)
        )
