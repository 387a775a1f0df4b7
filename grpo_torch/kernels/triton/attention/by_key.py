"""The gradient of keys and values. A program takes a tile of them through one part of their queries."""

import triton
import triton.language as tl

from grpo_jax.semantics.formulas.attention import Branch, Part
from grpo_torch.kernels.triton.attention import tiles
from grpo_torch.kernels.triton.attention.tiles import steps
from grpo_torch.kernels.triton.formulas import EXCLUDED, XP, att
from grpo_torch.kernels.triton.launch import Value, kernel

_PART_FIELDS, _BRANCH_FIELDS = tl.constexpr(len(Part._fields)), tl.constexpr(len(Branch._fields))
ADDED_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _part(parts: Value, number: Value) -> Value:
    row = parts + number * _PART_FIELDS
    return Part(
        *(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)),
        *(tl.load(row + 5), tl.load(row + 6), tl.load(row + 7), tl.load(row + 8)),
    )


@triton.jit
def _queries(given: Value, start: Value, head: Value, tokens: Value, S: tl.constexpr) -> Value:
    """A tile of them, their output's gradient, and their two rows of `per_query`."""
    if given[3] is not None:
        q, pull = tiles.fetch(given[3], start, head, S.width), tiles.fetch(given[4], start, head, S.value_width)
        log2_total, mean = given[5].load([2 * head, start]), given[5].load([2 * head + 1, start])
    else:
        token, padded = start + tl.arange(0, S.packing.rows), tl.cdiv(tokens, att.TILE) * att.TILE
        places = tl.minimum(token, tokens - 1).to(tl.int64) * (S.key_heads * S.packing.group) + head
        q, pull = tiles.gather(given[0], places, S.width), tiles.gather(given[1], places, S.value_width)
        at = given[2] + head.to(tl.int64) * 2 * padded + token
        log2_total, mean = tl.load(at)[None, :], tl.load(at + padded)[None, :]
    return q, pull, log2_total, mean


@triton.jit
def _add_queries(
    sums: Value, first: Value, stop: Value, held: Value, given: Value, options: Value, S: tl.constexpr
) -> Value:
    """Of the tiles from `first` to `stop`, with each head that shares these keys."""
    by_key, by_value = sums
    k, v, own, end, key_head, plain_from, plain_to = held
    positions, scale, softcap, window, tokens = options
    dtype: tl.constexpr = given[0].dtype.element_ty
    for step in steps(first * S.packing.group, stop * S.packing.group):
        start, head = step // S.packing.group * S.packing.rows, key_head * S.packing.group + step % S.packing.group
        q, pull, log2_total, mean = _queries(given, start, head, tokens, S)
        z, factor = att.scores_of(XP, tiles.dots(k, q), scale, softcap if S.capped else None)
        visible = z
        if S.windowed or (start < plain_from) | (start + S.packing.rows > plain_to):
            token = start + tl.arange(0, S.packing.rows)
            seen = (own[:, None] <= token[None, :]) & (token[None, :] < end[:, None])
            if S.windowed:
                seen &= tl.load(positions + token)[None, :] < (tl.load(positions + own) + window)[:, None]
            visible = tl.where(seen, z, EXCLUDED)
        weights = att.weights_of(XP, visible, factor, log2_total)
        if len(by_value) > 0:
            by_value = tiles.add_weighted(by_value, tiles.rounded(weights, dtype), pull)
        if len(by_key) > 0:
            slopes = att.dot_slopes(z, weights, tiles.dots(v, pull), mean, softcap if S.capped else None)
            by_key = tiles.add_weighted(by_key, tiles.rounded(slopes, dtype), q)
    return by_key, by_value


@triton.jit
def _store(out: Value, partial: Value, sums: Value, places: Value, W: tl.constexpr) -> None:
    is_whole, place, inside, slot = places
    if is_whole:
        tiles.store(out, place, inside, sums, W)
    else:
        tiles.store(partial, slot, inside, sums, W)


@kernel(writes=["by_key", "by_value", "key_parts", "value_parts"])
def key_gradient_kernel(
    query: Value,
    key: Value,
    value: Value,
    upstream: Value,
    per_query: Value,
    by_key: Value,
    by_value: Value,
    key_parts: Value,
    value_parts: Value,
    query_tiles: tl.tensor_descriptor,
    upstream_tiles: tl.tensor_descriptor,
    per_query_tiles: tl.tensor_descriptor,
    parts: Value,
    branches: Value,
    positions: Value,
    ends: Value,
    scale: Value,
    softcap: Value,
    window: tl.int32,
    tokens: tl.int32,
    S: tl.constexpr,
    MERGED: tl.constexpr,
) -> None:
    """Either of `by_key` and `by_value` may be None. A tile of several parts goes to its slot among their sums."""
    key_head, piece = tl.program_id(0) % S.key_heads, tl.program_id(0) // S.key_heads
    number, first_row = piece // (att.TILE // S.keys), piece % (att.TILE // S.keys) * S.keys
    part = _part(parts, number)
    if not att.leads(part, MERGED):
        return
    row = first_row + tl.arange(0, S.keys)
    own = part.key + row
    place, end = tl.minimum(own, tokens - 1).to(tl.int64) * S.key_heads + key_head, tl.load(ends + own)
    k, v = tiles.gather(key, place, S.width), tiles.gather(value, place, S.value_width)
    first, stop = att.queries_of(XP, part, MERGED)
    first, stop = tl.maximum(first, part.key + first_row) // S.packing.rows, tl.minimum(stop, tl.max(end))
    sums = (
        () if by_key is None else tiles.zeros(S.keys, S.width),
        () if by_value is None else tiles.zeros(S.keys, S.value_width),
    )
    held = k, v, own, end, key_head, part.key + first_row + S.keys, tl.min(end)
    given = query, upstream, per_query, query_tiles, upstream_tiles, per_query_tiles
    options = positions, scale, softcap, window, tokens
    if S.windowed:
        # Not a `for`: Triton 3.6 would drop `first` from what it carries, as only an inner loop's bounds use it.
        index = part.first_branch
        while index < part.stop_branch:
            at = branches + index * _BRANCH_FIELDS
            branch = Branch(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))
            begin, first = att.queries_in_window(XP, part, branch, first, stop, window, S.packing.rows)
            sums = _add_queries(sums, begin, first, held, given, options, S)
            index += 1
    else:
        sums = _add_queries(sums, first, tl.cdiv(stop, S.packing.rows), held, given, options, S)
    places = part.parts <= MERGED, place, own < tokens, (number // MERGED * att.TILE + row) * S.key_heads + key_head
    if by_key is not None:
        _store(by_key, key_parts, tiles.times(sums[0], scale), places, S.width)
    if by_value is not None:
        _store(by_value, value_parts, sums[1], places, S.value_width)


@triton.jit
def _add_parts(
    out: Value, partial: Value, part: Value, slot: Value, count: Value, at: Value, ROW: tl.constexpr
) -> None:
    inside, total = at < att.TILE * ROW, tl.zeros(at.shape, tl.float32)
    for index in steps(slot, slot + count):
        total += tl.load(partial + index * (att.TILE * ROW) + at, inside, 0.0)
    tl.store(out + part.key.to(tl.int64) * ROW + at, tiles.rounded(total, out.dtype.element_ty), inside)


@kernel(writes=["by_key", "by_value"])
def add_parts_kernel(
    by_key: Value,
    by_value: Value,
    key_parts: Value,
    value_parts: Value,
    parts: Value,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    MERGED: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """In order, so that the bits are the same from run to run. A row is one token's heads."""
    slot, at = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * ADDED_AT_ONCE + tl.arange(0, ADDED_AT_ONCE)
    part = _part(parts, slot * MERGED)
    if (part.number == 0) & (part.parts > MERGED):
        _add_parts(by_key, key_parts, part, slot, part.parts // MERGED, at, KEY_ROW)
        _add_parts(by_value, value_parts, part, slot, part.parts // MERGED, at, VALUE_ROW)
