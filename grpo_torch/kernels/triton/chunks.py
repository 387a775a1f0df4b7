"""Between a call's tokens and a chunk's rows: choosing them, gathering their inputs, and scaling their gradients."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.kernels.head import Chunk, Gathered, Linear
from grpo_jax.semantics.kernels.vocabulary import has_slope
from grpo_jax.semantics.records import Batch, Slopes, Softmax, present
from grpo_torch import arrays
from grpo_torch.kernels.triton.arguments import row_alignment, strided, unit_stride
from grpo_torch.kernels.triton.device import aligned, load_active, load_scale, only_if
from grpo_torch.kernels.triton.formulas import EXCLUDED, XP, fused, terms
from grpo_torch.kernels.triton.launch import Launcher, Value, kernel

TOKEN_BLOCK, ROW_BLOCK, ROW_THREADS = tl.constexpr(8192), tl.constexpr(1024), 128
MAX_COUNTED_TOKENS = 1 << 16  # by one program; beyond this a library sum is faster


@kernel(writes=["indices", "counts"])
def partition_kernel(mask: Value, live: Value, indices: Value, counts: Value, tokens: tl.int32) -> None:
    """One program for each part. Without `indices` it only counts."""
    part, lane = tl.program_id(0), tl.arange(0, TOKEN_BLOCK)
    count, start = 0, 0
    while start < tokens:
        token = start + lane
        inside = token < tokens
        chosen = load_active(mask, token, inside)
        if live is not None:
            chosen &= (tl.load(live + token, inside, 0) != 0) == (part == 0)
        if indices is not None:  # the other tokens make the empty rows, from the end
            up_to = count + tl.cumsum(chosen.to(tl.int32), 0)
            place = tl.where(chosen, up_to - 1, tokens - 1 - token + up_to)
            tl.store(indices + part.to(tl.int64) * tokens + place, tl.where(chosen, token, tokens), inside)
        count += tl.sum(chosen.to(tl.int32), 0)
        start += TOKEN_BLOCK
    tl.store(counts + part, count)


@triton.jit
def _state_of(hidden: Value, stride_b: Value, stride_t: Value, token: Value, length: Value, offset: Value) -> Value:
    return hidden + token // length * stride_b + (token % length + offset) * stride_t


@kernel(writes=["states", "out"], strided=["index", "hidden", "weight", "states"])
def gather_kernel(
    index: Value,
    tokens: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    hidden: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    weight: Value,
    weight_stride: tl.int64,
    given: Value,
    states: Value,
    out: Value,
    HIDDEN: tl.constexpr,
    VOCAB: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """`given` has the actions, the inverse temperatures, the bias and the cap. `out` has the rest of `Gathered`."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(index + row)
    filled = token < tokens
    action = tl.load(given[0] + token, filled, 0)
    tl.store(out[0] + row, action)
    if out[1] is not None:
        tl.store(out[1] + row, tl.load(given[1] + token, filled, 1.0))
    source = aligned(_state_of(hidden, stride_b, stride_t, token, length, offset), ALIGNMENT)
    target, own = aligned(states + row * ((HIDDEN + 7) // 8 * 8), 16), (action >= 0) & (action < VOCAB)
    products = tl.zeros((ROW_BLOCK,), tl.float32)
    for start in tl.static_range(0, HIDDEN, ROW_BLOCK):
        at = start + tl.arange(0, ROW_BLOCK)
        state = tl.load(source + at, only_if(filled, at < HIDDEN), 0.0)
        tl.store(target + at, state, at < HIDDEN)
        if out[2] is not None:
            other = tl.load(aligned(weight + action * weight_stride, 16) + at, only_if(own, at < HIDDEN), 0.0)
            products += state.to(tl.float32) * other.to(tl.float32)
    if out[2] is not None:
        logit = tl.sum(products, 0)
        if given[2] is not None:
            logit += tl.load(given[2] + action, own, 0.0).to(tl.float32)
        tl.store(out[2] + row, tl.where(own, fused.guess_from(XP, logit, given[3]), EXCLUDED))


@kernel(writes=["of_hidden", "states", "scales"], strided=["index", "hidden"])
def scale_chunk_kernel(
    index: Value,
    tokens: tl.int64,
    length: tl.int32,
    offset: tl.int32,
    hidden: Value,
    stride_b: tl.int64,
    stride_t: tl.int64,
    positions: tl.int64,
    slopes: Value,
    factors: Value,
    products: Value,
    of_hidden: Value,
    states: Value,
    scales: Value,
    HIDDEN: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token, slope = tl.load(index + row), tl.load(slopes.logp + row)
    if factors is not None:
        scale = terms.chained(XP, slope, tl.load(factors + row) * load_scale(slopes))
    else:
        by_entropy = slope if slopes.entropy is None else tl.load(slopes.entropy + row)
        scale = tl.where((slope != 0) | (by_entropy != 0), 1.0, 0.0)
    tl.store(scales + row, scale)
    source = aligned(_state_of(hidden, stride_b, stride_t, token, length, offset), ALIGNMENT)
    for start in tl.static_range(0, HIDDEN, ROW_BLOCK):
        at = start + tl.arange(0, ROW_BLOCK)
        inside = only_if(token < tokens, at < HIDDEN)
        if states is not None:
            state = tl.load(source + at, inside, 0.0)
            tl.store(states + row * HIDDEN + at, terms.chained(XP, scale, state.to(tl.float32)), at < HIDDEN)
        if products is not None:
            target = of_hidden + (token // length * positions + token % length + offset) * HIDDEN
            tl.store(target + at, terms.chained(XP, scale, tl.load(products + row * HIDDEN + at, inside)), inside)


_partition = partition_kernel.configured(threads=1024)


@functools.cache
def _gather_launcher(hidden_size: int, vocab_size: int, alignment: int) -> Launcher:
    return gather_kernel.configured(ROW_THREADS, HIDDEN=hidden_size, VOCAB=vocab_size, ALIGNMENT=alignment)


@functools.cache
def _scale_launcher(hidden_size: int, alignment: int) -> Launcher:
    return scale_chunk_kernel.configured(ROW_THREADS, HIDDEN=hidden_size, ALIGNMENT=alignment)


def count_tokens(mask: Tensor) -> Tensor:
    count = mask.new_empty((), dtype=torch.int32)
    _partition.launch(1, mask, mask, None, None, count, mask.numel())
    return count


def partition(like: Tensor, mask: Tensor | None, live: Tensor | None) -> tuple[list[Tensor], Tensor]:
    parts, tokens = 1 + (live is not None), like.numel()
    indices, counts = like.new_empty(parts * tokens), like.new_empty(parts, dtype=torch.int32)
    _partition.launch(parts, like, mask, live, indices, counts, tokens)
    return [indices] if live is None else [indices[:tokens], indices[tokens:]], counts


def _places(chunk: Chunk[Tensor], hidden: Tensor) -> tuple[Tensor | int, ...]:
    sequences, length = chunk.shape
    return chunk.indices, sequences * length, length, chunk.offset, *strided(hidden)


def gather(
    chunk: Chunk[Tensor], head: Linear[Tensor], batch: Batch[Tensor], softmax: Softmax, guess: bool
) -> Gathered[Tensor]:
    hidden, index, inverse = unit_stride(head.hidden), chunk.indices, batch.inverse_temperature
    rows, hidden_size = index.shape[0], hidden.shape[2]
    states, actions = arrays.empty_aligned(hidden, rows, hidden_size, hidden.dtype), index.new_empty((1, rows))
    inverses = inverse.new_empty((1, rows)) if isinstance(inverse, Tensor) else None
    guesses = index.new_empty(rows, dtype=torch.float32) if guess else None
    weight, given = (head.weight, head.weight.stride(0)), (batch.actions, inverse, head.bias, softmax.softcap)
    launcher = _gather_launcher(hidden_size, softmax.vocab_size, row_alignment(hidden, hidden_size))
    launcher.launch(rows, index, *_places(chunk, hidden), *weight, given, states, (actions, inverses, guesses))
    return Gathered(states, actions, present(inverse) if inverses is None else inverses, guesses)


def scale_chunk(
    chunk: Chunk[Tensor],
    slopes: Slopes[Tensor],
    factors: Tensor | None,
    hidden: Tensor,
    states_too: bool,
    products: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (of_states, of_hidden), hidden, rows = products or (None, None), unit_stride(hidden), chunk.indices.shape[0]
    (_, positions, width), scales = hidden.shape, slopes.logp.new_empty(rows)
    states = hidden.new_empty((rows, width)) if states_too else None
    if slopes.score_ids is not None or slopes.kl is not None:  # then there are no factors, and only the flag counts
        slopes = Slopes(has_slope(slopes).float(), None)
    _scale_launcher(width, row_alignment(hidden, width)).launch(
        rows, scales, *_places(chunk, hidden), positions, slopes, factors, of_states, of_hidden, states, scales
    )
    return scales, states, of_hidden
