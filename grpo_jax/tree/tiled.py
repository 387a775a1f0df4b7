"""Attention on a tree in plain XLA: the kernels' method, with several blocks at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from grpo_jax.arrays import varying_like, xp
from grpo_jax.semantics.formulas import attention as att
from grpo_jax.semantics.formulas.attention import TILE, Block, Packing
from grpo_jax.semantics.formulas.softmax import EXCLUDED, LOWEST
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.semantics.tree.schedule import Schedule, Tables

Carry = TypeVar("Carry")


class _Ops:
    """With keys on axis 1 of a tile, as the formulas want them: `[blocks, keys, key heads, group, queries]`."""

    fma = staticmethod(xp.fma)

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)


_XP: Any = _Ops()


class _Blocks(NamedTuple):
    tokens: Array  # [blocks, queries], and past the tree where a block has no token
    block: Block[Array]
    first: Array  # tile of keys
    steps: Array


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    """`a` is rounded as `b` is."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.promote_types(b.dtype, jnp.float32))


def _rows(x: Array, tokens: Array) -> Array:
    return x.at[tokens].get(mode="fill", fill_value=0)


@dataclasses.dataclass(frozen=True)
class TiledAttention:
    attention: Attention
    blocks: int  # at a time
    queries: int  # that a block can have
    keys: int

    @classmethod
    def fitted(cls, attention: Attention, schedule: Schedule[Array], longest: int, platform: str) -> "TiledAttention":
        """To rows of at most `longest` tokens. A GPU waits for its host at each step of a loop, so it takes few."""
        scores, most_keys = (1 << 15, 128) if platform == "cpu" else (1 << 19, 512)
        queries, keys = min(longest, TILE), min(longest, most_keys)
        return cls(attention, min(scores // (queries * keys), len(schedule.blocks)), queries, keys)

    def _over_blocks(self, schedule: Schedule[Array], visit: Callable[[_Blocks, Carry], Carry], carry: Carry) -> Carry:
        """Blocks are sorted by position, so those that go together have about as many keys."""
        table = jnp.pad(schedule.blocks, ((0, -len(schedule.blocks) % self.blocks), (0, 0)))

        def step(index: Array, carry: Carry) -> Carry:
            block, offsets = (
                Block(*lax.dynamic_slice_in_dim(table, index * self.blocks, self.blocks).T),
                jnp.arange(self.queries),
            )
            tokens = jnp.where(offsets < block.count[:, None], block.start[:, None] + offsets, len(schedule.ends))
            first, stop, *_ = att.key_tiles(
                _XP, block, jnp.int32(0), Packing(TILE, 1, 1), self.keys, self.attention.window
            )
            return visit(_Blocks(tokens, block, first, (stop - first).max()), carry)

        return lax.fori_loop(0, -(-(Block(*table.T).count > 0).sum() // self.blocks), step, carry)

    def _tile(self, at: _Blocks, step: Array, q: Array, key: Array, paths: Array) -> tuple[Array, Array, Array, Any]:
        """The keys' tokens, which are past the tree from the segment's end on; z, z with its mask, and its factor."""
        scale, window, softcap = self.attention
        positions = (at.first + step)[:, None] * self.keys + jnp.arange(self.keys)
        is_key = positions < at.block.stop[:, None]
        tokens = jnp.where(is_key, _rows(paths, at.block.path[:, None] + positions), len(key))
        distance = (at.block.position[:, None] - positions)[..., None] + jnp.arange(self.queries)
        seen = att.sees(distance, window) & is_key[..., None]
        z, factor = att.scores_of(_XP, _einsum("bqhgd,bkhd->bkhgq", q, _rows(key, tokens)), scale, softcap)
        return tokens, z, jnp.where(seen[:, :, None, None], z, EXCLUDED), factor

    def forward(self, operands: tuple[Array, ...], sinks: Array | None, tables: Tables[Array]) -> tuple[Array, Array]:
        (query, key, value), schedule = operands, tables.schedule
        grouped = query.reshape(*key.shape[:2], -1, key.shape[2])
        heads, precise = grouped.shape[1:3], jnp.promote_types(query.dtype, jnp.float32)

        def visit(at: _Blocks, results: tuple[Array, Array]) -> tuple[Array, Array]:
            q = _rows(grouped, at.tokens)

            def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                tokens, _, z, factor = self._tile(at, index, q, key, schedule.paths)
                weights, shrink, top, total = att.softmax_step(_XP, z, factor, *state[:2])
                added = _einsum("bkhgq,bkhd->bhgqd", weights, _rows(value, tokens))
                return top, total, state[2] * shrink[..., None] + added

            zeros = jnp.zeros((self.blocks, *heads, self.queries), precise)
            start = zeros + LOWEST, zeros, jnp.zeros((*zeros.shape, value.shape[2]), precise)
            top, total, sums = lax.fori_loop(0, at.steps, step, varying_like(start, (operands, schedule)))
            share, log2_total = att.softmax_end(_XP, top, total, None if sinks is None else sinks.reshape(*heads, 1))
            found = (sums * share[..., None]).astype(query.dtype), log2_total
            output, log2_totals = (
                x.at[at.tokens].set(jnp.moveaxis(y, 3, 1), mode="drop") for x, y in zip(results, found, strict=True)
            )
            return output, log2_totals

        empty = jnp.zeros((*grouped.shape[:3], value.shape[2]), query.dtype), jnp.zeros(grouped.shape[:3], precise)
        output, log2_totals = self._over_blocks(schedule, visit, varying_like(empty, (operands, schedule)))
        return output.reshape(*query.shape[:2], -1), log2_totals

    def backward(
        self,
        operands: tuple[Array, ...],
        log2_totals: Array,
        upstream: Array,
        means: Array,
        tables: Tables[Array],
    ) -> tuple[list[Array], Array]:
        (query, key, value), schedule, (scale, _, softcap) = operands, tables.schedule, self.attention
        grouped, pulls, grouped_means = (x.reshape(log2_totals.shape + x.shape[2:]) for x in (query, upstream, means.T))

        def visit(at: _Blocks, gradients: list[Array]) -> list[Array]:
            q, pull = _rows(grouped, at.tokens), _rows(pulls, at.tokens)
            base, mean = (jnp.moveaxis(_rows(x, at.tokens), 1, 3)[:, None] for x in (log2_totals, grouped_means))
            is_query = (at.tokens < len(query))[:, None, None, None]

            def step(index: Array, sums: list[Array]) -> list[Array]:
                tokens, z, visible, factor = self._tile(at, index, q, key, schedule.paths)
                weights = jnp.where(is_query, att.weights_of(_XP, visible, factor, base), 0.0)
                by_weight = _einsum("bqhgd,bkhd->bkhgq", pull, _rows(value, tokens))
                slopes = att.dot_slopes(z, weights, by_weight, mean, softcap)
                return [
                    sums[0] + _einsum("bkhgq,bkhd->bqhgd", slopes, _rows(key, tokens)) * scale,
                    sums[1].at[tokens].add(_einsum("bkhgq,bqhgd->bkhd", slopes, q) * scale, mode="drop"),
                    sums[2].at[tokens].add(_einsum("bkhgq,bqhgd->bkhd", weights, pull), mode="drop"),
                ]

            by_query, *by_keys = lax.fori_loop(0, at.steps, step, [jnp.zeros_like(q, means.dtype), *gradients[1:]])
            return [gradients[0].at[at.tokens].set(by_query.astype(query.dtype), mode="drop"), *by_keys]

        zeros = [jnp.zeros_like(grouped), *(jnp.zeros_like(x, means.dtype) for x in (key, value))]
        found = self._over_blocks(schedule, visit, zeros)
        gradients = [x.reshape(like.shape).astype(like.dtype) for x, like in zip(found, operands, strict=True)]
        return gradients, log2_totals.reshape(means.T.shape).T
