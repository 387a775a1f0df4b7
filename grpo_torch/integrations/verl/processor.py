"""Recognises verl's own logits processor, the only one whose results we can compute without calling it."""

import functools
import importlib
from typing import Literal, Protocol

UNKNOWN_PROCESSOR = "distillation_use_topk and a logits processor other than verl's"
_ENGINES = {"fsdp": "fsdp", "fsdp2": "fsdp", "veomni": "fsdp", "megatron": "megatron"}  # by the actor's strategy


class LossConfig(Protocol):
    log_prob_min_clamp: float | None


def is_unpatched(module: str, name: str) -> bool:
    """A wrapper can copy a function's name and module, but not its globals."""
    names = vars(importlib.import_module(module))
    return getattr(names[name], "__globals__", None) is names


def loss_config_of(processor: object, engine: Literal["fsdp", "megatron"]) -> LossConfig | None:
    """None unless this is the processor that verl's workers make for `engine`, and it still runs verl's code."""
    from verl.trainer.distillation.losses import distillation_ppo_loss

    if (
        isinstance(processor, functools.partial)
        and processor.func is distillation_ppo_loss
        and processor.keywords.keys() == {"config", "distillation_config"}
        and _ENGINES.get(processor.keywords["config"].strategy) == engine
        and is_unpatched("verl.trainer.distillation.losses", "distillation_ppo_loss")
        and is_unpatched("verl.trainer.distillation.losses", "compute_topk_loss")
        and is_unpatched(f"verl.trainer.distillation.{engine}.losses", "compute_forward_kl_topk")
    ):
        return processor.keywords["distillation_config"].distillation_loss
    return None
