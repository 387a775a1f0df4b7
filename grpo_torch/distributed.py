"""The loss over tensor- and data-parallel ranks, with the same bits at every degree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, Unpack

import torch
from torch import Tensor

from grpo_jax.semantics import checks, operands
from grpo_jax.semantics.arguments import Request, Scoring, parse_loss, parse_scoring
from grpo_jax.semantics.contracts import Bounds, ShardingSpec, digest
from grpo_jax.semantics.preflight import Report, checksums, loss_identity, scoring_identity
from grpo_jax.semantics.records import Support, present
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch import arrays
from grpo_torch.arrays import xp
from grpo_torch.autodiff import breaks_the_graph, differentiable_logps, differentiable_loss
from grpo_torch.axes import RankAxes, Split
from grpo_torch.kernels import BACKENDS
from grpo_torch.keywords import LossKeywords, ScoringKeywords
from grpo_torch.preflight import Claims, Preflight
from grpo_torch.sources.logits import may_overwrite

ProcessGroup: TypeAlias = "torch.distributed.ProcessGroup | None"


class _Placement(NamedTuple):
    axes: RankAxes
    overwrite: bool
    identity: Report  # what all ranks must agree on


class Shard(NamedTuple):
    """This rank's logits, under their public name, and how all ranks' fit together."""

    name: str
    logits: Tensor
    vocabulary: Bounds
    sequences: Bounds
    num_vocab_tiles: int
    inplace_backward: bool

    def operands(self) -> operands.Operands[Tensor]:
        return operands.from_logits(xp, self.name, self.logits)._replace(columns=self.vocabulary[-1][1])

    def place(self, ranks: Preflight, scoring: Scoring[Tensor]) -> _Placement:
        sharding = ShardingSpec(scoring.softmax.vocab_size, self.vocabulary, ranks.tp.rank, self.num_vocab_tiles)
        batch = Split(ranks.dp, tuple(end - start for start, end in self.sequences))
        identity = {
            **sharding.identity(),
            "backend": BACKENDS.choose(scoring.backend, self.logits.device),
            "the logits' dtype": str(self.logits.dtype),
        }
        overwrite = may_overwrite(self.name, self.logits, self.inplace_backward)
        return _Placement(
            RankAxes(batch, Split(ranks.tp, sharding.tiles_by_rank), self.logits.device), overwrite, identity
        )


def _checksums(tensors: Mapping[str, object], mask: Tensor | None = None) -> Report:
    values = {name: arrays.to_numpy(x) for name, x in tensors.items() if isinstance(x, Tensor)}
    return checksums(values, None if mask is None else arrays.to_numpy(mask))


def _support_sums(support: Support[Tensor]) -> Tensor:
    """A number for each token, so that a masked token's ids can be left out of the checksum."""
    mixed = (support.ids + 1) * (support.ids + 40503) % 1000003
    if support.starts is None:
        return mixed.sum(-1)
    before = torch.nn.functional.pad(mixed.cumsum(0), (1, 0))
    starts, ends = (present(x).clamp(0, len(mixed)) for x in support[1:])
    return before[ends] - before[starts]


def _batch_report(scoring: Scoring[Tensor], extras: Sequence[str] = ()) -> Report:
    """A TP group computes one loss on one batch, so every constant of that batch must be equal on its ranks."""
    batch, actions = scoring.batch, present(scoring.batch.actions)
    mask = checks.active(xp, batch.mask, batch.cu_seqlens, actions.shape[1])
    constants = {
        "cu_seqlens": batch.cu_seqlens,
        "the mask": torch.ones_like(actions) if mask is None else mask,
        "action_ids": actions,
        "old_logps": batch.old_logps,
        "ref_logps": batch.ref_logps,
        "rewards": batch.rewards,
        "advantages": batch.advantages,
        "token_weights": batch.weights,
        "temperature": batch.temperature,
        **{f"extras[{name!r}]": x for name, x in zip(extras, batch.extras or (), strict=True)},
        "support_ids": None if batch.support is None else _support_sums(batch.support),
    }
    layout = {"the shape of action_ids": tuple(actions.shape), "logits_offset": scoring.softmax.offset}
    return {**layout, **_checksums(constants, mask)}


def _global_report(request: Request[Tensor]) -> Report:
    """The values that a fingerprint leaves out, because they come in tensors."""
    return _checksums({**request.objective.coefficients()._asdict(), "group_boundaries": request.groups.boundaries})


def loss_of_shard(
    ranks: Preflight, shard: Shard, ref_logits: Tensor | None, given: Mapping[str, object]
) -> GRPOLossResult[Tensor]:
    def parse() -> Claims[tuple[Request[Tensor], _Placement]]:
        request = parse_loss(xp, shard.operands(), given, ref_logits, shard.sequences[-1][1])
        placement = shard.place(ranks, request.scoring)
        placement.identity.update(loss_identity(request), sequence_shard_bounds=shard.sequences)
        return Claims(
            (request, placement),
            everywhere=lambda: {**placement.identity, **_global_report(request)},
            within_tp=lambda: _batch_report(request.scoring, request.custom.names if request.custom else ()),
        )

    request, (axes, overwrite, identity) = ranks.agree(parse)
    scoring = request.scoring
    if scoring.batch.rewards is not None and ranks.dp.size > 1:  # ranks' dtypes may differ, and a collective's may not
        scoring = scoring._replace(batch=scoring.batch._replace(rewards=scoring.batch.rewards.double()))
    return differentiable_loss(
        request._replace(scoring=scoring),
        overwrite,
        axes,
        inplace_backward=overwrite,
        fingerprint=digest(identity),
        tp_world_size=ranks.tp.size,
        dp_world_size=ranks.dp.size,
        num_vocab_tiles=shard.num_vocab_tiles,
    )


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
    layout = ranks.layout("policy_logits", policy_logits, keywords.get("cu_seqlens"))
    given = {
        "action_ids": action_ids,
        "old_logps": old_logps,
        "rewards": rewards,
        "completion_mask": completion_mask,
        **keywords,
    }
    shard = Shard("policy_logits", policy_logits, *layout, num_vocab_tiles, inplace_backward)
    return loss_of_shard(ranks, shard, ref_logits, given)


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
    shard = Shard("logits", logits, *ranks.layout("logits", logits, None), num_vocab_tiles, inplace_backward)

    def parse() -> Claims[tuple[Scoring[Tensor], _Placement]]:
        scoring = parse_scoring(xp, shard.operands(), action_ids, mask, keywords)
        placement = shard.place(ranks, scoring)
        placement.identity.update(scoring_identity(scoring))
        return Claims((scoring, placement), lambda: placement.identity, lambda: _batch_report(scoring))

    scoring, placement = ranks.agree(parse)
    return differentiable_logps(scoring, placement.overwrite, placement.axes)[0]
