"""Recognises the logits processor and the settings whose results we can compute without verl's code."""

import functools
import importlib
from typing import Literal, Protocol

UNKNOWN_PROCESSOR = "distillation_use_topk and a logits processor other than verl's"
_ENGINES = {"fsdp": "fsdp", "fsdp2": "fsdp", "veomni": "fsdp", "megatron": "megatron"}  # by the actor's strategy


class LossConfig(Protocol):
    log_prob_min_clamp: float | None


def only_verl_knows(engine_config: object, score_centering: bool) -> list[str]:
    """The settings of verl 0.10 that are on. One needs the sampler's own kernels, and the other reads all logits."""
    flags = {"batch_invariant": getattr(engine_config, "batch_invariant", False), "score_centering": score_centering}
    return [name for name, is_on in flags.items() if is_on]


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
