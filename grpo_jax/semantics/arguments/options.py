"""The objective's options, declared, explained and validated once."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from math import inf
from typing import Generic, Literal, TypeAlias, TypedDict, TypeVar, cast

from grpo_jax.semantics.arguments.validators import (
    choice,
    flag,
    has_values,
    integer,
    is_framework_array,
    number,
    pair,
    scalar,
)
from grpo_jax.semantics.formulas.terms import CUSTOM, EXACT_KLS, KL_ESTIMATORS, SURROGATES
from grpo_jax.semantics.namespace import Shaped
from grpo_jax.semantics.objective import Coefficients, Variant

ArrayT = TypeVar("ArrayT")

Scalar: TypeAlias = float | Shaped
"""A number, or a scalar array that may be traced or live on a device."""

Surrogate: TypeAlias = Literal["clip", "cispo", "sapo"]
SurrogateFunction: TypeAlias = Callable[..., Shaped]
"""`(logp, old_logp, advantage, **extras)` to one token's loss."""

RatioLevel: TypeAlias = Literal["token", "sequence", "sequence_token"]
KLEstimator: TypeAlias = Literal["k1", "k1+", "k2", "k2+", "k3", "k3+", "exact", "exact_forward"]
NormalizerName: TypeAlias = Literal["global_active_tokens", "per_sequence_then_mean", "fixed_constant"]

RATIO_LEVELS = ("token", "sequence", "sequence_token")
DEFAULT_SAPO_TAU = (1.0, 1.05)
_ESTIMATOR_NAMES = (*(name + plus for name in KL_ESTIMATORS for plus in ("", "+")), *EXACT_KLS)


class TokenNormalizer(enum.StrEnum):
    """What the sum over tokens is divided by."""

    GLOBAL_ACTIVE_TOKENS = "global_active_tokens"
    PER_SEQUENCE_THEN_MEAN = "per_sequence_then_mean"
    FIXED_CONSTANT = "fixed_constant"


_NORMALIZERS = {member.value: member for member in TokenNormalizer}


class TermOptions(TypedDict, Generic[ArrayT], total=False):
    """The fields of `Objective` that apply to log-probabilities, as keywords."""

    clip_eps: float | ArrayT | Sequence[float | ArrayT]
    beta: float | ArrayT
    normalizer: TokenNormalizer | NormalizerName
    denominator: float | ArrayT | None
    surrogate: Surrogate | SurrogateFunction
    sapo_tau: Sequence[float]
    dual_clip: float | None
    ratio_level: RatioLevel
    kl_estimator: KLEstimator
    kl_times_ratio: bool
    kl_clamp: float | None
    entropy_coef: float | ArrayT
    return_entropy: bool


class SoftmaxOptions(TypedDict, Generic[ArrayT], total=False):
    """The fields of `Objective` that apply to logits, as keywords."""

    temperature: float | ArrayT
    softcap: float | None
    vocab_size: int | None
    logit_scale: float


class Options(TermOptions[ArrayT], SoftmaxOptions[ArrayT], total=False):
    """All of `Objective`'s fields as keywords."""


OPTION_NAMES = dict.fromkeys(Options.__annotations__)
SOFTMAX_OPTIONS = tuple(SoftmaxOptions.__annotations__)


def checked_softmax(
    temperature: object = 1.0, softcap: object = None, vocab_size: object = None, logit_scale: object = 1.0
) -> SoftmaxOptions[Shaped]:
    """An array of temperatures is checked with the batch."""
    return {
        "temperature": temperature if has_values(temperature) else number("temperature", temperature, above=0.0),
        "logit_scale": number("logit_scale", logit_scale, above=0.0),
        "softcap": None if softcap is None else number("softcap", softcap, above=0.0),
        "vocab_size": None if vocab_size is None else integer("vocab_size", vocab_size, 1),
    }


@dataclasses.dataclass(frozen=True)
class Objective:
    """Which loss to compute. Every field is also a keyword of the loss functions.

    A token with advantage A, weight w and entropy H adds `-w·A·f + beta·KL - entropy_coef·H` to a sum, which the
    normaliser divides. Below, r is the ratio exp(logp - old) and d is ref - logp.

    `beta`, `clip_eps`, `entropy_coef` and `denominator` may be traced or device scalars. Those are not
    range-checked or fingerprinted, and count as non-zero.

    Attributes:
        clip_eps: How far r may move from 1: one number, or `(low, high)` for the range [1 - low, 1 + high].
        beta: The weight of the KL term. Above 0 it needs a reference policy.
        normalizer: `"global_active_tokens"` divides the sum by the number of active tokens.
            `"per_sequence_then_mean"` averages within each sequence, then over the sequences that have an active
            token. `"fixed_constant"` divides by `denominator`.
        denominator: Replaces the normaliser's count of tokens or sequences. With one value for all micro-batches,
            their gradients add up to the whole batch's. It may be 0 only if no token is active.
        surrogate: f. `"clip"` is PPO's: min(r, 1 + high) where A ≥ 0, else max(r, 1 - low). `"cispo"` is logp times
            the clipped r, taken as a constant. `"sapo"` is (4/τ)·sigmoid(τ·(r - 1)). Or a function
            `(logp, old_logp, advantage, **extras)` of one token's scalars, which returns its loss in place of -A·f.
            It runs under the framework's `vmap`, and is differentiated in `logp` and in any `score_logps`.
        sapo_tau: `"sapo"`'s τ where A > 0, and elsewhere.
        dual_clip: With `"clip"`, an upper bound on r where A < 0.
        ratio_level: `"token"` gives each token its own r. `"sequence"` (GSPO) uses the sequence's mean of
            logp - old. `"sequence_token"` has that value but each token's own gradient, which suits per-token
            advantages.
        kl_estimator: `"k1"` is -d, `"k2"` is d²/2 and `"k3"` is exp(d) - d - 1. A trailing `+` keeps the value and
            takes k2's gradient. `"exact"` is KL(policy ‖ reference) over the whole vocabulary or the support, and
            `"exact_forward"` is KL(reference ‖ policy). Those two need the reference's logits or head.
        kl_times_ratio: Multiply the KL term by r, which corrects it for sampling from the old policy.
        kl_clamp: Clamp the KL term to ±this, before any product with r.
        entropy_coef: The weight of the entropy bonus.
        return_entropy: Report the entropy even if `entropy_coef` is 0.
        temperature: Divides the policy's and the reference's logits, after any cap. It may be an array: a scalar,
            or shaped like `token_weights`.
        softcap: Replaces each logit x with softcap·tanh(x / softcap), as Gemma 2 does.
        vocab_size: The real size of a padded vocabulary. Columns from this one on are ignored.
        logit_scale: Multiplies each logit, before any cap.

    >>> Objective(clip_eps=[0.2, 0.28], normalizer="per_sequence_then_mean").clip_eps
    (0.2, 0.28)
    """

    clip_eps: Scalar | Sequence[Scalar] = 0.2
    beta: Scalar = 0.0
    normalizer: TokenNormalizer | NormalizerName = TokenNormalizer.GLOBAL_ACTIVE_TOKENS
    denominator: Scalar | None = None
    surrogate: Surrogate | SurrogateFunction = "clip"
    sapo_tau: Sequence[float] = DEFAULT_SAPO_TAU
    dual_clip: float | None = None
    ratio_level: RatioLevel = "token"
    kl_estimator: KLEstimator = "k3"
    kl_times_ratio: bool = False
    kl_clamp: float | None = None
    entropy_coef: Scalar = 0.0
    return_entropy: bool = False
    temperature: float | Shaped = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        for name, value in self._validated().items():
            object.__setattr__(self, name, value)
        if self.normalizer is TokenNormalizer.FIXED_CONSTANT and self.denominator is None:
            raise ValueError("normalizer='fixed_constant' needs denominator, the constant to divide by.")
        if self.dual_clip is not None and self.surrogate != "clip":
            raise ValueError(f"dual_clip has no effect with surrogate={self.surrogate!r}. Drop it or use 'clip'.")
        if self.sapo_tau != DEFAULT_SAPO_TAU and self.surrogate != "sapo":
            raise ValueError(f"sapo_tau has no effect with surrogate={self.surrogate!r}. Drop it or use 'sapo'.")
        if self.kl_times_ratio and self.kl_is_exact:
            raise ValueError(
                f"kl_times_ratio cannot go with kl_estimator={self.kl_estimator!r}, which does not depend on the token "
                "that was sampled, and so needs no correction. Drop it."
            )
        if callable(self.surrogate) and self.ratio_level != "token":
            raise ValueError(
                f"ratio_level={self.ratio_level!r} cannot go with a surrogate function, which sees one token. Drop it, "
                "or write the objective on the log-probabilities from token_logps."
            )

    def _validated(self) -> dict[str, object]:
        if not callable(self.surrogate):
            choice("surrogate", self.surrogate, SURROGATES)
        choice("ratio_level", self.ratio_level, RATIO_LEVELS)
        choice("kl_estimator", self.kl_estimator, _ESTIMATOR_NAMES)
        positive, negative = pair("sapo_tau", self.sapo_tau, "(for positive advantages, for the others)")
        values: dict[str, object] = {
            "sapo_tau": (number("sapo_tau", positive, above=0.0), number("sapo_tau", negative, above=0.0)),
            "beta": scalar("beta", self.beta, at_least=0.0),
            "kl_times_ratio": flag("kl_times_ratio", self.kl_times_ratio),
            "entropy_coef": scalar("entropy_coef", self.entropy_coef),
            "return_entropy": flag("return_entropy", self.return_entropy),
            **checked_softmax(self.temperature, self.softcap, self.vocab_size, self.logit_scale),
        }
        if isinstance(self.clip_eps, (tuple, list)):
            bounds = pair("clip_eps", self.clip_eps, "(low, high) or one number")
            values["clip_eps"] = tuple([scalar("clip_eps", eps, at_least=0.0, finite=False) for eps in bounds])
        else:
            values["clip_eps"] = scalar("clip_eps", self.clip_eps, at_least=0.0, finite=False)
        if not isinstance(self.normalizer, TokenNormalizer):
            values["normalizer"] = _NORMALIZERS[choice("normalizer", self.normalizer, _NORMALIZERS)]
        if self.denominator is not None:
            values["denominator"] = scalar("denominator", self.denominator, at_least=0.0)
        if self.dual_clip is not None:
            values["dual_clip"] = number("dual_clip", self.dual_clip, above=1.0, finite=False)
        if self.kl_clamp is not None:
            values["kl_clamp"] = number("kl_clamp", self.kl_clamp, above=0.0, finite=False)
        return values

    @property
    def has_entropy_bonus(self) -> bool:
        return is_framework_array(self.entropy_coef) or self.entropy_coef != 0

    @property
    def needs_entropy(self) -> bool:
        return self.return_entropy or self.has_entropy_bonus

    @property
    def needs_reference(self) -> bool:
        return is_framework_array(self.beta) or self.beta != 0

    @property
    def kl_is_exact(self) -> bool:
        return self.kl_estimator in EXACT_KLS

    def variant(self) -> Variant:
        return Variant(
            CUSTOM if callable(self.surrogate) else self.surrogate,
            self.ratio_level,
            self.kl_estimator.removesuffix("+"),
            self.kl_estimator.endswith("+"),
            self.kl_times_ratio,
            self.normalizer is TokenNormalizer.PER_SEQUENCE_THEN_MEAN,
        )

    def coefficients(self) -> Coefficients[Scalar]:
        low, high = self.clip_eps if isinstance(self.clip_eps, tuple) else [cast(Scalar, self.clip_eps)] * 2
        return Coefficients(
            low,
            high,
            inf if self.dual_clip is None else self.dual_clip,
            self.sapo_tau[0],
            self.sapo_tau[1],
            self.beta,
            inf if self.kl_clamp is None else self.kl_clamp,
            self.entropy_coef,
            self.denominator,
        )

    def keywords(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def identity(self) -> dict[str, object]:
        """The numbers and choices that ranks must agree on, with a placeholder for each array."""
        numbers = {**self.coefficients()._asdict(), "temperature": self.temperature}
        return {
            **{name: value for name, value in self.keywords().items() if name not in ("clip_eps", "sapo_tau")},
            "normalizer": str(self.normalizer),
            "surrogate": name_of(self.surrogate) if callable(self.surrogate) else self.surrogate,
            **{name: "an array" if has_values(value) else value for name, value in numbers.items()},
        }


def name_of(function: object) -> str:
    """The same in every process, unlike its repr."""
    inner = getattr(function, "func", function)  # of a functools.partial
    return f"the function {getattr(inner, '__qualname__', type(inner).__qualname__)}"
