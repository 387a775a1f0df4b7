"""The linear head's first matmul with the softmax in its epilogue, for Hopper. `semantics.fused` has the method."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from grpo_jax.semantics.fused import STAGES, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS, band_tiles
from grpo_jax.semantics.plan import Hold
from grpo_jax.semantics.records import Held, Inputs, RowStats, Softmax, present
from grpo_torch import arrays
from grpo_torch.kernels.triton import exponentials
from grpo_torch.kernels.triton.device import EXCLUDED, LOWEST, XP, fused, multiprocessors, sm
from grpo_torch.kernels.triton.launch import INTERPRETED, Launcher, Value, kernel
from grpo_torch.kernels.triton.tile_stats import merge_tiles

ROWS, COLUMNS, DEPTH = map(tl.constexpr, (TILE_ROWS, TILE_COLUMNS, TILE_DEPTH))
IN_INTERPRETER = tl.constexpr(INTERPRETED)
STORE_BYTES = 256  # of each row at a time, which is all the shared memory that the stages leave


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
def _rounded(x: Value) -> Value:
    if IN_INTERPRETER:  # whose own conversion truncates
        bits = x.to(tl.int32, bitcast=True)
        x = (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True)
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _store(out: Value, row: Value, column: Value, x: Value) -> None:
    if x.shape[1] == out.block_shape[1]:
        out.store([row, column], x)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, (ROWS, 2, x.shape[1] // 2)), (0, 2, 1)))
        _store(out, row, column, left)
        _store(out, row, column + x.shape[1] // 2, right)


@kernel()
def fused_matmul_kernel(
    states: TensorDescriptor,
    weight: TensorDescriptor,
    out: TensorDescriptor,
    bias: Value,
    actions: Value,
    guesses: Value,
    tiles: Value,
    tokens: tl.int32,
    band: tl.int32,
    inverse_temperature: Value,
    softcap: Value,
    P: tl.constexpr,
) -> None:
    """Each program stays on its multiprocessor, so that one tile's loads run under the last one's epilogue."""
    program, programs, row_tiles = tl.program_id(0), tl.num_programs(0), tl.cdiv(tokens, ROWS)
    # The interpreter cannot loop to a run-time bound, and has a program for each tile.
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
        if bias is not None:
            x += tl.load(bias + column + lane, column + lane < P.width, 0.0).to(tl.float32)[None, :]
        if P.rounded:
            x = _rounded(x)
        if P.hold == "logits":
            _store(out, row, column, x.to(out.dtype))
        picked = tl.zeros((ROWS,), tl.float32)
        # Few tiles hold an action or padding, and the others are spared the comparisons.
        if (tl.max(((action >= 0) & (action < COLUMNS)).to(tl.int32), 0) != 0) | (column + COLUMNS > P.vocab_size):
            is_action = lane[None, :] == action[:, None]
            picked = tl.sum(tl.where(is_action, x, 0.0), 1)
            x = tl.where(is_action | (lane[None, :] >= P.vocab_size - column), EXCLUDED, x)

        z = sm.capped(XP, x, softcap)
        top = tl.maximum(tl.max(z, 1), LOWEST)
        exponent = sm.exponents(XP, z, top[:, None], inverse_temperature)
        power = tl.exp2(exponent)
        fields = tiles + tile.to(tl.int64) * (3 + P.entropy) * tokens + token
        tl.store(fields, top, inside)
        tl.store(fields + tokens, tl.sum(power, 1), inside)
        tl.store(fields + 2 * tokens, picked, inside)
        if P.entropy:
            tl.store(fields + 3 * tokens, tl.sum(sm.entropy_terms(XP, exponent, power), 1), inside)
        if P.hold == "exponentials":
            power *= fused.tile_factor(XP, top, guess, inverse_temperature)[:, None]
            if softcap is not None:
                power *= sm.tanh_and_slope(XP, x * (1.0 / softcap))[1]
            _store(out, row, column, power.to(out.dtype))


@functools.cache
def _launcher(product: Product) -> Launcher:
    return fused_matmul_kernel.configured(threads=256, stages=STAGES, P=product)


def fused_matmul(
    head: Inputs[Tensor], actions: Tensor, mask: Tensor | None, softmax: Softmax, float32_logits: bool, hold: Hold
) -> tuple[RowStats[Tensor], Held[Tensor] | None]:
    states, weight = arrays.aligned(head.scores), present(head.weight)
    tokens, (width, hidden_size) = len(states), weight.shape
    product = Product(hidden_size, width, softmax.vocab_size, not float32_logits, softmax.entropy, hold)
    matrix = out = None
    if hold != "nothing":
        dtype = torch.float32 if hold == "logits" and float32_logits else torch.bfloat16
        matrix = arrays.empty_aligned(states, tokens, width, dtype)
        out = TensorDescriptor.from_tensor(matrix, [TILE_ROWS, STORE_BYTES // dtype.itemsize])
    guesses = exponentials.guess(head._replace(scores=states), actions, softmax) if hold == "exponentials" else None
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
        band_tiles(tokens, hidden_size),
        1 / softmax.temperature,
        softmax.softcap,
    )
    stats = merge_tiles(tiles, actions, mask, softmax)
    if matrix is None:
        return stats, None
    return stats, Held(
        matrix, None if guesses is None else exponentials.finish(matrix, tiles, actions, guesses, stats, softmax)
    )
