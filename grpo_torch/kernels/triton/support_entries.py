"""From the caller's lists of ids to `Entries`. Only the sorts are the library's.

The portable code takes some eighty small operations for this, and the host would take longer to queue them than a
whole step runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.carried import Entries
from grpo_jax.semantics.records import Batch, Softmax, Support, present
from grpo_torch.kernels.triton.device import load_active
from grpo_torch.kernels.triton.launch import Value, kernel

BLOCK = tl.constexpr(256)
MAX_VETTING_PROGRAMS = 2048  # each reads all the offsets


@triton.jit
def _first_above(ascending: Value, size: Value, values: Value) -> Value:
    """For each value, the index of the first entry that is above it; `size` if none is."""
    low, high, left = tl.zeros(values.shape, tl.int64), tl.zeros(values.shape, tl.int64) + size, size
    while left > 0:
        middle = (low + high) >> 1
        below = (low < high) & (tl.load(ascending + middle, low < high, 0) <= values)
        low, high, left = tl.where(below, middle + 1, low), tl.where(below, high, middle), left >> 1
    return low


@kernel(writes=["out"])
def vet_supports_kernel(
    support: Value, actions: Value, out: Value, tokens: tl.int64, slots: tl.int64, vocab_size: tl.int32
) -> None:
    """`slots` is the length of the ids' last axis. `out` has the actions, the starts and the ends."""
    lane, faults = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    token = tokens * 0
    if support.starts is not None:
        while token < tokens:
            starts = tl.load(support.starts + token + lane, token + lane < tokens, 0)
            ends = tl.load(support.ends + token + lane, token + lane < tokens, 0)
            faults |= ((starts < 0) | (starts > ends) | (ends > slots)).to(tl.int32)
            token += BLOCK
    sound = tl.max(faults, 0) == 0
    token = tl.program_id(0).to(tl.int64)
    while token < tokens:
        start, end = token * slots, (token + 1) * slots
        if support.starts is not None:
            start, end = tl.load(support.starts + token, sound, 0), tl.load(support.ends + token, sound, 0)
            tl.store(out[1] + token, start)
            tl.store(out[2] + token, end)
        found = tl.zeros((BLOCK,), tl.int32)  # 1 for an id, and 2 for one outside the vocabulary
        while start < end:
            ids = tl.load(support.ids + start + lane, start + lane < end, -1)
            found = tl.maximum(found, tl.where((ids < -1) | (ids >= vocab_size), 2, (ids >= 0).to(tl.int32)))
            start += BLOCK
        tl.store(out[0] + token, tl.where(tl.max(found, 0) == 1, tl.load(actions + token), -1))
        token += tl.num_programs(0)


@kernel(writes=["out"])
def list_slots_kernel(
    support: Value,
    actions: Value,
    mask: Value,
    out: Value,
    tokens: tl.int64,
    slots: tl.int64,
    vocab_size: tl.int32,
    first_column: tl.int32,
    width: tl.int32,
) -> None:
    """The column and the token of each of the caller's `slots`, then of each action. `width` marks one to drop."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    listed, inside = at < slots, at < slots + tokens
    if support.starts is None:
        token = at // tl.maximum(slots // tokens, 1)
    else:
        token = tl.minimum(_first_above(support.ends, tokens, at), tokens - 1)
        listed &= (tl.load(support.starts + token) <= at) & (at < tl.load(support.ends + token))
    token = tl.where(at < slots, token, at - slots)
    action, given = tl.load(actions + token, inside, 0), tl.load(support.ids + at, listed, -1)
    action = tl.where((action >= 0) & (action < vocab_size), action, 0)
    column = tl.where(at < slots, tl.where((given == action) | (given >= vocab_size), -1, given), action) - first_column
    own = (column >= 0) & (column < width) & load_active(mask, token, inside)
    tl.store(out[0] + at, tl.where(own, column, width), inside)
    tl.store(out[1] + at, token, inside)


@kernel(writes=["out"])
def drop_repeats_kernel(
    columns: Value,
    order: Value,
    owners: Value,
    out: Value,
    size: tl.int64,
    tokens: tl.int32,
    tiles: tl.int32,
    width: tl.int32,
) -> None:
    """From ascending columns and the order that made them so, to each one's segment and column."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column, next_column = tl.load(columns + at, at < size, width), tl.load(columns + at + 1, at + 1 < size, width)
    kept, may_repeat = column < width, (column < width) & (next_column == column)
    token = tl.load(owners + tl.load(order + at, kept, 0), kept, 0)
    kept &= token != tl.load(owners + tl.load(order + at + 1, may_repeat, 0), may_repeat, -1)
    tl.store(out[0] + at, tl.where(kept, token * tiles + column // (width // tiles), tokens * tiles), at < size)
    tl.store(out[1] + at, tl.where(kept, column, width), at < size)


@kernel(writes=["out", "offsets"])
def group_kernel(
    ascending: Value, order: Value, values: Value, out: Value, offsets: Value, size: tl.int64, count: tl.int32
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    at = first + tl.arange(0, BLOCK)
    source = tl.load(order + at, at < size, 0)
    for field in tl.static_range(len(values)):
        tl.store(out[field] + at, tl.load(values[field] + source, at < size), at < size)
    if first <= count:
        tl.store(offsets + at, _first_above(ascending, size, at - 1), at <= count)


_vet = vet_supports_kernel.configured(threads=32)
_list, _drop, _group = (each.configured(threads=128) for each in (list_slots_kernel, drop_repeats_kernel, group_kernel))


def _programs(size: int) -> int:
    return -(-size // BLOCK.value)


def vet_supports(batch: Batch[Tensor], vocab_size: int) -> Batch[Tensor]:
    support, given = present(batch.support), present(batch.actions)
    actions, starts, ends = (None if x is None else given.new_empty(given.shape) for x in (given, *support[1:]))
    sizes = given.numel(), support.ids.shape[-1], vocab_size
    _vet.launch(min(given.numel(), MAX_VETTING_PROGRAMS), given, support, given, (actions, starts, ends), *sizes)
    return batch._replace(actions=actions, support=Support(support.ids, starts, ends))


def grouped(keys: Tensor, count: int, *values: Tensor) -> tuple[Tensor, ...]:
    (ascending, order), size = torch.sort(keys, stable=True), len(keys)
    out, offsets = tuple(map(torch.empty_like, values)), order.new_empty(count + 1)
    _group.launch(_programs(max(size, count + 1)), keys, ascending, order, values, out, offsets, size, count)
    return ascending, *out, offsets


def entries(
    batch: Batch[Tensor], softmax: Softmax, first_column: Tensor | int, width: int, tiles: int
) -> Entries[Tensor]:
    """A rank's tokens own one stretch of flat ids, so each slot is simply the id at its place."""
    support, actions = present(batch.support), present(batch.actions)
    tokens, slots = actions.numel(), support.ids.numel()
    size, place = tokens + slots, (softmax.vocab_size, int(first_column), width)
    columns, owners, segments = (actions.new_empty(size, dtype=torch.int32) for _ in range(3))
    _list.launch(_programs(size), actions, support, actions, batch.mask, (columns, owners), tokens, slots, *place)
    by_column = torch.sort(columns, stable=True)
    _drop.launch(_programs(size), actions, *by_column, owners, (segments, columns), size, tokens, tiles, width)
    return Entries(*grouped(segments, tokens * tiles, columns))
