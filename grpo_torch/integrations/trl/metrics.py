"""The loss's metrics under TRL's names, over all ranks."""

from typing import Any, cast

import torch
from torch import Tensor

from grpo_torch import GRPOLossResult
from grpo_torch.integrations.trl.proxy import TokenCounts
from grpo_torch.integrations.trl.settings import CLIPPED_LOSSES
from grpo_torch.integrations.trl.stock import Trainer


def _clip_flags(trainer: Trainer, inputs: dict[str, Any], logps: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Whether the ratio is clipped from below and from above: `[B, T]`, or `[B, 1]` per sequence."""
    old_logps = logps if inputs.get("old_per_token_logps") is None else inputs["old_per_token_logps"]
    log_ratio = torch.where(mask & (logps != old_logps), logps - old_logps, 0.0)  # both may be -inf
    if trainer.importance_sampling_level == "sequence":
        log_ratio = log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    ratio, advantages = log_ratio.exp(), inputs["advantages"].reshape(len(mask), -1)
    cap = trainer.epsilon_high if trainer.loss_type == "cispo" else 1 + trainer.epsilon_high
    return (ratio < 1 - trainer.epsilon_low) & (advantages < 0), (ratio > cap) & (advantages > 0)


def loss_metrics(
    trainer: Trainer, inputs: dict[str, Any], result: GRPOLossResult[Tensor], mask: Tensor
) -> dict[str, float]:
    below, above = _clip_flags(trainer, inputs, result.logps, mask)
    counted = mask if below.shape[1] > 1 else torch.ones_like(below)
    counts = [flags.sum(1).float() for flags in (mask, counted, below & counted, above & counted)]
    table = torch.stack([result.per_sequence_kl, cast(Tensor, result.per_sequence_entropy), *counts], dim=1)
    kl, entropy, tokens, ratios, low, high = trainer.accelerator.gather(table).cpu().T

    def mean(totals: Tensor, count: Tensor) -> float:
        return (totals.sum() / count.sum().clamp(min=1)).item()

    metrics = {"entropy": mean(entropy, tokens)}
    if trainer.beta != 0:
        metrics["kl"] = mean(kl, tokens)
    if trainer.loss_type == "cispo":
        metrics["cispo_clip_ratio"] = mean(high, ratios)
    elif trainer.loss_type in CLIPPED_LOSSES:
        metrics["clip_ratio/low_mean"] = mean(low, ratios)
        metrics["clip_ratio/high_mean"] = mean(high, ratios)
        metrics["clip_ratio/region_mean"] = mean(low + high, ratios)
        # An empty sequence has no share, and TRL's logger skips NaN.
        metrics["clip_ratio/low_min"] = min((low / ratios)[ratios > 0].tolist(), default=torch.nan)
        metrics["clip_ratio/high_max"] = max((high / ratios)[ratios > 0].tolist(), default=torch.nan)
    return metrics


def log_token_shares(trainer: Trainer, counts: TokenCounts) -> None:
    """Of the tokens that TRL would have computed on all ranks, since the last call. Uncounted passes saved nothing."""
    own = torch.tensor(counts.take(), device=trainer.accelerator.device)
    forward, backward, trls_forward, trls_backward = trainer.accelerator.reduce(own, "sum").tolist()
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    metrics["computed_tokens/forward"].append(forward / trls_forward if trls_forward else 1.0)
    if trainer.model.training:
        metrics["computed_tokens/backward"].append(backward / trls_backward if trls_backward else 1.0)
