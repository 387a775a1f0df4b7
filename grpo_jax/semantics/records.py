"""The records that pass between argument checks, the pipeline and the kernels.

Past the checks, every per-token array is `[B, T]` and every per-sequence array is `[B]`.
Packed input is one row, `[1, N]`, cut into sequences by `cu_seqlens`. Floats are float32, and an array
that a call does not have is None. A slope is the derivative of the loss's sum in one token's value.
"""

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

T = TypeVar("T", covariant=True)
Value = TypeVar("Value")
Record = TypeVar("Record", bound=tuple[Any, ...])

SourceName: TypeAlias = Literal["logits", "head", "logps"]
EntropySlope: TypeAlias = Literal["never", "perhaps", "always"]
"""Whether the entropy will get a gradient, as far as a forward pass can know."""


class Softmax(NamedTuple):
    """How a row of logits becomes a distribution, apart from each token's temperature.

    c·tanh(s·x / c) is s·(c/s)·tanh(x / (c/s)), so a logit scale s only changes the cap and the temperature, and no
    kernel knows of it.
    """

    softcap: float | None  # over the logit scale
    vocab_size: int
    logit_scale: float = 1.0
    offset: int = 0  # the row that scores the first token
    entropy: bool = False


class Inputs(NamedTuple, Generic[T]):
    """The differentiable arrays of a call, or something about each of them, such as its gradient."""

    scores: T  # logits, hidden states or log-probabilities
    weight: T | None = None
    bias: T | None = None
    entropy: T | None = None  # beside log-probabilities


Gradients: TypeAlias = Inputs[Value | None]


class Support(NamedTuple, Generic[T]):
    """The ids that each token was drawn from, as the caller listed them: in any order, repeated, or padded with -1."""

    ids: T  # [B, T, K], or flat
    starts: T | None = None  # each token's stretch of flat ids
    ends: T | None = None


class CustomTerms(NamedTuple, Generic[T]):
    """What the caller's surrogate gives for each token."""

    loss: T
    slope: T


class Batch(NamedTuple, Generic[T]):
    """Every array that the loss treats as a constant, apart from reference logits."""

    actions: T | None = None
    mask: T | None = None
    old_logps: T | None = None
    ref_logps: T | None = None
    advantages: T | None = None  # per sequence or per token
    weights: T | None = None  # per sequence or per token
    lengths: T | None = None  # active tokens of each token's sequence, where a single pass needs them
    cu_seqlens: T | None = None
    rewards: T | None = None  # as `Framework.precise` gives them
    boundaries: T | None = None
    live: T | None = None  # the active tokens that may have a slope, where a source can skip the others
    temperature: T | float | None = None  # a scalar, or per token
    inverse_temperature: T | float | None = None  # times the logit scale; a source gets this one, and never a 0-d array
    support: Support[T] | None = None
    extras: tuple[T, ...] | None = None  # for the caller's surrogate: scalars, or per sequence or per token
    custom: CustomTerms[T] | None = None

    def for_scoring(self) -> "Batch[T]":
        """What a log-probability and its gradient depend on."""
        return Batch(
            self.actions,
            self.mask,
            live=self.live,
            temperature=self.temperature,
            inverse_temperature=self.inverse_temperature,
            support=self.support,
        )


class RowStats(NamedTuple, Generic[T]):
    """What one read of the logits leaves per token; all 0 where masked.

    The maximum and the log-sum stay apart: their sum would lose digits on large logits.
    """

    logps: T
    entropy: T
    top: T
    log2_total: T


class Slopes(NamedTuple, Generic[T]):
    """Derivatives per token, still to be multiplied by `upstream / denominator` if those are there."""

    logp: T
    entropy: T | None
    upstream: T | None = None
    denominator: T | None = None


class Backward(NamedTuple, Generic[T]):
    """What a backward pass knows of each token."""

    batch: Batch[T]
    stats: RowStats[T]
    slopes: Slopes[T]


def present(value: Value | None) -> Value:
    """A field that this kind of call always has."""
    assert value is not None
    return value


def map_arrays(function: Callable[[Any], Any], record: Record) -> Record:
    """`function` of each array that has an axis, in a record and the tuples inside it."""
    fields = [
        map_arrays(function, x) if isinstance(x, tuple) else function(x) if getattr(x, "ndim", 0) else x for x in record
    ]
    return cast(Record, getattr(record, "_make", tuple)(fields))


def cut(record: Record, at: tuple[slice, slice]) -> Record:
    """A record of per-token arrays and scalars, cut to some sequences and positions."""
    return map_arrays(lambda x: x[at], record)
