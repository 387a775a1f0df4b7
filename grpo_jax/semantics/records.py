"""The records that pass between argument checks, the pipeline and the kernels.

Past the checks, every per-token array is `[B, T]` and every per-sequence array is `[B]`.
Packed input is one row, `[1, N]`, cut into sequences by `cu_seqlens`. Floats are float32, and an array
that a call does not have is None. A slope is the derivative of the loss's sum in one token's value.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T", covariant=True)
Value = TypeVar("Value")
Record = TypeVar("Record", bound=tuple[Any, ...])

SourceName: TypeAlias = Literal["logits", "head", "logps"]
EntropySlope: TypeAlias = Literal["never", "perhaps", "always"]
"""Whether the entropy will get a gradient, as far as a forward pass can know."""


class Softmax(NamedTuple):
    """How a row of logits becomes a distribution."""

    temperature: float
    softcap: float | None
    vocab_size: int
    offset: int = 0  # the row that scores the first token
    entropy: bool = False


@dataclass(frozen=True)
class Variant:
    """The objective's choices. They select code, and so compile a kernel of their own."""

    surrogate: str
    ratio_level: str
    kl_estimator: str
    kl_straight_through: bool
    kl_times_ratio: bool
    sequence_mean: bool


class Coefficients(NamedTuple, Generic[T]):
    """The objective's numbers, as floats or scalar arrays. A bound that is off is infinite."""

    clip_low: T
    clip_high: T
    dual_clip: T
    tau_positive: T
    tau_negative: T
    beta: T
    kl_clamp: T
    entropy_coef: T
    denominator: T | None


class Inputs(NamedTuple, Generic[T]):
    """The differentiable arrays of a call, or something about each of them, such as its gradient."""

    scores: T  # logits, hidden states or log-probabilities
    weight: T | None = None
    bias: T | None = None
    entropy: T | None = None  # beside log-probabilities


Gradients: TypeAlias = Inputs[Value | None]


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
    moving: T | None = None  # the active tokens that may have a slope, where a source can skip the others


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


class Totals(NamedTuple, Generic[T]):
    """Per-sequence totals."""

    sums: T  # [4, B] float32: policy term, KL term, entropy, old - logp
    counts: T  # [4, B] int32: active, clipped low, clipped high, invalid actions


class Summary(NamedTuple, Generic[T]):
    """The whole batch's figures."""

    loss: T
    metrics: T  # [6]: policy loss, KL, entropy, approximate KL, low and high clip fractions
    invalid_actions: T
    denominator: T
    totals: Totals[T]


class Held(NamedTuple, Generic[T]):
    """A chunk of a linear head between its first matmul and the others."""

    matrix: T  # logits or, with `norms`, the exponentials that `fused` describes
    norms: T | None = None


class Carried(NamedTuple, Generic[T]):
    """What a forward pass has prepared of the gradient. It is one of three things."""

    unit_gradients: Inputs[T | None] | None = None  # from a single pass: those for an upstream gradient of 1
    directions: T | None = None  # from a frozen head: each log-probability's gradient in its own hidden state
    held: Held[T] | None = None  # from a head whose batch is one chunk
    held_tokens: T | None = None  # which tokens that has; None is all


class Evaluation(NamedTuple, Generic[T]):
    """What a loss's forward pass leaves."""

    summary: Summary[T]
    advantages: T
    stats: RowStats[T]
    slopes: Slopes[T]
    carried: Carried[T] | None


def present(value: Value | None) -> Value:
    """A field that this kind of call always has."""
    assert value is not None
    return value


def cut(record: Record, at: tuple[slice, slice]) -> Record:
    """A flat record of per-token arrays and scalars, cut to some sequences and positions."""
    return type(record)(*[x if x is None or x.ndim == 0 else x[at] for x in record])
