"""The loss over tensor- and data-parallel ranks, with the same bits at every degree."""

from typing import Unpack

from torch import Tensor

from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.arrays import xp
from grpo_torch.autodiff import breaks_the_graph
from grpo_torch.distributed.preflight import Preflight
from grpo_torch.distributed.ranks import ProcessGroup, RankCall
from grpo_torch.keywords import LossKeywords, ScoringKeywords


@breaks_the_graph
def distributed_grpo_loss(
    policy_logits: Tensor,
    ref_logits: Tensor | None = None,
    action_ids: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    *,
    tp_group: ProcessGroup = None,
    dp_group: ProcessGroup = None,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    inplace_backward: bool = False,
    **keywords: Unpack[LossKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` of the global batch, from this rank's sequences and its columns of the vocabulary.

    Ids, `vocab_size`, `denominator` and groups are global. So are the result's scalars and per-sequence
    totals; its `advantages` and `logps` are this rank's. Parameter gradients must be summed over DP ranks,
    so under DDP or FSDP, which average them, multiply the loss by the DP degree.

    Args:
        tp_group: The ranks that share these sequences, in vocabulary order. None is degree 1.
        dp_group: The ranks that share these columns, in sequence order. None is degree 1.
        num_vocab_tiles: Equal tiles that the padded vocabulary is cut into; a shard holds whole tiles.
        preflight: Exchange sizes, settings and checksums first, so that all ranks raise if one would. Without it there
            is no host sync, and shards must be equal.
    """
    ranks = Preflight(tp_group, dp_group, preflight, policy_logits, action_ids)
    layout = ranks.layout(lambda: operands.from_logits(xp, "policy_logits", policy_logits), keywords.get("cu_seqlens"))
    given = dict(keywords, action_ids=action_ids, old_logps=old_logps, rewards=rewards, completion_mask=completion_mask)
    return RankCall(ranks, layout, num_vocab_tiles, inplace_backward).loss(ref_logits, given)


@breaks_the_graph
def distributed_token_logps(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    tp_group: ProcessGroup = None,
    dp_group: ProcessGroup = None,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> Tensor:
    """`token_logps` from a vocabulary shard, with the bits of `distributed_grpo_loss` at any degree."""
    ranks = Preflight(tp_group, dp_group, preflight, logits, action_ids)
    layout = ranks.layout(lambda: operands.from_logits(xp, "logits", logits), None)
    return RankCall(ranks, layout, num_vocab_tiles, inplace_backward).scores(action_ids, mask, keywords)[0]


@breaks_the_graph
def distributed_token_logps_and_entropy(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    tp_group: ProcessGroup = None,
    dp_group: ProcessGroup = None,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """`distributed_token_logps` and each row's entropy, both differentiable, from one read and one all-gather."""
    ranks = Preflight(tp_group, dp_group, preflight, logits, action_ids)
    layout = ranks.layout(lambda: operands.from_logits(xp, "logits", logits), None)
    logps, entropy = RankCall(ranks, layout, num_vocab_tiles, inplace_backward).scores(action_ids, mask, keywords, True)
    return logps, entropy
