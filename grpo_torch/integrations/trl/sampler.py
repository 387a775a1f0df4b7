"""TRL's correction for the gap between vLLM's probabilities and the policy's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_torch.integrations.trl.stock import Trainer

MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


class Correction(NamedTuple):
    """The ratios are `[B, T]`, or `[B, 1]` for whole sequences."""

    weights: Tensor
    raw: Tensor
    outside: Tensor  # the bounds
    counted: Tensor  # in the metrics
    gaps: Tensor  # NaN at the tokens that are masked, or that vLLM could not score


def correction(trainer: Trainer, old_logps: Tensor, sampler_logps: Tensor, mask: Tensor) -> Correction:
    level, treatment = trainer.vllm_importance_sampling_mode.split("_")
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    gaps = torch.where(mask, old_logps - sampler_logps, torch.nan)
    raw = (gaps.nan_to_num() if level == "token" else gaps.nan_to_num().sum(1, keepdim=True)).exp()
    outside = (raw < low) | (raw > high)
    weights = raw.clamp(low, high) if treatment == "truncate" else torch.where(outside, 0.0, raw)
    return Correction(weights, raw, outside, mask if level == "token" else torch.ones_like(outside), gaps)


def _summary(values: Tensor, counted: Tensor) -> list[Tensor]:
    """The least, the mean and the greatest; all 0 if nothing counts."""
    least, greatest = values.where(counted, math.inf).min(), values.where(counted, -math.inf).max()
    return [x.where(counted.any(), 0.0) for x in (least, values.where(counted, 0.0).sum() / counted.sum(), greatest)]


def correction_metrics(trainer: Trainer, found: Correction) -> dict[str, float]:
    """TRL summarises each rank's values, and then the summaries."""
    summaries = {
        "sampling_logp_difference": _summary(found.gaps.abs(), ~found.gaps.isnan()),
        "importance_sampling_ratio": _summary(found.weights, found.counted),
        "raw_importance_sampling_ratio": _summary(found.raw, found.counted),
    }
    counts = (found.outside & found.counted).sum().float(), found.counted.sum().float()
    own = torch.stack([*(x for summary in summaries.values() for x in summary), *counts])
    *columns, outside, counted = trainer.accelerator.gather(own[None]).cpu().T
    metrics = {"sampling/frac_modified_importance_sampling_ratio": (outside.sum() / counted.sum().clamp(min=1)).item()}
    for index, name in enumerate(summaries):
        least, mean, greatest = columns[3 * index : 3 * index + 3]
        metrics |= {f"sampling/{name}/mean": mean.mean().item(), f"sampling/{name}/max": greatest.max().item()}
        if name != "sampling_logp_difference":
            metrics[f"sampling/{name}/min"] = least.min().item()
    return metrics
