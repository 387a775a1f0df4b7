"""The loss and log-probabilities from hidden states and the head's weight, without the full logits."""

from typing import Unpack

from jax import Array

from grpo_jax.arrays import xp
from grpo_jax.autodiff import differentiable_logps, differentiable_loss
from grpo_jax.keywords import ArrayLike, LinearLossKeywords, LinearScoringKeywords
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.requests import parse_loss, parse_scoring
from grpo_jax.semantics.result import GRPOLossResult


def linear_grpo_loss(
    hidden: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    action_ids: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    completion_mask: ArrayLike | None = None,
    **keywords: Unpack[LinearLossKeywords],
) -> GRPOLossResult[Array]:
    """`grpo_loss` of `hidden @ weight.T + bias`, without ever holding all the logits.

    A token takes three matmuls, or two if the head is frozen. A token that is known to have no gradient takes one,
    and a masked token none.

    Args:
        hidden: `[B, T, H]`, or `[N, H]` with `cu_seqlens`. The matmuls run in its dtype. It may be sharded along its
            token axes.
        weight: `[V, H]`, and `bias` is `[V]`. They may be sharded along the vocabulary, and then stay so.
        **keywords: Those of `grpo_loss`, without `ref_logits`, and these:

            ref_hidden, ref_weight, ref_bias: The reference as a second head, for any `kl_estimator`, which costs one
                more matmul. Its width may differ, and it is sharded as the policy's is.
            ref_logit_scale, ref_softcap: That head's own, if they are not the call's. An infinite cap is none.
            logits_dtype: None rounds the logits to the matmuls' dtype, as `hidden @ weight.T` does. `jnp.float32`
                keeps the matmul's accumulators.
            chunk_tokens: How many tokens' logits are held at once. More is faster and takes more memory.
            num_vocab_tiles: Equal tiles that the weight's rows are cut into; a shard holds whole tiles. On the fused
                matmul, the log-probabilities and the loss then have the same bits at every degree.
            single_pass: On by default, and then the forward pass computes the gradients. Without it, with float16,
                or with a sequence-level ratio, the backward pass multiplies out the logits again, unless the head
                is frozen or the batch is one chunk.
    """
    given = dict(keywords, action_ids=action_ids, old_logps=old_logps, rewards=rewards, completion_mask=completion_mask)
    return differentiable_loss(parse_loss(xp, operands.from_head(xp, hidden, weight, bias), given))


def linear_token_logps(
    hidden: ArrayLike,
    weight: ArrayLike,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    **keywords: Unpack[LinearScoringKeywords],
) -> Array:
    """`token_logps` of `hidden @ weight.T + bias`, with the head's keywords from `linear_grpo_loss`.

    The backward pass multiplies out the logits again, unless the head is frozen or the batch is one chunk.
    """
    head = operands.from_head(xp, hidden, weight, bias)
    return differentiable_logps(parse_scoring(xp, head, action_ids, mask, keywords))[0]


def linear_token_logps_and_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    entropy_bonus: bool = False,
    **keywords: Unpack[LinearScoringKeywords],
) -> tuple[Array, Array]:
    """`linear_token_logps` and each row's entropy, both differentiable.

    `entropy_bonus=True` says that the entropy will get a gradient. It changes no result. Without it, a frozen head's
    forward pass prepares a gradient for the log-probabilities alone, and that matmul would be wasted.
    """
    head = operands.from_head(xp, hidden, weight, bias)
    return differentiable_logps(
        parse_scoring(xp, head, action_ids, mask, keywords, entropy=True, entropy_bonus=entropy_bonus)
    )
