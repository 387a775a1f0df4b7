"""Statistics, slope and gradient of a row in one program, with one warpgroup for each part of the row.

Each warpgroup keeps the start of its part in shared memory as it scans, and re-reads the rest from L2.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.mosaic import MASKED, Position, Ref, as_rows, launch, repeat, row_inputs
from grpo_jax.kernels.pallas.row_gradient import is_live, write_blocks, write_zeros
from grpo_jax.kernels.pallas.scan import Scan, store_all
from grpo_jax.semantics.formulas import terms
from grpo_jax.semantics.formulas.softmax import row_factors
from grpo_jax.semantics.objective import Coefficients, Plan
from grpo_jax.semantics.records import Batch, RowStats, present, row_stats_of

SHARED_BYTES_PER_PART = 48 * 1024  # four parts share 227 KiB, and loads in flight need the rest as L1
MAX_PADDING = 4096  # one warpgroup holds the padded columns in registers


def _kept_steps(scan: Scan, itemsize: int) -> int:
    free = SHARED_BYTES_PER_PART // scan.blocks.size - 4 * (2 + scan.softmax.entropy)
    return min(scan.steps, free // (scan.depth * itemsize))


def single_pass(
    logits: Array, batch: Batch[Array], c: Coefficients[Array | float], plan: Plan, overwrite: bool, interpreted: bool
) -> tuple[RowStats[Array], Array]:
    softmax, variant, width = plan.softmax, plan.variant, logits.shape[-1]
    rows, formulas = as_rows(logits, width), terms.formulas_of(variant)
    any_row = Scan.of(rows.shape[1], softmax.vocab_size, softmax)
    blocks, kept, fields = any_row.blocks, _kept_steps(any_row, rows.dtype.itemsize), 2 + softmax.entropy
    per_token = (batch.old_logps, batch.ref_logps, batch.advantages, batch.weights, batch.lengths)
    given = [i for i, value in enumerate(per_token) if value is not None]

    def factors_of(
        stats: Sequence[Array],
        action: Array,
        values: Sequence[Array | None],
        c: Coefficients[Array],
        inverse_temperature: Array,
    ) -> Sequence[Array]:
        (logp, entropy, *_), (old_logp, ref_logp, advantage, weight, length) = stats, values
        slopes = terms.early_token_slopes(
            xp, *formulas, variant, c, logp, old_logp, ref_logp, present(advantage), weight, length, None, action >= 0
        )
        return row_factors(xp, *slopes, logp, entropy, 1.0 / present(c.denominator), inverse_temperature)

    def single_pass_kernel(*refs: Ref) -> None:
        *refs, out_ref, kept_ref, lanes_ref, row_ref, scanned, scored = refs  # type: ignore[assignment]
        *sources, actions_ref, inverse_ref, values_ref, c_ref = refs[:-4]
        token, part, stats_refs = lax.axis_index("program"), lax.axis_index("warpgroup"), refs[-4:]
        source, target = (out_ref if overwrite else sources[0]).at[token], out_ref.at[token]
        action, inverse_temperature = actions_ref[token], inverse_ref[token]
        scan = any_row.at(inverse_temperature)

        def kept_start(step: Position, index: int) -> Any:
            return ((part * kept + step) * scan.depth + index) * blocks.size

        def keep(step: Position, loaded: list[Array]) -> None:
            @pl.when(step < kept)
            def _() -> None:
                for index, block in enumerate(loaded):
                    blocks.store(kept_ref, kept_start(step, index), block)

        def clear_part() -> None:
            first = part * scan.part_blocks
            repeat(0, scan.part_blocks, lambda i, _: write_zeros(blocks, target, [(first + i) * blocks.size]), None)

        def clear_remainder() -> None:
            write_zeros(blocks, target, blocks.starts(scan.remainder, blocks.width))

        def score() -> None:
            """One warpgroup merges the parts, publishes the row's factors and writes the remainder."""
            remainder, picked = scan.load_remainder(source, blocks.width), scan.picked(source, action)
            values = [values_ref[given.index(i), token] if i in given else None for i in range(len(per_token))]
            coefficients = Coefficients(*(c_ref[i] for i in range(len(c))))
            plgpu.barrier_wait(scanned)
            lanes = scan.merge(
                lambda of: tuple(blocks.load(lanes_ref, (of * fields + f) * blocks.size) for f in range(fields))
            )
            stats = scan.token_stats(picked, action, scan.finish(lanes, remainder, action))
            row = (*stats[2:], *factors_of(stats, action, values, coefficients, inverse_temperature))
            for index, value in enumerate(row):
                row_ref[index] = value
            plgpu.barrier_arrive(scored)
            store_all(stats_refs, token, stats)
            row = (*row, inverse_temperature)
            lax.cond(
                is_live(row),
                lambda: write_blocks(blocks, target, remainder, scan.limit, action, row, softmax),
                clear_remainder,
            )

        def active_row() -> None:
            for field, lanes in enumerate(scan.scan_part(source, part, action, keep=keep if kept else None)):
                blocks.store(lanes_ref, (part * fields + field) * blocks.size, lanes)
            plgpu.barrier_arrive(scanned)
            pl.when(part == 0)(score)
            plgpu.barrier_wait(scored)
            row = [*(row_ref[index] for index in range(5)), inverse_temperature]

            def write(step: Position, from_kept: bool, last: bool = False) -> None:
                loaded = [
                    (blocks.load(kept_ref, kept_start(step, i)) if from_kept else blocks.load(source, start), start)
                    for i, start in enumerate(scan.step_starts(part, step, last))
                ]
                write_blocks(blocks, target, loaded, None, action, row, softmax)

            def write_part() -> None:
                """Latest first, while L2 still has them."""
                write(scan.steps, False, last=True)
                repeat(0, scan.steps - kept, lambda back, _: write(scan.steps - 1 - back, False), None)
                repeat(0, kept, lambda step, _: write(step, True), None)

            lax.cond(is_live(row), write_part, clear_part)

        def masked_row() -> None:
            clear_part()

            @pl.when(part == 0)
            def _() -> None:
                store_all(stats_refs, token, [0.0] * 4)
                clear_remainder()

        lax.cond(action == MASKED, masked_row, active_row)

    shape = present(batch.actions).shape
    values = jnp.stack(
        [jnp.broadcast_to(present(per_token[i]).reshape(shape[0], -1), shape).reshape(-1) for i in given]
    )
    inputs = [*row_inputs(batch, 0, any_row.limit), values, jnp.stack([xp.scalar(present(x), logits) for x in c])]
    outputs = [jax.ShapeDtypeStruct(rows.shape[:1], jnp.float32)] * 4
    scratch = [
        plgpu.SMEM((max(any_row.parts * kept * any_row.depth, 1) * blocks.size,), rows.dtype),
        plgpu.SMEM((any_row.parts * fields * blocks.size,), jnp.float32),
        plgpu.SMEM((8,), jnp.float32),
        plgpu.Barrier(num_arrivals=any_row.parts),
        plgpu.Barrier(num_arrivals=1),
    ]
    if not overwrite:
        inputs, outputs = [rows, *inputs], [*outputs, jax.ShapeDtypeStruct(rows.shape, rows.dtype)]
    *stats, gradient = launch(
        single_pass_kernel,
        len(rows),
        inputs,
        outputs,
        interpreted,
        updated=rows if overwrite else None,
        scratch=scratch,
        warpgroups=any_row.parts,
    )
    return row_stats_of(x.reshape(shape) for x in stats), gradient[:, :width].reshape(logits.shape)
