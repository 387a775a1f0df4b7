"""The records that pass between argument checks, the pipeline and the kernels.

Past the checks, every per-token array is `[B, T]` and every per-sequence array is `[B]`.
Packed input is one row, `[1, N]`, cut into sequences by `cu_seqlens`. Floats are float32, and an array
that a call does not have is None. A slope is the derivative of the loss's sum in one token's value.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

from grpo_jax.semantics.namespace import Shaped

T = TypeVar("T", covariant=True)
Value = TypeVar("Value")
Record = TypeVar("Record", bound=tuple[Any, ...])

SourceName: TypeAlias = Literal["logits", "head", "logps"]
EntropySlope: TypeAlias = Literal["never", "perhaps", "always"]
"""Whether the entropy will get a gradient, as far as a forward pass can know."""


class RefSoftmax(NamedTuple):
    """How the reference's logits become a distribution for an exact KL, and which KL that is."""

    forward: bool  # KL(reference ‖ policy)
    softcap: float | None  # over its own logit scale
    scale: float | None  # its logit scale over the policy's, unless that is 1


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
    reference: RefSoftmax | None = None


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
    score_ids: T | None = None  # its slopes in `score_logps`


class Batch(NamedTuple, Generic[T]):
    """Every array that the loss treats as a constant, apart from the reference's logits or head."""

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
    score_ids: T | None = None  # [B, T, 1 + K]: the action, and then the caller's, with -1 for none

    def for_scoring(self, masked: bool = True) -> "Batch[T]":
        """What a log-probability and its gradient depend on."""
        return Batch(
            self.actions,
            self.mask if masked else None,
            live=self.live,
            temperature=self.temperature,
            inverse_temperature=self.inverse_temperature,
            support=self.support,
            score_ids=self.score_ids,
        )


class ScoreIdStats(NamedTuple, Generic[T]):
    """Each token's values at its `score_ids`."""

    logps: T
    logits: T
    ref_logits: T | None = None  # under an exact KL


class Divergence(NamedTuple, Generic[T]):
    """Each token's exact KL, and what its gradient needs. `formulas.divergence` has the method."""

    kl: T
    top: T  # as the KL's own kernel rounded it, so that equal rows cancel exactly
    ref_top: T
    ref_log2_total: T
    centre: T


class RowStats(NamedTuple, Generic[T]):
    """What one read of the logits leaves per token; all 0 where masked.

    The maximum and the log-sum stay apart: their sum would lose digits on large logits.
    """

    logps: T
    entropy: T
    top: T
    log2_total: T
    score_ids: ScoreIdStats[T] | None = None
    divergence: Divergence[T] | None = None


class Slopes(NamedTuple, Generic[T]):
    """Derivatives per token, still to be multiplied by `upstream / denominator` if those are there."""

    logp: T
    entropy: T | None
    upstream: T | None = None
    denominator: T | None = None
    score_ids: T | None = None  # [B, T, K], in the log-probabilities of the score ids
    kl: T | None = None  # in the exact KL


class Backward(NamedTuple, Generic[T]):
    """What a backward pass knows of each token."""

    batch: Batch[T]
    stats: RowStats[T]
    slopes: Slopes[T]


def present(value: Value | None) -> Value:
    """A field that this kind of call always has."""
    assert value is not None
    return value


def row_stats_of(fields: Iterable[Value]) -> RowStats[Value]:
    """From the four fields that every call has."""
    logps, entropy, top, log2_total = fields
    return RowStats(logps, entropy, top, log2_total)


def new_stats(
    new: Callable[[tuple[int, ...]], Value], tokens: Shaped, ids: Shaped | None, paired: bool
) -> RowStats[Value]:
    """For a call with these `score_ids` and, if it is `paired`, an exact KL. `new` makes an array of a shape."""
    at_ids = None if ids is None else ScoreIdStats(new(ids.shape), new(ids.shape), new(ids.shape) if paired else None)
    divergence = Divergence(*[new(tokens.shape) for _ in Divergence._fields]) if paired else None
    return RowStats(new(tokens.shape), new(tokens.shape), new(tokens.shape), new(tokens.shape), at_ids, divergence)


def map_arrays(function: Callable[[Any], Any], record: Record) -> Record:
    """`function` of each array that has an axis, in a record and the tuples inside it."""
    fields = list(record)
    for place, x in enumerate(fields):
        if x is None:  # as most are, and this test is the cheapest
            continue
        if isinstance(x, tuple):
            fields[place] = map_arrays(function, x)
        elif getattr(x, "ndim", 0):
            fields[place] = function(x)
    return cast(Record, getattr(record, "_make", tuple)(fields))


def cut(record: Record, at: tuple[slice, slice]) -> Record:
    """A record of per-token arrays and scalars, cut to some sequences and positions."""
    return map_arrays(lambda x: x[at], record)
