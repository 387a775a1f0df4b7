"""Tokens that another engine, or an older policy, sampled: their importance weights, and how far off they are."""

from collections.abc import Callable
from math import inf
from typing import Generic, Literal, NamedTuple, TypeAlias

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import choice, pair, scalar
from grpo_jax.semantics.formulas import terms
from grpo_jax.semantics.formulas.sums import Ragged, Rows, Segments
from grpo_jax.semantics.namespace import A, Framework, Ops

Level: TypeAlias = Literal["token", "sequence", "sequence_mean"]
Mode: TypeAlias = Literal["truncate", "mask"]


class Rollout(NamedTuple, Generic[A]):
    """Checked arguments. Those for each token are `[B, T]`, or `[1, N]` if packed."""

    logps: A
    sampler_logps: A
    mask: A | None
    cu_seqlens: A | None


def _active(xp: Ops[A], rollout: Rollout[A]) -> tuple[A, A | None, A | None]:
    """The active tokens and, if they are packed, what `safe_offsets` gives."""
    tokens, offsets, valid = rollout.logps.shape[1], rollout.cu_seqlens, None
    if offsets is not None:
        offsets, valid = checks.safe_offsets(xp, offsets, tokens, partition=False)
    mask = checks.active(xp, rollout.mask, offsets, tokens)
    return xp.zeros_like(rollout.logps) == 0 if mask is None else mask, offsets, valid


def _missing(rollout: Rollout[A]) -> A:
    """NaN stands for a token whose log-probability the sampler did not report."""
    return rollout.sampler_logps != rollout.sampler_logps


def _log_ratio(xp: Ops[A], rollout: Rollout[A], mask: A) -> A:
    return xp.where(mask & ~_missing(rollout), terms.difference(xp, rollout.logps, rollout.sampler_logps), 0.0)


def weigh(xp: Ops[A], rollout: Rollout[A], low: A, high: A, level: str, mode: str) -> A:
    mask, offsets, valid = _active(xp, rollout)
    log_ratio = _log_ratio(xp, rollout, mask)
    if level != "token":
        sequences: Segments[A] = Rows(xp) if offsets is None else Ragged(xp, offsets, mask.shape[1])
        total = sequences.total(log_ratio)
        if level == "sequence_mean":
            total = total / xp.maximum(sequences.total(xp.float32(mask)), 1.0)
        log_ratio = sequences.spread(total)
    ratio = checks.nan_unless(xp, valid, xp.exp(log_ratio))
    # Both ask whether the ratio is outside the bounds, so that NaN, which fails every comparison, gets through.
    if mode == "truncate":
        weights = terms.clamp(xp, ratio, low, high)
    else:
        weights = xp.where((ratio < low) | (ratio > high), 0.0, ratio)
    return xp.where(mask, weights, 0.0)


def _largest(xp: Ops[A], x: A) -> A:
    return xp.amax(xp.amax(x, 1), 0) if x.shape[0] and x.shape[1] else x.sum()


def measure(xp: Ops[A], rollout: Rollout[A], weights: A | None) -> dict[str, A]:
    mask, _, valid = _active(xp, rollout)
    log_ratio, tokens = _log_ratio(xp, rollout, mask), xp.maximum(xp.float32(mask.sum()), 1.0)
    # The effective sample size ignores the weights' scale. Measured from the largest, no square overflows.
    if weights is None:
        top = _largest(xp, xp.where(mask, log_ratio, -inf))
        dropped, relative = log_ratio == -inf, xp.where(log_ratio == top, 1.0, xp.exp(log_ratio - top))
    else:
        top = _largest(xp, xp.where(mask, xp.abs(weights), 0.0))
        dropped, relative = weights == 0, xp.where(weights == top, 1.0, weights / top)
    relative = xp.where(mask & ~dropped, relative, 0.0)
    total, squares = relative.sum(), xp.maximum((relative * relative).sum(), 1.0)
    metrics = {
        "kl": terms.k3(xp, log_ratio)[0].sum() / tokens,
        "mean_abs_log_ratio": xp.abs(log_ratio).sum() / tokens,
        "max_abs_log_ratio": _largest(xp, xp.abs(log_ratio)),
        "effective_sample_size": total / squares * total / tokens,
        "dropped_fraction": xp.float32((mask & dropped).sum()) / tokens,
        "missing_fraction": xp.float32((mask & _missing(rollout)).sum()) / tokens,
    }
    return {name: checks.nan_unless(xp, valid, value) for name, value in metrics.items()}


def _bounds(xp: Framework[A], bounds: object, like: A) -> list[A]:
    low, high = pair("bounds", bounds, "(low, high) of ratios, with None for no bound")
    low = 0.0 if low is None else scalar("bounds[0], a ratio,", low, at_least=0.0, finite=False)
    high = inf if high is None else scalar("bounds[1], a ratio,", high, at_least=0.0, finite=False)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"bounds must be (low, high) with low at most high, got ({low}, {high}). Swap them.")
    return [xp.scalar(x if isinstance(x, float) else xp.coefficient(x, like), like) for x in (low, high)]


def _check_layout(shape: tuple[int, ...], packed: bool) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(f"logps must have shape [B, T] or packed [N], got {list(shape)}. Get it from token_logps.")
    if packed and len(shape) == 2 and shape[0] != 1:
        raise ValueError(
            f"With cu_seqlens, logps must be one packed row, got shape {list(shape)}. "
            "Drop cu_seqlens, or flatten the batch axis into the tokens."
        )


def _as_rows(name: str, value: A, logps: A, packed: bool) -> A:
    """With a batch axis. In packed input, `[N]` and `[1, N]` may be mixed."""
    tokens = logps.shape[-1]
    if not (packed and (checks.has_shape(value, (tokens,)) or checks.has_shape(value, (1, tokens)))):
        checks.require_shape(name, value, tuple(logps.shape), "like logps")
    return value if value.ndim == 2 else value[None]


def _parse(xp: Framework[A], ours: A, sampler_logps: object, mask: object, cu_seqlens: object) -> Rollout[A]:
    packed = cu_seqlens is not None
    _check_layout(ours.shape, packed)
    theirs = checks.array(xp, "sampler_logps", sampler_logps, "floating", ours)
    read, active = checks.reads_values(xp, None, [ours, theirs, mask, cu_seqlens]), None
    if mask is not None:
        flags = checks.array(xp, "mask", mask, "real", ours)
        active = _as_rows("mask", xp.boolean(flags), ours, packed)
        if read:
            checks.check_mask(xp, "mask", flags)
    return Rollout(
        logps=_as_rows("logps", xp.float32(xp.constant(ours)), ours, packed),
        sampler_logps=_as_rows("sampler_logps", xp.float32(xp.constant(theirs)), ours, packed),
        mask=active,
        cu_seqlens=checks.packing(xp, cu_seqlens, ours, ours.shape[-1], read) if packed else None,
    )


def rollout_weights(
    xp: Framework[A],
    compute: Callable[[Rollout[A], A, A, str, str], A],
    logps: object,
    sampler_logps: object,
    mask: object,
    bounds: object,
    level: object,
    mode: object,
    cu_seqlens: object,
) -> A:
    """Both twins' public function; `compute` is `weigh`, wrapped for the framework's compiler."""
    level = choice("level", level, ("token", "sequence", "sequence_mean"))
    mode = choice("mode", mode, ("truncate", "mask"))
    ours = checks.array(xp, "logps", logps, "floating")
    if cu_seqlens is None and ours.ndim == 1 and level != "token":
        raise ValueError(
            f"level={level!r} needs sequences, but logps has shape {list(ours.shape)}. "
            "Pass cu_seqlens, or add a batch axis."
        )
    rollout = _parse(xp, ours, sampler_logps, mask, cu_seqlens)
    low, high = _bounds(xp, bounds, ours)
    weights = compute(rollout, low, high, level, mode)
    return weights if ours.ndim == 2 else weights[0]


def rollout_metrics(
    xp: Framework[A],
    compute: Callable[[Rollout[A], A | None], dict[str, A]],
    logps: object,
    sampler_logps: object,
    mask: object,
    weights: object,
    cu_seqlens: object,
) -> dict[str, A]:
    """Both twins' public function; `compute` is `measure`, wrapped for the framework's compiler."""
    ours = checks.array(xp, "logps", logps, "floating")
    rollout = _parse(xp, ours, sampler_logps, mask, cu_seqlens)
    if weights is None:
        return compute(rollout, None)
    values = xp.float32(xp.constant(checks.array(xp, "weights", weights, "real", ours)))
    return compute(rollout, _as_rows("weights", values, ours, cu_seqlens is not None))
