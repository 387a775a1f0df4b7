"""A call on one rank of a TP × DP grid, from logits or from a head: agreed with the others, then run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.operands import Operands
from grpo_jax.semantics.arguments.requests import Request, Scoring, parse_loss, parse_scoring
from grpo_jax.semantics.arguments.validators import flag
from grpo_jax.semantics.distributed.contracts import ShardingSpec, digest
from grpo_jax.semantics.distributed.preflight import Report, checksums, loss_identity, scoring_identity
from grpo_jax.semantics.records import Support, present
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch import arrays
from grpo_torch.arrays import xp
from grpo_torch.autodiff import differentiable_logps, differentiable_loss
from grpo_torch.distributed.axes import RankAxes, Split
from grpo_torch.distributed.preflight import Claims, Layout, Preflight
from grpo_torch.kernels import BACKENDS
from grpo_torch.sources.operands import may_overwrite

ProcessGroup: TypeAlias = "torch.distributed.ProcessGroup | None"


class _Placement(NamedTuple):
    axes: RankAxes
    overwrite: bool
    identity: Report  # what all ranks must agree on
    collectives: Report  # and what else decides which collectives they make


class RankCall(NamedTuple):
    """The keywords that concern ranks, as they were given."""

    ranks: Preflight
    layout: Layout
    num_vocab_tiles: int | None = None  # a head has its own among its options
    inplace_backward: bool = False
    reduce_hidden_grad: bool = True

    def _operands(self) -> Operands[Tensor]:
        return self.layout.operands._replace(columns=self.layout.vocabulary[-1][1])

    def _place(self, scoring: Scoring[Tensor]) -> _Placement:
        (tp, dp), (own, vocabulary, sequences) = (self.ranks.tp, self.ranks.dp), self.layout
        scores, head, vocab_size = own.inputs.scores, scoring.head, scoring.softmax.vocab_size
        if head is not None and head.num_vocab_tiles is None:
            tiles, fixed = () if tp.alone else (1,) * tp.size, False
            identity: Report = {"vocab_size": vocab_size, "vocab_shard_bounds": vocabulary, "num_vocab_tiles": None}
        else:
            given = self.num_vocab_tiles if head is None else head.num_vocab_tiles
            sharding = ShardingSpec(vocab_size, vocabulary, tp.rank, given)  # type: ignore[arg-type]
            tiles, fixed, identity = sharding.tiles_by_rank, True, sharding.identity()
        identity.update(
            {"backend": BACKENDS.choose(scoring.backend, scores.device), "the logits' dtype": str(scores.dtype)}
        )
        reduces = flag("reduce_hidden_grad", self.reduce_hidden_grad)
        collectives: Report = {}
        if head is not None:
            identity.update({"the hidden size": scores.shape[-1], "logits_dtype=float32": head.float32_logits})
            trained = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in own.inputs[:3]]
            collectives = {
                "which of hidden, weight and bias need a gradient": trained,
                "chunk_tokens": head.chunk_tokens,
                "entropy_bonus": head.entropy_slope,
                "reduce_hidden_grad": reduces,
            }
        batch, first = Split(dp, tuple(end - start for start, end in sequences)), vocabulary[tp.rank][0]
        axes = RankAxes(batch, Split(tp, tiles), first, scores.device, fixed, reduces)
        return _Placement(axes, may_overwrite(own.name, scores, self.inplace_backward), identity, collectives)

    def loss(self, ref_logits: Tensor | None, given: Mapping[str, object]) -> GRPOLossResult[Tensor]:
        def parse() -> Claims[tuple[Request[Tensor], _Placement]]:
            request = parse_loss(xp, self._operands(), given, ref_logits, self.layout.sequences[-1][1])
            placement = self._place(request.scoring)
            placement.identity.update(loss_identity(request), sequence_shard_bounds=self.layout.sequences)
            if request.scoring.head is not None:
                placement.collectives.update(single_pass=request.single_pass)
            return Claims(
                (request, placement),
                everywhere=lambda: {**placement.identity, **placement.collectives, **_global_report(request)},
                within_tp=lambda: _batch_report(request.scoring, request.custom.extras if request.custom else ()),
            )

        request, (axes, overwrite, identity, _) = self.ranks.agree(parse)
        scoring, rewards = request.scoring, request.scoring.batch.rewards
        if rewards is not None and not self.ranks.dp.alone:  # ranks' dtypes may differ, and a collective's may not
            scoring = scoring._replace(batch=scoring.batch._replace(rewards=rewards.double()))
        return differentiable_loss(
            request._replace(scoring=scoring),
            overwrite,
            axes,
            inplace_backward=overwrite,
            fingerprint=digest(identity),
            tp_world_size=self.ranks.tp.size,
            dp_world_size=self.ranks.dp.size,
            num_vocab_tiles=identity["num_vocab_tiles"],
        )

    def scores(
        self,
        action_ids: Tensor,
        mask: Tensor | None,
        keywords: Mapping[str, object],
        entropy: bool = False,
        entropy_bonus: bool = False,
    ) -> list[Tensor]:
        """Log-probabilities and, if it is asked for, entropy."""

        def parse() -> Claims[tuple[Scoring[Tensor], _Placement]]:
            scoring = parse_scoring(
                xp, self._operands(), action_ids, mask, keywords, entropy=entropy, entropy_bonus=entropy_bonus
            )
            placement = self._place(scoring)
            settings = {**placement.identity, **placement.collectives, **scoring_identity(scoring)}
            return Claims((scoring, placement), lambda: settings, lambda: _batch_report(scoring))

        scoring, placement = self.ranks.agree(parse)
        return differentiable_logps(scoring, placement.overwrite, placement.axes)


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
        "the score ids": batch.score_ids,
        "support_ids": None if batch.support is None else _support_sums(batch.support),
    }
    layout = {"the shape of action_ids": tuple(actions.shape), "logits_offset": scoring.softmax.offset}
    if scoring.head is not None:  # whose exchanges follow the shape of the hidden states, and which arguments are None
        layout.update({"the shape of hidden": tuple(scoring.inputs.scores.shape), "a mask": batch.mask is not None})
    return {**layout, **_checksums(constants, mask)}


def _global_report(request: Request[Tensor]) -> Report:
    """The values that a fingerprint leaves out, because they come in tensors."""
    return _checksums({**request.objective.coefficients()._asdict(), "group_boundaries": request.groups.boundaries})
