"""The gradient of the logits: one read and one write. A row whose gradient is zero is only written."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from grpo_jax.arrays import xp
from grpo_jax.kernels.pallas.mosaic import Blocks, Position, Ref, as_rows, launch, repeat, row_inputs
from grpo_jax.semantics.formulas.divergence import Pull, divergence_gradient
from grpo_jax.semantics.formulas.softmax import logit_gradient
from grpo_jax.semantics.kernels.vocabulary import as_reference
from grpo_jax.semantics.records import Backward, Softmax, present

DEPTH, PAIR_DEPTH = 4, 3  # blocks of one row, or of each of two, that a program loads before it stores


def write_blocks(
    blocks: Blocks,
    target: Ref,
    loaded: Sequence[tuple[Array, Position]],
    limit: Position | None,
    action: Array,
    row: Sequence[Array],
    softmax: Softmax,
    ref_blocks: Sequence[Array] = (),
) -> None:
    """`loaded` pairs blocks with their starts. `row` is (top, log2_total, *row_factors, inverse temperature).

    Under an exact KL the reference has a block for each, and the `kl_pull` follows in `row`.
    """
    top, log2_total, at_action, base, tilt, inverse_temperature, *pull = row
    factors = at_action, base, tilt
    for index, (block, start) in enumerate(loaded):
        x, is_action = xp.float32(blocks.before(block, start, limit)), blocks.lanes() == action - start
        gradient = logit_gradient(xp, x, is_action, top, log2_total, factors, inverse_temperature, softmax.softcap)
        if ref_blocks:
            ref_z = as_reference(xp, xp.float32(blocks.before(ref_blocks[index], start, limit)), softmax)
            known, forward = Pull(*pull), present(softmax.reference).forward
            gradient += divergence_gradient(
                xp, x, ref_z, top, log2_total, known, inverse_temperature, softmax.softcap, forward
            )
        blocks.store(target, start, gradient)


def is_live(row: Sequence[Array]) -> Array:
    """Whether a row has a gradient. If it has none, its logits may hold anything."""
    _, _, _, base, tilt, _, *pull = row
    return (base != 0) | (tilt != 0) | (Pull(*pull).factor != 0) if pull else (base != 0) | (tilt != 0)


def write_zeros(blocks: Blocks, target: Ref, starts: Sequence[Position]) -> None:
    for start in starts:
        blocks.store(target, start, blocks.full(0.0))


def row_gradient(
    logits: Array,
    done: Backward[Array],
    factors: Sequence[Array],
    softmax: Softmax,
    first_column: Array | int,
    interpreted: bool,
    overwrite: bool = False,
    unit: tuple[Array, Array] | None = None,
    pair: tuple[Array, Sequence[Array]] | None = None,
) -> Array:
    """`unit` is a single pass's gradient and the upstream gradient. The first is kept if the second is 1.

    `pair` is an exact KL's reference logits and `kl_pull`.
    """
    width, (batch, stats, _) = logits.shape[-1], done
    rows = as_rows(logits, width)
    blocks = Blocks.of(rows.shape[1])
    depth = DEPTH if pair is None else PAIR_DEPTH
    span = depth * blocks.size
    # In place, the program that has the last block must also have the one that it overlaps.
    overlaps = overwrite and blocks.width % blocks.size != 0
    whole = (blocks.width - overlaps * blocks.size) // span
    tail = blocks.starts(whole * span, blocks.width)
    spans = whole + bool(tail)
    limit = softmax.vocab_size - first_column
    unpadded = isinstance(limit, int) and limit >= blocks.width

    def starts_of(index: Position) -> list[Position]:
        return [index * span + i * blocks.size for i in range(depth)]

    def writer(token: Array, refs: Sequence[Ref], out_ref: Ref) -> Callable[..., None]:
        rows_ref, actions_ref, values_ref, limit_ref, *others = refs
        source, target, action = rows_ref.at[token], out_ref.at[token], actions_ref[token]
        row, row_limit = [values_ref[field, token] for field in range(len(values))], None if unpadded else limit_ref[0]
        live = is_live(row)

        def write(starts: Sequence[Position], barrier: Ref | None = None) -> None:
            def gradient() -> None:
                loaded = [(blocks.load(source, start), start) for start in starts]
                ref_blocks = [blocks.load(other.at[token], start) for other in others for start in starts]
                if barrier is not None:  # no thread writes a column until the other thread that has it has read it
                    plgpu.barrier_arrive(barrier)
                    plgpu.barrier_wait(barrier)
                write_blocks(blocks, target, loaded, row_limit, action, row, softmax, ref_blocks)

            lax.cond(live, gradient, lambda: write_zeros(blocks, target, starts))

        return write

    def row_gradient_kernel(*refs: Ref) -> None:
        program = lax.axis_index("program")
        token, index = lax.div(program, jnp.int32(spans)), lax.rem(program, jnp.int32(spans))
        *inputs, out_ref, barrier = refs if overwrite else (*refs, None)
        write = writer(token, [out_ref, *inputs] if overwrite else inputs, out_ref)
        if whole:
            pl.when(index < whole)(lambda: write(starts_of(index)))
        if tail:
            pl.when(index == whole)(lambda: write(tail, barrier))

    def unless_unit_kernel(*refs: Ref) -> None:
        """One program for each row, as they usually all return at once."""

        @pl.when(refs[4][0] != 1.0)
        def _() -> None:
            write = writer(lax.axis_index("program"), refs[:4], refs[5])
            repeat(0, whole, lambda index, _: write(starts_of(index)), None)
            write(tail)

    limit = jnp.minimum(jnp.asarray(limit, jnp.int32), width)
    actions, inverse_temperature = row_inputs(batch._replace(mask=None), first_column, limit)
    ref_rows, pull = ([], ()) if pair is None else ([as_rows(pair[0], width)], pair[1])
    values = jnp.stack([x.reshape(-1) for x in (stats.top, stats.log2_total, *factors, inverse_temperature, *pull)])
    inputs, programs = (rows, actions, values, limit[None], *ref_rows), len(rows) * spans
    if overwrite:
        scratch = [plgpu.Barrier(num_arrivals=1)]
        (out,) = launch(row_gradient_kernel, programs, inputs[1:], [], interpreted, updated=rows, scratch=scratch)
    elif unit is None:
        output = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
        (out,) = launch(row_gradient_kernel, programs, inputs, [output], interpreted)
    else:
        gradient, upstream = as_rows(unit[0], width), unit[1][None]
        (out,) = launch(unless_unit_kernel, len(rows), (*inputs, upstream), [], interpreted, updated=gradient)
    return out[:, :width].reshape(logits.shape)
