"""The kernels around a linear head's matmuls. Given a `Chunk`, they read and write the whole call's arrays in place."""

from abc import ABC, abstractmethod
from math import prod
from typing import Generic, Literal, NamedTuple, Protocol, TypeAlias

from grpo_jax.semantics.carried import Exponentials
from grpo_jax.semantics.formulas import fused, terms
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.kernels.divergence import DivergenceKernels
from grpo_jax.semantics.kernels.objective import in_vocabulary
from grpo_jax.semantics.kernels.score_ids import ScoreIdKernels
from grpo_jax.semantics.kernels.vocabulary import has_slope, scale_of
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Record, RowStats, Slopes, Softmax, T, map_arrays, present

Hold: TypeAlias = Literal["nothing", "exponentials", "logits"]
"""What a head's first matmul leaves of a chunk, beside its statistics."""


class Linear(NamedTuple, Generic[T]):
    """A linear head's operands, ready to multiply."""

    hidden: T
    weight: T
    bias: T | None


class Chunk(NamedTuple, Generic[T]):
    """Some of a call's tokens, as the rows of a matrix. Rows past the `filled` ones are empty."""

    indices: T  # [n]: each row's token as b·T + t, or for an empty row, B·T or more
    filled: T | int  # on the host only if no row is empty
    shape: tuple[int, ...]  # B and T
    offset: int  # the hidden state that scores the first token
    start: T | int = 0  # its place among the rows that it was cut from
    slots: int = 0  # if not 0, it exchanges as much with other devices as this many rows would


class Gathered(NamedTuple, Generic[A]):
    """A chunk's inputs. An empty row has a state of zeros, action 0 and a temperature of 1."""

    states: A  # [n, H]
    actions: A  # [1, n]
    inverse_temperature: A | float
    guesses: A | None  # for exponentials; -inf where the action is not one of these columns

    @property
    def batch(self) -> Batch[A]:
        return Batch(self.actions, inverse_temperature=self.inverse_temperature)


class Merged(NamedTuple, Generic[A]):
    """A chunk over the whole vocabulary: every device's tiles, and its actions as global ids."""

    chunk: Chunk[A]
    tiles: A
    batch: Batch[A]


class Unfinished(NamedTuple, Generic[A]):
    """The exponentials as one device's fused matmul leaves them."""

    matrix: A
    tiles: A
    columns: A  # of the actions
    guesses: A
    vocab_size: int


class FusedMatmul(Protocol[A]):
    """The steps of the method in `formulas.fused`, for bfloat16 operands."""

    def multiply(
        self, head: Linear[A], rows: Gathered[A], filled: A | int, softmax: Softmax, rounded: bool, hold: Hold
    ) -> tuple[A, A | None]:
        """The statistics of each of its tiles, and the matrix to hold. If there is none, it may skip empty rows."""

    def combine(self, tiles: A, rows: Gathered[A], softmax: Softmax, runs: int) -> A:
        """Merges each of so many equal runs of tiles into one. With 0, any that suit `finish`."""

    def finish(
        self, stats: RowStats[A], merged: Merged[A], softmax: Softmax, own: Unfinished[A] | None
    ) -> tuple[RowStats[A], Exponentials[A] | None]:
        """Merges the tiles into the chunk's part of `stats`, and completes this device's exponentials."""

    def gradient(self, head: Linear[A], done: Backward[A], softmax: Softmax, first_column: int, rounded: bool) -> A:
        """`row_gradient` of the logits of these rows and columns."""


class HeadKernels(DivergenceKernels[A], ScoreIdKernels[A], ABC):
    @property
    def fused_matmul(self) -> FusedMatmul[A] | None:
        """The first matmul with the softmax in its epilogue, if there is one for this device."""
        return None

    @abstractmethod
    def take(self, chunk: Chunk[A], x: A) -> A:
        """`[1, n]` of an array per token or per sequence, or `[n, H]` of hidden states. Empty rows are 0."""

    @abstractmethod
    def put(self, chunk: Chunk[A], target: A, values: A) -> A:
        """Undoes `take`, into a part of `target` that is still 0. It may use `target` up."""

    def take_all(self, chunk: Chunk[A], record: Record) -> Record:
        """Of arrays per sequence, per token, or per score id."""
        unshifted = chunk._replace(offset=0)
        return map_arrays(lambda x: self.take(unshifted, x)[None] if x.ndim == 3 else self.take(chunk, x), record)

    def put_all(self, chunk: Chunk[A], record: Record, own: Record) -> Record:
        """Undoes `take_all`, for the fields that `own` has."""

        def put(target: A, values: A | None) -> A:
            if values is None:
                return target
            return self.put(chunk._replace(offset=0), target, values[0] if values.ndim == 3 else values)

        return type(record)(*[put(*pair) for pair in zip(record, own, strict=True)])

    def partition(self, like: A, mask: A | None, live: A | None) -> tuple[list[A], A]:
        """The index of the `live` tokens and of the other active ones, or just of the active ones, and their counts."""
        active = like == like if mask is None else mask
        parts = [x.reshape((prod(like.shape),)) for x in ([active] if live is None else [live, active & ~live])]
        return [self.xp.nonzero(flags) for flags in parts], self.xp.stack(parts).sum(1)

    def gather(self, chunk: Chunk[A], head: Linear[A], batch: Batch[A], softmax: Softmax, guess: bool) -> Gathered[A]:
        xp, states, actions = self.xp, self.take(chunk, head.hidden), self.take(chunk, present(batch.actions))
        inverse_temperature, guesses = present(batch.inverse_temperature), None
        if not isinstance(inverse_temperature, float):
            filled = chunk.indices < prod(chunk.shape)
            inverse_temperature = xp.where(filled, self.take(chunk, inverse_temperature), 1.0)
        if guess:
            at = xp.where(own := in_vocabulary(actions[0], softmax), actions[0], 0)
            logits = (xp.float32(states) * xp.float32(head.weight[at])).sum(-1)
            guesses = fused.guess_from(xp, logits if head.bias is None else logits + head.bias[at], softmax.softcap)
            guesses = xp.where(own, guesses, EXCLUDED)
        return Gathered(states, actions, inverse_temperature, guesses)

    def chunk_slopes(self, chunk: Chunk[A], logps: A, batch: Batch[A], early: SinglePass[A]) -> Slopes[A]:
        """The chunk's `early_slopes` over the denominator. Only `batch.custom` is already the chunk's."""
        own = self.take_all(chunk, batch._replace(custom=None))._replace(custom=batch.custom)
        by_logp, by_entropy, _, denominator, *_ = self.early_slopes(self.take(chunk, logps), own, *early)
        return Slopes(by_logp / present(denominator), present(by_entropy) / present(denominator))

    def scale_chunk(
        self,
        chunk: Chunk[A],
        slopes: Slopes[A],
        factors: A | None,
        hidden: A,
        states_too: bool,
        products: tuple[A, A] | None,
    ) -> tuple[A, A | None, A | None]:
        """Moves each row's scale from the wide matrix to the narrow ones. Without `factors` that scale is 1 or 0.

        Gives the scales, the scaled rows of `hidden`, and the second of `products` with the scaled first put into it.
        """
        if factors is None:
            scales = self.xp.float32(has_slope(slopes))[0]
        else:
            scales = terms.chained(self.xp, slopes.logp, factors * scale_of(slopes))[0]
        states = self.scaled_rows(self.take(chunk, hidden), scales, hidden) if states_too else None
        if products is None:
            return scales, states, None
        return scales, states, self.put(chunk, products[1], self.scaled_rows(products[0], scales, products[1]))

    def scaled_rows(self, rows: A, scales: A, like: A) -> A:
        """Each row times its scale, in the dtype of `like`. A row whose scale is 0 may hold anything."""
        return self.xp.cast_like(terms.chained(self.xp, scales[..., None], rows), like)

    def scaled(self, gradient: A, factor: A, like: A) -> A:
        """gradient·factor in the dtype of `like`, rounded once. It may use `gradient` up."""
        return self.xp.cast_like(gradient * factor, like)
