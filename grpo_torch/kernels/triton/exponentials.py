"""The work on each row before and after the fused matmul stores its exponentials: one program for each row."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.formulas.fused import TILE_COLUMNS
from grpo_jax.semantics.records import Batch, Held, Inputs, RowStats, Softmax, present
from grpo_torch import arrays
from grpo_torch.kernels.triton.device import EXCLUDED, XP, aligned, fused, load_each
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

COLUMNS, BLOCK = tl.constexpr(TILE_COLUMNS), tl.constexpr(1024)
THREADS = 128


@kernel(writes=["guesses"], strided=["states", "weight"])
def guess_kernel(
    states: Value,
    states_stride: tl.int64,
    weight: Value,
    weight_stride: tl.int64,
    bias: Value,
    actions: Value,
    guesses: Value,
    softcap: Value,
    HIDDEN: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    action = tl.load(actions + token)
    if (action < 0) | (action >= VOCAB):
        tl.store(guesses + token, EXCLUDED)
        return
    state, row = aligned(states + token * states_stride, 16), aligned(weight + action * weight_stride, 16)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        at = start + tl.arange(0, BLOCK)
        products += tl.load(state + at, at < HIDDEN, 0.0).to(tl.float32) * tl.load(row + at, at < HIDDEN, 0.0).to(
            tl.float32
        )
    logit = tl.sum(products, 0)
    if bias is not None:
        logit += tl.load(bias + action).to(tl.float32)
    tl.store(guesses + token, fused.guess_from(XP, logit, softcap))


@kernel(writes=["matrix", "norms"], strided=["matrix"])
def finish_kernel(
    matrix: Value,
    stride: tl.int64,
    tiles: Value,
    tile_stride: tl.int64,
    actions: Value,
    guesses: Value,
    stats: Value,
    picks: Value,
    norms: Value,
    inverse_temperatures: Value,
    softcap: Value,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row, action, guess = aligned(matrix + token * stride, 16), tl.load(actions + token), tl.load(guesses + token)
    valid, inverse_temperature = (action >= 0) & (action < VOCAB), load_each(inverse_temperatures, token, token >= 0)
    picked = None if picks is None else tl.load(picks + token)
    own = tl.load(stats.logps + token), 0.0, tl.load(stats.top + token), tl.load(stats.log2_total + token)
    base, norm, at_action = fused.finish_row(XP, picked, own, guess, inverse_temperature, softcap)
    if base != guess:
        for start in range(0, WIDTH, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tile_top = tl.load(tiles + at // COLUMNS * tile_stride + token, at < WIDTH, 0.0)
            stored = tl.load(row + at, at < WIDTH, 0.0).to(tl.float32)
            tl.store(row + at, fused.rescaled(XP, stored, tile_top, guess, base, inverse_temperature), at < WIDTH)
        tl.debug_barrier()
    rounded = at_action.to(tl.bfloat16)
    tl.store(row + action, rounded, valid)
    tl.store(norms + token, fused.exact_at_action(XP, norm, at_action, rounded.to(tl.float32)))


@functools.cache
def _guess_launcher(hidden_size: int, vocab_size: int) -> Launcher:
    return guess_kernel.configured(THREADS, HIDDEN=hidden_size, VOCAB=vocab_size)


@functools.cache
def _finish_launcher(width: int, vocab_size: int) -> Launcher:
    return finish_kernel.configured(THREADS, WIDTH=width, VOCAB=vocab_size)


def guess(head: Inputs[Tensor], actions: Tensor, softmax: Softmax) -> Tensor:
    states, weight = arrays.aligned(head.scores), present(head.weight)
    guesses = states.new_empty(len(states), dtype=torch.float32)
    _guess_launcher(weight.shape[1], softmax.vocab_size).launch(
        len(states),
        states,
        states,
        states.stride(0),
        weight,
        weight.stride(0),
        head.bias,
        actions,
        guesses,
        softmax.softcap,
    )
    return guesses


def finish(
    matrix: Tensor,
    tiles: Tensor,
    batch: Batch[Tensor],
    guesses: Tensor,
    stats: RowStats[Tensor],
    picked: Tensor | None,
    softmax: Softmax,
) -> Held[Tensor]:
    norms = torch.empty_like(guesses)
    _finish_launcher(matrix.shape[1], softmax.vocab_size).launch(
        len(matrix),
        matrix,
        matrix,
        matrix.stride(0),
        tiles,
        tiles.stride(0),
        batch.actions,
        guesses,
        stats,
        picked,
        norms,
        batch.inverse_temperature,
        softmax.softcap,
    )
    return Held(matrix, norms)
