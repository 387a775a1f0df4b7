"""The Triton backend."""

from torch import Tensor

from grpo_jax.semantics.advantages import DEFAULT_SCALING, Scaling
from grpo_jax.semantics.backends import row_stays_on_chip
from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import Batch, RowStats, Slopes, Softmax
from grpo_torch import arrays
from grpo_torch.kernels import (
    count,
    group_norm,
    objective,
    row_gradient,
    row_stats,
    scale,
    single_pass,
    tile_stats,
)


class TritonKernels(Kernels):
    name = "triton"

    row_stats = staticmethod(row_stats.row_stats)
    merge_tiles = staticmethod(tile_stats.merge_tiles)
    tile_stats = staticmethod(tile_stats.tile_stats)
    row_gradient = staticmethod(row_gradient.row_gradient)
    single_pass = staticmethod(single_pass.single_pass)
    sequence_terms = staticmethod(objective.sequence_terms)
    summarize = staticmethod(objective.summarize)
    scale = staticmethod(scale.scale)
    ratio_kl = staticmethod(objective.ratio_kl)

    def __init__(self) -> None:
        super().__init__(arrays)

    def advantages(self, rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
        if scaling != DEFAULT_SCALING:
            return super().advantages(rewards, size, boundaries, scaling)
        return group_norm.group_norm(rewards, size, boundaries, scaling.eps)

    def count_active(self, batch: Batch, sequence_mean: bool) -> tuple[Tensor | None, Tensor]:
        if sequence_mean or batch.mask is None or batch.mask.numel() > count.MAX_TOKENS:
            return super().count_active(batch, sequence_mean)
        return None, count.count_tokens(batch.mask)

    def gains_from_single_pass(self, logits: Tensor, softmax: Softmax) -> bool:
        return row_stays_on_chip(logits.shape[2], logits.element_size())

    def settle_gradient(
        self,
        early: Tensor,
        logits: Tensor,
        actions: Tensor,
        stats: RowStats,
        slopes: Slopes,
        softmax: Softmax,
    ) -> Tensor:
        return row_gradient.row_gradient(logits, actions, stats, slopes, softmax, early=early)
