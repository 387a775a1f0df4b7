"""A model's dropout and other noise, as far as they show from outside."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

_RATES = ("drop", "jitter", "noise")


class RandomState:
    """That of the host and of one device, at the time when this is made."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_host = device, torch.get_rng_state()
        self._devices, self._on_devices = get_device_states(torch.empty(0, device=device))

    def _states(self) -> list[Tensor]:
        return [self._on_host, *self._on_devices]

    def has_advanced(self) -> bool:
        return not all(map(torch.equal, self._states(), RandomState(self._device)._states()))

    def restore(self) -> None:
        """So that a repeated pass drops out what the first did."""
        torch.set_rng_state(self._on_host)
        if self._devices:
            set_device_states(self._devices, self._on_devices, device_type=self._device.type)


class Rate(NamedTuple):
    """An attribute that sets how much a module drops out."""

    module: nn.Module
    name: str


def active_rates(modules: Sequence[nn.Module]) -> list[Rate]:
    """Those above 0 in the modules that are training. They go by their names, and so are only a lead."""
    return [
        Rate(module, name)
        for module in modules
        if module.training
        for name, value in vars(module).items()
        if type(value) is float
        and value > 0
        and any(word in (type(module).__name__.lower() if name == "p" else name) for word in _RATES)
    ]
