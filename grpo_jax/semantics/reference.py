"""The loss and its gradient in float64 NumPy, written for reading and apart from the code that it checks.

It takes input that is already known to be valid, and loops over sequences.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.semantics.arguments.options import Objective, Options
from grpo_jax.semantics.records import present

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Reference:
    """`GRPOLossResult`'s figures, and `grad`, the gradient of the loss in the policy logits."""

    loss: float
    policy_loss: float
    kl: float
    entropy: float
    clip_fraction_low: float
    clip_fraction_high: float
    approx_kl: float
    per_sequence_policy: Floats
    per_sequence_kl: Floats
    per_sequence_active_tokens: NDArray[np.int64]
    advantages: Floats
    logps: Floats
    grad: Floats


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values).astype(np.float64)


def group_advantages(
    rewards: ArrayLike,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | None = None,
    group_ids: Iterable[Hashable] | None = None,
    std: str | None = "group",
    ddof: int = 0,
    eps: float = 1e-6,
    eps_mode: str = "floor",
    leave_one_out: bool = False,
    nan_policy: str = "propagate",
) -> Floats:
    values = _floats(rewards)
    if samples_per_prompt is not None:
        group_ids = np.arange(len(values)) // samples_per_prompt
    elif group_boundaries is not None:
        group_ids = np.repeat(np.arange(len(group_boundaries) - 1), np.diff(group_boundaries))
    numbers: dict[Hashable, int] = {}
    labels = np.array([numbers.setdefault(label, len(numbers)) for label in present(group_ids)], np.int64)
    kept = ~np.isnan(values) if nan_policy == "omit" else np.ones(len(values), bool)
    advantages = np.zeros_like(values)
    for label in np.unique(labels[kept]):
        members = kept & (labels == label)
        group = values[members] - values[members][0]
        baseline = (group.sum() - group) / max(len(group) - 1, 1) if leave_one_out else group.mean()
        divisor = 1.0
        if std is not None:
            sample = group if std == "group" else values[kept]
            spread = np.sqrt(((sample - sample.mean()) ** 2).sum() / max(len(sample) - ddof, 1))
            divisor = spread + eps if eps_mode == "add" else np.maximum(spread, eps)
        advantages[members] = (group - baseline) / (divisor or 1.0)
    return advantages


class Distribution:
    """The policy at each of `[..., V]` logits. `temperature` may be `[...]`, and `support` marks the columns in use."""

    def __init__(
        self,
        logits: ArrayLike,
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        vocab_size: int | None = None,
        logit_scale: float = 1.0,
        support: ArrayLike = True,
    ) -> None:
        x, temperature = np.where(support, _floats(logits) * logit_scale, -np.inf), _floats(temperature)[..., None]
        self.allowed = (x != -np.inf) & (np.arange(x.shape[-1]) < (vocab_size or x.shape[-1]))
        x = np.where(self.allowed, np.where(x == np.inf, np.nan, x), 0.0)
        with np.errstate(over="ignore"):
            self.chain = (1.0 if softcap is None else np.cosh(x / softcap) ** -2) * logit_scale / temperature
        z = np.where(self.allowed, (x if softcap is None else softcap * np.tanh(x / softcap)) / temperature, -np.inf)
        z = z - z.max(-1, keepdims=True)
        # The top's own 1 is left to log1p, or a near-certain token would lose its digits even in float64.
        is_top = np.arange(z.shape[-1]) == z.argmax(-1, keepdims=True)
        self.log_p = z - np.log1p(np.where(is_top, np.expm1(z), np.exp(z)).sum(-1, keepdims=True))
        self.p = np.exp(self.log_p)
        self.p_log_p = self.p * np.where(self.allowed, self.log_p, 0.0)
        self.entropy = -self.p_log_p.sum(-1)

    def logps(self, actions: ArrayLike) -> Floats:
        return np.take_along_axis(self.log_p, np.asarray(actions, np.int64)[..., None], -1)[..., 0]

    def pullback(self, actions: ArrayLike, by_logp: ArrayLike, by_entropy: ArrayLike = 0.0) -> Floats:
        """The gradient of Σ by_logp·logp + by_entropy·entropy in the logits."""
        one_hot = np.arange(self.p.shape[-1]) == np.asarray(actions)[..., None]
        by_logit = np.where(one_hot, -np.expm1(self.log_p), -self.p)
        of_logp = np.where(self.logps(actions) == -np.inf, 0.0, by_logp)[..., None] * by_logit
        of_entropy = -_floats(by_entropy)[..., None] * (self.p_log_p + self.p * self.entropy[..., None])
        return (of_logp + of_entropy) * self.chain

    def score_logps(self, ids: ArrayLike) -> Floats:
        """At `[..., K]` ids, and 0 at -1."""
        return np.where(np.asarray(ids) == -1, 0.0, np.take_along_axis(self.log_p, np.asarray(ids, np.int64), -1))

    def score_id_pullback(self, ids: ArrayLike, slopes: ArrayLike) -> Floats:
        """The gradient of Σ slopes·score_logps in the logits."""
        each = zip(np.moveaxis(np.asarray(ids), -1, 0), np.moveaxis(_floats(slopes), -1, 0), strict=True)
        return np.sum([self.pullback(own, np.where(own == -1, 0.0, slope)) for own, slope in each], 0)


def exact_kl(policy: Distribution, reference: Distribution, forward: bool) -> tuple[Floats, Floats]:
    """Each row's KL, and its gradient in the policy's logits."""
    lead, other = (reference, policy) if forward else (policy, reference)
    with np.errstate(invalid="ignore"):
        log_ratio = np.where(lead.allowed, lead.log_p - other.log_p, 0.0)
        kl = np.where(log_ratio == np.inf, np.inf, lead.p * log_ratio).sum(-1)
        slopes = policy.p - reference.p if forward else policy.p * (log_ratio - kl[..., None])
    return kl, slopes * policy.chain


def supported_columns(
    actions: ArrayLike, columns: int, ids: ArrayLike, offsets: Sequence[int] | None = None
) -> NDArray[np.bool_]:
    """`[..., columns]`: each token's support and its action. Ids outside the columns are left out."""
    chosen, listed = np.asarray(actions), np.asarray(ids)
    rows = listed.reshape(chosen.size, -1) if offsets is None else [listed[a:b] for a, b in pairwise(offsets)]
    flags = [np.isin(np.arange(columns), [action, *row]) for action, row in zip(chosen.flat, rows, strict=True)]
    return np.reshape(flags, (*chosen.shape, columns))


# A surrogate gives f, df/dr, and df/dlogp at a fixed r. `bounds` are 1 - low and 1 + high.
Pieces: TypeAlias = tuple[Floats, Floats, Floats]


def _clip(o: Objective, bounds: tuple[float, float], r: Floats, logp: Floats, a: Floats) -> Pieces:
    f = np.where(a >= 0, np.minimum(r, bounds[1]), np.clip(r, bounds[0], o.dual_clip or np.inf))
    return f, _floats(f == r), np.zeros_like(r)


def _cispo(o: Objective, bounds: tuple[float, float], r: Floats, logp: Floats, a: Floats) -> Pieces:
    return np.clip(r, *bounds) * logp, np.zeros_like(r), np.clip(r, *bounds)


def _sapo(o: Objective, bounds: tuple[float, float], r: Floats, logp: Floats, a: Floats) -> Pieces:
    tau = np.where(a > 0, *o.sapo_tau)
    sigmoid = (1 + np.tanh(tau * (r - 1) / 2)) / 2
    return 4 / tau * sigmoid, 4 * sigmoid * (1 - sigmoid), np.zeros_like(r)


SURROGATES = {"clip": _clip, "cispo": _cispo, "sapo": _sapo}


def _difference(logp: Floats, other: Floats) -> Floats:
    return np.subtract(logp, other, out=np.zeros_like(logp), where=(logp != -np.inf) | (other != -np.inf))


def _kl(o: Objective, d: Floats) -> tuple[Floats, Floats]:
    """The estimate, clamped, and its derivative in d."""
    value, slope = {"k1": (-d, -np.ones_like(d)), "k2": (d**2 / 2, d), "k3": (np.expm1(d) - d, np.expm1(d))}[
        o.kl_estimator.removesuffix("+")
    ]
    bound = o.kl_clamp or np.inf
    return np.clip(value, -bound, bound), d if o.kl_estimator.endswith("+") else slope * (abs(value) <= bound)


def _custom(function: Callable[..., Any], logp: Floats, *constants: Floats, **extras: Floats) -> tuple[Floats, Floats]:
    """The loss of a function written in NumPy, and its slope by a central difference."""
    step = 1e-6
    below, value, above = (function(logp + shift, *constants, **extras) for shift in (-step, 0.0, step))
    return value, (above - below) / (2 * step)


def _score_id_slopes(function: Callable[..., Any], *constants: Floats, score_logps: Floats, **extras: Floats) -> Floats:
    """Likewise in `score_logps`, whose K is the last axis of what the function gets."""
    steps = 1e-6 * np.eye(score_logps.shape[-1])
    below, above = ([function(*constants, score_logps=score_logps + x, **extras) for x in xs] for xs in (-steps, steps))
    return (np.stack(above, -1) - np.stack(below, -1)) / 2e-6


def _per_token(given: ArrayLike, token_shape: tuple[int, ...] | None, sequence: int, at: Any) -> Floats:
    values = _floats(given)
    if token_shape in (values.shape, values.shape[:-1]):
        return values[at]
    return np.full(len(at[-1]), values.reshape(-1)[sequence if values.ndim else 0])


def grpo_loss(
    policy_logits: ArrayLike,
    ref_logits: ArrayLike | None = None,
    action_ids: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    completion_mask: ArrayLike | None = None,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | None = None,
    advantages: ArrayLike | None = None,
    ref_logps: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    cu_seqlens: Sequence[int] | None = None,
    logits_offset: int | None = None,
    support_ids: ArrayLike | None = None,
    support_offsets: Sequence[int] | None = None,
    score_ids: ArrayLike | None = None,
    extras: Mapping[str, ArrayLike] | None = None,
    **options: Unpack[Options[float]],
) -> Reference:
    o = Objective(**options)
    eps_low, eps_high = np.broadcast_to(np.asarray(o.clip_eps, np.float64), 2)
    low, high = 1 - eps_low, 1 + eps_high
    beta, entropy_coef = options.get("beta", 0.0), options.get("entropy_coef", 0.0)
    denominator = options.get("denominator")
    logits, actions = np.asarray(policy_logits), np.asarray(action_ids)
    mask = np.ones(actions.shape, bool) if completion_mask is None else np.asarray(completion_mask) != 0
    if rewards is not None:
        advantages = group_advantages(rewards, samples_per_prompt=samples_per_prompt, group_boundaries=group_boundaries)
    elif advantages is None:
        advantages = np.zeros(len(mask) if cu_seqlens is None else len(cu_seqlens) - 1)
    used_advantages = _floats(np.asarray(advantages))

    # Each sequence's active tokens, as an index into per-token arrays.
    sequences: list[Any] = (
        [(b, np.flatnonzero(row)) for b, row in enumerate(mask)]
        if cu_seqlens is None
        else [(start + np.flatnonzero(mask[start:end]),) for start, end in pairwise(cu_seqlens)]
    )
    lengths = np.array([len(at[-1]) for at in sequences], np.int64)
    tokens = max(int(lengths.sum()), 1)
    share = np.full(len(lengths), 1 / (denominator or tokens))
    if o.normalizer == "per_sequence_then_mean":
        share = 1 / np.maximum(lengths, 1) / (denominator or max(int((lengths > 0).sum()), 1))

    support = np.ones((*mask.shape, 1), bool)
    if support_ids is not None:
        support = supported_columns(actions, logits.shape[-1], support_ids, support_offsets)
    totals = np.zeros((6, len(lengths)))
    logps, grad = np.zeros(mask.shape), np.zeros(logits.shape)
    for b in np.flatnonzero(lengths).tolist():
        at = sequences[b]
        rows, chosen = (*at[:-1], at[-1] + (logits_offset or 0)), actions[at]
        temperature = _per_token(options.get("temperature", 1.0), mask.shape, b, at)
        softmax = temperature, o.softcap, o.vocab_size, o.logit_scale, support[at]
        policy = Distribution(logits[rows], *softmax)
        logp = logps[at] = policy.logps(chosen)
        a = _per_token(used_advantages, mask.shape if rewards is None else None, b, at)
        w = _per_token(1.0 if token_weights is None else token_weights, mask.shape, b, at)
        old = logp if old_logps is None else _floats(old_logps)[at]
        log_r = np.zeros_like(logp) if old_logps is None else _difference(logp, old)
        r = np.exp(log_r if o.ratio_level == "token" else np.full_like(logp, log_r.mean()))

        if callable(o.surrogate):
            own = {name: _per_token(value, mask.shape, b, at) for name, value in (extras or {}).items()}
            if score_ids is not None:
                own["score_logps"] = policy.score_logps(ids := np.asarray(score_ids)[at])
                slopes = w[:, None] * _score_id_slopes(o.surrogate, logp, old, a, **own)
                grad[rows] += share[b] * policy.score_id_pullback(ids, slopes)
            value, slope = _custom(o.surrogate, logp, old, a, **own)
            term, by_r, by_logp = w * value, np.zeros_like(r), w * slope
        else:
            term, by_r, by_logp = (-w * a * x for x in SURROGATES[o.surrogate](o, (low, high), r, logp, a))
        kl = np.zeros_like(logp)
        if ref_logits is not None and o.kl_estimator.startswith("exact"):
            reference = Distribution(np.asarray(ref_logits)[rows], *softmax)
            kl, by_logits = exact_kl(policy, reference, o.kl_estimator == "exact_forward")
            bound = o.kl_clamp or np.inf
            if beta:
                grad[rows] += share[b] * beta * np.where(kl[:, None] > bound, 0.0, by_logits)
            kl = np.minimum(kl, bound)
        elif ref_logits is not None or ref_logps is not None:
            if ref_logps is None:
                ref = Distribution(np.asarray(ref_logits)[rows], *softmax).logps(chosen)
            else:
                ref = _floats(ref_logps)[at]
            kl, kl_by_d = _kl(o, _difference(ref, logp))
            if beta:
                by_logp = by_logp - beta * kl_by_d * (r if o.kl_times_ratio else 1.0)
                by_r = by_r + (beta * kl if o.kl_times_ratio else 0.0)
            kl = kl * r if o.kl_times_ratio else kl

        by_logp = by_logp + ((by_r * r).mean() if o.ratio_level == "sequence" else by_r * r)
        grad[rows] += share[b] * policy.pullback(chosen, by_logp, -entropy_coef)
        columns = (term, kl, policy.entropy, (r < low) & (a < 0), (r > high) & (a > 0), -log_r)
        totals[:, b] = [column.sum() for column in columns]

    policy_loss, kl_loss, entropy = (totals[:3] * share).sum(1)
    clip_fraction_low, clip_fraction_high, approx_kl = totals[3:].sum(1) / tokens
    loss = policy_loss + (beta * kl_loss if beta else 0.0) - entropy_coef * entropy
    return Reference(
        loss=loss,
        policy_loss=policy_loss,
        kl=kl_loss,
        entropy=entropy,
        clip_fraction_low=clip_fraction_low,
        clip_fraction_high=clip_fraction_high,
        approx_kl=approx_kl,
        per_sequence_policy=totals[0],
        per_sequence_kl=totals[1],
        per_sequence_active_tokens=lengths,
        advantages=used_advantages,
        logps=logps,
        grad=grad,
    )
