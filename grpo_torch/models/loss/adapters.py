"""A PEFT model as its own reference."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import nn

from grpo_torch.models.model import Model

# Any other way to initialise LoRA, such as PiSSA, may move a part of the base's weights into the adapter.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def peft_model_in(model: Model) -> nn.Module:
    """By its method, as PEFT may be missing."""
    for module in model.modules:
        if hasattr(type(module), "disable_adapter"):
            return module
    raise ValueError(
        f"ref_model='base' turns a PEFT model's adapters off, but this {model.name} is not inside one. Pass what "
        "peft.get_peft_model returned as model, or a copy of the model from before training as ref_model."
    )


def _changes_to_the_base(peft_model: nn.Module) -> Iterator[str]:
    configs: Mapping[str, object] = peft_model.peft_config  # type: ignore[assignment]
    own = {name: x for name, x in peft_model.named_parameters() if configs.keys().isdisjoint(name.split("."))}
    for config in configs.values():
        init = getattr(config, "init_lora_weights", True)
        if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
            yield f"init_lora_weights={init!r} has changed them"
        if (bias := getattr(config, "bias", "none")) != "none" and any(name.endswith(".bias") for name in own):
            yield f"bias={bias!r} trains them"
        if getattr(config, "layer_replication", None):
            yield "layer_replication has changed its layers"
    yield from (f"{name} is trained" for name, parameter in own.items() if parameter.requires_grad)
    if any(vars(module).get("merged_adapters") for module in peft_model.modules()):
        yield "an adapter is merged into them"


def check_base(model: Model) -> None:
    if change := next(_changes_to_the_base(peft_model_in(model)), None):
        raise ValueError(
            f"ref_model='base' needs the base's own weights to be as they were, but {change}. Pass a copy of the model "
            "from before get_peft_model as ref_model."
        )


@contextlib.contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """Leaves every `requires_grad` as it is.

    PEFT freezes the adapters meanwhile, and FSDP2 takes the dtype of gradients from what is trained at its first pass.
    Afterwards PEFT thaws them all, also those that the caller had frozen.
    """
    before = {name: (parameter, parameter.requires_grad) for name, parameter in model.outer.named_parameters()}

    def restore() -> None:
        for name, current in model.outer.named_parameters():  # FSDP swaps a shard and the whole parameter
            original, trained = before.get(name, (current, current.requires_grad))
            for parameter in (original, current):
                if parameter.requires_grad != trained:
                    parameter.requires_grad_(trained)

    try:
        with peft_model_in(model).disable_adapter():  # type: ignore[operator]
            restore()
            yield
    finally:
        restore()
