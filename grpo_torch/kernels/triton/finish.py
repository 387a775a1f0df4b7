"""After the fused matmul: each row's statistics from those of its tiles, and what its exponentials still lack."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.carried import Exponentials
from grpo_jax.semantics.formulas.fused import TILE_COLUMNS
from grpo_jax.semantics.kernels.head import Merged, Unfinished
from grpo_jax.semantics.records import RowStats, Softmax
from grpo_torch.kernels.triton.device import aligned, load_each
from grpo_torch.kernels.triton.formulas import XP, fused
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel
from grpo_torch.kernels.triton.tile_stats import BLOCK, MERGE_THREADS, MERGE_TOKENS, Merging, merged_stats

COLUMNS, SPAN = tl.constexpr(TILE_COLUMNS), tl.constexpr(2048)


@triton.jit
def _rescale(
    stored: Value,
    tile_tops: Value,
    tile_stride: Value,
    guess: Value,
    base: Value,
    inverse_temperature: Value,
    WIDTH: tl.constexpr,
) -> None:
    for start in range(0, WIDTH, SPAN):
        at = start + tl.arange(0, SPAN)
        tile_top = tl.load(tile_tops + at // COLUMNS * tile_stride, at < WIDTH, 0.0)
        x = tl.load(stored + at, at < WIDTH, 0.0).to(tl.float32)
        tl.store(stored + at, fused.rescaled(XP, x, tile_top, guess, base, inverse_temperature), at < WIDTH)


@kernel(writes=["stats", "matrix", "factors"], strided=["index", "matrix"])
def finish_kernel(
    tiles: Value,
    rows: tl.int64,
    index: Value,
    tokens: tl.int64,
    given: Value,
    entropy: tl.int32,
    stats: Value,
    matrix: Value,
    own: Value,
    factors: Value,
    VOCAB: tl.constexpr,
    M: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN_VOCAB: tl.constexpr,
) -> None:
    """`given` has the actions, the inverse temperatures and the cap, and `own` the arrays of `Unfinished`, if any."""
    first, lane = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    row, inside = first + lane, first + lane < rows
    token, inverse_temperature = tl.load(index + row, inside, tokens), load_each(given[1], row, inside)
    values, picked = merged_stats(tiles, rows, row, given[0], inverse_temperature, given[2], entropy, VOCAB, M)
    for field in tl.static_range(4):
        tl.store(stats[field] + token, values[field], token < tokens)
    if own is not None:
        stride: tl.constexpr = (WIDTH + 7) // 8 * 8
        column, guess = tl.load(own[1] + row, inside, -1), tl.load(own[2] + row, inside, 0.0)
        base, norm, at_action = fused.finish_row(XP, picked, values, guess, inverse_temperature, given[2])
        stray = (inside & (base != guess)).to(tl.int32)
        if tl.max(stray, 0) != 0:
            for one in range(BLOCK):
                if tl.max(tl.where(lane == one, stray, 0), 0) != 0:
                    _rescale(
                        aligned(matrix + (first + one) * stride, 16),
                        own[0] + first + one,
                        (3 + entropy) * rows,
                        tl.sum(tl.where(lane == one, guess, 0.0), 0),
                        tl.sum(tl.where(lane == one, base, 0.0), 0),
                        tl.sum(tl.where(lane == one, inverse_temperature, 0.0), 0),
                        WIDTH,
                    )
            tl.debug_barrier()
        rounded = at_action.to(tl.bfloat16)
        tl.store(matrix + row * stride + column, rounded, (column >= 0) & (column < OWN_VOCAB))
        factor = fused.row_factor(XP, norm, at_action, rounded.to(tl.float32), inverse_temperature)
        tl.store(factors + row, factor, inside)


@functools.cache
def _launcher(vocab_size: int, tiles: int, width: int = 0, own_vocab_size: int = 0) -> Launcher:
    return finish_kernel.configured(
        MERGE_THREADS, VOCAB=vocab_size, M=Merging(tiles, vocab_size), WIDTH=width, OWN_VOCAB=own_vocab_size
    )


def finish(
    stats: RowStats[Tensor], merged: Merged[Tensor], softmax: Softmax, own: Unfinished[Tensor] | None
) -> tuple[RowStats[Tensor], Exponentials[Tensor] | None]:
    (chunk, tiles, batch), rows = merged, merged.tiles.shape[-1]
    given, programs = (batch.actions, batch.inverse_temperature, softmax.softcap), -(-rows // MERGE_TOKENS)
    common = programs, tiles, tiles, rows, chunk.indices, stats.logps.numel(), given, int(softmax.entropy), stats
    if own is None:
        _launcher(softmax.vocab_size, tiles.shape[0]).launch(*common, tiles, None, None)
        return stats, None
    factors = torch.empty_like(own.guesses)
    launcher = _launcher(softmax.vocab_size, tiles.shape[0], own.matrix.shape[1], own.vocab_size)
    launcher.launch(*common, own.matrix, (own.tiles, own.columns, own.guesses), factors)
    return stats, Exponentials(own.matrix, factors)
