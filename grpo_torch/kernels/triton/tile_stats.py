"""A sharded vocabulary: statistics for each tile of a shard, and their merge."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.formulas.fused import TILE_COLUMNS
from grpo_jax.semantics.kernels.head import Gathered
from grpo_jax.semantics.records import Batch, RowStats, Softmax, present
from grpo_torch.kernels.triton.arguments import row_alignment, softmax_arguments, strided, unit_stride
from grpo_torch.kernels.triton.device import aligned, load_active, load_each
from grpo_torch.kernels.triton.formulas import EXCLUDED, LOWEST, XP, sm
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel
from grpo_torch.kernels.triton.row_stats import empty_stats
from grpo_torch.kernels.triton.scan import fixed_point, geometry, load_picked, scan_row

MERGE_TOKENS, MERGE_THREADS = 16, 256
BLOCK = tl.constexpr(MERGE_TOKENS)


@dataclasses.dataclass(frozen=True)
class Merging:
    """So many tiles, of so many columns in all."""

    tiles: int
    columns: int

    @property
    def depth(self) -> int:
        return min(1 << (self.tiles - 1).bit_length(), 128)

    @property
    def scale(self) -> float:
        return fixed_point(self.columns)


@kernel(writes=["out"], strided=["logits"])
def tile_stats_kernel(
    logits: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    first_column: tl.int32,
    tiles: tl.int32,
    actions: Value,
    mask: Value,
    out: Value,
    inverse_temperatures: Value,
    softcap: Value,
    entropy: tl.int32,
    G: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    token, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    tokens = (tl.num_programs(0) // tiles).to(tl.int64)
    row = logits + (token // length).to(tl.int64) * stride_b + (token % length + offset).to(tl.int64) * stride_t
    start = first_column + tile * G.width
    column = tl.load(actions + token) - start
    inverse_temperature = load_each(inverse_temperatures, token, token >= 0)
    top, total, picked, weighted = 0.0, 0.0, 0.0, 0.0
    if load_active(mask, token, token >= 0):
        source, limit = aligned(row + tile * G.width, ALIGNMENT), tl.minimum(G.vocab_size - start, G.width)
        picked = load_picked(source, column, limit)[0]
        top, total, weighted = scan_row(source, column, limit, inverse_temperature, softcap, entropy, G, "")
    fields = out + tile * (3 + entropy) * tokens + token
    tl.store(fields, top)
    tl.store(fields + tokens, total)
    tl.store(fields + 2 * tokens, picked)
    tl.store(fields + 3 * tokens, weighted, entropy != 0)


@triton.jit
def _merged(
    tiles: Value, tokens: Value, token: Value, inverse_temperature: Value, entropy: Value, M: tl.constexpr
) -> Value:
    """The fields of one tile. The sums are of integers, as in `scan`, so that their order changes no bit."""
    DEPTH: tl.constexpr = M.depth
    tile, inside, stride = tl.arange(0, DEPTH)[:, None], token < tokens, (3 + entropy) * tokens
    first = tiles + tile * stride + token[None, :]
    tops, picked = tl.full((DEPTH, BLOCK), LOWEST, tl.float32), tl.zeros((DEPTH, BLOCK), tl.float32)
    for start in tl.range(0, M.tiles, DEPTH, loop_unroll_factor=4):
        fields, there = first + start * stride, inside[None, :] & (tile < M.tiles - start)
        tile_total = tl.load(fields + tokens, there, 0.0)
        # Neither tl.max nor an integer carries a NaN, so it crosses the tiles as an infinite top.
        tops = tl.maximum(tops, tl.where(tile_total == tile_total, tl.load(fields, there, LOWEST), -EXCLUDED))
        picked += tl.load(fields + 2 * tokens, there, 0.0)
    top = tl.max(tops, 0)
    totals, weighteds = tl.zeros((DEPTH, BLOCK), tl.int64), tl.zeros((DEPTH, BLOCK), tl.int64)
    for start in tl.range(0, M.tiles, DEPTH, loop_unroll_factor=4):
        fields, there = first + start * stride, inside[None, :] & (tile < M.tiles - start)
        tile_top, tile_total = tl.load(fields, there, LOWEST), tl.load(fields + tokens, there, 0.0)
        tile_weighted = tl.load(fields + 3 * tokens, there & (tile < M.tiles * entropy), 0.0)
        share = sm.rebased(XP, tile_top, tile_total, tile_weighted, top[None, :], inverse_temperature[None, :])
        totals += (share[0] * M.scale).to(tl.int64)
        weighteds += (share[1] * M.scale).to(tl.int64)
    total = tl.where(top == -EXCLUDED, float("nan"), tl.sum(totals, 0).to(tl.float32) * (1.0 / M.scale))
    return top, total, tl.sum(picked, 0), tl.sum(weighteds, 0).to(tl.float32) * (1.0 / M.scale)


@kernel(writes=["out"])
def combine_tiles_kernel(
    tiles: Value,
    tokens: tl.int64,
    runs: tl.int32,
    out: Value,
    inverse_temperatures: Value,
    entropy: tl.int32,
    M: tl.constexpr,
) -> None:
    token = tl.program_id(0) // runs * BLOCK + tl.arange(0, BLOCK)
    start = tl.program_id(0) % runs * (3 + entropy) * tokens
    inverse_temperature = load_each(inverse_temperatures, token, token < tokens)
    fields = _merged(tiles + start * M.tiles, tokens, token, inverse_temperature, entropy, M)
    for field in tl.static_range(4):
        tl.store(out + start + field * tokens + token, fields[field], token < tl.where(field < 3 + entropy, tokens, 0))


@triton.jit
def merged_stats(
    tiles: Value,
    tokens: Value,
    token: Value,
    actions: Value,
    inverse_temperature: Value,
    softcap: Value,
    entropy: Value,
    VOCAB: tl.constexpr,
    M: tl.constexpr,
) -> Value:
    """The fields of `RowStats`, and the actions' logits."""
    top, total, picked, weighted = _merged(tiles, tokens, token, inverse_temperature, entropy, M)
    action = tl.load(actions + token, token < tokens, 0)
    valid = (action >= 0) & (action < VOCAB)
    values = sm.token_stats(XP, picked, valid, (top, total, weighted), inverse_temperature, softcap)
    return (values[0], tl.where(token < tokens * entropy, values[1], 0.0), values[2], values[3]), picked


@kernel(writes=["stats"])
def merge_tiles_kernel(
    tiles: Value,
    tokens: tl.int64,
    actions: Value,
    mask: Value,
    stats: Value,
    inverse_temperatures: Value,
    softcap: Value,
    entropy: tl.int32,
    VOCAB: tl.constexpr,
    M: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    inverse_temperature, active = load_each(inverse_temperatures, token, inside), load_active(mask, token, inside)
    values, _ = merged_stats(tiles, tokens, token, actions, inverse_temperature, softcap, entropy, VOCAB, M)
    for field in tl.static_range(4):
        tl.store(stats[field] + token, tl.where(active, values[field], 0.0), inside)


@functools.cache
def _tile_launcher(width: int, vocab_size: int, alignment: int) -> Launcher:
    shape = geometry(width, vocab_size)
    return tile_stats_kernel.configured(threads=shape.slots, G=shape, ALIGNMENT=alignment)


@functools.cache
def _merge_launcher(vocab_size: int, tiles: int) -> Launcher:
    return merge_tiles_kernel.configured(MERGE_THREADS, VOCAB=vocab_size, M=Merging(tiles, vocab_size))


@functools.cache
def _combine_launcher(tiles: int) -> Launcher:
    return combine_tiles_kernel.configured(MERGE_THREADS, M=Merging(tiles, tiles * TILE_COLUMNS))


def tile_stats(
    logits: Tensor, batch: Batch[Tensor], softmax: Softmax, first_column: Tensor | int, tiles: int
) -> Tensor:
    logits, actions, width = unit_stride(logits), present(batch.actions), logits.shape[2] // tiles
    out = actions.new_empty((tiles, 3 + softmax.entropy, *actions.shape), dtype=torch.float32)
    rows = *strided(logits), actions.shape[1], softmax.offset, int(first_column), tiles
    _tile_launcher(width, softmax.vocab_size, row_alignment(logits, width)).launch(
        actions.numel() * tiles, logits, *rows, actions, batch.mask, out, *softmax_arguments(batch, softmax)
    )
    return out


def combine_tiles(tiles: Tensor, rows: Gathered[Tensor], softmax: Softmax, runs: int) -> Tensor:
    if not runs:
        return tiles
    out, tokens = tiles.new_empty((runs, *tiles.shape[1:])), tiles.shape[-1]
    programs, launcher = -(-tokens // MERGE_TOKENS) * runs, _combine_launcher(len(tiles) // runs)
    launcher.launch(programs, tiles, tiles, tokens, runs, out, rows.inverse_temperature, int(softmax.entropy))
    return out


def merge_tiles(tiles: Tensor, batch: Batch[Tensor], softmax: Softmax) -> RowStats[Tensor]:
    actions = present(batch.actions)
    stats, tokens = empty_stats(actions), actions.numel()
    _merge_launcher(softmax.vocab_size, tiles.shape[0]).launch(
        -(-tokens // MERGE_TOKENS), tiles, tiles, tokens, actions, batch.mask, stats, *softmax_arguments(batch, softmax)
    )
    return stats
