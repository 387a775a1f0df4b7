"""The objective's options, declared and validated once."""

import dataclasses
import difflib
import enum
from collections.abc import Collection, Mapping, Sequence
from math import inf
from typing import Any, TypeAlias, TypedDict

import numpy as np

from grpo_jax.semantics.records import Coefficients, Variant
from grpo_jax.semantics.terms import KL_ESTIMATORS, SURROGATES

Scalar: TypeAlias = Any
"""A number, or a scalar array that may be traced or live on a device."""

RATIO_LEVELS = ("token", "sequence", "sequence_token")
DEFAULT_SAPO_TAU = (1.0, 1.05)


class TokenNormalizer(enum.StrEnum):
    """What the sum over tokens is divided by."""

    GLOBAL_ACTIVE_TOKENS = "global_active_tokens"
    PER_SEQUENCE_THEN_MEAN = "per_sequence_then_mean"
    FIXED_CONSTANT = "fixed_constant"


_NORMALIZERS = {member.value: member for member in TokenNormalizer}


class Options(TypedDict, total=False):
    """`Objective`'s fields as keywords."""

    clip_eps: Scalar | Sequence[Scalar]
    beta: Scalar
    normalizer: TokenNormalizer | str
    denominator: Scalar | None
    surrogate: str
    sapo_tau: Sequence[float]
    dual_clip: float | None
    ratio_level: str
    kl_estimator: str
    kl_times_ratio: bool
    kl_clamp: float | None
    entropy_coef: Scalar
    return_entropy: bool
    temperature: float
    softcap: float | None
    vocab_size: int | None


OPTION_NAMES = tuple(Options.__annotations__)
SOFTMAX_OPTIONS = ("temperature", "softcap", "vocab_size")


def nearest(name: object, known: Collection[str]) -> str:
    """The end of an error message: the closest known name, or all of them."""
    close = difflib.get_close_matches(str(name), known, n=1)
    choices = ", ".join(map(repr, known))
    return f"Did you mean {close[0]!r}? Choose from {choices}." if close else f"Choose from {choices}."


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"Unknown {name} {value!r}. {nearest(value, known)}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be a Python int, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return value if isinstance(value, int) else int(value)


def number(name: str, value: Any, *, above: float = -inf, at_least: float = -inf, finite: bool = True) -> float:
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, got {value!r}.")
    if not (value > above and value >= at_least and (value < inf or not finite)):
        bound = f" above {above:g}" if above > -inf else f" of at least {at_least:g}" if at_least > -inf else ""
        raise ValueError(f"{name} must be a {'finite ' if finite else ''}number{bound}, got {value}.")
    return value if isinstance(value, float) else float(value)


def is_dynamic(value: object) -> bool:
    """Whether this is a framework's array, whose value cannot be read without a sync."""
    return not isinstance(value, (int, float, np.generic, np.ndarray)) and hasattr(value, "ndim")


def _scalar(name: str, value: Any, **limits: Any) -> Scalar:
    if not is_dynamic(value):
        return number(name, value, **limits)
    if value.ndim != 0:
        raise ValueError(f"{name} must be a scalar, got an array of shape {list(value.shape)}.")
    return value


def _pair(name: str, value: Any, meaning: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ValueError(f"{name} must be a pair {meaning}, got {value!r}.")
    return value


@dataclasses.dataclass(frozen=True)
class Objective:
    """Which loss to compute. Every field is also a keyword of the loss functions.

    `beta`, `clip_eps`, `entropy_coef` and `denominator` may be traced or device scalars. Those are not
    range-checked or fingerprinted, and count as non-zero.
    """

    clip_eps: Scalar | Sequence[Scalar] = 0.2
    beta: Scalar = 0.0
    normalizer: TokenNormalizer | str = TokenNormalizer.GLOBAL_ACTIVE_TOKENS
    denominator: Scalar | None = None
    surrogate: str = "clip"
    sapo_tau: Sequence[float] = DEFAULT_SAPO_TAU
    dual_clip: float | None = None
    ratio_level: str = "token"
    kl_estimator: str = "k3"
    kl_times_ratio: bool = False
    kl_clamp: float | None = None
    entropy_coef: Scalar = 0.0
    return_entropy: bool = False
    temperature: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._validated().items():
            object.__setattr__(self, name, value)
        if self.normalizer is TokenNormalizer.FIXED_CONSTANT and self.denominator is None:
            raise ValueError("normalizer='fixed_constant' needs denominator, the constant to divide by.")
        if self.dual_clip is not None and self.surrogate != "clip":
            raise ValueError(f"dual_clip has no effect with surrogate={self.surrogate!r}. Drop it or use 'clip'.")
        if self.sapo_tau != DEFAULT_SAPO_TAU and self.surrogate != "sapo":
            raise ValueError(f"sapo_tau has no effect with surrogate={self.surrogate!r}. Drop it or use 'sapo'.")

    def _validated(self) -> dict[str, Any]:
        choice("surrogate", self.surrogate, SURROGATES)
        choice("ratio_level", self.ratio_level, RATIO_LEVELS)
        choice("kl_estimator", self.kl_estimator, [k + plus for k in KL_ESTIMATORS for plus in ("", "+")])
        taus = _pair("sapo_tau", self.sapo_tau, "(for positive advantages, for the others)")
        values: dict[str, Any] = {
            "beta": _scalar("beta", self.beta, at_least=0.0),
            "sapo_tau": tuple(number("sapo_tau", tau, above=0.0) for tau in taus),
            "kl_times_ratio": flag("kl_times_ratio", self.kl_times_ratio),
            "entropy_coef": _scalar("entropy_coef", self.entropy_coef),
            "return_entropy": flag("return_entropy", self.return_entropy),
            "temperature": number("temperature", self.temperature, above=0.0),
        }
        if isinstance(self.clip_eps, (tuple, list)):
            bounds = _pair("clip_eps", self.clip_eps, "(low, high) or one number")
            values["clip_eps"] = tuple(_scalar("clip_eps", eps, at_least=0.0, finite=False) for eps in bounds)
        else:
            values["clip_eps"] = _scalar("clip_eps", self.clip_eps, at_least=0.0, finite=False)
        if not isinstance(self.normalizer, TokenNormalizer):
            values["normalizer"] = _NORMALIZERS[choice("normalizer", self.normalizer, _NORMALIZERS)]
        if self.denominator is not None:
            values["denominator"] = _scalar("denominator", self.denominator, above=0.0)
        if self.dual_clip is not None:
            values["dual_clip"] = number("dual_clip", self.dual_clip, above=1.0, finite=False)
        if self.kl_clamp is not None:
            values["kl_clamp"] = number("kl_clamp", self.kl_clamp, above=0.0, finite=False)
        if self.softcap is not None:
            values["softcap"] = number("softcap", self.softcap, above=0.0)
        if self.vocab_size is not None:
            values["vocab_size"] = integer("vocab_size", self.vocab_size, 1)
        return values

    @property
    def needs_entropy(self) -> bool:
        return self.return_entropy or is_dynamic(self.entropy_coef) or self.entropy_coef != 0

    def reference_options(self) -> list[str]:
        """The options in use that mean nothing without a reference policy."""
        in_use = {
            "beta": is_dynamic(self.beta) or self.beta != 0,
            "kl_estimator": self.kl_estimator != "k3",
            "kl_times_ratio": self.kl_times_ratio,
            "kl_clamp": self.kl_clamp is not None,
        }
        return [name for name, used in in_use.items() if used]

    def variant(self) -> Variant:
        return Variant(
            self.surrogate,
            self.ratio_level,
            self.kl_estimator.removesuffix("+"),
            self.kl_estimator.endswith("+"),
            self.kl_times_ratio,
            self.normalizer is TokenNormalizer.PER_SEQUENCE_THEN_MEAN,
        )

    def coefficients(self) -> Coefficients:
        low, high = self.clip_eps if isinstance(self.clip_eps, tuple) else (self.clip_eps, self.clip_eps)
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

    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def identity(self) -> dict[str, Any]:
        """The numbers and choices that ranks must agree on, with a placeholder for each array."""
        numbers = self.coefficients()._asdict()
        return {
            **{name: value for name, value in self.keywords().items() if name not in ("clip_eps", "sapo_tau")},
            "normalizer": str(self.normalizer),
            **{name: "an array" if is_dynamic(value) else value for name, value in numbers.items()},
        }


_MISPLACED = {
    "inplace_backward": "Only PyTorch's functions that take logits have it; in JAX, XLA manages the buffers.",
    "ref_logits": "Pass the reference as ref_logps.",
    "group_ids": "Pass advantages=group_advantages(rewards, group_ids=...).",
}


def refuse_unknown(keywords: Mapping[str, Any], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            if name in SOFTMAX_OPTIONS:
                raise TypeError(f"{name} concerns logits. Pass it to the function that computes the logps.")
            raise TypeError(f"Unknown keyword {name!r}. {_MISPLACED.get(name) or nearest(name, known)}")
