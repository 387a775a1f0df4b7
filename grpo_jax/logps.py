"""Per-token quantities from logits."""

from typing import Unpack

from jax import Array

from grpo_jax.arrays import xp
from grpo_jax.autodiff import differentiable_logps, differentiable_ratio_kl
from grpo_jax.keywords import ArrayLike, ScoringKeywords
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.requests import parse_scoring


def token_logps(
    logits: ArrayLike, action_ids: ArrayLike, mask: ArrayLike | None = None, **keywords: Unpack[ScoringKeywords]
) -> Array:
    """log softmax(logits)[action_ids] in float32, differentiable, and 0 where masked.

    Logits are `[B, T, V]` or `[N, V]`. The values have the bits that `grpo_loss` computes, in any batch. Ids with a
    last axis K, `[B, T, K]` or `[N, K]`, give K log-probabilities for each token. They may repeat, and -1 gives 0.

    >>> import jax.numpy as jnp
    >>> print(jnp.exp(token_logps(jnp.zeros((2, 4)), jnp.array([3, 0]), jnp.array([1, 0]))).round(4))
    [0.25 1.  ]
    """
    given = operands.from_logits(xp, "logits", logits)
    return differentiable_logps(parse_scoring(xp, given, action_ids, mask, keywords))[0]


def token_logps_and_entropy(
    logits: ArrayLike, action_ids: ArrayLike, mask: ArrayLike | None = None, **keywords: Unpack[ScoringKeywords]
) -> tuple[Array, Array]:
    """`token_logps` and each row's entropy, both differentiable, from one read of the logits."""
    given = operands.from_logits(xp, "logits", logits)
    return differentiable_logps(parse_scoring(xp, given, action_ids, mask, keywords, entropy=True))


def ratio_kl(
    policy_logits: ArrayLike,
    ref_logits: ArrayLike | None,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Array, Array]:
    """exp(logp - old) and the k3 estimate of the KL for each token, differentiable; 1 and 0 where masked."""
    given = operands.from_logits(xp, "policy_logits", policy_logits)
    scoring = parse_scoring(
        xp, given, action_ids, mask, keywords, ref_logits=ref_logits, old_logps=old_logps, one_id=True
    )
    return differentiable_ratio_kl(scoring)
