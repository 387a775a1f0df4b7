"""A PEFT model as its own reference."""

import contextlib
from collections.abc import Iterator

from torch import nn

from grpo_torch.models.model import Model


def peft_model_in(model: Model) -> nn.Module:
    """By its method, as PEFT may be missing."""
    for module in model.modules:
        if hasattr(type(module), "disable_adapter"):
            return module
    raise ValueError(
        f"ref_model='base' turns a PEFT model's adapters off, but this {model.name} is not inside one. Pass what "
        "peft.get_peft_model returned as model, or a copy of the model from before training as ref_model."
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
