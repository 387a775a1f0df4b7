"""Per-token quantities from logits."""

from typing import Unpack

from jax import Array, lax

from grpo_jax import arrays
from grpo_jax.autodiff import differentiable_logps, engine_for, ratio_and_kl
from grpo_jax.semantics.arguments import ScoringKeywords, logits_source, parse_ratio_kl, parse_scoring


def _score(
    logits: Array, action_ids: Array, mask: Array | None, keywords: ScoringKeywords, entropy: bool
) -> tuple[Array, Array]:
    scoring = parse_scoring(arrays, logits_source(arrays, "logits", logits), action_ids, mask, keywords, entropy)
    inputs = (scoring.scores,)
    return differentiable_logps(engine_for(keywords.get("backend"), "logits", inputs), inputs, scoring)


def token_logps(
    logits: Array, action_ids: Array, mask: Array | None = None, **keywords: Unpack[ScoringKeywords]
) -> Array:
    """log softmax(logits)[action_ids] in float32, differentiable, and 0 where masked.

    Logits are `[B, T, V]` or `[N, V]`. The values have the bits that `grpo_loss` computes, in any batch.

    >>> import jax.numpy as jnp
    >>> print(jnp.exp(token_logps(jnp.zeros((2, 4)), jnp.array([3, 0]), jnp.array([1, 0]))).round(4))
    [0.25 1.  ]
    """
    return _score(logits, action_ids, mask, keywords, False)[0]


def token_logps_and_entropy(
    logits: Array, action_ids: Array, mask: Array | None = None, **keywords: Unpack[ScoringKeywords]
) -> tuple[Array, Array]:
    """`token_logps` and each row's entropy, both differentiable, from one read of the logits."""
    return _score(logits, action_ids, mask, keywords, True)


def ratio_kl(
    policy_logits: Array,
    ref_logits: Array | None,
    action_ids: Array,
    mask: Array | None = None,
    old_logps: Array | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Array, Array]:
    """exp(logp - old) and the k3 estimate of the KL for each token, differentiable; 1 and 0 where masked."""
    scoring, reference, batch = parse_ratio_kl(arrays, policy_logits, ref_logits, action_ids, mask, old_logps, keywords)
    engine = engine_for(keywords.get("backend"), "logits", (scoring.scores,))
    as_rows = scoring._replace(token_shape=scoring.actions.shape)
    logps = differentiable_logps(engine, (scoring.scores,), as_rows)[0]
    ref_logps = logps if reference is None else differentiable_logps(engine, (reference,), as_rows)[0]
    ratio, kl = ratio_and_kl(logps, batch._replace(ref_logps=lax.stop_gradient(ref_logps)))
    return ratio.reshape(scoring.token_shape), kl.reshape(scoring.token_shape)
