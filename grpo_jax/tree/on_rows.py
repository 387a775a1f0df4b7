"""Attention on a tree by cuDNN, which has to compute each row whole."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.semantics.formulas.attention import Branch
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule

_MOST_COPIES = 16  # of the tree's tokens in the padded rows; with more, tiles are quicker and far smaller


def fits_cudnn(query: Array, value: Array, schedule: Schedule[Array], softcap: float | None, generation: int) -> bool:
    """`generation` is that of an NVIDIA GPU, or 0."""
    width, widest = query.shape[2], 256 if generation == 9 else 128
    has_kernel = generation >= 8 and query.dtype.itemsize == 2 and width == value.shape[2] <= widest and width % 8 == 0
    return has_kernel and softcap is None and len(schedule.paths) <= _MOST_COPIES * len(query)


def attend_on_rows(
    operands: tuple[Array, ...],
    schedule: Schedule[Array],
    attention: Attention,
    implementation: Literal["cudnn", "xla"],
) -> Array:
    """A fused kernel multiplies later values by 0, so those that are not finite are kept from it, and put back."""
    (query, key, value), branches = operands, Branch(*schedule.branches.T)
    tokens, paths = jnp.arange(len(query)), schedule.paths.reshape(len(schedule.branches), -1)
    lengths = branches.position + branches.stop - branches.start
    rows = jnp.where(jnp.arange(paths.shape[1]) < lengths[:, None], paths, len(query))
    is_finite = jnp.isfinite(key).all(2, keepdims=True) & jnp.isfinite(value).all(2, keepdims=True)
    # In float32, so that the copies' gradients are added in it.
    clean = [jnp.where(is_finite, x, 0).astype(jnp.float32) for x in (key, value)]
    attended = jax.nn.dot_product_attention(
        *(x.at[rows].get(mode="fill", fill_value=0).astype(query.dtype) for x in (query, *clean)),
        scale=attention.scale,
        is_causal=True,
        query_seq_lengths=jnp.maximum(lengths, 1),
        key_value_seq_lengths=jnp.maximum(lengths, 1),
        local_window_size=None if attention.window is None else (attention.window - 1, 0),
        implementation=implementation,
    )
    owner = jnp.searchsorted(branches.stop, tokens, "right", method="compare_all")
    output = attended.at[owner, schedule.positions[: len(query)]].get(mode="fill", fill_value=0)
    spoilt = lax.cummax(jnp.where(is_finite, 0, schedule.ends[: len(query), None, None])) > tokens[:, None, None]
    return jnp.where(spoilt.repeat(query.shape[1] // key.shape[1], axis=1), jnp.nan, output)
