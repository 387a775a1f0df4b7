"""The exact KL and the policy's statistics, from one read of both logits: one warpgroup for each row, or tile of one.

It is the usual scan over pairs of blocks, so the policy's statistics have their usual bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.mosaic import MASKED, Blocks, Position, Ref, as_rows, launch, row_inputs
from grpo_jax.kernels.pallas.scan import Lanes, Scan, store_all
from grpo_jax.semantics.formulas import divergence as dv
from grpo_jax.semantics.kernels.divergence import PAIR_FIELDS
from grpo_jax.semantics.kernels.vocabulary import as_reference
from grpo_jax.semantics.records import Batch, Divergence, RowStats, Softmax, present, row_stats_of

Pair: TypeAlias = Any
"""Two rows or two blocks, in a place where `Scan` has one."""


class _PairBlocks(Blocks):
    def load(self, row: Pair, start: Position) -> Pair:
        return super().load(row[0], start), super().load(row[1], start)

    def only(self, kept: Array, block: Pair) -> Pair:
        return super().only(kept, block[0]), super().only(kept, block[1])


class _ReferenceScan(Scan):
    def capped(self, logits: Array) -> Array:
        return as_reference(xp, logits.astype(jnp.float32), self.softmax)


class _PairScan(Scan):
    """Its lanes are the policy's, and then the reference's top and total, and the gaps."""

    def _sides(self) -> tuple[Scan, Scan]:
        common = self.blocks, self.limit, self.parts
        other = _ReferenceScan(*common, self.softmax._replace(entropy=False), self.inverse_temperature)
        return Scan(*common, self.softmax, self.inverse_temperature), other

    def _gaps(self, lanes: Lanes, own: Lanes, other: Lanes) -> Array:
        """Those of `lanes`, from the tops of `own` and `other`."""
        stretch = dv.Stretch(*lanes[:2], *lanes[-3:])
        forward = present(self.softmax.reference).forward
        return dv.rebased_gaps(xp, stretch, own[0], other[0], self.inverse_temperature, forward)

    def empty(self) -> Lanes:
        policy, reference = self._sides()
        return *policy.empty(), *reference.empty(), self.blocks.full(0.0)

    def absorb(self, lanes: Lanes, blocks: Sequence[Pair]) -> Lanes:
        if not blocks:
            return lanes
        (policy, reference), forward = self._sides(), present(self.softmax.reference).forward
        own = policy.absorb(lanes[:-3], [x for x, _ in blocks])
        other = reference.absorb(lanes[-3:-1], [y for _, y in blocks])
        gaps = self._gaps(lanes, own, other)
        for x, y in blocks:
            drops = policy.capped(x) - own[0], reference.capped(y) - other[0]
            gaps += dv.gap_terms(xp, *drops, self.inverse_temperature, forward)
        return *own, *other, gaps

    def joined(self, lanes: Lanes, more: Lanes) -> Lanes:
        policy, reference = self._sides()
        own, other = policy.joined(lanes[:-3], more[:-3]), reference.joined(lanes[-3:-1], more[-3:-1])
        return *own, *other, self._gaps(lanes, own, other) + self._gaps(more, own, other)

    def across_lanes(self, lanes: Lanes) -> Lanes:
        policy, reference = self._sides()
        own, other = policy.across_lanes(lanes[:-3]), reference.across_lanes(lanes[-3:-1])
        return *own, *other[:2], jnp.sum(self._gaps(lanes, own, other))


def _scan_of(width: int, limit: int, softmax: Softmax) -> Scan:
    scan = _PairScan.of(width, limit, softmax)
    return dataclasses.replace(scan, blocks=_PairBlocks.of(width))


def pair_stats(
    logits: Array, ref_logits: Array, batch: Batch[Array], softmax: Softmax, interpreted: bool
) -> RowStats[Array]:
    rows, ref_rows = (as_rows(x, logits.shape[-1]) for x in (logits, ref_logits))
    any_row, forward = _scan_of(rows.shape[1], softmax.vocab_size, softmax), present(softmax.reference).forward

    def pair_stats_kernel(rows_ref: Ref, others_ref: Ref, actions_ref: Ref, inverse_ref: Ref, *out_refs: Ref) -> None:
        token = lax.axis_index("program")
        pair, action = (rows_ref.at[token], others_ref.at[token]), actions_ref[token]
        scan = any_row.at(inverse_temperature := inverse_ref[token])

        @pl.when(action != MASKED)
        def _() -> None:
            picked, ref_picked = (scan.picked(row, action) for row in pair)
            top, total, weighted, ref_top, ref_total, gaps = scan.whole_row(pair, action)
            stats = scan.token_stats(picked, action, (top, total, weighted))
            z, ref_z = scan.capped(picked), as_reference(xp, ref_picked, softmax)
            others = dv.Stretch(top, total, ref_top, ref_total, gaps)
            divergence = dv.token_divergence(xp, z, ref_z, action >= 0, others, inverse_temperature, forward)
            store_all(out_refs, token, (*stats, *divergence))

        pl.when(action == MASKED)(lambda: store_all(out_refs, token, [0.0] * len(out_refs)))

    outputs = [jax.ShapeDtypeStruct(rows.shape[:1], jnp.float32)] * (4 + len(Divergence._fields))
    inputs = (rows, ref_rows, *row_inputs(batch, 0, softmax.vocab_size))
    found = [x.reshape(logits.shape[:2]) for x in launch(pair_stats_kernel, len(rows), inputs, outputs, interpreted)]
    return row_stats_of(found[:4])._replace(divergence=Divergence(*found[4:]))


def pair_tiles(
    logits: Array,
    ref_logits: Array,
    batch: Batch[Array],
    softmax: Softmax,
    first_column: Array | int,
    tiles: int,
    interpreted: bool,
) -> tuple[Array, Array]:
    width, own_fields = logits.shape[-1] // tiles, 3 + softmax.entropy
    (rows, ref_rows), fields = (as_rows(x, width) for x in (logits, ref_logits)), own_fields + PAIR_FIELDS
    any_row = _scan_of(rows.shape[1], width, softmax)

    def pair_tiles_kernel(
        rows_ref: Ref, others_ref: Ref, actions_ref: Ref, inverse_ref: Ref, limit_ref: Ref, out_ref: Ref
    ) -> None:
        program = lax.axis_index("program")
        token, tile = lax.div(program, jnp.int32(tiles)), lax.rem(program, jnp.int32(tiles))
        pair, action = (rows_ref.at[program], others_ref.at[program]), actions_ref[token]
        scan = any_row.at(inverse_ref[token])
        limit, column = jnp.minimum(limit_ref[0] - tile * width, width), action - tile * width
        out = [out_ref.at[tile, field] for field in range(fields)]

        @pl.when(action != MASKED)
        def _() -> None:
            picked, ref_picked = (scan.picked_if_inside(row, column, width) for row in pair)
            top, total, weighted, ref_top, ref_total, gaps = scan.whole_row(pair, column, limit)
            own = (top, total, picked, weighted)[:own_fields]
            store_all(out, token, (*own, top, total, picked, ref_top, ref_total, ref_picked, gaps))

        pl.when(action == MASKED)(lambda: store_all(out, token, [0.0] * fields))

    limit = jnp.asarray(softmax.vocab_size - first_column, jnp.int32)
    inputs = (rows, ref_rows, *row_inputs(batch, first_column, limit), limit[None])
    output = jax.ShapeDtypeStruct((tiles, fields, len(rows) // tiles), jnp.float32)
    out = launch(pair_tiles_kernel, len(rows), inputs, [output], interpreted)[0].reshape(
        tiles, fields, *logits.shape[:2]
    )
    return out[:, :own_fields], out[:, own_fields:]
