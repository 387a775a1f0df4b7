"""What a model does to its logits after its output layer, in the form that the kernels apply."""

from typing import NamedTuple

import torch
from torch import Tensor


class LogitTransform(NamedTuple):
    """softcap·tanh(logit_scale·x / softcap), on the first `vocab_size` columns."""

    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None

    def __call__(self, x: Tensor) -> Tensor:
        scaled = self.logit_scale * x
        return scaled if self.softcap is None else self.softcap * torch.tanh(scaled / self.softcap)


def known_values() -> Tensor:
    """The first is small enough to show the scale alone, and the last large enough to saturate any cap."""
    sizes = torch.logspace(-40, 40, 81, base=2, dtype=torch.float64, device="cpu")
    return torch.stack([sizes, -sizes], dim=1).flatten()


def fit(response: Tensor) -> LogitTransform | None:
    """The scale and cap that turn the known values into `response`, if there are any."""
    known = known_values()
    scale, cap = (float(f"{x:.14g}") for x in (response[0] / known[0], response[-2]))  # so that 1 is exactly 1
    for transform in (LogitTransform(scale), LogitTransform(scale, cap)):
        if scale > 0 and torch.allclose(response, transform(known), rtol=1e-11, atol=0):
            return transform
    return None
