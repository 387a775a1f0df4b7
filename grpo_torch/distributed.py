"""The loss over tensor- and data-parallel ranks, with the same bits at every degree."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, Unpack

import torch
from torch import Tensor

from grpo_jax.semantics import parallel
from grpo_jax.semantics.arguments import (
    LossKeywords,
    Request,
    Scoring,
    ScoringKeywords,
    Source,
    logits_source,
    parse_loss,
    parse_scoring,
)
from grpo_jax.semantics.contracts import (
    Bounds,
    GRPOLossContract,
    LossContractError,
    ShardingSpec,
    bounds_of,
    digest,
)
from grpo_jax.semantics.options import flag
from grpo_jax.semantics.parallel import Report
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch import arrays, kernels
from grpo_torch.autograd import differentiable_logps, differentiable_loss, may_overwrite
from grpo_torch.engine import Engine
from grpo_torch.ranks import Axis, GlobalBatch, ShardedLogits

T = TypeVar("T")


class _Grid:
    """This rank's two groups, and the preflight across both."""

    def __init__(self, tp_group: Any, dp_group: Any, preflight: bool) -> None:
        self.tp, self.dp = Axis.of("tp_group", tp_group), Axis.of("dp_group", dp_group)
        self.preflight = flag("preflight", preflight) and self.tp.size * self.dp.size > 1

    def share(self, step: Callable[[], tuple[T, Report]]) -> tuple[T, list[dict[str, Report]]]:
        """Runs `step` and returns its value with all ranks' reports, by DP rank. If one raises, all do."""
        value: Any = None
        error = None
        try:
            value, report = step()
        except Exception as caught:
            if not self.preflight:
                raise
            error, report = caught, parallel.error_report(caught)
        if not self.preflight:
            return value, [{str(rank): report for rank in range(self.tp.size)}] * self.dp.size
        rows = [
            {f"DP rank {dp_rank}, TP rank {tp_rank}": report for tp_rank, report in enumerate(row)}
            for dp_rank, row in enumerate(self.dp.gather_objects(self.tp.gather_objects(report)))
        ]
        parallel.raise_reported({rank: report for row in rows for rank, report in row.items()}, error)
        return value, rows

    def layout(self, name: str, logits: Tensor, cu_seqlens: Any) -> tuple[Bounds, Bounds]:
        """Every rank's columns and sequences; without a preflight, taken to be like this one's."""

        def sizes() -> tuple[None, Report]:
            columns = logits_source(arrays, name, logits).columns
            return None, {
                "columns": columns,
                "sequences": len(logits) if cu_seqlens is None else len(cu_seqlens) - 1,
            }

        rows = self.share(sizes)[1]
        if self.preflight:
            columns = [[report["columns"] for report in row.values()] for row in rows]
            parallel.require_agreement({f"DP rank {r}": {"vocabulary shards": c} for r, c in enumerate(columns)})
            for row in rows:
                parallel.require_agreement({rank: {"sequences": r["sequences"]} for rank, r in row.items()})
        first_of_each = [next(iter(row.values())) for row in rows]
        return bounds_of([r["columns"] for r in rows[0].values()]), bounds_of([r["sequences"] for r in first_of_each])

    def agree(self, step: Callable[[], tuple[T, Report, Callable[[], Report]]]) -> T:
        """`step` gives its value, what all ranks must agree on, and what only a TP group must."""

        def reporting() -> tuple[T, Report]:
            value, everywhere, within_tp = step()
            return value, {"everywhere": everywhere, "within_tp": within_tp() if self.preflight else None}

        value, rows = self.share(reporting)
        if self.preflight:
            parallel.require_agreement({rank: r["everywhere"] for row in rows for rank, r in row.items()})
            for row in rows:
                parallel.require_agreement({rank: report["within_tp"] for rank, report in row.items()})
        return value


def _tokens_report(actions: Tensor, mask: Tensor | None, offset: int) -> Report:
    """Ranks of a TP group that scored different tokens would merge unrelated rows."""
    active = actions if mask is None else torch.where(mask, actions, -1)
    return {
        "the shape of action_ids": tuple(actions.shape),
        "logits_offset": offset,
        "the checksum of action_ids and the mask": zlib.crc32(arrays.to_numpy(active).tobytes()),
    }


class _Call(NamedTuple):
    """What a rank brings to a distributed function, apart from the loss's own arguments."""

    name: str
    logits: Tensor
    vocabulary: Bounds
    num_vocab_tiles: int
    inplace_backward: bool

    def source(self) -> Source:
        return logits_source(arrays, self.name, self.logits)._replace(columns=self.vocabulary[-1][1])

    def scorer(self, grid: _Grid, vocab_size: int, backend: str | None) -> tuple[ShardedLogits, Report]:
        sharding = ShardingSpec(vocab_size, self.vocabulary, grid.tp.rank, self.num_vocab_tiles)
        selected = kernels.select(backend, self.logits)
        overwrite = may_overwrite(self.name, self.logits, self.inplace_backward)
        identity = {
            **sharding.identity(),
            "backend": selected.name,
            "the logits' dtype": str(self.logits.dtype),
        }
        return ShardedLogits(selected, overwrite, sharding, grid.tp), identity


def _loss(
    grid: _Grid, call: _Call, sequences: Bounds, ref_logits: Tensor | None, given: Mapping[str, Any]
) -> GRPOLossResult[Tensor]:
    def parse() -> tuple[tuple[Request, ShardedLogits, Report], Report, Callable[[], Report]]:
        request = parse_loss(arrays, call.source(), given, ref_logits, sequences[-1][1])
        batch, softmax = request.batch, request.plan.softmax
        scorer, identity = call.scorer(grid, softmax.vocab_size, given.get("backend"))
        identity.update(parallel.loss_identity(request), sequence_shard_bounds=sequences)
        identity["the rewards' dtype"] = None if batch.rewards is None else str(batch.rewards.dtype)
        return (
            (request, scorer, identity),
            identity,
            lambda: _tokens_report(batch.actions, batch.mask, softmax.offset),
        )

    request, scorer, identity = grid.agree(parse)
    return differentiable_loss(
        Engine(GlobalBatch(scorer.kernels, sequences, grid.dp), scorer),
        (request.scores,),
        request,
        False,
        inplace_backward=scorer.overwrite,
        fingerprint=digest(identity),
        tp_world_size=grid.tp.size,
        dp_world_size=grid.dp.size,
        num_vocab_tiles=call.num_vocab_tiles,
    )


@torch.compiler.disable
def distributed_grpo_loss(
    policy_logits: Tensor,
    ref_logits: Tensor | None = None,
    action_ids: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    *,
    tp_group: Any = None,
    dp_group: Any = None,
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
        preflight: Exchange sizes and settings first, so that all ranks raise if one would. Without it there
            is no host sync, and shards must be equal.
    """
    grid = _Grid(tp_group, dp_group, preflight)
    vocabulary, sequences = grid.layout("policy_logits", policy_logits, keywords.get("cu_seqlens"))
    given = {
        "action_ids": action_ids,
        "old_logps": old_logps,
        "rewards": rewards,
        "completion_mask": completion_mask,
    }
    call = _Call("policy_logits", policy_logits, vocabulary, num_vocab_tiles, inplace_backward)
    return _loss(grid, call, sequences, ref_logits, {**given, **keywords})


@torch.compiler.disable
def distributed_token_logps(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    tp_group: Any = None,
    dp_group: Any = None,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> Tensor:
    """`token_logps` from a vocabulary shard, with the bits of `distributed_grpo_loss` at any degree."""
    grid = _Grid(tp_group, dp_group, preflight)
    call = _Call("logits", logits, grid.layout("logits", logits, None)[0], num_vocab_tiles, inplace_backward)

    def parse() -> tuple[tuple[Scoring, ShardedLogits], Report, Callable[[], Report]]:
        scoring = parse_scoring(arrays, call.source(), action_ids, mask, keywords)
        softmax = scoring.softmax
        scorer, identity = call.scorer(grid, softmax.vocab_size, keywords.get("backend"))
        identity.update(temperature=softmax.temperature, softcap=softmax.softcap)
        return (
            (scoring, scorer),
            identity,
            lambda: _tokens_report(scoring.actions, scoring.mask, softmax.offset),
        )

    scoring, scorer = grid.agree(parse)
    return differentiable_logps(Engine(scorer.kernels, scorer), (scoring.scores,), scoring)[0]


class ContractOp:
    """What `kernel_registry.get_loss_op` gives for a built-in backend."""

    def __init__(self, backend: str | None) -> None:
        self.backend = backend

    @torch.compiler.disable
    def apply(
        self,
        policy_local_logits: Tensor,
        action_ids: Tensor,
        old_logps: Tensor | None,
        rewards: Tensor,
        *,
        contract: GRPOLossContract,
        ref_local_logits: Tensor | None = None,
        completion_mask: Tensor | None = None,
        tp_group: Any = None,
        dp_group: Any = None,
        preflight: bool = True,
    ) -> GRPOLossResult[Tensor]:
        """`distributed_grpo_loss` with the layout declared: `[n, local V]` logits and `[n]` per-token values."""
        grid = _Grid(tp_group, dp_group, preflight)
        named = {
            "policy_local_logits": policy_local_logits,
            "ref_local_logits": ref_local_logits,
            "action_ids": action_ids,
            "old_logps": old_logps,
            "rewards": rewards,
            "completion_mask": completion_mask,
        }

        def conform() -> tuple[tuple[Tensor, Tensor | None, dict[str, Any]], Report, Callable[[], Report]]:
            sharding = parallel.require_contract(contract).logprob.sharding
            sizes = []
            for name, axis, rank, bounds in (
                ("tp", grid.tp, sharding.tp_rank, sharding.vocab_shard_bounds),
                ("dp", grid.dp, contract.dp_rank, contract.sequence_shard_bounds),
            ):
                if (axis.rank, axis.size) != (rank, len(bounds)):
                    raise LossContractError(
                        f"The contract has {name}_rank {rank} of {len(bounds)}, but {name}_group makes this rank "
                        f"{axis.rank} of {axis.size}. Pass the matching group."
                    )
                sizes.append(bounds[rank][1] - bounds[rank][0])
            return (
                parallel.contract_call(arrays, contract, sizes[1], sizes[0], named),
                contract.identity(),
                dict,
            )

        logits, ref_logits, given = grid.agree(conform)
        sharding = contract.logprob.sharding
        call = _Call("policy_local_logits", logits, sharding.vocab_shard_bounds, sharding.num_vocab_tiles, False)
        result = _loss(grid, call, contract.sequence_shard_bounds, ref_logits, {**given, "backend": self.backend})
        return parallel.contract_result(result, contract, action_ids)
