"""A linear head, which scores a chunk of logits at a time and never holds them all."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.plan import Plan
from grpo_jax.semantics.portable import VocabularyKernels
from grpo_jax.semantics.records import (
    Batch,
    Coefficients,
    Gradients,
    Inputs,
    Record,
    RowStats,
    Slopes,
    Softmax,
    cut,
    present,
)
from grpo_jax.semantics.sources import Logits, has_slope, map_gradients
from grpo_torch import arrays

Run = tuple[slice, slice]
"""Where a chunk's tokens are in a packed record."""


def chunk_rows(hidden_size: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to `hidden_size` rows cost no
    memory: their logits are no larger than the final dW, which is allocated after they are freed. The floor is
    as many as keep a small model's peak under that of a head which recomputes its logits.
    """
    return max(2432, hidden_size // 512 * 512)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """total (+)= a @ b, accumulated in float32."""
    beta = 0 if first else 1
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    else:
        torch.addmm(total, a.float(), b.float(), beta=beta, out=total)


class _Chunks:
    """The tokens that need a matmul, sorted to the front, and their logits a chunk at a time."""

    def __init__(self, inputs: Inputs[Tensor], needed: Tensor | None, shape: torch.Size, offset: int) -> None:
        self.hidden, self.shape, self.needed = inputs.scores, shape, needed
        self.weight = present(inputs.weight).to(self.hidden.dtype)
        self.bias = None if inputs.bias is None else inputs.bias.to(self.hidden.dtype)
        order = arrays.arange(shape.numel(), self.hidden) if needed is None else arrays.argsort(~needed.reshape(-1))
        self.tokens = (order // max(shape[1], 1), order % max(shape[1], 1))
        self.positions = self.tokens[1] + offset
        self.capturing = arrays.is_capturing(self.hidden)

    @functools.cached_property
    def count(self) -> int:
        """The one sync, made last so that a matmul follows at once. A graph capture takes every token instead."""
        return self.shape.numel() if self.needed is None or self.capturing else int(self.needed.sum())

    def pack(self, record: Record) -> Record:
        """A record of per-token and per-sequence arrays as one row, in the chunks' order."""
        return type(record)(*[x if x is None or x.ndim == 0 else x[self.tokens[: x.ndim]][None] for x in record])

    def unpack(self, parts: list[RowStats[Tensor]]) -> RowStats[Tensor]:
        fields = [self.hidden.new_zeros(self.shape, dtype=torch.float32) for _ in RowStats._fields]
        for field, pieces in zip(fields, zip(*parts, strict=True), strict=False):
            field[self.tokens[0][: self.count], self.tokens[1][: self.count]] = torch.cat(pieces, 1)[0]
        return RowStats(*fields)

    def __iter__(self) -> Iterator[tuple[Run, Tensor, Inputs[Tensor]]]:
        """(which packed tokens, their hidden states, their logits as `[1, rows, V]`)"""
        count, vocab, rows = self.count, self.weight.shape[0], chunk_rows(self.weight.shape[1])
        # Rows that start on 16 bytes keep the matmuls on their fast kernels at any vocabulary size.
        buffer = self.hidden.new_empty((min(count, rows), -(-vocab // 8) * 8))[:, :vocab]
        for start in range(0, count, rows):
            at = slice(start, min(start + rows, count))
            states = self.hidden[self.tokens[0][at], self.positions[at]]
            if self.capturing and self.needed is not None:  # a masked token's NaN must not reach dW
                states.masked_fill_(~self.needed[self.tokens[0][at], self.tokens[1][at], None], 0)
            logits = buffer[: len(states)]
            if self.bias is None:
                torch.mm(states, self.weight.T, out=logits)
            else:
                torch.addmm(self.bias, states, self.weight.T, out=logits)
            yield (slice(None), at), states, Inputs(logits[None])

    def backpropagate(
        self, wanted: Inputs[bool], gradient_of: Callable[[Run, Inputs[Tensor]], Gradients[Tensor]]
    ) -> Gradients[Tensor]:
        """The wanted gradients: of the hidden states in their dtype, of the weight and bias in float32."""
        of_hidden = self.hidden.new_zeros(self.hidden.shape) if wanted.scores else None
        allocate = self.weight.new_empty if self.count else self.weight.new_zeros
        of_weight = allocate(self.weight.shape, dtype=torch.float32) if wanted.weight else None
        of_bias = allocate((1, self.weight.shape[0]), dtype=torch.float32) if wanted.bias else None
        for run, states, logits in self:
            at, gradient = run[1], present(gradient_of(run, logits).scores)[0]
            if of_hidden is not None:
                of_states = torch.empty_like(states, dtype=torch.float32)
                _add_product(of_states, gradient, self.weight, True)
                of_hidden[self.tokens[0][at], self.positions[at]] = of_states.to(states.dtype)
            if of_weight is not None:
                _add_product(of_weight, gradient.T, states, at.start == 0)
            if of_bias is not None:
                _add_product(of_bias, states.new_ones((1, len(states))), gradient, at.start == 0)
        return Inputs(of_hidden, of_weight, None if of_bias is None else of_bias[0])


class Head:
    """Multiplies in the hidden states' dtype, and hands each chunk to `Logits`. `wanted` inputs get a gradient."""

    def __init__(self, kernels: VocabularyKernels[Tensor], wanted: Inputs[bool]) -> None:
        self.kernels, self.wanted, self.logits = kernels, wanted, Logits(kernels, overwrite=True)

    def stats(
        self, axes: Axes[Tensor], inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax
    ) -> RowStats[Tensor]:
        chunks = _Chunks(inputs, batch.mask, present(batch.actions).shape, softmax.offset)
        batch, softmax = chunks.pack(batch), softmax._replace(offset=0)
        return chunks.unpack([self.logits.stats(axes, logits, cut(batch, run), softmax) for run, _, logits in chunks])

    def single_pass(
        self,
        axes: Axes[Tensor],
        inputs: Inputs[Tensor],
        batch: Batch[Tensor],
        c: Coefficients[Tensor | float],
        plan: Plan,
    ) -> tuple[RowStats[Tensor], Gradients[Tensor]]:
        chunks = _Chunks(inputs, batch.mask, present(batch.actions).shape, plan.softmax.offset)
        batch, plan = chunks.pack(batch), plan._replace(softmax=plan.softmax._replace(offset=0))
        parts = []

        def gradient_of(run: Run, logits: Inputs[Tensor]) -> Gradients[Tensor]:
            stats, gradient = self.logits.single_pass(axes, logits, cut(batch, run), c, plan)
            parts.append(stats)
            return gradient

        unit_gradients = chunks.backpropagate(self.wanted, gradient_of)
        return chunks.unpack(parts), unit_gradients

    def gradient(
        self,
        axes: Axes[Tensor],
        inputs: Inputs[Tensor],
        batch: Batch[Tensor],
        stats: RowStats[Tensor],
        slopes: Slopes[Tensor],
        softmax: Softmax,
        unit_gradients: Gradients[Tensor] | None,
    ) -> Gradients[Tensor]:
        if unit_gradients is not None:
            upstream = present(slopes.upstream)
            return map_gradients(lambda g, x: self.kernels.scaled(g, upstream, x), unit_gradients, inputs)
        chunks = _Chunks(inputs, has_slope(slopes), slopes.logp.shape, softmax.offset)
        batch, stats, slopes, softmax = (
            chunks.pack(batch),
            chunks.pack(stats),
            chunks.pack(slopes),
            softmax._replace(offset=0),
        )

        def gradient_of(run: Run, logits: Inputs[Tensor]) -> Gradients[Tensor]:
            return self.logits.gradient(axes, logits, cut(batch, run), cut(stats, run), cut(slopes, run), softmax, None)

        return map_gradients(arrays.cast_like, chunks.backpropagate(self.wanted, gradient_of), inputs)
