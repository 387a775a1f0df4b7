"""Tunix 0.1.7's objective. Its code cannot be reused: it needs the logits, and takes a packed row for one sequence."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from tunix.rl import common

from grpo_jax import grpo_loss_from_logps
from grpo_jax.arrays import xp
from grpo_jax.integrations.tunix.forward import ModelTokens
from grpo_jax.integrations.tunix.protocols import Config, Example
from grpo_jax.integrations.tunix.scoring import ScoringOptions, score
from grpo_jax.integrations.tunix.sequences import Sequences, padded_length
from grpo_jax.semantics.arguments.validators import choice, number
from grpo_jax.semantics.formulas.terms import difference

# Tunix's bounds on a token's log-ratio and on a sequence's.
_TOKEN_LIMIT, _SEQUENCE_LIMIT = 20.0, 10.0


def _shares(sequences: Sequences, example: Example, config: Config) -> Array:
    """What each token's term is multiplied by in the loss."""
    count = sequences.count_not_empty()
    denominators = {
        "token-mean": sequences.mask.sum,
        "sequence-mean-token-mean": lambda: count * sequences.lengths(),
        "sequence-mean-token-scale": lambda: count * padded_length(example, config),
        "seq-mean-token-sum": lambda: count,
        "sequence-mean-token-sum-norm": lambda: count,
    }
    denominator = denominators[choice("loss_agg_mode", config.loss_agg_mode, denominators)]()
    return sequences.mask / jnp.maximum(jnp.float32(denominator), 1.0)


def _kl(logps: Array, ref_logps: Array | None, mask: Array, config: Config) -> Array:
    if ref_logps is None:
        return jnp.zeros_like(logps)
    mode = choice("kl_loss_mode", config.kl_loss_mode, ("kl", "mse_kl", "low_var_kl"))
    gap = jnp.where(mask, difference(xp, logps, jnp.float32(ref_logps)), 0.0)
    return common.compute_kl_divergence(gap, jnp.zeros_like(gap), mode, clamp_value=config.kl_clamp_value)


def _diagnostics(
    log_ratio: Array, advantages: Array, weights: Array, mask: Array, low: float, high: float
) -> dict[str, Array]:
    """What the learners log about the ratio, the advantages and the sampler's weights."""
    ratio, tokens = jnp.exp(log_ratio), jnp.maximum(mask.sum(), 1)
    averaged = {
        "is_ratio/mean": ratio,
        "log_ratio/abs_mean": jnp.abs(log_ratio),
        "pg_loss/unclipped_mean": -advantages * ratio,
        "pg_loss/clipped_mean": -advantages * jnp.clip(ratio, 1 - low, 1 + high),
        "advantage/abs_mean": jnp.abs(advantages),
        "advantage/nonzero_frac": jnp.abs(advantages) > 1e-8,
        "sampler_is/weight_mean": weights,
    }
    return {
        "is_ratio/max": jnp.max(ratio, where=mask, initial=0.0),
        "is_ratio/min": jnp.min(ratio, where=mask, initial=jnp.inf),
        "advantage/max": jnp.max(advantages, where=mask, initial=-jnp.inf),
        "advantage/min": jnp.min(advantages, where=mask, initial=jnp.inf),
        "sampler_is/weight_min": jnp.min(weights, where=mask, initial=jnp.inf),
        **{name: jnp.sum(value, where=mask) / tokens for name, value in averaged.items()},
    }


def loss_and_aux(
    model: nnx.Module, example: Example, config: Config, pad_id: int, eos_id: int
) -> tuple[Array, dict[str, Array]]:
    sequences = Sequences.of(example)
    mask, shares = sequences.mask, _shares(sequences, example, config)
    tokens = ModelTokens(
        example.prompt_ids, example.completion_ids, None, example.segment_ids, example.segment_positions
    )
    options = ScoringOptions(pad_id, eos_id, config.temperature, stop_gradient=False, return_entropy=True)
    graphdef, state = nnx.split(model)
    logps, entropy = score(graphdef, state, tokens, mask, options)

    current = lax.stop_gradient(logps)
    old_logps = current if example.old_per_token_logps is None else jnp.float32(example.old_per_token_logps)
    gap = jnp.where(mask, difference(xp, current, old_logps), 0.0)
    log_ratio, limit = jnp.clip(gap, -_TOKEN_LIMIT, _TOKEN_LIMIT), _TOKEN_LIMIT
    if choice("loss_algo", config.loss_algo, ("grpo", "gspo-token")) == "gspo-token":
        # Each token has its sequence's ratio, and its own gradient.
        mean, limit = sequences.totals(log_ratio) / jnp.maximum(sequences.lengths(), 1), _SEQUENCE_LIMIT
        old_logps, log_ratio = current - mean, jnp.minimum(mean, limit)

    epsilon_c = getattr(config, "epsilon_c", None)
    dual_clip = math.inf if epsilon_c is None else number("epsilon_c", epsilon_c, above=1.0, finite=False)
    clip_eps = config.epsilon, getattr(config, "epsilon_high", config.epsilon)
    weights = jnp.ones(mask.shape) if example.sampler_is_weights is None else jnp.float32(example.sampler_is_weights)
    advantages = jnp.broadcast_to(jnp.float32(example.advantages).reshape(len(mask), -1), mask.shape)
    policy = grpo_loss_from_logps(
        logps,
        old_logps=old_logps,
        completion_mask=mask,
        advantages=advantages,
        token_weights=weights * shares,
        denominator=1,
        clip_eps=clip_eps,
        dual_clip=min(dual_clip, math.exp(limit)),
    )
    kl, count = _kl(logps, example.ref_per_token_logps, mask, config), jnp.maximum(mask.sum(), 1)
    kl_loss = jnp.sum(shares * kl)
    aux = {
        "pg_loss": policy.policy_loss,
        "kl_loss": kl_loss,
        "kl": kl.sum() / count,
        "ppo_kl": -gap.sum() / count,
        "entropy": jnp.sum(shares * entropy),
        "pg_clipfrac": policy.clip_fraction_low + policy.clip_fraction_high,
        "pg_clipfrac_lower": jnp.sum(shares, where=(jnp.exp(log_ratio) > dual_clip) & (advantages < 0)),
        **_diagnostics(log_ratio, advantages, weights, mask, *clip_eps),
    }
    if example.sampler_is_weights is None:  # even in a batch without tokens
        aux["sampler_is/weight_mean"] = aux["sampler_is/weight_min"] = jnp.float32(1)
    return policy.loss + config.beta * kl_loss if config.beta else policy.loss, aux
