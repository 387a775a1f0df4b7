"""Log-probabilities and entropy from one read of the logits: one warpgroup for each row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from grpo_jax.kernels.pallas.mosaic import MASKED, Ref, as_rows, launch, row_inputs
from grpo_jax.kernels.pallas.scan import Scan, store_all
from grpo_jax.semantics.records import Batch, RowStats, Softmax, row_stats_of


def row_stats(logits: Array, batch: Batch[Array], softmax: Softmax, interpreted: bool) -> RowStats[Array]:
    rows = as_rows(logits, logits.shape[-1])
    any_row = Scan.of(rows.shape[1], softmax.vocab_size, softmax)

    def row_stats_kernel(rows_ref: Ref, actions_ref: Ref, inverse_ref: Ref, *stats_refs: Ref) -> None:
        token = lax.axis_index("program")
        row, action, scan = rows_ref.at[token], actions_ref[token], any_row.at(inverse_ref[token])

        @pl.when(action != MASKED)
        def _() -> None:
            stats = scan.token_stats(scan.picked(row, action), action, scan.whole_row(row, action))
            store_all(stats_refs, token, stats)

        pl.when(action == MASKED)(lambda: store_all(stats_refs, token, [0.0] * 4))

    outputs = [jax.ShapeDtypeStruct(rows.shape[:1], jnp.float32)] * 4
    inputs = (rows, *row_inputs(batch, 0, softmax.vocab_size))
    stats = launch(row_stats_kernel, len(rows), inputs, outputs, interpreted)
    return row_stats_of(x.reshape(logits.shape[:2]) for x in stats)
