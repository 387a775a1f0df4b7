"""The objective's records: its choices and numbers, and the sums that it gives."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from grpo_jax.semantics.records import Softmax, T


@dataclass(frozen=True)
class Variant:
    """The objective's choices. They select code, and so compile a kernel of their own."""

    surrogate: str
    ratio_level: str
    kl_estimator: str
    kl_straight_through: bool
    kl_times_ratio: bool
    sequence_mean: bool


class Plan(NamedTuple):
    """Everything about a loss that is not an array. None of it changes with B, T or a coefficient."""

    softmax: Softmax
    variant: Variant
    group_size: int  # 0 unless groups are uniform
    single_pass: bool = False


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


class SinglePass(NamedTuple, Generic[T]):
    """What a source needs, beside its batch, to find each token's slope as soon as that token is scored."""

    coefficients: Coefficients[T | float]  # with a denominator
    plan: Plan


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
