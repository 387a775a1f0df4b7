"""Tokens that another engine, or an older policy, sampled: their importance weights, and how far off they are."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from grpo_jax import arrays
from grpo_jax.arrays import xp
from grpo_jax.keywords import ArrayLike
from grpo_jax.semantics.functions import rollouts as shared

R = TypeVar("R")


def _on_any_mesh(function: Callable[..., R], arguments: tuple[object, ...], out_spec: PartitionSpec) -> R:
    """Explicit axes refuse a sum that slices across shards, and operands that are split differently."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is not None:
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, out_spec))
    return function(*arguments)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _weigh(rollout: shared.Rollout[Array], low: Array, high: Array, level: str, mode: str) -> Array:
    weigh = functools.partial(shared.weigh, xp, level=level, mode=mode)
    return _on_any_mesh(weigh, (rollout, low, high), jax.typeof(rollout.logps).sharding.spec)


@jax.jit
def _measure(rollout: shared.Rollout[Array], weights: Array | None) -> dict[str, Array]:
    return _on_any_mesh(functools.partial(shared.measure, xp), (rollout, weights), PartitionSpec())


@arrays.with_standard_promotion
def rollout_weights(
    logps: ArrayLike,
    sampler_logps: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bounds: tuple[float | ArrayLike | None, float | ArrayLike | None],
    level: shared.Level = "token",
    mode: shared.Mode = "truncate",
    cu_seqlens: Sequence[int] | ArrayLike | None = None,
) -> Array:
    """Importance weights that correct for a sampler whose probabilities differ from the trainer's.

    The ratio is exp(logps - sampler_logps). The result has the shape of `logps`, is float32, is 0 where masked and
    carries no gradient: pass it to a loss as `token_weights`. Masked values never matter. A token's ratio is 1 where
    the sampler's value is NaN, which stands for a missing one, and where both values are -inf.

    Args:
        logps: The trainer's log-probabilities of the sampled tokens, usually the loss's `old_logps`. `[B, T]`, or
            packed `[N]` or `[1, N]`.
        sampler_logps: The sampler's, in the same shape.
        mask: 1 for active tokens. None is all active.
        bounds: The lowest and highest ratio, both included. Each is a number, a scalar array, or None for no bound.
            Without an upper bound, a ratio that overflows float32 is inf.
        level: `"token"` gives each token its own ratio. `"sequence"` gives it the product of the ratios of its
            sequence's active tokens, and `"sequence_mean"` their geometric mean.
        mode: Outside `bounds`, `"truncate"` gives the nearer bound and `"mask"` gives 0.
        cu_seqlens: `[B + 1]` offsets of packed sequences. Tokens after the last are masked. Wrong offsets raise if
            they can be read without a sync, and give NaN otherwise.

    >>> logps, sampler_logps = jax.numpy.array([[-1.0, -1.0, -1.0]]), jax.numpy.array([[-1.0, -4.0, -1.0]])
    >>> rollout_weights(logps, sampler_logps, jax.numpy.array([[1, 1, 0]]), bounds=(None, 2.0)).tolist()
    [[1.0, 2.0, 0.0]]
    >>> rollout_weights(logps, sampler_logps, bounds=(0.5, 2.0), mode="mask").tolist()
    [[1.0, 0.0, 1.0]]
    """
    return shared.rollout_weights(xp, _weigh, logps, sampler_logps, mask, bounds, level, mode, cu_seqlens)


@arrays.with_standard_promotion
def rollout_metrics(
    logps: ArrayLike,
    sampler_logps: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    cu_seqlens: Sequence[int] | ArrayLike | None = None,
) -> dict[str, Array]:
    """How far the sampler is from the trainer, as float32 scalars for a log. Nothing waits for the device.

    Args:
        logps: The trainer's log-probabilities. It, `sampler_logps`, `mask` and `cu_seqlens` are as in
            `rollout_weights`.
        weights: The tokens' importance weights w, in the shape of `logps`. None is exp(d).

    Returns:
        Figures over the active tokens, with d = logps - sampler_logps. Without an active token, all are 0.

        - `"kl"`: the mean of exp(d) - d - 1, which estimates KL(sampler ‖ trainer).
        - `"mean_abs_log_ratio"` and `"max_abs_log_ratio"`: of d.
        - `"effective_sample_size"`: mean(w)² / mean(w²). It is 1 if the weights are equal, and 0 if all are 0.
        - `"dropped_fraction"`: the share whose weight is 0.
        - `"missing_fraction"`: the share whose sampler value is NaN. There d counts as 0.

    >>> logps, sampler_logps = jax.numpy.array([[-1.0, -1.0]]), jax.numpy.array([[-4.0, float("nan")]])
    >>> metrics = rollout_metrics(logps, sampler_logps, weights=jax.numpy.array([[0.0, 1.0]]))
    >>> [metrics[name].item() for name in ("mean_abs_log_ratio", "effective_sample_size", "missing_fraction")]
    [1.5, 0.5, 0.5]
    """
    return shared.rollout_metrics(xp, _measure, logps, sampler_logps, mask, weights, cu_seqlens)
