"""Attention on a tree in Mosaic GPU, for Hopper. `semantics.tree.schedule` has the method."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax.kernels.pallas.attention import by_key, by_query
from grpo_jax.kernels.pallas.attention.by_key import QUERIES, ByKey
from grpo_jax.kernels.pallas.attention.by_query import ByQuery, Tiling
from grpo_jax.kernels.pallas.attention.visits import SLAB, Visits
from grpo_jax.semantics.formulas.attention import TILE, Block
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Tables

# For the forward pass and the queries' gradient, by a key's and a value's widths. Each fills shared memory.
_TILINGS = {
    (64, 64): (Tiling(2, 128, 4, 2, 1), Tiling(2, 128, 4, 2, 1)),
    (128, 128): (Tiling(2, 128, 2, 2), Tiling(2, 128, 2, 1)),
    (192, 128): (Tiling(2, 128, 2, 1, 1), Tiling(2, 64, 2, 1)),
    (256, 256): (Tiling(2, 64, 2, 1), Tiling(1, 64, 2, 1)),
}


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1)


@dataclasses.dataclass(frozen=True)
class PallasAttention:
    attention: Attention
    interpreted: bool

    def _by_query(
        self, operands: tuple[Array, ...], tables: Tables[Array], backward: bool
    ) -> tuple[ByQuery, by_query.Given]:
        (query, key, value), (schedule, paging) = operands, tables
        tiling = _TILINGS[key.shape[2], value.shape[2]][backward]
        if backward and self.attention.softcap is not None:  # whose slope takes registers too
            tiling = tiling._replace(keys=64, key_slots=tiling.key_slots * tiling.keys // 64)
        programs = 2 if self.interpreted else jax.local_devices()[0].core_count
        kernel = ByQuery(query.shape[1], key.shape[1], self.attention, tiling, programs, self.interpreted)
        keys, values = ((x, x.at[paging.seams].get(mode="promise_in_bounds")) for x in map(_flat, (key, value)))
        visits = Visits.of(schedule.blocks, kernel.packing, tiling.keys, self.attention.window)
        return kernel, by_query.Given((_flat(query),), keys, values, paging.pages, visits)

    def forward(self, operands: tuple[Array, ...], sinks: Array | None, tables: Tables[Array]) -> tuple[Array, Array]:
        kernel, given = self._by_query(operands, tables, backward=False)
        output, log2_totals = kernel.output(given._replace(sinks=sinks))
        return output.reshape(*operands[0].shape[:2], -1), log2_totals

    def backward(
        self, operands: tuple[Array, ...], log2_totals: Array, upstream: Array, means: Array, tables: Tables[Array]
    ) -> tuple[list[Array], Array]:
        (kernel, given), (schedule, paging) = self._by_query(operands, tables, backward=True), tables
        (heads, tokens), key_heads = means.shape, kernel.key_heads
        slabs = (Block(*schedule.blocks.T).start[:, None] + jnp.arange(TILE)).reshape(-1, SLAB)
        walked_means = means.at[:, slabs].get(mode="clip").reshape(key_heads, -1, *slabs.shape).swapaxes(1, 2)
        given = given._replace(queries=(*given.queries, _flat(upstream)), log2_totals=log2_totals)
        by_queries = kernel.gradient(given._replace(means=_flat(walked_means)))

        by_slot = log2_totals.reshape(key_heads, len(slabs), -1, SLAB).swapaxes(1, 2).reshape(heads, -1)
        in_order = by_slot.at[:, paging.slots].get(mode="promise_in_bounds")
        fields = [in_order, jnp.pad(means, ((0, 0), (0, len(paging.slots) - tokens)))]
        if self.attention.window is not None:  # twice, because a copy takes multiples of 512 bytes
            fields += [jnp.broadcast_to(schedule.positions.astype(jnp.float32), in_order.shape)] * 2
        per_query = jnp.concatenate([x.reshape(heads, -1, QUERIES) for x in fields], 2)
        is_wide = operands[1].shape[2] + operands[2].shape[2] > 256
        keys = by_key.Given(given.queries, (given.keys[0], given.values[0]), per_query, schedule)
        by_keys = ByKey(heads, key_heads, self.attention, is_wide, self.interpreted).gradients(keys)
        gradients = [x.reshape(like.shape) for x, like in zip((by_queries, *by_keys), operands, strict=True)]
        return gradients, in_order[:, :tokens]
