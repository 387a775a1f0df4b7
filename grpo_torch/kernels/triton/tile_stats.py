"""A sharded vocabulary: statistics for each tile of a shard, and their merge in tile order."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.records import RowStats, Softmax
from grpo_torch.kernels.triton.device import LOWEST, XP, aligned, load_active, row_alignment, sm, unit_stride
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel
from grpo_torch.kernels.triton.row_stats import empty_stats
from grpo_torch.kernels.triton.scan import geometry, load_picked, scan_row, store_stats

MERGE_BLOCK = 64


@kernel("logits")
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
    inverse_temperature: Value,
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
    top, total, picked, weighted = 0.0, 0.0, 0.0, 0.0
    if load_active(mask, token, token >= 0):
        source, limit = aligned(row + tile * G.width, ALIGNMENT), tl.minimum(G.vocab_size - start, G.width)
        picked = load_picked(source, column, limit, softcap)[0]
        top, total, weighted = scan_row(source, limit, inverse_temperature, softcap, entropy, G, "")
    fields = out + tile * (3 + entropy) * tokens + token
    tl.store(fields, top)
    tl.store(fields + tokens, total)
    tl.store(fields + 2 * tokens, picked)
    tl.store(fields + 3 * tokens, weighted, entropy != 0)


@kernel()
def merge_tiles_kernel(
    tiles: Value,
    tokens: tl.int64,
    actions: Value,
    mask: Value,
    stats: Value,
    inverse_temperature: Value,
    entropy: tl.int32,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    stride = (3 + entropy) * tokens
    total = tl.zeros((BLOCK,), tl.float32)
    top, weighted, picked = total + LOWEST, total, total
    for tile in tl.range(TILES, loop_unroll_factor=8):
        top = tl.maximum(top, tl.load(tiles + tile * stride + token, inside, 0.0))
    for tile in tl.range(TILES, loop_unroll_factor=8):
        fields = tiles + tile * stride + token
        tile_top, tile_total = tl.load(fields, inside, 0.0), tl.load(fields + tokens, inside, 0.0)
        tile_weighted = tl.load(fields + 3 * tokens, inside & (entropy != 0), 0.0)
        share = sm.rebased(XP, tile_top, tile_total, tile_weighted, top, inverse_temperature)
        total += share[0]
        weighted += share[1]
        picked += tl.load(fields + 2 * tokens, inside, 0.0)
    action = tl.load(actions + token, inside, 0)
    valid = (action >= 0) & (action < VOCAB)
    logp, row_entropy, log2_total = sm.token_stats(XP, picked, valid, top, total, weighted, inverse_temperature)
    active = load_active(mask, token, inside)
    row_entropy = tl.where(active & (entropy != 0), row_entropy, 0.0)
    store_stats(
        stats,
        token,
        (tl.where(active, logp, 0.0), row_entropy, top, tl.where(active, log2_total, 0.0)),
        inside,
    )


@functools.cache
def _tile_launcher(width: int, vocab_size: int, alignment: int) -> Launcher:
    shape = geometry(width, vocab_size)
    return tile_stats_kernel.configured(threads=shape.slots, G=shape, ALIGNMENT=alignment)


@functools.cache
def _merge_launcher(vocab_size: int, tiles: int) -> Launcher:
    return merge_tiles_kernel.configured(threads=MERGE_BLOCK, VOCAB=vocab_size, TILES=tiles, BLOCK=MERGE_BLOCK)


def tile_stats(
    logits: Tensor, actions: Tensor, mask: Tensor | None, softmax: Softmax, first_column: Tensor | int, tiles: int
) -> Tensor:
    logits, width = unit_stride(logits), logits.shape[2] // tiles
    out = actions.new_empty((tiles, 3 + softmax.entropy, *actions.shape), dtype=torch.float32)
    _tile_launcher(width, softmax.vocab_size, row_alignment(logits, width)).launch(
        actions.numel() * tiles,
        logits,
        logits,
        *logits.stride()[:2],
        actions.shape[1],
        softmax.offset,
        int(first_column),
        tiles,
        actions,
        mask,
        out,
        1 / softmax.temperature,
        softmax.softcap,
        int(softmax.entropy),
    )
    return out


def merge_tiles(tiles: Tensor, actions: Tensor, mask: Tensor | None, softmax: Softmax) -> RowStats[Tensor]:
    stats = empty_stats(actions)
    _merge_launcher(softmax.vocab_size, tiles.shape[0]).launch(
        -(-actions.numel() // MERGE_BLOCK),
        tiles,
        tiles,
        actions.numel(),
        actions,
        mask,
        stats,
        1 / softmax.temperature,
        int(softmax.entropy),
    )
    return stats
