"""Importance weights for tokens that another engine, or an older policy, sampled."""

from collections.abc import Callable
from math import inf
from typing import Generic, Literal, NamedTuple, TypeAlias

from grpo_jax.semantics import checks, terms
from grpo_jax.semantics.namespace import A, Framework, Ops
from grpo_jax.semantics.sums import Ragged, Rows, Segments
from grpo_jax.semantics.validators import choice, pair, scalar

Level: TypeAlias = Literal["token", "sequence", "sequence_mean"]
Mode: TypeAlias = Literal["truncate", "mask"]


class Rollout(NamedTuple, Generic[A]):
    """Checked arguments. Those for each token are `[B, T]`, or `[1, N]` if packed, and the bounds have no axes."""

    logps: A
    sampler_logps: A
    mask: A | None
    cu_seqlens: A | None
    low: A
    high: A


def weigh(xp: Ops[A], rollout: Rollout[A], level: str, mode: str) -> A:
    tokens, offsets, valid = rollout.logps.shape[1], rollout.cu_seqlens, None
    if offsets is not None:
        offsets, valid = checks.safe_offsets(xp, offsets, tokens, partition=False)
    log_ratio = terms.difference(xp, rollout.logps, rollout.sampler_logps)
    everywhere = xp.zeros_like(log_ratio) == 0
    mask = checks.active(xp, rollout.mask, offsets, tokens)
    mask = everywhere if mask is None else mask
    if level != "token":
        sequences: Segments[A] = Rows(xp) if offsets is None else Ragged(xp, offsets, tokens)
        total = sequences.total(xp.where(mask, log_ratio, 0.0))
        if level == "sequence_mean":
            total = total / xp.maximum(sequences.total(xp.float32(mask)), 1.0)
        log_ratio = sequences.spread(total)
    ratio = checks.nan_unless(xp, valid, xp.exp(log_ratio))
    # Both ask whether the ratio is outside the bounds, so that NaN, which fails every comparison, gets through.
    if mode == "truncate":
        weights = terms.clamp(xp, ratio, rollout.low, rollout.high)
    else:
        weights = xp.where((ratio < rollout.low) | (ratio > rollout.high), 0.0, ratio)
    return xp.where(mask, weights, 0.0)


def _bounds(xp: Framework[A], bounds: object, like: A) -> list[A]:
    low, high = pair("bounds", bounds, "(low, high) of ratios, with None for no bound")
    low = 0.0 if low is None else scalar("bounds[0], a ratio,", low, at_least=0.0, finite=False)
    high = inf if high is None else scalar("bounds[1], a ratio,", high, at_least=0.0, finite=False)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"bounds must be (low, high) with low at most high, got ({low}, {high}). Swap them.")
    return [xp.scalar(x if isinstance(x, float) else xp.coefficient(x, like), like) for x in (low, high)]


def _check_layout(shape: tuple[int, ...], packed: bool, level: str) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(f"logps must have shape [B, T] or packed [N], got {list(shape)}. Get it from token_logps.")
    if packed and len(shape) == 2 and shape[0] != 1:
        raise ValueError(
            f"With cu_seqlens, logps must be one packed row, got shape {list(shape)}. "
            "Drop cu_seqlens, or flatten the batch axis into the tokens."
        )
    if not packed and len(shape) == 1 and level != "token":
        raise ValueError(
            f"level={level!r} needs sequences, but logps has shape {list(shape)}. Pass cu_seqlens, or add a batch axis."
        )


def _as_rows(name: str, value: A, logps: A, packed: bool) -> A:
    """With a batch axis. In packed input, `[N]` and `[1, N]` may be mixed."""
    tokens = logps.shape[-1]
    if not (packed and (checks.has_shape(value, (tokens,)) or checks.has_shape(value, (1, tokens)))):
        checks.require_shape(name, value, tuple(logps.shape), "like logps")
    return value if value.ndim == 2 else value[None]


def rollout_weights(
    xp: Framework[A],
    compute: Callable[[Rollout[A], str, str], A],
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
    ours, packed = checks.array(xp, "logps", logps, "floating"), cu_seqlens is not None
    _check_layout(ours.shape, packed, level)
    theirs = checks.array(xp, "sampler_logps", sampler_logps, "floating", ours)
    read, active = checks.reads_values(xp, None, [ours, theirs, mask, cu_seqlens]), None
    if mask is not None:
        flags = checks.array(xp, "mask", mask, "real", ours)
        active = _as_rows("mask", xp.boolean(flags), ours, packed)
        if read:
            checks.check_mask(xp, "mask", flags)
    low, high = _bounds(xp, bounds, ours)
    rollout = Rollout(
        logps=_as_rows("logps", xp.float32(xp.constant(ours)), ours, packed),
        sampler_logps=_as_rows("sampler_logps", xp.float32(xp.constant(theirs)), ours, packed),
        mask=active,
        cu_seqlens=checks.packing(xp, cu_seqlens, ours, ours.shape[-1], read) if packed else None,
        low=low,
        high=high,
    )
    weights = compute(rollout, level, mode)
    return weights if ours.ndim == 2 else weights[0]
