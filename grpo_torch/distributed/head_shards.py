"""A linear head on process groups. Its weight and bias may come as DTensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.arguments.operands import Operands
from grpo_jax.semantics.arguments.validators import flag
from grpo_jax.semantics.distributed.contracts import Bounds, bounds_of
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.arrays import WEIGHT_ADVICE, is_distributed
from grpo_torch.autodiff import breaks_the_graph
from grpo_torch.distributed.axes import Group
from grpo_torch.distributed.preflight import Preflight
from grpo_torch.distributed.ranks import ProcessGroup, RankCall
from grpo_torch.sources.operands import head_operands

_SECOND_HEAD = ("ref_weight", "ref_bias")


def own_rows(name: str, parameter: Tensor, tp: Group) -> Tensor:
    """A DTensor must be split by rows over the TP group, and over nothing else.

    On any other dimension of its mesh the ranks may hold different tokens, and the gradient would then claim to be
    complete when it is not.
    """
    if tp.handle is None or not is_distributed(parameter):
        return parameter
    from torch.distributed.tensor import DTensor, Shard  # which takes a second to import

    assert isinstance(parameter, DTensor)
    mesh, wanted = parameter.device_mesh, dist.get_process_group_ranks(tp.handle)
    placements = [placement for placement, size in zip(parameter.placements, mesh.shape, strict=True) if size > 1]
    if mesh.mesh.flatten().tolist() != wanted or placements != [Shard(0)] * (tp.size > 1):
        raise TypeError(
            f"{name} is a DTensor with placements {list(parameter.placements)} on ranks {mesh.mesh.tolist()}, but a "
            f"vocabulary shard must be [Shard(0)] on the ranks of tp_group, {wanted}. Under FSDP, call this from the "
            "head's own forward, where FSDP has gathered its part. Or drop tp_group. " + WEIGHT_ADVICE.format(name=name)
        )
    return parameter.to_local()


def declared_bounds(weight: Tensor, tp: Group) -> Bounds | None:
    """A DTensor's uneven shards are known without asking the other ranks."""
    if not is_distributed(weight):
        return None
    rows = -(-len(weight) // tp.size)
    return bounds_of([max(min(rows, len(weight) - rank * rows), 0) for rank in range(tp.size)])


class HeadRanks(NamedTuple):
    """The linear functions' arguments that concern ranks."""

    tp_group: ProcessGroup
    dp_group: ProcessGroup
    reduce_hidden_grad: bool
    preflight: bool

    def are_needed(self, keywords: Mapping[str, object]) -> bool:
        if self.tp_group is not None or self.dp_group is not None or keywords.get("num_vocab_tiles") is not None:
            return True
        flag("preflight", self.preflight)
        flag("reduce_hidden_grad", self.reduce_hidden_grad)
        return False

    def _call(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, given: dict[str, Any]) -> RankCall:
        """A second head in `given` is replaced by this rank's rows of it."""
        ranks = Preflight(self.tp_group, self.dp_group, self.preflight, hidden, weight)

        def own_operands() -> Operands[Tensor]:
            given.update({name: own_rows(name, given[name], ranks.tp) for name in _SECOND_HEAD if name in given})
            own_bias = None if bias is None else own_rows("bias", bias, ranks.tp)
            return head_operands(hidden, own_rows("weight", weight, ranks.tp), own_bias)

        layout = ranks.layout(own_operands, given.get("cu_seqlens"))
        layout = layout._replace(vocabulary=declared_bounds(weight, ranks.tp) or layout.vocabulary)
        return RankCall(ranks, layout, reduce_hidden_grad=self.reduce_hidden_grad)

    @breaks_the_graph
    def loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, given: Mapping[str, object]
    ) -> GRPOLossResult[Tensor]:
        own = dict(given)
        return self._call(hidden, weight, bias, own).loss(None, own)

    @breaks_the_graph
    def scores(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> list[Tensor]:
        """The further `arguments` are those of `RankCall.scores`."""
        return self._call(hidden, weight, bias, {}).scores(*arguments)
