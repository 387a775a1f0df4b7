"""TRL's loss for some rows, by this library's objective."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from grpo_torch import GRPOLossResult, grpo_loss_from_logps
from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.joining import Inputs
from grpo_torch.integrations.trl.metrics import loss_metrics
from grpo_torch.integrations.trl.proxy import Outputs, Score, token_scores
from grpo_torch.integrations.trl.sampler import correction, correction_metrics
from grpo_torch.integrations.trl.stock import Trainer
from grpo_torch.models import Flags, Keywords, Scorer


class RowsLoss(NamedTuple):
    result: GRPOLossResult[Tensor]
    aux_loss: Tensor | None


def loss_mask(inputs: Inputs) -> Tensor:
    mask = inputs["completion_mask"].bool()
    return mask if inputs.get("tool_mask") is None else mask & inputs["tool_mask"].bool()


def silent_rows(trainer: Trainer, inputs: Inputs) -> Flags | None:
    """The rows that TRL's loss gives no gradient, whatever their scores. None if its settings rule that out."""
    if trainer.beta != 0 or settings.has_router_loss(trainer) or settings.has_entropy_bonus(trainer):
        return None
    if not torch.is_grad_enabled():
        return None
    mask, advantages = loss_mask(inputs), inputs["advantages"]
    if advantages.shape not in (mask.shape, mask.shape[:1], (len(mask), 1)):
        raise ValueError(
            f"advantages must have shape {list(mask.shape)} or {[len(mask)]}, got {list(advantages.shape)}."
        )
    pull = advantages.reshape(len(mask), -1)
    if settings.corrects_for_vllm(trainer) and (old_logps := inputs.get("old_per_token_logps")) is not None:
        pull = pull * correction(trainer, old_logps, inputs["sampling_per_token_logps"], mask).weights
    return ~((pull != 0) & mask).any(1).cpu().numpy()


def _with_token_ratio_in_kl(logps: Tensor, keywords: Keywords) -> GRPOLossResult[Tensor]:
    """One call has one ratio, so the policy term and the KL term take a call each."""
    no_kl: Keywords = {**keywords, "beta": 0.0, "ref_logps": None, "kl_times_ratio": False}
    only_kl: Keywords = {**keywords, "ratio_level": "token", "advantages": logps.new_zeros(len(logps))}
    policy, kl = grpo_loss_from_logps(logps, **no_kl), grpo_loss_from_logps(logps, **only_kl)
    return dataclasses.replace(policy, loss=policy.loss + kl.loss, per_sequence_kl=kl.per_sequence_kl)


def _keywords(trainer: Trainer, inputs: Inputs, logps: Tensor | None, denominator: float | None) -> Keywords:
    """On-policy, vLLM's correction needs the `logps`."""
    mask = loss_mask(inputs)
    keywords = settings.loss_keywords(trainer, inputs, mask)
    if settings.corrects_for_vllm(trainer):
        old_logps = cast(Tensor, logps) if keywords["old_logps"] is None else keywords["old_logps"]
        keywords["token_weights"] = correction(trainer, old_logps, inputs["sampling_per_token_logps"], mask).weights
    return keywords if denominator is None else {**keywords, "denominator": denominator}


def loss_of_scores(
    trainer: Trainer, inputs: Inputs, logps: Tensor, entropy: Tensor, denominator: float | None = None
) -> GRPOLossResult[Tensor]:
    own = {"completion_mask": loss_mask(inputs), "entropy": entropy.detach()}
    keywords: Keywords = {**_keywords(trainer, inputs, logps.detach(), denominator), **own}
    if settings.has_sequence_ratio_in_kl(trainer):
        return _with_token_ratio_in_kl(logps, keywords)
    return grpo_loss_from_logps(logps, **keywords)


def loss_of_rows(
    trainer: Trainer,
    inputs: Inputs,
    run: Callable[[Score], Outputs],
    denominator: float | None = None,
    scales: Tensor | None = None,
) -> RowsLoss:
    """`run` is the model's forward pass. The whole loss is computed inside it, unless it needs all scores first.

    A `denominator` replaces TRL's, and `scales` multiply each row's gradient.
    """
    waits_for_ratio = settings.corrects_for_vllm(trainer) and inputs.get("old_per_token_logps") is None
    truncated = inputs.get("sampling_mask") is not None
    if waits_for_ratio or truncated or scales is not None or settings.has_sequence_ratio_in_kl(trainer):
        outputs = run(functools.partial(token_scores, entropy="logged"))
        logps = outputs.log_probs
        logps = logps if scales is None else logps.detach() + scales[:, None] * (logps - logps.detach())
        return RowsLoss(loss_of_scores(trainer, inputs, logps, outputs.entropy, denominator), outputs.aux_loss)
    keywords = _keywords(trainer, inputs, None, denominator)

    def whole_loss(scorer: Scorer, sampling: Keywords) -> dict[str, object]:
        result = scorer.loss({**sampling, **keywords})
        return {"log_probs": result.logps, "result": result}

    outputs = run(whole_loss)
    return RowsLoss(outputs.result, outputs.aux_loss)


def logged(trainer: Trainer, inputs: Inputs, found: RowsLoss) -> Tensor:
    """Logs a micro-batch's metrics as TRL does, and returns its whole loss."""
    (result, aux_loss), mask, training = found, loss_mask(inputs), trainer.model.training
    loss, metrics = result.loss, loss_metrics(trainer, inputs, result, mask)
    if settings.corrects_for_vllm(trainer):
        old_logps = result.logps if inputs.get("old_per_token_logps") is None else inputs["old_per_token_logps"]
        metrics |= correction_metrics(trainer, correction(trainer, old_logps, inputs["sampling_per_token_logps"], mask))
    if trainer.aux_loss_enabled:
        aux_loss = loss.new_zeros(()) if aux_loss is None else aux_loss
        metrics["aux_loss"] = trainer.accelerator.gather_for_metrics(aux_loss).mean().item()
        steps = trainer.current_gradient_accumulation_steps if training else 1
        loss = loss + trainer.router_aux_loss_coef * aux_loss / steps
    for name, value in metrics.items():
        trainer._metrics["train" if training else "eval"][name].append(value)
    return loss
