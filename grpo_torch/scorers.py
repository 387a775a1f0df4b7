"""The two sources of log-probabilities on one device: logits, and a linear head that never holds them all."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from grpo_jax.semantics.pipeline import Inputs
from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import Batch, Coefficients, Plan, RowStats, Slopes, Softmax, token_run
from grpo_torch import arrays


def chunk_rows(hidden_size: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to `hidden_size` rows cost no
    memory: their logits are no larger than the final dW, which is allocated after they are freed. The floor is
    as many as keep a small model's peak under that of a head which recomputes its logits.
    """
    return max(2432, hidden_size // 512 * 512)


class Logits:
    """Scores `(logits,)`, which may be the vocabulary shard that starts at `first_column`."""

    def __init__(self, kernels: Kernels, overwrite: bool = False, first_column: int = 0) -> None:
        self.kernels, self.overwrite, self.first_column = kernels, overwrite, first_column

    def stats(self, inputs: Inputs, actions: Tensor, mask: Tensor | None, softmax: Softmax) -> RowStats:
        return self.kernels.row_stats(inputs[0], actions, mask, softmax)

    def single_pass(self, inputs: Inputs, batch: Batch, c: Coefficients, plan: Plan) -> tuple[RowStats, Any]:
        return self.kernels.single_pass(inputs[0], batch, c, plan)

    def gradient(
        self, inputs: Inputs, actions: Tensor, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        logits: Any = inputs[0]
        if early is not None:
            return (self.kernels.settle_gradient(early, logits, actions, stats, slopes, softmax),)
        if self.overwrite:
            torch.autograd.graph.increment_version(logits)  # a kernel's writes are invisible to autograd
            logits = logits.detach()
        return (self.kernels.row_gradient(logits, actions, stats, slopes, softmax, self.first_column, self.overwrite),)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """total (+)= a @ b, accumulated in float32."""
    beta = 0 if first else 1
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    else:
        torch.addmm(total, a.float(), b.float(), beta=beta, out=total)


class _Chunks:
    """The tokens that need a matmul, sorted to the front, and their logits a chunk at a time."""

    def __init__(self, inputs: Inputs, needed: Tensor | None, shape: torch.Size, offset: int) -> None:
        hidden, weight, bias = inputs
        assert hidden is not None and weight is not None
        self.hidden, self.shape, self.needed = hidden, shape, needed
        self.weight, self.bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        order = arrays.arange(shape.numel(), hidden) if needed is None else arrays.argsort(~needed.reshape(-1))
        self.tokens = (order // max(shape[1], 1), order % max(shape[1], 1))
        self.positions = self.tokens[1] + offset
        self.capturing = arrays.is_capturing(hidden)

    @functools.cached_property
    def count(self) -> int:
        """The one sync, made last so that a matmul follows at once. A graph capture takes every token instead."""
        return self.shape.numel() if self.needed is None or self.capturing else int(self.needed.sum())

    def pack(self, value: Tensor | None) -> Tensor | None:
        if value is None or value.ndim == 0:
            return value
        return value[self.tokens[: value.ndim]][None]

    def unpack(self, parts: list[RowStats]) -> RowStats:
        fields = [self.hidden.new_zeros(self.shape, dtype=torch.float32) for _ in RowStats._fields]
        for field, pieces in zip(fields, zip(*parts, strict=True), strict=False):
            field[self.tokens[0][: self.count], self.tokens[1][: self.count]] = torch.cat(pieces, 1)[0]
        return RowStats(*fields)

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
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
            yield at, states, logits[None]

    def backpropagate(self, wanted: tuple[bool, ...], gradient_of: Callable[[slice, Tensor], Tensor]) -> Inputs:
        """The wanted gradients: of the hidden states in their dtype, of the weight and bias in float32."""
        of_hidden = self.hidden.new_zeros(self.hidden.shape) if wanted[0] else None
        allocate = self.weight.new_empty if self.count else self.weight.new_zeros
        of_weight = allocate(self.weight.shape, dtype=torch.float32) if wanted[1] else None
        of_bias = allocate((1, self.weight.shape[0]), dtype=torch.float32) if wanted[2] else None
        for at, states, logits in self:
            gradient = gradient_of(at, logits)[0]
            if of_hidden is not None:
                of_states = torch.empty_like(states, dtype=torch.float32)
                _add_product(of_states, gradient, self.weight, True)
                of_hidden[self.tokens[0][at], self.positions[at]] = of_states.to(states.dtype)
            if of_weight is not None:
                _add_product(of_weight, gradient.T, states, at.start == 0)
            if of_bias is not None:
                _add_product(of_bias, states.new_ones((1, len(states))), gradient, at.start == 0)
        return of_hidden, of_weight, None if of_bias is None else of_bias[0]


class Head:
    """Scores `(hidden, weight, bias)`, in the hidden states' dtype. `wanted` says which need a gradient."""

    def __init__(self, kernels: Any, wanted: tuple[bool, ...]) -> None:
        self.kernels, self.wanted = kernels, wanted

    def stats(self, inputs: Inputs, actions: Tensor, mask: Tensor | None, softmax: Softmax) -> RowStats:
        chunks, softmax = _Chunks(inputs, mask, actions.shape, softmax.offset), softmax._replace(offset=0)
        packed = Batch(chunks.pack(actions), chunks.pack(mask))
        return chunks.unpack([self.kernels.row_stats(x, *token_run(packed, at)[:2], softmax) for at, _, x in chunks])

    def single_pass(self, inputs: Inputs, batch: Batch, c: Coefficients, plan: Plan) -> tuple[RowStats, Any]:
        chunks = _Chunks(inputs, batch.mask, batch.actions.shape, plan.softmax.offset)
        packed, plan = Batch(*map(chunks.pack, batch)), plan._replace(softmax=plan.softmax._replace(offset=0))
        parts = []

        def gradient_of(at: slice, logits: Tensor) -> Tensor:
            stats, gradient = self.kernels.single_pass(logits, token_run(packed, at), c, plan, True)
            parts.append(stats)
            return gradient

        early = chunks.backpropagate(self.wanted, gradient_of)
        return chunks.unpack(parts), early

    def gradient(
        self, inputs: Inputs, actions: Tensor, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        if early is not None:
            return tuple(self._scaled(g, slopes.upstream, x) for g, x in zip(early, inputs, strict=True))
        moving = slopes.logp != 0 if slopes.entropy is None else (slopes.logp != 0) | (slopes.entropy != 0)
        chunks, softmax = _Chunks(inputs, moving, actions.shape, softmax.offset), softmax._replace(offset=0)
        batch, stats = Batch(chunks.pack(actions)), RowStats(*map(chunks.pack, stats))
        slopes = Slopes(*map(chunks.pack, slopes))

        def gradient_of(at: slice, logits: Tensor) -> Tensor:
            rows = (token_run(batch, at).actions, token_run(stats, at), token_run(slopes, at))
            return self.kernels.row_gradient(logits, *rows, softmax, 0, True)

        gradients = chunks.backpropagate(self.wanted, gradient_of)
        return tuple(None if g is None or x is None else g.to(x.dtype) for g, x in zip(gradients, inputs, strict=True))

    def _scaled(self, gradient: Tensor | None, upstream: Any, like: Tensor | None) -> Tensor | None:
        """gradient·upstream in `like`'s dtype: in place, or without a float32 temporary."""
        if gradient is None or like is None:
            return None
        out = gradient if gradient.dtype == like.dtype else torch.empty_like(gradient, dtype=like.dtype)
        self.kernels.scale(gradient, upstream, out)
        return out
