"""The loss and log-probabilities from hidden states and the head's weight, without the full logits."""

from typing import Unpack

from torch import Tensor

from grpo_jax.semantics.arguments.requests import parse_loss, parse_scoring
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.arrays import xp
from grpo_torch.autodiff import differentiable_logps, differentiable_loss
from grpo_torch.distributed.head_shards import HeadRanks
from grpo_torch.distributed.ranks import ProcessGroup
from grpo_torch.keywords import LinearLossKeywords, LinearScoringKeywords
from grpo_torch.sources.operands import autocast_states, head_operands


def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    action_ids: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    tp_group: ProcessGroup = None,
    dp_group: ProcessGroup = None,
    reduce_hidden_grad: bool = True,
    preflight: bool = True,
    **keywords: Unpack[LinearLossKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` of `hidden @ weight.T + bias`, without ever holding all the logits.

    A token takes three matmuls, or two if the head is frozen. A token that is known to have no gradient takes one,
    and a masked token none. Counting them costs a host sync.

    Args:
        hidden: `[B, T, H]`, or `[N, H]` with `cu_seqlens`. The matmuls run in its dtype, or autocast's.
        weight: `[V, H]`, and `bias` is `[V]`.
        tp_group: The ranks that share these tokens, in vocabulary order. `weight` and `bias` are then this rank's
            rows, as plain tensors or as DTensors over that group, and ids and `vocab_size` are global.
        dp_group: The ranks that share these rows, in sequence order. The loss is then the global batch's, and its
            gradients must be summed over them: under DDP or FSDP, multiply the loss by their number.
        reduce_hidden_grad: False leaves this rank's part of the gradient of `hidden`, for a caller whose
            sequence-parallel gather sums it.
        preflight: Exchange sizes, settings and checksums first, so that all ranks raise if one would. Without it,
            plain shards must be equal.
        **keywords: Those of `grpo_loss`, without `ref_logits`, and these:

            ref_hidden, ref_weight, ref_bias: The reference as a second head, for any `kl_estimator`, which costs one
                more matmul. Its width may differ, and it is sharded as the policy's is.
            ref_logit_scale, ref_softcap: That head's own, if they are not the call's. An infinite cap is none.
            logits_dtype: None rounds the logits to the matmuls' dtype, as `hidden @ weight.T` does. `torch.float32`
                keeps the matmul's accumulators.
            chunk_tokens: How many tokens' logits are held at once. More is faster and takes more memory.
            num_vocab_tiles: Equal tiles that the weight's rows are cut into; a shard holds whole tiles. On the fused
                matmul, the log-probabilities and the loss then have the same bits at every degree.
            single_pass: On by default, and then the forward pass computes the gradients. Without it, with float16,
                or with a sequence-level ratio, the backward pass multiplies out the logits again, unless the head
                is frozen or the batch is one chunk.
    """
    given = dict(keywords, action_ids=action_ids, old_logps=old_logps, rewards=rewards, completion_mask=completion_mask)
    if (ref_hidden := keywords.get("ref_hidden")) is not None:
        given["ref_hidden"] = autocast_states(ref_hidden)
    if (ranks := HeadRanks(tp_group, dp_group, reduce_hidden_grad, preflight)).are_needed(keywords):
        return ranks.loss(hidden, weight, bias, given)
    return differentiable_loss(parse_loss(xp, head_operands(hidden, weight, bias), given))


def linear_token_logps(
    hidden: Tensor,
    weight: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    tp_group: ProcessGroup = None,
    dp_group: ProcessGroup = None,
    reduce_hidden_grad: bool = True,
    preflight: bool = True,
    **keywords: Unpack[LinearScoringKeywords],
) -> Tensor:
    """`token_logps` of `hidden @ weight.T + bias`, with the head's keywords from `linear_grpo_loss`.

    The backward pass multiplies out the logits again, unless the head is frozen or the batch is one chunk.
    """
    if (ranks := HeadRanks(tp_group, dp_group, reduce_hidden_grad, preflight)).are_needed(keywords):
        return ranks.scores(hidden, weight, bias, action_ids, mask, keywords)[0]
    return differentiable_logps(parse_scoring(xp, head_operands(hidden, weight, bias), action_ids, mask, keywords))[0]


def linear_token_logps_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    entropy_bonus: bool = False,
    tp_group: ProcessGroup = None,
    dp_group: ProcessGroup = None,
    reduce_hidden_grad: bool = True,
    preflight: bool = True,
    **keywords: Unpack[LinearScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """`linear_token_logps` and each row's entropy, both differentiable.

    `entropy_bonus=True` says that the entropy will get a gradient. It changes no result. Without it, a frozen head's
    forward pass prepares a gradient for the log-probabilities alone, and that matmul would be wasted.
    """
    if (ranks := HeadRanks(tp_group, dp_group, reduce_hidden_grad, preflight)).are_needed(keywords):
        logps, entropy = ranks.scores(hidden, weight, bias, action_ids, mask, keywords, True, entropy_bonus)
    else:
        head = head_operands(hidden, weight, bias)
        scoring = parse_scoring(xp, head, action_ids, mask, keywords, entropy=True, entropy_bonus=entropy_bonus)
        logps, entropy = differentiable_logps(scoring)
    return logps, entropy
