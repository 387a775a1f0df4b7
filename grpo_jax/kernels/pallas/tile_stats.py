"""Statistics for each tile of a vocabulary shard: one warpgroup for each tile of each row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from grpo_jax.kernels.pallas.mosaic import MASKED, Ref, as_rows, launch, row_actions
from grpo_jax.kernels.pallas.scan import Scan, store_all
from grpo_jax.semantics.records import Softmax


def tile_stats(
    logits: Array,
    actions: Array,
    mask: Array | None,
    softmax: Softmax,
    first_column: Array | int,
    tiles: int,
    interpreted: bool,
) -> Array:
    width, fields = logits.shape[-1] // tiles, 3 + softmax.entropy
    rows = as_rows(logits, width)
    scan = Scan.of(rows.shape[1], width, softmax)

    def tile_stats_kernel(rows_ref: Ref, actions_ref: Ref, limit_ref: Ref, out_ref: Ref) -> None:
        program = lax.axis_index("program")
        token, tile = lax.div(program, jnp.int32(tiles)), lax.rem(program, jnp.int32(tiles))
        row, action = rows_ref.at[program], actions_ref[token]
        limit, column = jnp.minimum(limit_ref[0] - tile * width, width), action - tile * width
        out = [out_ref.at[tile, field] for field in range(fields)]

        @pl.when(action != MASKED)
        def _() -> None:
            inside = (column >= 0) & (column < width)
            picked = jnp.where(inside, scan.picked(row, jnp.minimum(column, width - 1)), 0.0)
            top, total, weighted = scan.whole_row(row, column, limit)
            store_all(out, token, (top, total, picked, weighted)[:fields])

        pl.when(action == MASKED)(lambda: store_all(out, token, [0.0] * fields))

    limit = jnp.asarray(softmax.vocab_size - first_column, jnp.int32)
    inputs = (rows, row_actions(actions - first_column, mask, limit), limit[None])
    output = jax.ShapeDtypeStruct((tiles, fields, actions.size), jnp.float32)
    return launch(tile_stats_kernel, len(rows), inputs, [output], interpreted)[0].reshape(tiles, fields, *actions.shape)
