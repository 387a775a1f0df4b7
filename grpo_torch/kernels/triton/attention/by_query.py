"""The forward pass and the queries' gradient. A program takes one tile of queries through its row's keys."""

import triton
import triton.language as tl

from grpo_jax.semantics.formulas.attention import Block
from grpo_jax.semantics.tree.schedule import PAGE
from grpo_torch.kernels.triton.attention import tiles
from grpo_torch.kernels.triton.attention.tiles import steps
from grpo_torch.kernels.triton.formulas import EXCLUDED, LOWEST, XP, att
from grpo_torch.kernels.triton.launch import Value, kernel

_FIELDS, _PAGE = tl.constexpr(len(Block._fields)), tl.constexpr(PAGE)


@triton.jit
def _locate(blocks: Value, S: tl.constexpr) -> Value:
    """This program's block, tile and key head. The heads go one by one, so that their keys stay in L2."""
    each, per_block = tl.num_programs(0) // S.key_heads, att.TILE * S.packing.group // S.packing.rows
    number = tl.program_id(0) % each
    row = blocks + number // per_block * _FIELDS
    block = Block(
        tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    )
    return block, number % per_block, tl.program_id(0) // each


@triton.jit
def _queries(block: Value, tile: Value, key_head: Value, S: tl.constexpr) -> Value:
    """For each row: whether it is a query, its position, head and token, and its place in `[N, heads]`."""
    offset, member = att.query_of(tile, tl.arange(0, S.packing.rows), S.packing)
    token, head = block.start + tl.minimum(offset, block.count - 1), (key_head * S.packing.group + member).to(tl.int64)
    place = token.to(tl.int64) * (S.key_heads * S.packing.group) + head
    return offset < block.count, block.position + offset, head, token, place


@triton.jit
def _masked(z: Value, step: Value, sight: Value, S: tl.constexpr) -> Value:
    position, first_plain, stop_plain, window = sight
    if (step < first_plain) | (step >= stop_plain):
        distance = (position - step * S.keys)[:, None] - tl.arange(0, S.keys)[None, :]
        z = tl.where(att.sees(distance, window if S.windowed else None), z, EXCLUDED)
    return z


@triton.jit
def _gathered(keys: Value, block: Value, step: Value, key_head: Value, S: tl.constexpr) -> Value:
    """Keys and values. Past the segment's end they repeat its last, so not even a NaN comes from another branch."""
    key, value, paths = keys
    tokens = tl.load(paths + block.path + tl.minimum(step * S.keys + tl.arange(0, S.keys), block.stop - 1))
    places = tokens.to(tl.int64) * S.key_heads + key_head
    return tiles.gather(key, places, S.width), tiles.gather(value, places, S.value_width)


@triton.jit
def _walk(
    STEP: tl.constexpr,
    state: Value,
    held: Value,
    at: Value,
    keys: Value,
    described: Value,
    window: Value,
    S: tl.constexpr,
) -> Value:
    """Updates `state` with each tile of keys, in the order of their positions."""
    block, tile, key_head, position = at
    dtype: tl.constexpr = keys[0].dtype.element_ty
    step, stop, first_plain, stop_plain = att.key_tiles(
        XP, block, tile, S.packing, S.keys, window if S.windowed else None
    )
    sight = position, first_plain, stop_plain, window
    if described[0] is None:
        for each in steps(step, stop):
            state = STEP(state, held, _gathered(keys, block, each, key_head, S), each, sight, dtype, S)
    else:
        while step < stop:
            # Most tiles are neighbours in the tree. The one after them spans a fork, or the segment's end.
            start = block.path + step * S.keys
            shift, run = tl.load(keys[2] + start) - step * S.keys, tl.load(described[2] + start // _PAGE)
            whole = tl.minimum(tl.minimum(step * S.keys + run, block.stop) // S.keys, stop)
            for each in steps(step, whole):
                k = tiles.fetch(described[0], each * S.keys + shift, key_head, S.width)
                v = tiles.fetch(described[1], each * S.keys + shift, key_head, S.value_width)
                state = STEP(state, held, (k, v), each, sight, dtype, S)
            if whole < stop:
                state = STEP(state, held, _gathered(keys, block, whole, key_head, S), whole, sight, dtype, S)
            step = whole + 1
    return state


@triton.jit
def _attend_step(
    state: Value, held: Value, keys: Value, step: Value, sight: Value, dtype: tl.constexpr, S: tl.constexpr
) -> Value:
    top, total, sums = state
    z, factor = att.scores_of(XP, tiles.dots(held[0], keys[0]), held[1], held[2] if S.capped else None)
    weights, shrink, top, total = att.softmax_step(XP, _masked(z, step, sight, S), factor, top, total)
    return top, total, tiles.add_weighted(tiles.times(sums, shrink[:, None]), tiles.rounded(weights, dtype), keys[1])


@kernel(writes=["output", "log2_totals"])
def attend_kernel(
    query: Value,
    key: Value,
    value: Value,
    sinks: Value,
    output: Value,
    log2_totals: Value,
    key_tiles: tl.tensor_descriptor,
    value_tiles: tl.tensor_descriptor,
    blocks: Value,
    paths: Value,
    runs: Value,
    scale: Value,
    softcap: Value,
    window: tl.int32,
    tokens: tl.int32,
    S: tl.constexpr,
) -> None:
    block, tile, key_head = _locate(blocks, S)
    if tile >= att.query_tiles(block.count, S.packing):
        return
    inside, position, head, token, place = _queries(block, tile, key_head, S)
    top, total = tl.full((S.packing.rows,), LOWEST, tl.float32), tl.zeros((S.packing.rows,), tl.float32)
    state = top, total, tiles.zeros(S.packing.rows, S.value_width)
    held, at = (tiles.gather(query, place, S.width), scale, softcap), (block, tile, key_head, position)
    keys, described = (key, value, paths), (key_tiles, value_tiles, runs)
    top, total, sums = _walk(_attend_step, state, held, at, keys, described, window, S)
    share, log2_total = att.softmax_end(XP, top, total, None if sinks is None else tl.load(sinks + head).to(tl.float32))
    tiles.store(output, place, inside, tiles.times(sums, share[:, None]), S.value_width)
    tl.store(log2_totals + head * tokens + token, log2_total, inside)


@triton.jit
def _gradient_step(
    sums: Value, held: Value, keys: Value, step: Value, sight: Value, dtype: tl.constexpr, S: tl.constexpr
) -> Value:
    q, pull, log2_total, mean, scale, softcap = held
    z, factor = att.scores_of(XP, tiles.dots(q, keys[0]), scale, softcap if S.capped else None)
    by_weight = tiles.dots(pull, keys[1])
    weights = att.weights_of(XP, _masked(z, step, sight, S), factor, log2_total[:, None])
    slopes = att.dot_slopes(z, weights, by_weight, mean[:, None], softcap if S.capped else None)
    return tiles.add_weighted(sums, tiles.rounded(slopes, dtype), keys[0])


@kernel(writes=["by_query", "per_query"])
def query_gradient_kernel(
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    upstream: Value,
    log2_totals: Value,
    by_query: Value,
    per_query: Value,
    key_tiles: tl.tensor_descriptor,
    value_tiles: tl.tensor_descriptor,
    blocks: Value,
    paths: Value,
    runs: Value,
    scale: Value,
    softcap: Value,
    window: tl.int32,
    tokens: tl.int32,
    S: tl.constexpr,
) -> None:
    """It also fills `per_query` for the keys' gradient."""
    block, tile, key_head = _locate(blocks, S)
    if tile >= att.query_tiles(block.count, S.packing):
        return
    inside, position, head, token, place = _queries(block, tile, key_head, S)
    q, pull = tiles.gather(query, place, S.width), tiles.gather(upstream, place, S.value_width)
    result, log2_total = tiles.gather(output, place, S.value_width), tl.load(log2_totals + head * tokens + token)
    mean, padded = tl.zeros((S.packing.rows,), tl.float32), tl.cdiv(tokens, att.TILE) * att.TILE
    for strip in tl.static_range(len(pull)):
        mean += tl.sum(pull[strip].to(tl.float32) * result[strip].to(tl.float32), 1)
    tl.store(per_query + 2 * head * padded + token, log2_total, inside)
    tl.store(per_query + (2 * head + 1) * padded + token, mean, inside)
    held, at = (q, pull, log2_total, mean, scale, softcap), (block, tile, key_head, position)
    keys, described = (key, value, paths), (key_tiles, value_tiles, runs)
    sums = _walk(_gradient_step, tiles.zeros(S.packing.rows, S.width), held, at, keys, described, window, S)
    tiles.store(by_query, place, inside, tiles.times(sums, scale), S.width)
