"""Statistics for each tile of a vocabulary shard: one warpgroup for each tile of each row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from grpo_jax.kernels.pallas.mosaic import MASKED, Ref, as_rows, launch, row_inputs
from grpo_jax.kernels.pallas.scan import Scan, store_all
from grpo_jax.semantics.records import Batch, Softmax


def tile_stats(
    logits: Array, batch: Batch[Array], softmax: Softmax, first_column: Array | int, tiles: int, interpreted: bool
) -> Array:
    width, fields = logits.shape[-1] // tiles, 3 + softmax.entropy
    rows = as_rows(logits, width)
    scan = Scan.of(rows.shape[1], width, softmax)

    def tile_stats_kernel(rows_ref: Ref, actions_ref: Ref, inverse_ref: Ref, limit_ref: Ref, out_ref: Ref) -> None:
        program = lax.axis_index("program")
        token, tile = lax.div(program, jnp.int32(tiles)), lax.rem(program, jnp.int32(tiles))
        row, action, inverse_temperature = rows_ref.at[program], actions_ref[token], inverse_ref[token]
        limit, column = jnp.minimum(limit_ref[0] - tile * width, width), action - tile * width
        out = [out_ref.at[tile, field] for field in range(fields)]

        @pl.when(action != MASKED)
        def _() -> None:
            picked = scan.picked_if_inside(row, column, width)
            top, total, weighted = scan.at(inverse_temperature).whole_row(row, column, limit)
            store_all(out, token, (top, total, picked, weighted)[:fields])

        pl.when(action == MASKED)(lambda: store_all(out, token, [0.0] * fields))

    limit = jnp.asarray(softmax.vocab_size - first_column, jnp.int32)
    inputs = (rows, *row_inputs(batch, first_column, limit), limit[None])
    output = jax.ShapeDtypeStruct((tiles, fields, len(rows) // tiles), jnp.float32)
    (out,) = launch(tile_stats_kernel, len(rows), inputs, [output], interpreted)
    return out.reshape(tiles, fields, *logits.shape[:2])
