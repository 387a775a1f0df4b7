"""A linear head, which scores a chunk of logits at a time and never holds them all."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax import arrays
from grpo_jax.axes import MeshAxes
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.plan import Plan
from grpo_jax.semantics.portable import VocabularyKernels
from grpo_jax.semantics.records import (
    Batch,
    Coefficients,
    Gradients,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    present,
)
from grpo_jax.semantics.sources import Logits, has_slope, map_gradients

SMALL_CHUNK_ROWS = 1024  # shapes are static, so what is left over takes these rather than a whole chunk

SHARDED_HEAD = (
    "weight is sharded along the vocabulary, which the linear head does not support. Gather it with "
    "jax.lax.with_sharding_constraint or jax.sharding.reshard, or pass sharded logits to distributed_grpo_loss."
)

Tree = TypeVar("Tree")
Carry: TypeAlias = tuple[RowStats[Array], Gradients[Array]]
Visit: TypeAlias = Callable[[Inputs[Array], Tree, Array], tuple[RowStats[Array] | None, Gradients[Array] | None]]
"""(a chunk's logits, its per-token values, which of its rows are real) to its statistics and gradient."""


def chunk_rows(hidden_size: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to `hidden_size` rows cost no
    memory: XLA keeps their logits in the buffer of the final dW.
    """
    return max(1536, hidden_size // 512 * 512)


def _sweep(
    axes: Axes[Array], inputs: Inputs[Array], needed: Array, record: Tree, visit: Visit[Tree], wanted: Inputs[bool]
) -> Carry:
    """Visits the `needed` tokens, packed into chunks by a loop whose length the device decides."""
    if axes.degree("vocabulary") > 1:
        raise ValueError(SHARDED_HEAD)
    shape, size, bias = needed.shape, needed.size, inputs.bias
    hidden = inputs.scores.reshape(size, inputs.scores.shape[2])
    weight = present(inputs.weight).astype(hidden.dtype)
    large = min(chunk_rows(weight.shape[1]), size)
    record = jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], shape) if x.ndim == 1 else x, record)
    count, slots = needed.sum(dtype=jnp.int32), jnp.arange(size + large, dtype=jnp.int32)
    order = jnp.pad(jnp.argsort(~needed.reshape(-1), stable=True).astype(jnp.int32), (0, large))
    order = jnp.where(slots < count, order, size + slots)  # out of range: reads give 0 and writes are dropped

    def chunk(start: Array, rows: int, carry: Carry) -> Carry:
        tokens = lax.dynamic_slice_in_dim(order, start, rows)

        def take(x: Array) -> Array:
            return x.at[tokens].get(mode="fill", fill_value=0)

        def put(x: Array, values: Array) -> Array:
            return x.at[tokens].set(values.astype(x.dtype), mode="drop", unique_indices=True)

        (stats, (of_hidden, of_weight, of_bias, _)), states = carry, take(hidden)
        logits = jnp.einsum("nh,vh->nv", states, weight)
        logits = logits if bias is None else logits + bias.astype(logits.dtype)
        values = jax.tree.map(lambda x: take(x.reshape(-1))[None] if x.ndim else x, record)
        new_stats, of_logits = visit(Inputs(logits[None]), values, (tokens < size)[None])
        if new_stats is not None:
            stats = RowStats(*(put(old, new[0]) for old, new in zip(stats, new_stats, strict=True)))
        if of_logits is not None:
            gradient = present(of_logits.scores)[0]
            if of_hidden is not None:
                of_hidden = put(of_hidden, jnp.dot(gradient, weight, preferred_element_type=jnp.float32))
            if of_weight is not None:
                of_weight += jnp.einsum("nv,nh->vh", gradient, states, preferred_element_type=jnp.float32)
            if of_bias is not None:
                of_bias += gradient.sum(0, dtype=jnp.float32)
        return stats, Inputs(of_hidden, of_weight, of_bias)

    zeros = Inputs(
        jnp.zeros(hidden.shape, hidden.dtype) if wanted.scores else None,
        jnp.zeros(weight.shape, jnp.float32) if wanted.weight else None,
        jnp.zeros(weight.shape[:1], jnp.float32) if wanted.bias and bias is not None else None,
    )
    carry = arrays.varying_like((RowStats(*[jnp.zeros(size, jnp.float32)] * 4), zeros), (inputs, needed, record))
    small, done = min(SMALL_CHUNK_ROWS, size), 0 * count
    if large > small:
        chunks = count // large + (count % large > large - small // 2)
        carry = lax.fori_loop(0, chunks, lambda i, c: chunk(i * large, large, c), carry)
        done = chunks * large
    if size:
        chunks = (count - done + small - 1) // small
        carry = lax.fori_loop(0, chunks, lambda i, c: chunk(done + i * small, small, c), carry)
    stats, (of_hidden, of_weight, of_bias, _) = carry
    of_hidden = None if of_hidden is None else of_hidden.reshape(inputs.scores.shape)
    of_weight, of_bias = cast(MeshAxes, axes).sum_over((of_weight, of_bias), "bt")
    return RowStats(*(x.reshape(shape) for x in stats)), Inputs(of_hidden, of_weight, of_bias)


@dataclasses.dataclass(frozen=True)
class Head:
    """Multiplies in the hidden states' dtype, and hands each chunk to `Logits`. `wanted` inputs get a gradient."""

    kernels: VocabularyKernels[Array]
    wanted: Inputs[bool]

    @property
    def logits(self) -> Logits[Array]:
        return Logits(self.kernels, overwrite=True)

    def stats(self, axes: Axes[Array], inputs: Inputs[Array], batch: Batch[Array], softmax: Softmax) -> RowStats[Array]:
        def visit(logits: Inputs[Array], rows: Batch[Array], real: Array) -> tuple[RowStats[Array], None]:
            return self.logits.stats(axes, logits, rows._replace(mask=real), softmax), None

        return _sweep(axes, inputs, present(batch.mask), batch._replace(mask=None), visit, Inputs(False))[0]

    def single_pass(
        self, axes: Axes[Array], inputs: Inputs[Array], batch: Batch[Array], c: Coefficients[Array | float], plan: Plan
    ) -> Carry:
        def visit(logits: Inputs[Array], rows: Batch[Array], real: Array) -> Carry:
            return self.logits.single_pass(axes, logits, rows._replace(mask=real), c, plan)

        return _sweep(axes, inputs, present(batch.mask), batch._replace(mask=None), visit, self.wanted)

    def gradient(
        self,
        axes: Axes[Array],
        inputs: Inputs[Array],
        batch: Batch[Array],
        stats: RowStats[Array],
        slopes: Slopes[Array],
        softmax: Softmax,
        unit_gradients: Gradients[Array] | None,
    ) -> Gradients[Array]:
        def visit(
            logits: Inputs[Array], rows: tuple[Batch[Array], RowStats[Array], Slopes[Array]], real: Array
        ) -> tuple[None, Gradients[Array]]:
            return None, self.logits.gradient(axes, logits, *rows, softmax, None)

        if unit_gradients is not None:
            upstream = present(slopes.upstream)
            return map_gradients(lambda g, x: self.kernels.scaled(g, upstream, x), unit_gradients, inputs)
        gradients = _sweep(axes, inputs, has_slope(slopes), (batch, stats, slopes), visit, self.wanted)[1]
        return map_gradients(arrays.cast_like, gradients, inputs)
