"""A TRL trainer's settings as keywords of the loss, and the ones that stay with TRL's own code."""

from typing import Any, cast

import torch

from grpo_torch import Objective
from grpo_torch.integrations.trl.sampler import MODES
from grpo_torch.integrations.trl.stock import Trainer

CLIPPED_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


def corrects_for_vllm(trainer: Trainer) -> bool:
    return bool(trainer.use_vllm and trainer.vllm_importance_sampling_correction)


def has_sequence_ratio_in_kl(trainer: Trainer) -> bool:
    return trainer.importance_sampling_level == "sequence" and trainer.beta != 0 and trainer.args.use_bias_correction_kl


def has_router_loss(trainer: Trainer) -> bool:
    """TRL turns it on for a dense Granite 4 too, and logs it as 0."""
    config = getattr(trainer.model, "config", None)
    return trainer.aux_loss_enabled and getattr(config, "num_local_experts", None) != 0


def router_settings(trainer: Trainer) -> dict[str, object]:
    return {"output_router_logits": True} if has_router_loss(trainer) else {}


def has_entropy_bonus(trainer: Trainer) -> bool:
    """TRL decides this once, whatever `entropy_coef` is later."""
    return bool(trainer._entropy_bonus_enabled)


def needs_trl_objective(trainer: Trainer) -> list[str]:
    """The settings under which TRL's objective runs, on this library's log-probabilities."""
    loss, delta, high = trainer.loss_type, trainer.args.delta, trainer.epsilon_high
    level, vllm = trainer.importance_sampling_level, corrects_for_vllm(trainer)
    settings = {
        f"loss_type={loss!r}": loss not in (*CLIPPED_LOSSES, "cispo", "sapo"),
        f"importance_sampling_level={level!r}": level not in ("token", "sequence"),
        "top_entropy_quantile": trainer.top_entropy_quantile < 1,
        "off_policy_mask_threshold": trainer.off_policy_mask_threshold is not None,
        # TRL's bonus is a token mean whatever the loss type, and its controller keeps state.
        "use_adaptive_entropy" if trainer.use_adaptive_entropy else "entropy_coef": has_entropy_bonus(trainer),
        "delta <= 1 + epsilon_high": loss in CLIPPED_LOSSES and delta is not None and delta <= 1 + high,
        "cispo with epsilon_high < 1": loss == "cispo" and high < 1,
        "vllm_importance_sampling_mode": vllm and trainer.vllm_importance_sampling_mode not in MODES,
    }
    names = [name for name, used in settings.items() if used]
    try:
        Objective(beta=trainer.beta, **({} if names else _surrogate(trainer)))
    except (TypeError, ValueError) as error:  # TRL checks few ranges
        names.append(f"a setting that grpo_torch refuses ({str(error).rstrip('.')})")
    return names


def _surrogate(trainer: Trainer) -> dict[str, Any]:
    args = trainer.args
    if trainer.loss_type == "cispo":  # there, epsilon_high is the cap on the ratio itself
        return {"surrogate": "cispo", "clip_eps": (1.0, trainer.epsilon_high - 1)}
    if trainer.loss_type == "sapo":
        return {"surrogate": "sapo", "sapo_tau": (args.sapo_temperature_pos, args.sapo_temperature_neg)}
    return {"clip_eps": (trainer.epsilon_low, trainer.epsilon_high), "dual_clip": args.delta}


def normalization(trainer: Trainer, inputs: dict[str, Any], mask: torch.Tensor) -> dict[str, Any]:
    """TRL scales each micro-batch for accumulation itself, which here is part of the denominator."""
    training = trainer.model.training
    steps = trainer.current_gradient_accumulation_steps if training else 1
    match trainer.loss_type:
        case "grpo" | "sapo":
            return {"normalizer": "per_sequence_then_mean", "denominator": len(mask) * steps}
        case "luspo":
            return {"denominator": len(mask) * steps}
        case "dr_grpo":
            return {"denominator": len(mask) * cast(int, trainer.max_completion_length) * steps}
        case "bnpo":
            return {"denominator": mask.sum().clamp(min=1) * steps}
    # The count covers every rank's tokens for all the steps that one generation feeds.
    shares = trainer.accelerator.num_processes * (cast(int, trainer.args.steps_per_generation) if training else 1)
    return {"denominator": inputs["num_items_in_batch"].clamp(min=1) * steps / shares}


def loss_keywords(trainer: Trainer, inputs: dict[str, Any], mask: torch.Tensor) -> dict[str, Any]:
    """The objective for this micro-batch, but for vLLM's correction."""
    keywords = {
        "advantages": inputs["advantages"],
        "old_logps": inputs.get("old_per_token_logps"),
        "ratio_level": trainer.importance_sampling_level,
        "return_entropy": True,
        **_surrogate(trainer),
        **normalization(trainer, inputs, mask),
    }
    if trainer.beta != 0:
        keywords["beta"] = trainer.beta
        keywords["ref_logps"] = inputs["ref_per_token_logps"]
        keywords["kl_times_ratio"] = trainer.args.use_bias_correction_kl
    return keywords
