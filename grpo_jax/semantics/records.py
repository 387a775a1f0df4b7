"""The records that pass between argument checks, the pipeline and the kernels.

Past the checks, every per-token array is `[B, T]` and every per-sequence array is `[B]`.
Packed input is one row, `[1, N]`, cut into sequences by `cu_seqlens`. Floats are float32, and an array
that a call does not have is None.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""An array of whichever framework is calling, or a block of values inside a kernel."""

Ops: TypeAlias = Any
"""Array functions under NumPy's names: a twin's `arrays` module, or a kernel language's equivalent."""


class Softmax(NamedTuple):
    """How a row of logits becomes a distribution."""

    temperature: float
    softcap: float | None
    vocab_size: int
    offset: int = 0
    entropy: bool = False


@dataclass(frozen=True)
class Variant:
    """The choices that select code, and so compile a kernel of their own."""

    surrogate: str
    ratio_level: str
    kl_estimator: str
    kl_straight_through: bool
    kl_times_ratio: bool
    sequence_mean: bool


class Coefficients(NamedTuple):
    """The objective's numbers, as floats or scalar arrays. A bound that is off is infinite."""

    clip_low: Array
    clip_high: Array
    dual_clip: Array
    tau_positive: Array
    tau_negative: Array
    beta: Array
    kl_clamp: Array
    entropy_coef: Array
    denominator: Array


class Batch(NamedTuple):
    """Every array that the loss treats as a constant, apart from reference logits."""

    actions: Array = None
    mask: Array = None
    old_logps: Array = None
    ref_logps: Array = None
    advantages: Array = None  # per sequence or per token
    weights: Array = None  # per sequence or per token
    lengths: Array = None  # active tokens of each token's sequence, where a single pass needs them
    cu_seqlens: Array = None
    rewards: Array = None
    boundaries: Array = None


class Plan(NamedTuple):
    """Everything about a call that is not an array."""

    softmax: Softmax
    variant: Variant
    group_size: int  # 0 unless groups are uniform
    single_pass: bool = False


class RowStats(NamedTuple):
    """What one read of the logits leaves per token; all 0 where masked.

    The maximum and the log-sum stay apart: their sum would lose digits on large logits.
    """

    logps: Array
    entropy: Array
    top: Array
    log2_total: Array


class Slopes(NamedTuple):
    """Derivatives per token, still to be multiplied by `upstream / denominator`."""

    logp: Array
    entropy: Array
    upstream: Array = None
    denominator: Array = None


class Totals(NamedTuple):
    """Per-sequence totals."""

    sums: Array  # [4, B] float32: policy term, KL term, entropy, old - logp
    counts: Array  # [4, B] int32: active, clipped low, clipped high, invalid actions


class Summary(NamedTuple):
    """The whole batch's figures."""

    loss: Array
    metrics: Array  # [6]: policy loss, KL, entropy, approximate KL, low and high clip fractions
    invalid_actions: Array
    denominator: Array
    totals: Totals


def token_run(record: Any, tokens: slice) -> Any:
    """A record of per-token arrays and scalars, cut to a run of token positions."""
    return type(record)(*(x if x is None or x.ndim == 0 else x[:, tokens] for x in record))
