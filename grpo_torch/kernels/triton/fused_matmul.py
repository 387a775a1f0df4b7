"""The linear head's first matmul with the softmax in its epilogue, for Hopper. `formulas.fused` has the method."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from grpo_jax.semantics.formulas.fused import STAGES, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS, band_tiles
from grpo_jax.semantics.kernels.head import Gathered, Hold, Linear
from grpo_jax.semantics.records import Backward, Softmax
from grpo_torch import arrays
from grpo_torch.kernels.triton.arguments import multiprocessors
from grpo_torch.kernels.triton.device import dot_operand, load_each, load_row_factors, nearest_bfloat16
from grpo_torch.kernels.triton.finish import finish
from grpo_torch.kernels.triton.formulas import EXCLUDED, IN_INTERPRETER, LOWEST, XP, fused, sm
from grpo_torch.kernels.triton.launch import INTERPRETED, Argument, Kernel, Launcher, Value, kernel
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
    hold: Hold = "nothing"

    @property
    def tiles(self) -> int:
        return -(-self.width // TILE_COLUMNS)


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


@triton.jit
def _visits(row_tiles: Value, P: tl.constexpr) -> Value:
    """Each program stays on its multiprocessor, so that one tile's loads run under the last one's epilogue."""
    return tl.cdiv(row_tiles * P.tiles - tl.program_id(0), tl.num_programs(0))


@triton.jit
def _logits(
    states: Value, weight: Value, bias: Value, visit: Value, row_tiles: Value, band: Value, P: tl.constexpr
) -> Value:
    """A visit's first row, its tile of the columns, and the logits there."""
    index = tl.program_id(0) + visit * tl.num_programs(0)
    first, within = index // (band * P.tiles) * band, index % (band * P.tiles)
    height = tl.minimum(row_tiles - first, band)
    row, tile = (first + within % height) * ROWS, within // height
    x = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, P.hidden_size, DEPTH):
        x = tl.dot(dot_operand(states.load([row, depth])), dot_operand(weight.load([tile * COLUMNS, depth])).T, x)
    if bias is not None:
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        x += tl.load(bias + column, column < P.width, 0.0).to(tl.float32)[None, :]
    # The addition moves the accumulators to other registers. Changed in a branch, they would serialise the matmul.
    return row, tile, nearest_bfloat16(x) if P.rounded else x + 0.0


@kernel(writes=["out", "tiles"])
def fused_matmul_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: Value,
    actions: Value,
    inverse_temperatures: Value,
    softcap: Value,
    tokens: tl.int32,
    band: tl.int32,
    filled: Value,
    guesses: Value,
    tiles: Value,
    P: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(tokens if filled is None else tl.minimum(tl.maximum(tl.load(filled), 0), tokens), ROWS)
    # The interpreter cannot loop to a run-time bound, and has a program for each tile.
    if IN_INTERPRETER and tl.program_id(0) >= row_tiles * P.tiles:
        return
    for visit in tl.range(1 if IN_INTERPRETER else _visits(row_tiles, P), flatten=True):
        row, tile, x = _logits(states, weight, bias, visit, row_tiles, band, P)
        token, column, lane = row + tl.arange(0, ROWS), tile * COLUMNS, tl.arange(0, COLUMNS)
        inside = token < tokens
        action = tl.load(actions + token, inside, -1).to(tl.int32) - column
        guess = tl.load(guesses + token, inside, 0.0) if P.hold == "exponentials" else None
        inverse_temperature = load_each(inverse_temperatures, token, inside)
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


@triton.jit
def _store_gradient(
    x: Value, by_row: Value, out: Value, row: Value, column: Value, softcap: Value, P: tl.constexpr
) -> None:
    """`by_row` is (action, top, log2_total, `row_factors`, inverse temperature). Like E, it goes a part at a time."""
    if x.shape[1] > PART_COLUMNS:
        left, right = _halves(x)
        _store_gradient(left, by_row, out, row, column, softcap, P)
        _store_gradient(right, by_row, out, row, column + x.shape[1] // 2, softcap, P)
    else:
        action, top, log2_total, factors, inverse_temperature = by_row
        lane = tl.arange(0, PART_COLUMNS)[None, :]
        if P.vocab_size < P.width:
            x = tl.where(lane < P.vocab_size - column, x, EXCLUDED)
        own = factors[0], factors[1], factors[2] if P.entropy else None
        gradient = sm.logit_gradient(XP, x, lane == action - column, top, log2_total, own, inverse_temperature, softcap)
        out.store([row, column], gradient.to(tl.bfloat16))


@kernel(writes=["out"])
def fused_gradient_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: Value,
    actions: Value,
    inverse_temperatures: Value,
    softcap: Value,
    tokens: tl.int32,
    band: tl.int32,
    first_column: tl.int32,
    stats: Value,
    slopes: Value,
    P: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(tokens, ROWS)
    for visit in tl.range(1 if IN_INTERPRETER else _visits(row_tiles, P), flatten=True):
        row, tile, x = _logits(states, weight, bias, visit, row_tiles, band, P)
        token = row + tl.arange(0, ROWS)[:, None]
        inside = token < tokens
        action = tl.load(actions + token, inside, -1).to(tl.int32) - first_column
        inverse_temperature = load_each(inverse_temperatures, token, inside)
        top = tl.load(stats.top + token, inside, 0.0)
        factors = load_row_factors(stats, slopes, token, inside, inverse_temperature)
        log2_total = fused.silenced(XP, tl.load(stats.log2_total + token, inside, 0.0), factors)
        by_row = action, top, log2_total, factors, inverse_temperature
        _store_gradient(x, by_row, out, row, tile * COLUMNS, softcap, P)


@functools.cache
def _launcher(which: Kernel, product: Product) -> Launcher:
    return which.configured(threads=256, stages=STAGES, P=product)


def _launch(
    which: Kernel,
    product: Product,
    head: Linear[Tensor],
    out: Tensor | None,
    given: tuple[Argument, ...],
    *own: Argument,
) -> None:
    """`given` has the actions, the inverse temperatures and the cap. The kernels differ in their `own` arguments."""
    states, (tokens, hidden_size) = head.hidden, head.hidden.shape
    if not tokens:  # a descriptor cannot be empty
        return
    programs = -(-tokens // TILE_ROWS) * product.tiles
    programs = programs if INTERPRETED else min(programs, multiprocessors(states.device))
    operands = (
        TensorDescriptor.from_tensor(states, [TILE_ROWS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(head.weight, [TILE_COLUMNS, TILE_DEPTH]),
        None if out is None else TensorDescriptor.from_tensor(out, [TILE_ROWS, PART_COLUMNS.value]),
    )
    sizes = tokens, band_tiles(tokens, hidden_size)
    _launcher(which, product).launch(programs, states, *operands, head.bias, *given, *sizes, *own)


def multiply(
    head: Linear[Tensor], rows: Gathered[Tensor], filled: Tensor | int, softmax: Softmax, rounded: bool, hold: Hold
) -> tuple[Tensor, Tensor | None]:
    states, (width, hidden_size) = rows.states, head.weight.shape
    product, tokens = Product(hidden_size, width, softmax.vocab_size, rounded, softmax.entropy, hold), states.shape[0]
    dtype = torch.float32 if hold == "logits" and not rounded else torch.bfloat16
    matrix = None if hold == "nothing" else arrays.empty_aligned(states, tokens, width, dtype)
    tiles = states.new_empty((product.tiles, 3 + softmax.entropy, 1, tokens), dtype=torch.float32)
    count = filled if matrix is None and isinstance(filled, Tensor) else None
    given = rows.actions, rows.inverse_temperature, softmax.softcap
    _launch(fused_matmul_kernel, product, Linear(states, *head[1:]), matrix, given, count, rows.guesses, tiles)
    return tiles, matrix


def gradient(
    head: Linear[Tensor], done: Backward[Tensor], softmax: Softmax, first_column: int, rounded: bool
) -> Tensor:
    (width, hidden_size), (batch, stats, slopes) = head.weight.shape, done
    limit = max(min(softmax.vocab_size - first_column, width), 0)
    product = Product(hidden_size, width, limit, rounded, slopes.entropy is not None)
    out = arrays.empty_aligned(head.hidden, head.hidden.shape[0], width, torch.bfloat16)
    given = batch.actions, batch.inverse_temperature, softmax.softcap
    _launch(fused_gradient_kernel, product, head, out, given, first_column, stats, slopes)
    return out


class TritonFusedMatmul:
    multiply = staticmethod(multiply)
    combine = staticmethod(combine_tiles)
    finish = staticmethod(finish)
    gradient = staticmethod(gradient)
