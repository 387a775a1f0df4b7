"""The Triton backend."""

import functools

import torch
from torch import Tensor

from grpo_jax.semantics.formulas.advantages import DEFAULT_SCALING, Scaling
from grpo_jax.semantics.kernels.head import FusedMatmul
from grpo_jax.semantics.kernels.vocabulary import row_stays_on_chip
from grpo_jax.semantics.records import Backward, Batch, Slopes, Softmax, row_stats_of
from grpo_torch.kernels.native import NativeKernels
from grpo_torch.kernels.triton import (
    chunks,
    divergence,
    early_slopes,
    fused_matmul,
    group_norm,
    objective,
    packing,
    ratio_kl,
    row_gradient,
    row_stats,
    scale,
    score_ids,
    single_pass,
    support_entries,
    support_logits,
    support_softmax,
    support_sums,
    tile_stats,
)


class TritonKernels(NativeKernels):
    row_stats = staticmethod(row_stats.row_stats)
    merge_tiles = staticmethod(tile_stats.merge_tiles)
    tile_stats = staticmethod(tile_stats.tile_stats)
    row_gradient = staticmethod(row_gradient.row_gradient)
    pair_stats = staticmethod(divergence.pair_stats)
    pair_tiles = staticmethod(divergence.pair_tiles)
    sparse_terms = staticmethod(score_ids.sparse_terms)
    overwritten = staticmethod(score_ids.overwritten)
    single_pass = staticmethod(single_pass.single_pass)
    chunk_slopes = staticmethod(early_slopes.chunk_slopes)
    scaled = staticmethod(scale.scaled)
    partition = staticmethod(chunks.partition)
    gather = staticmethod(chunks.gather)
    scale_chunk = staticmethod(chunks.scale_chunk)
    scaled_rows = staticmethod(scale.scaled_rows)
    vet_supports = staticmethod(support_entries.vet_supports)
    entries = staticmethod(support_entries.entries)
    grouped = staticmethod(support_entries.grouped)
    entry_stats = staticmethod(support_softmax.entry_stats)
    entry_gradient = staticmethod(support_softmax.entry_gradient)
    listed_logits = staticmethod(support_logits.listed_logits)
    scattered = staticmethod(support_logits.scattered)
    multiplied_logits = staticmethod(support_sums.multiplied_logits)
    weighted_sums = staticmethod(support_sums.weighted_sums)
    sequence_terms = staticmethod(objective.sequence_terms)
    summarize = staticmethod(objective.summarize)
    delimit = staticmethod(packing.delimit)
    ratio_kl_slope = staticmethod(ratio_kl.ratio_kl_slope)
    ratio_kl = staticmethod(ratio_kl.ratio_kl)

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    @functools.cached_property
    def fused_matmul(self) -> FusedMatmul[Tensor] | None:
        """On a CPU, the kernels that run in the interpreter are Hopper's."""
        is_cuda = self.device.type == "cuda"
        is_hopper = torch.version.hip is None and (not is_cuda or torch.cuda.get_device_capability(self.device)[0] == 9)
        return fused_matmul.TritonFusedMatmul() if is_hopper else None

    def advantages(self, rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
        if scaling != DEFAULT_SCALING:
            return super().advantages(rewards, size, boundaries, scaling)
        return group_norm.group_norm(rewards, size, boundaries, scaling.eps)

    def count_active(self, batch: Batch[Tensor], sequence_mean: bool) -> tuple[Tensor | None, Tensor | float]:
        if sequence_mean or batch.mask is None or batch.mask.numel() > chunks.MAX_COUNTED_TOKENS:
            return super().count_active(batch, sequence_mean)
        return None, chunks.count_tokens(batch.mask)

    def fits_on_chip(self, logits: Tensor, softmax: Softmax) -> bool:
        return row_stays_on_chip(logits.shape[2], logits.element_size())

    def filled(self, logits: Tensor, values: Tensor, softmax: Softmax, overwrite: bool) -> Tensor:
        """The gradient's kernel writes a row without a slope at the speed of memory, and does not read it."""
        batch, stats = Batch(values.long(), inverse_temperature=1.0), row_stats_of([values] * 4)
        return row_gradient.row_gradient(logits, Backward(batch, stats, Slopes(values, None)), softmax, 0, overwrite)

    def apply_upstream(
        self,
        unit_gradient: Tensor,
        logits: Tensor,
        done: Backward[Tensor],
        softmax: Softmax,
        first_column: Tensor | int,
    ) -> Tensor:
        return row_gradient.row_gradient(logits, done, softmax, first_column, unit_gradient=unit_gradient)
