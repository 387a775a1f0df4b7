"""The objective per token: each variant once, with its value and its slope.

Triton and Mosaic GPU compile these very functions, so they use only arithmetic, comparisons,
positional arguments and `xp`'s elementwise functions. They select instead of multiplying by zero,
because a ratio or a KL term may be infinite.
"""

from typing import Protocol

from grpo_jax.semantics.namespace import A, Elementwise
from grpo_jax.semantics.objective import Coefficients, Variant

INFINITY = float("inf")


def times(xp: Elementwise[A], a: A, b: A) -> A:
    """a·b, where zero times infinity is zero and NaN stays NaN."""
    return xp.where(((a == 0) & (b == b)) | ((b == 0) & (a == a)), 0.0, a * b)


def difference(xp: Elementwise[A], logp: A, other_logp: A) -> A:
    """logp - other. Two policies that both rule a token out agree on it, so -inf - -inf is 0."""
    return xp.where((logp == -INFINITY) & (other_logp == -INFINITY), 0.0, logp - other_logp)


def clamp(xp: Elementwise[A], x: A, low: A, high: A) -> A:
    return xp.where(x < low, low, xp.where(x > high, high, x))


class SurrogateFormula(Protocol):
    __name__: str

    def __call__(self, xp: Elementwise[A], ratio: A, logp: A, advantage: A, c: Coefficients[A], /) -> tuple[A, A, A]:
        """f, its slope in log(ratio), and its slope in logp at a fixed ratio."""


def clip(xp: Elementwise[A], ratio: A, logp: A, advantage: A, c: Coefficients[A]) -> tuple[A, A, A]:
    low = xp.where(advantage >= 0, 0.0, 1.0 - c.clip_low)
    high = xp.where(advantage >= 0, 1.0 + c.clip_high, c.dual_clip)
    flat = (ratio < low) | (ratio > high)
    return clamp(xp, ratio, low, high), xp.where(flat, 0.0, ratio), xp.zeros_like(ratio)


def cispo(xp: Elementwise[A], ratio: A, logp: A, advantage: A, c: Coefficients[A]) -> tuple[A, A, A]:
    weight = clamp(xp, ratio, 1.0 - c.clip_low, 1.0 + c.clip_high)
    return times(xp, weight, logp), xp.zeros_like(ratio), weight


def sapo(xp: Elementwise[A], ratio: A, logp: A, advantage: A, c: Coefficients[A]) -> tuple[A, A, A]:
    tau = xp.where(advantage > 0, c.tau_positive, c.tau_negative)
    decay = xp.exp(-tau * xp.abs(ratio - 1.0))
    larger = 1.0 / (1.0 + decay)  # of sigmoid and 1 - sigmoid; the smaller is decay times this
    gate = xp.where(ratio >= 1.0, larger, decay * larger)
    return 4.0 / tau * gate, times(xp, 4.0 * decay * larger * larger, ratio), xp.zeros_like(ratio)


class EstimatorFormula(Protocol):
    __name__: str

    def __call__(self, xp: Elementwise[A], gap: A, /) -> tuple[A, A]:
        """The KL term and its slope in logp, from gap = ref - logp."""


def k1(xp: Elementwise[A], gap: A) -> tuple[A, A]:
    return -gap, xp.zeros_like(gap) + 1.0


def k2(xp: Elementwise[A], gap: A) -> tuple[A, A]:
    return 0.5 * gap * gap, -gap


def k3(xp: Elementwise[A], gap: A) -> tuple[A, A]:
    # exp(gap) - gap - 1 cancels near zero, so its Taylor series stands in there.
    small = xp.abs(gap) < 0.5
    cubic = 1 / 6 + gap * (1 / 24 + gap * (1 / 120 + gap * (1 / 720 + gap * (1 / 5040 + gap * (1 / 40320)))))
    series = gap * gap * (0.5 + gap * cubic)
    expm1 = xp.where(small, gap + series, xp.exp(gap) - 1.0)
    return xp.where(small, series, xp.where(expm1 == INFINITY, expm1, expm1 - gap)), -expm1


SURROGATES: dict[str, SurrogateFormula] = {"clip": clip, "cispo": cispo, "sapo": sapo}
CUSTOM = "custom"  # the caller's function, which the framework runs outside the kernels
KL_ESTIMATORS: dict[str, EstimatorFormula] = {"k1": k1, "k2": k2, "k3": k3}
EXACT_KLS = ("exact", "exact_forward")  # which a source computes, by `divergence`


def formulas_of(variant: Variant) -> tuple[SurrogateFormula, EstimatorFormula]:
    """The first is never called under the caller's function, nor the second under an exact KL."""
    surrogate = clip if variant.surrogate == CUSTOM else SURROGATES[variant.surrogate]
    return surrogate, k3 if variant.kl_estimator in EXACT_KLS else KL_ESTIMATORS[variant.kl_estimator]


def log_ratio_of(xp: Elementwise[A], logp: A, old_logp: A | None) -> A:
    """logp - old. On-policy it is exactly 0, even where logp is -inf."""
    return xp.where(logp == logp, 0.0, logp) if old_logp is None else difference(xp, logp, old_logp)


def token_terms(
    xp: Elementwise[A],
    surrogate: SurrogateFormula,
    estimator: EstimatorFormula,
    variant: Variant,
    c: Coefficients[A],
    logp: A,
    log_ratio: A,
    ref_logp: A | None,
    advantage: A,
    weight: A | None,
    custom: tuple[A, A] | None,
    valid: A | None,
) -> tuple[A, A, A, A, A, A]:
    """The policy and KL terms, their joint slopes in `log_ratio` and in `logp`, and the two clip flags.

    `custom` is the loss and slope of the caller's function, and replaces the surrogate. Where the advantage or the
    weight is 0 the policy term has no slope, even if logp is NaN, unless the action is not `valid`.
    """
    ratio = xp.exp(log_ratio)
    if custom is None:
        pull = -advantage
        gain, gain_by_ratio, gain_by_logp = surrogate(xp, ratio, logp, advantage, c)
    else:  # NaN is how bad input shows, and the function may have selected it away
        pull, sound = xp.where(advantage == advantage, 1.0, float("nan")), logp == logp
        gain, gain_by_logp = xp.where(sound, custom[0], logp), xp.where(sound, custom[1], logp)
        gain_by_ratio = xp.zeros_like(ratio)
    pull = pull if weight is None else pull * weight
    pull = pull if valid is None else xp.where(valid, pull, float("nan"))
    by_ratio = xp.where(pull == 0, 0.0, times(xp, pull, gain_by_ratio))
    by_logp = xp.where(pull == 0, 0.0, times(xp, pull, gain_by_logp))
    kl = xp.zeros_like(ratio)
    if ref_logp is not None:
        gap = difference(xp, ref_logp, logp)
        kl, kl_slope = estimator(xp, gap)
        kl_slope = xp.where(xp.abs(kl) > c.kl_clamp, 0.0, kl_slope)
        kl = clamp(xp, kl, -c.kl_clamp, c.kl_clamp)
        if variant.kl_straight_through:
            kl_slope = -gap
        if variant.kl_times_ratio:
            kl = times(xp, kl, ratio)
            kl_slope = times(xp, kl_slope, ratio)
            by_ratio = by_ratio + xp.where(c.beta == 0, 0.0, c.beta * kl)
        by_logp = by_logp + xp.where(c.beta == 0, 0.0, c.beta * kl_slope)
    clipped_low = (ratio < 1.0 - c.clip_low) & (advantage < 0)
    clipped_high = (ratio > 1.0 + c.clip_high) & (advantage > 0)
    return times(xp, pull, gain), kl, by_ratio, by_logp, clipped_low, clipped_high


def token_slopes(xp: Elementwise[A], c: Coefficients[A], logp: A, slope: A, length: A | None) -> tuple[A, A]:
    """A token's final slopes in logp and in entropy; `length` is given under a per-sequence mean."""
    by_logp = xp.where(logp == -INFINITY, 0.0, slope)  # no finite change of the logits moves -inf
    by_entropy = xp.zeros_like(logp) - c.entropy_coef
    if length is not None:
        by_logp = by_logp / length
        by_entropy = by_entropy / length
    return by_logp, by_entropy


def exact_kl_terms(xp: Elementwise[A], c: Coefficients[A | float], kl: A, length: A | None) -> tuple[A, A]:
    """A token's exact KL once it is clamped, and the final slope in it."""
    slope = xp.where(kl > c.kl_clamp, 0.0, xp.zeros_like(kl) + c.beta)
    return xp.where(kl > c.kl_clamp, c.kl_clamp, kl), slope if length is None else slope / length


def early_token_slopes(
    xp: Elementwise[A],
    surrogate: SurrogateFormula,
    estimator: EstimatorFormula,
    variant: Variant,
    c: Coefficients[A],
    logp: A,
    old_logp: A | None,
    ref_logp: A | None,
    advantage: A,
    weight: A | None,
    length: A | None,
    custom: tuple[A, A] | None,
    valid: A,
) -> tuple[A, A]:
    """`token_slopes` under a token-level ratio, where no other token matters."""
    log_ratio = log_ratio_of(xp, logp, old_logp)
    terms = token_terms(
        xp, surrogate, estimator, variant, c, logp, log_ratio, ref_logp, advantage, weight, custom, valid
    )
    return token_slopes(xp, c, logp, terms[2] + terms[3], length)


def total_loss(xp: Elementwise[A], c: Coefficients[A], policy: A, kl: A, entropy: A) -> A:
    penalty = xp.where(c.beta == 0, 0.0, c.beta * kl)
    return policy + penalty - xp.where(c.entropy_coef == 0, 0.0, c.entropy_coef * entropy)


def chained(xp: Elementwise[A], upstream: A, slope: A | float) -> A:
    """The chain rule for one output. One that is unused adds nothing, even with an infinite slope."""
    return xp.where(upstream == 0, upstream, upstream * slope)


def ratio_and_kl(xp: Elementwise[A], logp: A, old_logp: A | None, ref_logp: A) -> tuple[A, A, A]:
    """The ratio, which is its own slope in logp, then k3 and its slope."""
    kl, kl_slope = k3(xp, difference(xp, ref_logp, logp))
    return xp.exp(log_ratio_of(xp, logp, old_logp)), kl, kl_slope
