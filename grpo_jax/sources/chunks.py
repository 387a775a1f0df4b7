"""The linear head's loop in JAX: tokens are packed into chunks of fixed sizes, whose number the device decides."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax import arrays
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.formulas.fused import padded_shape
from grpo_jax.semantics.kernels import VocabularyKernels
from grpo_jax.semantics.records import Factors, Gradients, Held, Inputs, RowStats, present
from grpo_jax.semantics.sources.head.chunks import Chunk, Swept, Tour, Visited, Wishes
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard
from grpo_jax.semantics.sources.interface import map_gradients

ROW_MULTIPLE = 256  # the fused matmul pads a chunk to this
SMALL_CHUNK_TOKENS = 1024  # shapes are static, so what is left over takes these rather than a whole chunk


def default_chunk_tokens(hidden_size: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to `hidden_size` tokens cost no
    memory: XLA keeps their logits in the buffer of the final dW.
    """
    return max(1536, hidden_size // 512 * 512)


def logits(head: Inputs[Array], plan: HeadPlan) -> Array:
    dtype, precision = (jnp.float32, lax.Precision.HIGHEST) if plan.float32_logits else (None, None)
    out = jnp.einsum("nh,vh->nv", head.scores, present(head.weight), precision=precision, preferred_element_type=dtype)
    return out if head.bias is None else out + head.bias


def multiplied(kernels: VocabularyKernels[Array], factors: Factors[Array], like: Array) -> Array:
    raise TypeError("A loop whose length the device decides has no single chunk to leave to the backward pass.")


class _Totals(NamedTuple):
    """What the loops carry, with tokens along one axis."""

    stats: RowStats[Array] | None
    gradients: Gradients[Array]
    held: Held[Array] | None


def _operands(inputs: Inputs[Array], plan: HeadPlan) -> tuple[Array, Array | None]:
    """The weight and bias as they are multiplied."""
    dtype, weight = inputs.scores.dtype, present(inputs.weight)
    shape = padded_shape(*weight.shape) if plan.fused else weight.shape
    padding = [(0, padded - size) for padded, size in zip(shape, weight.shape, strict=True)]
    bias = None if inputs.bias is None else inputs.bias.astype(jnp.float32 if plan.float32_logits else dtype)
    return jnp.pad(weight.astype(dtype), padding), None if bias is None else jnp.pad(bias, padding[:1])


def _empty_totals(whole: Chunk[Array], weight: Array, size: int, plan: HeadPlan, wishes: Wishes) -> _Totals:
    hidden, wanted, held = whole.head.scores, wishes.gradients, None
    gradients = Inputs(
        jnp.zeros((size, hidden.shape[2]), jnp.float32 if wishes.float32_hidden else hidden.dtype)
        if wanted.scores
        else None,
        jnp.zeros(weight.shape, jnp.float32) if wanted.weight else None,
        jnp.zeros(len(weight), jnp.float32) if wanted.bias and whole.head.bias is not None else None,
    )
    if wishes.hold != "nothing":
        dtype = jnp.float32 if wishes.hold == "logits" and plan.float32_logits else hidden.dtype
        norms = jnp.zeros(size, jnp.float32) if wishes.hold == "exponentials" else None
        held = Held(jnp.zeros((size, len(weight)), dtype), norms)
    return _Totals(None if wishes.final else RowStats(*[jnp.zeros(size, jnp.float32)] * 4), gradients, held)


def _as_carried(shard: Shard[Array], matrix: Array) -> Array:
    """A held chunk with the columns of the caller's weight, so that all shards' make up one global array."""
    tiles = matrix[..., : shard.tiles * shard.padded_width].reshape(*matrix.shape[:2], shard.tiles, shard.padded_width)
    return tiles[..., : shard.width].reshape(*matrix.shape[:2], shard.columns)


def _as_multiplied(shard: Shard[Array], held: Held[Array], columns: int) -> Held[Array]:
    """Undoes `_as_carried`."""

    def padded(x: Array, width: int) -> Array:
        padding = [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]
        return jnp.pad(x, padding, constant_values=-jnp.inf if held.norms is None else 0)

    shape = held.matrix.shape[:2]
    tiles = padded(held.matrix.reshape(*shape, shard.tiles, shard.width), shard.padded_width)
    return held._replace(matrix=padded(tiles.reshape(*shape, shard.tiles * shard.padded_width), columns))


def _put(x: Array, tokens: Array, values: Array) -> Array:
    return x.at[tokens].set(values.astype(x.dtype), mode="drop", unique_indices=True)


def _added(
    kernels: VocabularyKernels[Array],
    totals: Gradients[Array],
    head: Inputs[Array],
    visited: Visited[Array],
    tokens: Array,
) -> Gradients[Array]:
    (of_hidden, of_weight, of_bias, _), states, scales = totals, head.scores, visited.scales
    gradient = present(visited.gradient).astype(states.dtype)
    if of_hidden is not None:
        of_states = jnp.dot(gradient, present(head.weight), preferred_element_type=jnp.float32)[:, : of_hidden.shape[1]]
        of_hidden = _put(
            of_hidden, tokens, of_states if scales is None else kernels.scaled_rows(of_states, scales, of_hidden)
        )
    if of_weight is not None:
        if scales is not None:
            # Without the barrier, XLA would fuse this into a matmul of its own making.
            states = lax.optimization_barrier(kernels.scaled_rows(states, scales, states))
        of_weight += jnp.einsum("nv,nh->vh", gradient, states, preferred_element_type=jnp.float32)
    if of_bias is not None:
        row = jnp.ones(len(states), states.dtype) if scales is None else scales.astype(states.dtype)
        of_bias += jnp.dot(row, gradient, preferred_element_type=jnp.float32)
    return Inputs(of_hidden, of_weight, of_bias)


def _run(
    kernels: VocabularyKernels[Array], axes: Axes[Array], tour: Tour[Array], flat: Chunk[Array], totals: _Totals
) -> _Totals:
    """`flat` has one row for each token."""
    needed, (hidden, weight, bias, _) = present(tour.tokens).reshape(-1), flat.head
    size, count = needed.size, needed.sum(dtype=jnp.int32)
    # All devices must make the same collectives and, in Pallas's interpreter, the same kernel calls.
    if (tour.sit_out is not None and axes.degree("vocabulary") > 1) or kernels.interpreted:
        count = axes.gather(axes.gather([count[None]], "token", 0), "batch", 0)[0].max()
    slots = jnp.arange(size, dtype=jnp.int32)
    nowhere = size + slots  # out of range: reads give 0 and writes are dropped
    order = _put(nowhere, jnp.where(needed, jnp.cumsum(needed, dtype=jnp.int32) - 1, nowhere), slots)

    def chunk(start: Array, rows: int, totals: _Totals) -> _Totals:
        def own(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, rows)  # moved back if it would overhang

        def take(x: Array) -> Array:
            return x.at[tokens].get(mode="fill", fill_value=0)

        tokens = jnp.where(own(slots) >= start, own(order), own(nowhere))
        head = Inputs(jnp.pad(take(hidden), [(0, 0), (0, present(weight).shape[1] - hidden.shape[1])]), weight, bias)
        batch, stats, slopes = jax.tree.map(
            lambda x: take(x)[None] if x.ndim else x, (flat.batch, flat.stats, flat.slopes)
        )
        # The rows that fill a chunk must stay finite, or the fused matmul would stop to clear them.
        batch = batch._replace(inverse_temperature=jnp.where(tokens < size, batch.inverse_temperature, 1.0))
        visited = tour.visit(Chunk(head, batch, stats, slopes, jax.tree.map(own, flat.held)))
        stats, gradients, held = totals
        if stats is not None:
            stats = jax.tree.map(lambda old, new: _put(old, tokens, new[0]), stats, visited.stats)
        if visited.gradient is not None:
            gradients = _added(kernels, gradients, head, visited, tokens)
        if visited.held is not None:
            held = jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0), held, visited.held
            )
        return _Totals(stats, gradients, held)

    even = -(-size // (-(-size // tour.chunk_tokens) * ROW_MULTIPLE)) * ROW_MULTIPLE  # as few chunks, with less padding
    large, done = min(tour.chunk_tokens, even, size), 0 * count
    small = min(max(SMALL_CHUNK_TOKENS, large // 4), large)
    if large > small:
        chunks = count // large + (count % large > large - small // 2)
        totals = lax.fori_loop(0, chunks, lambda i, t: chunk(i * large, large, t), totals)
        done = chunks * large
    # From the end, so that a chunk which was moved back holds nothing over its neighbour's rows.
    chunks = (count - done + small - 1) // small
    return lax.fori_loop(0, chunks, lambda i, t: chunk(done + (chunks - 1 - i) * small, small, t), totals)


def sweep(
    kernels: VocabularyKernels[Array],
    axes: Axes[Array],
    whole: Chunk[Array],
    shard: Shard[Array],
    offset: int,
    plan: HeadPlan,
    tours: Sequence[Tour[Array]],
    wishes: Wishes,
) -> Swept[Array]:
    """It is given one token for each row of hidden states, and so an offset of 0."""
    own = shard.head(whole.head)
    hidden, (weight, bias) = own.scores, _operands(own, plan)
    if whole.held is not None:
        whole = whole._replace(held=_as_multiplied(shard, whole.held, len(weight)))
    shape, size = hidden.shape[:2], hidden.shape[0] * hidden.shape[1]

    def flattened(x: Array) -> Array:
        x = jnp.broadcast_to(x[:, None], shape) if x.ndim == 1 else x
        return x.reshape(size, *x.shape[2:]) if x.ndim else x

    flat = Chunk(Inputs(flattened(hidden), weight, bias), *jax.tree.map(flattened, whole[1:]))
    summed = wishes._replace(float32_hidden=wishes.float32_hidden or axes.sums_hidden)
    totals = _empty_totals(whole, weight, size, plan, summed)
    totals = arrays.varying_like(totals, (whole, [tour.tokens for tour in tours]))
    for tour in tours if size else ():
        totals = _run(kernels, axes, tour, flat, totals)
    stats, of_hidden, held = jax.tree.map(
        lambda x: x.reshape(*shape, *x.shape[1:]), (totals.stats, totals.gradients.scores, totals.held)
    )
    if of_hidden is not None:
        of_hidden = axes.over_columns(of_hidden).astype(jnp.float32 if wishes.float32_hidden else hidden.dtype)
    padded = map_gradients(lambda g, x: g[tuple(map(slice, x.shape))], totals.gradients._replace(scores=None), own)
    gradients = jax.tree.map(axes.over_tokens, shard.gradients(padded))._replace(scores=of_hidden)
    held = held and held._replace(matrix=_as_carried(shard, held.matrix))
    return Swept(stats, map_gradients(arrays.cast_like, gradients, whole.head) if wishes.final else gradients, held)
