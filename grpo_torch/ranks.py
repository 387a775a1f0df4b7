"""A TP × DP grid of ranks, and the engine that spans it. Only all-gathers cross ranks: they move bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.advantages import Scaling
from grpo_jax.semantics.contracts import Bounds, LossContractError, ShardingSpec
from grpo_jax.semantics.pipeline import Inputs
from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import Coefficients, Plan, RowStats, Softmax, Summary, Totals
from grpo_torch.scorers import Logits


class Axis(NamedTuple):
    """A process group and this rank's place in it."""

    group: Any
    rank: int
    size: int

    @classmethod
    def of(cls, name: str, group: Any) -> "Axis":
        if group is None:
            return cls(None, 0, 1)
        if not isinstance(group, dist.ProcessGroup):
            raise LossContractError(f"{name} must be None or a process group that holds this rank, got {group!r}.")
        return cls(group, group.rank(), group.size())

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def concatenate(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Every rank's `x`, of `sizes[rank]` leading entries, in rank order."""
        if self.size == 1:
            return x
        longest = max(sizes)
        if len(x) < longest:  # collectives want equal sizes
            x = torch.cat([x, x.new_zeros((longest - len(x), *x.shape[1:]))])
        gathered = x.new_empty((self.size, *x.shape))
        if x.numel():
            dist.all_gather(list(gathered.unbind()), x.contiguous(), group=self.group)
        if min(sizes) == longest:
            return gathered.flatten(0, 1)
        return torch.cat([part[:size] for part, size in zip(gathered, sizes, strict=True)])


class ShardedLogits(Logits):
    """Scores one vocabulary shard. Its gradient needs nothing from other ranks."""

    def __init__(self, kernels: Kernels, overwrite: bool, sharding: ShardingSpec, tp: Axis) -> None:
        super().__init__(kernels, overwrite, sharding.vocab_shard_bounds[tp.rank][0])
        self.tiles, self.tp = sharding.tiles_by_rank, tp

    def stats(self, inputs: Inputs, actions: Tensor, mask: Tensor | None, softmax: Softmax) -> RowStats:
        own = self.kernels.tile_stats(inputs[0], actions, mask, softmax, self.first_column, self.tiles[self.tp.rank])
        return self.kernels.merge_tiles(self.tp.concatenate(own, self.tiles), actions, mask, softmax)


class GlobalBatch(Kernels):
    """A backend's objective over all DP ranks: each one repeats the same arithmetic on the same values."""

    def __init__(self, local: Kernels, sequences: Bounds, dp: Axis) -> None:
        super().__init__(local.xp)
        self.name, self.local, self.dp = local.name, local, dp
        self.own, self.sizes = slice(*sequences[dp.rank]), [end - start for start, end in sequences]

    def advantages(self, rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
        return self.local.advantages(self.dp.concatenate(rewards, self.sizes), size, boundaries, scaling)[self.own]

    def sequence_terms(self, *arguments: Any) -> Any:  # type: ignore[override]
        return self.local.sequence_terms(*arguments)

    def summarize(self, totals: Totals, c: Coefficients, plan: Plan) -> Summary:
        if self.dp.size > 1:
            words = torch.cat([totals.sums.view(torch.int32), totals.counts])
            words = self.dp.concatenate(words.T, self.sizes).T.contiguous()
            totals = Totals(words[:4].view(torch.float32), words[4:])
        return self.local.summarize(totals, c, plan)
