"""What one step prepares for a later one. Each state is a record of its own, with no field that may be missing."""

from typing import Generic, NamedTuple, TypeAlias

from grpo_jax.semantics.records import Inputs, RowStats, T


class ChunkLogits(NamedTuple, Generic[T]):
    matrix: T


class PairedLogits(NamedTuple, Generic[T]):
    """For an exact KL."""

    matrix: T
    reference: T


class Exponentials(NamedTuple, Generic[T]):
    """As `formulas.fused` describes. A row times its factor is the gradient of its token's log-probability."""

    matrix: T
    factors: T


class LogitGradient(NamedTuple, Generic[T]):
    matrix: T


ChunkMatrix: TypeAlias = ChunkLogits[T] | PairedLogits[T] | Exponentials[T] | LogitGradient[T]
"""`[n, V]`: what a head's first matmul hands to the other two."""


class Entries(NamedTuple, Generic[T]):
    """One device's pairs of a token and a column of its support or its action: each once, by token and then column.

    A segment is one token's entries in one tile of the vocabulary. Spare entries follow the last one.
    """

    segments: T  # [E]: token · tiles + tile, with tokens in row-major order; for a spare entry, the number of segments
    columns: T  # [E]; for a spare entry, the number of columns
    offsets: T  # [segments + 1]


class UnitGradients(NamedTuple, Generic[T]):
    """From a single pass: the inputs' gradients for an upstream gradient of 1."""

    gradients: Inputs[T | None]


class Jacobian(NamedTuple, Generic[T]):
    """From a frozen head: each log-probability's gradient in its own hidden state, up to a known factor."""

    rows: T


class HeldChunk(NamedTuple, Generic[T]):
    """From a head whose tokens fit one chunk."""

    held: ChunkLogits[T] | Exponentials[T]
    indices: T


class EntryLogits(NamedTuple, Generic[T]):
    """From supports."""

    entries: Entries[T]
    logits: T


Carried: TypeAlias = UnitGradients[T] | Jacobian[T] | HeldChunk[T] | EntryLogits[T] | None
"""What a forward pass has prepared of the gradient."""
Scored: TypeAlias = tuple[RowStats[T], Carried[T]]
