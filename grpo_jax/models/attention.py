"""The `attend` that a model is given: attention on each shard's tree, with the heads split over the other axes."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from grpo_jax import arrays
from grpo_jax.arrays import xp
from grpo_jax.models.placement import Placement
from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.tree.interface import attention_of, checked_heads
from grpo_jax.semantics.tree.schedule import Tables
from grpo_jax.tree.attention import attend


@dataclasses.dataclass(frozen=True)
class TreeAttention:
    placement: Placement
    tokens: int
    width: int  # no row is longer
    backend: object

    def _check(self, name: str, value: object) -> Array:
        heads, shape = checks.array(xp, name, value, "floating"), (self.placement.shards, self.tokens)
        if heads.ndim != 4 or heads.shape[:2] != shape or 0 in heads.shape:
            raise ValueError(
                f"attend's {name} must have shape [{shape[0]}, {shape[1]}, heads, D], with the axes of ids first, got "
                f"{list(heads.shape)}. Add no tokens of your own, and call attend outside any vmap or shard_map."
            )
        return heads

    @arrays.with_standard_promotion
    def __call__(
        self,
        tables: Tables[Array] | None,
        query: Array,
        key: Array,
        value: Array,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        backend: str | None = None,
    ) -> Array:
        """Without `tables`, each token reads only itself, which shows a probe what else mixes them."""
        query, key, value = map(self._check, ("query", "key", "value"), (query, key, value))
        attention, placement = attention_of(query.shape[3], scale, window, softcap), self.placement
        types = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (query, key, value)]
        jax.eval_shape(lambda q, k, v: checked_heads(xp, q, k, v, self.tokens, sinks)[0], *types)
        axes = placement.axes_for(query.shape[2])
        copies = math.lcm(placement.degree(axes), key.shape[2]) // key.shape[2]  # so that each device has whole heads

        def local(query: Array, key: Array, value: Array, sinks: Array | None, tables: Tables[Array] | None) -> Array:
            if copies > 1:
                own = key.shape[2] * copies // placement.degree(axes)
                heads = (jax.lax.axis_index(axes) * own + jnp.arange(own)) // copies
                key, value = key[:, :, heads], value[:, :, heads]
            if tables is None:
                group = query.shape[2] // key.shape[2]
                return query[..., :1] * (key[..., :1] * value).repeat(group, 2)
            operands, own_tables = jax.tree.map(lambda x: x[0], ((query, key, value), tables))
            return attend(operands, sinks, own_tables, self.width, attention, backend or self.backend)[None]

        spec = placement.spec((), axes)
        keys = [(x, spec if copies == 1 else placement.spec()) for x in (key, value)]
        others = (sinks, PartitionSpec(axes or None)), (tables, placement.spec())
        return placement.on_shards(local, spec, (query, spec), *keys, *others)
