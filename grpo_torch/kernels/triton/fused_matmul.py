"""The linear head's first matmul with the softmax in its epilogue, for Hopper. `formulas.fused` has the method."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from grpo_jax.semantics.formulas.fused import STAGES, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS, band_tiles
from grpo_jax.semantics.records import Batch, Hold, Inputs, Softmax, present
from grpo_torch import arrays
from grpo_torch.kernels.triton import exponentials
from grpo_torch.kernels.triton.count import count_tokens
from grpo_torch.kernels.triton.device import (
    EXCLUDED,
    IN_INTERPRETER,
    LOWEST,
    XP,
    fused,
    load_each,
    multiprocessors,
    nearest_bfloat16,
    sm,
)
from grpo_torch.kernels.triton.launch import INTERPRETED, Launcher, Value, kernel
from grpo_torch.kernels.triton.tile_stats import combine_tiles

ROWS, COLUMNS, DEPTH = map(tl.constexpr, (TILE_ROWS, TILE_COLUMNS, TILE_DEPTH))
PART_COLUMNS = tl.constexpr(64)  # stored at a time, through the shared memory that the stages leave


@dataclasses.dataclass(frozen=True)
class Product:
    """What selects a compiled kernel."""

    hidden_size: int
    width: int
    vocab_size: int
    rounded: bool  # the logits are rounded to bfloat16
    entropy: bool
    hold: Hold

    @property
    def tiles(self) -> int:
        return -(-self.width // TILE_COLUMNS)


@triton.jit
def _operand(x: Value) -> Value:
    return x.to(tl.float32) if IN_INTERPRETER else x  # which cannot compute in bfloat16


@triton.jit
def _halves(x: Value) -> Value:
    """The left and right columns, which stay in their registers."""
    return tl.split(tl.permute(tl.reshape(x, (ROWS, 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _store(out: Value, row: Value, column: Value, x: Value) -> None:
    if x.shape[1] == out.block_shape[1]:
        out.store([row, column], x)
    else:
        left, right = _halves(x)
        _store(out, row, column, left)
        _store(out, row, column + x.shape[1] // 2, right)


@triton.jit
def _set_action_apart(x: Value, action: Value) -> Value:
    """A tile with each row's action excluded, and the actions' logits; 0 where the tile has none.

    Few parts hold an action, and only those pay for the comparisons. Even they must be quick, because programs that
    fall out of step no longer share their operands in L2.
    """
    marks = tl.reduce_or(tl.where((action >= 0) & (action < COLUMNS), 1 << action // PART_COLUMNS, 0), 0)
    lane, picked = tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS,), tl.float32)
    for part in tl.static_range(COLUMNS // PART_COLUMNS):
        if (marks & 1 << part) != 0:  # the compiler drops the other parts' columns, down to their sum of -0
            in_part, is_action = lane & -PART_COLUMNS == part * PART_COLUMNS, lane == action[:, None]
            picked += tl.sum(tl.where(in_part, tl.where(is_action, x, 0.0), -0.0), 1)
            x = tl.where(in_part, tl.where(is_action, EXCLUDED, x), x)
    return x, picked


@triton.jit
def _exponentiate(
    x: Value,
    top: Value,
    factor: Value,
    out: Value,
    row: Value,
    column: Value,
    inverse_temperature: Value,
    softcap: Value,
) -> Value:
    """Gives each row's total and weighted total. With a `factor`, stores E.

    It takes a part at a time, so that each part's store runs under the next one's arithmetic.
    """
    if x.shape[1] > PART_COLUMNS:
        left, right = _halves(x)
        of_left = _exponentiate(left, top, factor, out, row, column, inverse_temperature, softcap)
        of_right = _exponentiate(right, top, factor, out, row, column + x.shape[1] // 2, inverse_temperature, softcap)
        sums = of_left[0] + of_right[0], of_left[1] + of_right[1]
    else:
        exponent = sm.exponents(XP, sm.capped(XP, x, softcap), top[:, None], inverse_temperature[:, None])
        power = tl.exp2(exponent)
        sums = tl.sum(power, 1), tl.sum(sm.entropy_terms(XP, exponent, power), 1)
        if factor is not None:
            power *= factor[:, None]
            if softcap is not None:
                power *= sm.tanh_and_slope(XP, x * (1.0 / softcap))[1]
            out.store([row, column], power.to(tl.bfloat16))
    return sums


@kernel(writes=["out", "tiles"])
def fused_matmul_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: Value,
    actions: Value,
    guesses: Value,
    tiles: Value,
    tokens: tl.int32,
    active: Value,
    band: tl.int32,
    inverse_temperatures: Value,
    softcap: Value,
    P: tl.constexpr,
) -> None:
    """Each program stays on its multiprocessor, so that one tile's loads run under the last one's epilogue."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    row_tiles = tl.cdiv(tokens if active is None else tl.load(active), ROWS)
    # The interpreter cannot loop to a run-time bound, and has a program for each tile.
    if IN_INTERPRETER and program >= row_tiles * P.tiles:
        return
    for visit in tl.range(1 if IN_INTERPRETER else tl.cdiv(row_tiles * P.tiles - program, programs), flatten=True):
        index = program + visit * programs
        first, within = index // (band * P.tiles) * band, index % (band * P.tiles)
        height = tl.minimum(row_tiles - first, band)
        row, tile = (first + within % height) * ROWS, within // height
        column = tile * COLUMNS
        x = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, P.hidden_size, DEPTH):
            x = tl.dot(_operand(states.load([row, depth])), _operand(weight.load([column, depth])).T, x)

        token, lane = row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
        inside = token < tokens
        action = tl.load(actions + token, inside, -1).to(tl.int32) - column
        guess = tl.load(guesses + token, inside, 0.0) if P.hold == "exponentials" else None
        inverse_temperature = load_each(inverse_temperatures, token, inside)
        if bias is not None:
            x += tl.load(bias + column + lane, column + lane < P.width, 0.0).to(tl.float32)[None, :]
        # The addition moves the accumulators to other registers. Changed in a branch, they would serialise the matmul.
        x = nearest_bfloat16(x) if P.rounded else x + 0.0
        if P.hold == "logits":
            _store(out, row, column, x.to(out.dtype))
        x, picked = _set_action_apart(x, action)
        if column + COLUMNS > P.vocab_size:
            x = tl.where(lane[None, :] < P.vocab_size - column, x, EXCLUDED)

        top = tl.maximum(sm.capped(XP, tl.max(x, 1), softcap), LOWEST)
        factor = None if guess is None else fused.tile_factor(XP, top, guess, inverse_temperature)
        total, weighted = _exponentiate(x, top, factor, out, row, column, inverse_temperature, softcap)
        fields = tiles + tile.to(tl.int64) * (3 + P.entropy) * tokens + token
        tl.store(fields, top, inside)
        tl.store(fields + tokens, total, inside)
        tl.store(fields + 2 * tokens, picked, inside)
        if P.entropy:
            tl.store(fields + 3 * tokens, weighted, inside)


@functools.cache
def _launcher(product: Product) -> Launcher:
    return fused_matmul_kernel.configured(threads=256, stages=STAGES, P=product)


def multiply(
    head: Inputs[Tensor],
    batch: Batch[Tensor],
    guesses: Tensor | None,
    softmax: Softmax,
    float32_logits: bool,
    hold: Hold,
) -> tuple[Tensor, Tensor | None]:
    states, weight, actions = arrays.aligned(head.scores), present(head.weight), present(batch.actions)
    tokens, (width, hidden_size) = len(states), weight.shape
    product = Product(hidden_size, width, softmax.vocab_size, not float32_logits, softmax.entropy, hold)
    matrix = out = None
    if hold != "nothing":
        dtype = torch.float32 if hold == "logits" and float32_logits else torch.bfloat16
        matrix = arrays.empty_aligned(states, tokens, width, dtype)
        out = TensorDescriptor.from_tensor(matrix, [TILE_ROWS, PART_COLUMNS.value])
    tiles = states.new_empty((product.tiles, 3 + softmax.entropy, 1, tokens), dtype=torch.float32)
    programs = -(-tokens // TILE_ROWS) * product.tiles
    _launcher(product).launch(
        programs if INTERPRETED else min(programs, multiprocessors(states.device)),
        states,
        TensorDescriptor.from_tensor(states, [TILE_ROWS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(weight, [TILE_COLUMNS, TILE_DEPTH]),
        out,
        head.bias,
        actions,
        guesses,
        tiles,
        tokens,
        count_tokens(batch.mask) if hold == "nothing" and batch.mask is not None else None,
        band_tiles(tokens, hidden_size),
        batch.inverse_temperature,
        softmax.softcap,
    )
    return tiles, matrix


class TritonFusedMatmul:
    guess = staticmethod(exponentials.guess)
    multiply = staticmethod(multiply)
    combine = staticmethod(combine_tiles)
    finish = staticmethod(exponentials.finish)
