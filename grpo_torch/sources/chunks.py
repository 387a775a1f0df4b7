"""The linear head's loop in PyTorch: tokens are sorted to the front, counted once, and multiplied in chunks."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels import VocabularyKernels
from grpo_jax.semantics.records import Factors, Gradients, Held, Inputs, Record, RowStats, cut, map_arrays, present
from grpo_jax.semantics.sources.head.chunks import Chunk, Swept, Tour, Visited, Wishes
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard
from grpo_jax.semantics.sources.interface import map_gradients
from grpo_torch import arrays
from grpo_torch.kernels.native import NativeKernels


def default_chunk_tokens(hidden_size: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to `hidden_size` tokens cost no
    memory: their logits are no larger than the final dW, which is allocated after they are freed. The floor is
    as many as keep a small model's peak under that of a head which recomputes its logits.
    """
    return max(2432, hidden_size // 512 * 512)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool = True) -> Tensor:
    """total (+)= a @ b, accumulated in float32 whatever the operands' dtype."""
    beta = 0 if first else 1
    if a.dtype == total.dtype:
        return torch.addmm(total, a, b, beta=beta, out=total)
    if a.is_cuda and (a.dtype != torch.bfloat16 or torch.cuda.get_device_capability(a.device) >= (8, 0)):
        return torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    return torch.addmm(total, a.float(), b.float(), beta=beta, out=total)


def logits(head: Inputs[Tensor], plan: HeadPlan) -> Tensor:
    states, weight, bias = head.scores, present(head.weight), head.bias
    out = arrays.empty_aligned(states, len(states), len(weight), torch.float32 if plan.float32_logits else states.dtype)
    if bias is not None and out.dtype == states.dtype:
        return torch.addmm(bias, states, weight.T, out=out)
    return _add_product(out if bias is None else out.copy_(bias), states, weight.T, first=bias is None)


def multiplied(kernels: VocabularyKernels[Tensor], factors: Factors[Tensor], like: Tensor) -> Tensor:
    matrix, states, scales = factors
    dtype = like.dtype if like.dtype == states.dtype else torch.float32
    return _accumulated(None, matrix.T, kernels.scaled_rows(states, scales, states), dtype).to(like.dtype)


def _words(rows: Tensor) -> Tensor:
    """Viewed as wide integers if the layout allows, because indexing moves one element at a time."""
    counts = rows.storage_offset(), *rows.stride()[:-1], rows.shape[-1]
    return rows.view(torch.int64) if rows.stride(-1) == 1 and math.gcd(*counts) * rows.itemsize % 8 == 0 else rows


def _read_later(counts: Tensor) -> Callable[[], list[int]]:
    """The one sync. It does not wait for what is queued meanwhile, which keeps a GPU busy until the first matmul."""
    if not counts.is_cuda:
        return counts.tolist
    on_host, copied = counts.to("cpu", non_blocking=True), torch.cuda.current_stream(counts.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return on_host.tolist()

    return read


class _Order:
    """The tours' tokens, one tour after another.

    The first tour takes all tokens, in place of a count, if its kernel `skips` the masked ones at the end, or in a
    graph capture, which cannot count.
    """

    def __init__(self, tours: Sequence[Tour[Tensor]], like: Tensor, skips: bool) -> None:
        self.shape, self.masks = like.shape, [tour.tokens for tour in tours if tour.tokens is not None]
        self.takes_all = skips or not self.masks or arrays.is_capturing(like)
        if skips and self.masks:
            self.masks.append(~self.masks[0])
        if self.takes_all and not (skips and self.masks):
            self.flat, self.counts = arrays.arange(like.numel(), like), lambda: [like.numel()]
        else:
            flags = torch.stack(self.masks).flatten(1)
            self.counts = (lambda: [like.numel()]) if skips else _read_later(flags.sum(1))
            self.flat = torch.nonzero_static(flags.flatten(), size=like.numel(), fill_value=0)[:, 0] % like.numel()
        self.index = self.flat // self.shape[1], self.flat % self.shape[1]

    def strays(self, tours: int) -> Tensor | None:
        """The tokens that are taken although they are on none of the first so many tours."""
        return ~torch.stack(self.masks[:tours]).any(0).flatten() if self.takes_all and self.masks else None

    def pack(self, record: Record) -> Record:
        """A record of per-token and per-sequence arrays as one row."""
        return map_arrays(lambda x: x[self.index[: x.ndim]][None], record)

    def unpack(self, parts: list[RowStats[Tensor]]) -> RowStats[Tensor]:
        fields = self.flat.new_zeros((len(RowStats._fields), *self.shape), dtype=torch.float32)
        if parts:
            values = torch.cat([piece for pieces in zip(*parts, strict=True) for piece in pieces], 1).view(
                len(fields), -1
            )
            fields.flatten(1).index_copy_(1, self.flat[: values.shape[1]], values)
        return RowStats(*fields.unbind())


class _Sums:
    """The wanted gradients, as chunks add to them."""

    def __init__(self, kernels: VocabularyKernels[Tensor], inputs: Inputs[Tensor], wishes: Wishes) -> None:
        hidden, self.kernels, self.inputs = inputs.scores, kernels, inputs
        self.wishes, self.wanted = wishes, wishes.gradients
        dtype = torch.float32 if wishes.float32_hidden else hidden.dtype
        self.of_hidden = hidden.new_zeros(hidden.shape, dtype=dtype) if self.wanted.scores else None
        self.of_weight: Tensor | None = None
        self.of_bias: Tensor | None = None
        self.factors: Factors[Tensor] | None = None

    def add(self, head: Inputs[Tensor], visited: Visited[Tensor], rows: Tensor, alone: bool) -> None:
        """A chunk that is `alone` needs no float32 total."""
        states, weight = head.scores, present(head.weight)
        gradient, scales = present(visited.gradient).to(states.dtype), visited.scales
        if self.of_hidden is not None:
            of_states = _add_product(states.new_empty(states.shape, dtype=torch.float32), gradient, weight)
            cast(NativeKernels, self.kernels).put_rows(self.of_hidden, rows, of_states, scales)
            del of_states
        if self.wanted.weight and alone and self.wishes.factors:
            self.factors = Factors(
                gradient, states, gradient.new_ones(len(states)).float() if scales is None else scales
            )
        elif self.wanted.weight:
            if scales is not None:
                states = self.kernels.scaled_rows(states, scales, states)
            dtype = present(self.inputs.weight).dtype
            dtype = dtype if alone and self.wishes.final and dtype == states.dtype else torch.float32
            self.of_weight = _accumulated(self.of_weight, gradient.T, states, dtype)
        if self.wanted.bias:
            row = states.new_ones(len(states)) if scales is None else scales.to(states.dtype)
            self.of_bias = _accumulated(self.of_bias, row[None], gradient, torch.float32)

    def gradients(self) -> Gradients[Tensor]:
        def filled(total: Tensor | None, x: Tensor | None, wanted: bool | None) -> Tensor | None:
            if x is None or not wanted:
                return None
            return x.new_zeros(x.shape, dtype=torch.float32) if total is None else total.view(x.shape)

        totals, wanted = (self.of_weight, self.of_bias), (self.wanted.weight and not self.factors, self.wanted.bias)
        return Inputs(self.of_hidden, *map(filled, totals, self.inputs[1:], wanted))


def _accumulated(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return _add_product(a.new_empty((a.shape[0], b.shape[1]), dtype=dtype), a, b)
    return _add_product(total, a, b, first=False)


def sweep(
    kernels: VocabularyKernels[Tensor],
    axes: Axes[Tensor],
    whole: Chunk[Tensor],
    shard: Shard[Tensor],
    offset: int,
    plan: HeadPlan,
    tours: Sequence[Tour[Tensor]],
    wishes: Wishes,
) -> Swept[Tensor]:
    skips = plan.fused and wishes == Wishes()  # it only scores
    order, own = _Order(tours, present(whole.batch.actions), skips), shard.head(whole.head)
    hidden, weight, bias = own.scores, present(own.weight), own.bias
    weight = arrays.aligned(weight.to(hidden.dtype)) if plan.fused else weight.to(hidden.dtype)
    bias = None if bias is None else bias.to(torch.float32 if plan.float32_logits else hidden.dtype)
    sums = _Sums(kernels, own, wishes._replace(float32_hidden=wishes.float32_hidden or axes.sums_hidden))
    batch = order.pack(whole.batch if order.takes_all else whole.batch._replace(mask=None))
    stats, slopes = whole.stats and order.pack(whole.stats), whole.slopes and order.pack(whole.slopes)
    positions, parts = order.index[1] + offset, []
    unscored, without_gradient = (None, None) if skips else (order.strays(len(tours)), order.strays(1))
    rows = order.flat if hidden.shape[1] == order.shape[1] else order.index[0] * hidden.shape[1] + positions

    def gathered(at: slice) -> Tensor:
        return _words(hidden)[order.index[0][at], positions[at]].view(hidden.dtype)

    first_states = [gathered(slice(tours[0].chunk_tokens))]  # before the count is known

    def visit(tour: Tour[Tensor], at: slice, slots: int | None, only_chunk: bool) -> Held[Tensor] | None:
        """A function, so that each chunk's logits are freed before the next one's are allocated."""
        states, run = first_states.pop()[at] if tour is tours[0] and not at.start else gathered(at), (slice(None), at)
        if unscored is not None:
            states.masked_fill_(unscored[at, None], 0)
        head, held = Inputs(states, weight, bias), whole.held
        if held is not None:  # which may have been padded for a compiler
            held = Held(held.matrix[at, : len(weight)], None if held.norms is None else held.norms[at])
        tokens = cut(batch, run), stats and cut(stats, run), slopes and cut(slopes, run)
        visited = tour.visit(Chunk(head, *tokens, held, slots))
        parts.append(present(visited.stats))
        if visited.gradient is not None:
            if without_gradient is not None:  # their states may be NaN
                states.masked_fill_(without_gradient[at, None], 0)
            sums.add(head, visited, rows[at], only_chunk)
        return visited.held

    start, held, size = 0, None, len(order.flat)
    for tour, count in zip(tours, order.counts(), strict=False):
        # Ranks that share a vocabulary make the exchanges of a full batch, so that no data can leave one waiting.
        sit_out = tour.sit_out if axes.degree("vocabulary") > 1 else None
        for first in range(0, size if sit_out else count, tour.chunk_tokens):
            at = slice(start + first, start + min(first + tour.chunk_tokens, count))
            slots = min(tour.chunk_tokens, size - first)
            if sit_out and first >= count:
                sit_out(slots)
            else:
                held = visit(tour, at, slots if sit_out else None, count <= tour.chunk_tokens) or held
        start += count
    gradients = shard.gradients(sums.gradients())
    if gradients.scores is not None:
        gradients = gradients._replace(scores=axes.over_columns(gradients.scores))
    if wishes.final:
        return Swept(None, map_gradients(arrays.cast_like, gradients, whole.head), None)
    return Swept(order.unpack(parts), gradients, held, sums.factors)
