"""Tunix's GRPO loss on this library's kernels. Importing this module registers it.

Choose it with `GRPOConfig(policy_loss_fn=POLICY_LOSS)`.
"""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp

from grpo_jax import grpo_loss_from_logps, token_logps_and_entropy
from grpo_jax.arrays import xp
from grpo_jax.integrations.versions import require_trainer
from grpo_jax.semantics.terms import difference
from grpo_jax.semantics.validators import choice, number

require_trainer("tunix")

from flax import nnx  # noqa: E402
from tunix.rl import common, function_registry  # noqa: E402

POLICY_LOSS = "grpo_jax"

_KL_ESTIMATORS = {"kl": "k1", "mse_kl": "k2", "low_var_kl": "k3"}
# Tunix's bounds on a token's log-ratio and on a sequence's.
_TOKEN_LIMIT, _SEQUENCE_LIMIT = 20.0, 10.0


def _logits(model: Any, example: Any, pad_id: int, eos_id: int) -> jax.Array:
    """For every position: Tunix's own helper slices them and divides them, which costs a copy."""
    segments = getattr(example, "segment_ids", None)
    tokens, positions, attention_mask, padding_segments = common.process_ids(
        example.prompt_ids,
        example.completion_ids,
        pad_id,
        eos_id,
        segments,
        getattr(example, "segment_positions", None),
    )
    keywords = {"positions": positions, "cache": None, "attention_mask": attention_mask}
    parameters = inspect.signature(model.__call__).parameters.values()
    if any(p.name == "segment_ids" or p.kind is p.VAR_KEYWORD for p in parameters):
        keywords["segment_ids"] = padding_segments if segments is None else segments
    # Like Tunix's loss, this leaves the model's state as it was.
    return nnx.merge(*nnx.split(model))(tokens, **keywords)[0]


def _score(logits: jax.Array, example: Any, mask: jax.Array, temperature: float) -> tuple[jax.Array, jax.Array]:
    prompt_length = example.prompt_ids.shape[1]
    # A packed row holds its prompts too, and nothing predicts its first token.
    skip = 0 if prompt_length else 1
    logps, entropy = token_logps_and_entropy(
        logits,
        example.completion_ids[:, skip:],
        mask[:, skip:],
        temperature=temperature or 1.0,  # 0 means greedy sampling
        logits_offset=prompt_length + skip - 1,
    )
    return jnp.pad(logps, ((0, 0), (skip, 0))), jnp.pad(entropy, ((0, 0), (skip, 0)))


def _normalization(mode: str, mask: jax.Array) -> dict[str, Any]:
    sequences = jnp.maximum(mask.any(axis=1).sum(), 1)
    modes: dict[str, dict[str, Any]] = {
        "token-mean": {},
        "sequence-mean-token-mean": {"normalizer": "per_sequence_then_mean"},
        "sequence-mean-token-scale": {"denominator": sequences * mask.shape[1]},
        "seq-mean-token-sum": {"denominator": sequences},
        "sequence-mean-token-sum-norm": {"denominator": sequences},
    }
    return modes[choice("loss_agg_mode", mode, modes)]


def _kl(config: Any, ref_logps: jax.Array | None) -> dict[str, Any]:
    if ref_logps is None:
        return {}
    return {
        "ref_logps": ref_logps,
        "beta": config.beta or 0.0,
        "kl_estimator": _KL_ESTIMATORS[choice("kl_loss_mode", config.kl_loss_mode, _KL_ESTIMATORS)],
        "kl_clamp": config.kl_clamp_value,
    }


def _diagnostics(
    log_ratio: jax.Array,
    advantages: jax.Array,
    weights: jax.Array | None,
    mask: jax.Array,
    low: float,
    high: float,
) -> dict[str, jax.Array]:
    """What the learners log about the ratio, the advantages and the sampler's weights."""
    ratio = jnp.exp(log_ratio)
    averaged = {
        "is_ratio/mean": ratio,
        "log_ratio/abs_mean": jnp.abs(log_ratio),
        "pg_loss/unclipped_mean": -advantages * ratio,
        "pg_loss/clipped_mean": -advantages * jnp.clip(ratio, 1 - low, 1 + high),
        "advantage/abs_mean": jnp.abs(advantages),
        "advantage/nonzero_frac": jnp.abs(advantages) > 1e-8,
    }
    values = {
        "is_ratio/max": jnp.max(ratio, where=mask, initial=0.0),
        "is_ratio/min": jnp.min(ratio, where=mask, initial=jnp.inf),
        "advantage/max": jnp.max(advantages, where=mask, initial=-jnp.inf),
        "advantage/min": jnp.min(advantages, where=mask, initial=jnp.inf),
        "sampler_is/weight_mean": jnp.float32(1),
        "sampler_is/weight_min": jnp.float32(1),
    }
    if weights is not None:
        averaged["sampler_is/weight_mean"] = weights
        values["sampler_is/weight_min"] = jnp.min(weights, where=mask, initial=jnp.inf)
    tokens = jnp.maximum(mask.sum(), 1)
    return values | {name: jnp.sum(value, where=mask) / tokens for name, value in averaged.items()}


@function_registry.register_policy_loss_fn(POLICY_LOSS)
def grpo_loss_fn(
    model: Any, train_example: Any, algo_config: Any, pad_id: int, eos_id: int, **unused: Any
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The loss and the `aux` values of Tunix's `"grpo"` policy loss."""
    example, config = train_example, algo_config
    mask = jnp.asarray(example.completion_mask, bool)
    logps, entropy = _score(_logits(model, example, pad_id, eos_id), example, mask, config.temperature)

    current = jax.lax.stop_gradient(logps)
    old_logps = current if example.old_per_token_logps is None else example.old_per_token_logps
    gap = jnp.where(mask, difference(xp, current, old_logps), 0.0)
    log_ratio, limit = jnp.clip(gap, -_TOKEN_LIMIT, _TOKEN_LIMIT), _TOKEN_LIMIT
    by_sequence = choice("loss_algo", config.loss_algo, ("grpo", "gspo-token")) == "gspo-token"
    if by_sequence:
        # The sequence's mean is taken after each token's bound.
        old_logps, limit = jnp.where(log_ratio == gap, old_logps, current - log_ratio), _SEQUENCE_LIMIT
        mean = log_ratio.sum(axis=1, keepdims=True) / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
        log_ratio = jnp.broadcast_to(jnp.minimum(mean, limit), mask.shape)

    epsilon_c = getattr(config, "epsilon_c", None)
    dual_clip = math.inf if epsilon_c is None else number("epsilon_c", epsilon_c, above=1.0, finite=False)
    clip_eps = config.epsilon, getattr(config, "epsilon_high", config.epsilon)
    weights = getattr(example, "sampler_is_weights", None)
    result = grpo_loss_from_logps(
        logps,
        old_logps=old_logps,
        completion_mask=mask,
        advantages=example.advantages,
        token_weights=weights,
        clip_eps=clip_eps,
        dual_clip=min(dual_clip, math.exp(limit)),
        ratio_level="sequence_token" if by_sequence else "token",
        **_normalization(config.loss_agg_mode, mask),
        **_kl(config, example.ref_per_token_logps),
    )

    tokens = jnp.maximum(mask.sum(), 1)
    advantages = jnp.broadcast_to(jnp.float32(example.advantages).reshape(len(mask), -1), mask.shape)
    dual_clipped = (jnp.exp(log_ratio) > dual_clip) & (advantages < 0)
    return result.loss, {
        "pg_loss": result.policy_loss,
        "kl_loss": result.kl,
        "kl": result.per_sequence_kl.sum() / tokens,
        "ppo_kl": -gap.sum() / tokens,
        "entropy": common.aggregate_loss(entropy, mask, config.loss_agg_mode),
        "pg_clipfrac": result.clip_fraction_low + result.clip_fraction_high,
        "pg_clipfrac_lower": common.aggregate_loss(dual_clipped, mask, config.loss_agg_mode),
        **_diagnostics(log_ratio, advantages, weights, mask, *clip_eps),
    }
