"""TRL's loss and metrics for one micro-batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from grpo_torch import GRPOLossResult, grpo_loss_from_logps
from grpo_torch.integrations.transformers.scorers import Keywords, Scorer
from grpo_torch.integrations.trl.metrics import loss_metrics
from grpo_torch.integrations.trl.sampler import correction, correction_metrics
from grpo_torch.integrations.trl.scoring import Outputs, Score, token_scores
from grpo_torch.integrations.trl.settings import Release, corrects_for_vllm, has_sequence_ratio_in_kl, loss_keywords


def _with_token_ratio_in_kl(logps: Tensor, keywords: Keywords) -> GRPOLossResult[Tensor]:
    """One call has one ratio, so the policy term and the KL term take a call each."""
    no_kl: Keywords = {**keywords, "beta": 0.0, "ref_logps": None, "kl_times_ratio": False}
    only_kl: Keywords = {**keywords, "ratio_level": "token", "advantages": logps.new_zeros(len(logps))}
    policy, kl = grpo_loss_from_logps(logps, **no_kl), grpo_loss_from_logps(logps, **only_kl)
    return dataclasses.replace(policy, loss=policy.loss + kl.loss, per_sequence_kl=kl.per_sequence_kl)


def micro_batch_loss(
    trainer: Any, release: Release, inputs: dict[str, Any], run: Callable[[Score], Outputs]
) -> tuple[Tensor, dict[str, float]]:
    """`run` is the model's forward pass. The whole loss is computed inside it, unless it needs all scores first."""
    mask = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
    keywords = loss_keywords(trainer, inputs, mask)
    metrics: dict[str, float] = {}
    old_logps, vllm = keywords["old_logps"], corrects_for_vllm(trainer)
    splits_kl = release.revised and has_sequence_ratio_in_kl(trainer)

    outputs = None
    if splits_kl or inputs.get("sampling_mask") is not None or (vllm and release.revised and old_logps is None):
        outputs = run(functools.partial(token_scores, entropy="logged"))
        old_logps = outputs.log_probs.detach() if old_logps is None else old_logps
    if vllm and release.revised:
        found = correction(trainer, old_logps, inputs["sampling_per_token_logps"], mask)
        keywords["token_weights"] = found.weights
        metrics |= correction_metrics(trainer, found)
    elif vllm:
        keywords["token_weights"] = inputs["importance_sampling_ratio"]

    def whole_loss(scorer: Scorer, tokens: Keywords, _: Tensor) -> dict[str, object]:
        result = scorer.loss({**tokens, **keywords})
        return {"log_probs": result.logps, "result": result}

    if outputs is None:
        outputs = run(whole_loss)
        result = outputs.result
    else:
        keywords["entropy"] = outputs.entropy.detach()
        logps = outputs.log_probs
        result = _with_token_ratio_in_kl(logps, keywords) if splits_kl else grpo_loss_from_logps(logps, **keywords)
    metrics |= loss_metrics(trainer, inputs, result, mask)
    if not trainer.aux_loss_enabled:
        return result.loss, metrics
    metrics["aux_loss"] = trainer.accelerator.gather_for_metrics(outputs.aux_loss).mean().item()
    steps = trainer.current_gradient_accumulation_steps if trainer.model.training else 1
    return result.loss + trainer.router_aux_loss_coef * outputs.aux_loss / steps, metrics
