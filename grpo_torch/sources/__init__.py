"""PyTorch's sources of log-probabilities, and the pipeline around each."""

import torch
from torch import Tensor

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.head import Head
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import Conditions
from grpo_jax.semantics.records import SourceName
from grpo_jax.semantics.sources import GivenLogps
from grpo_torch.arrays import xp
from grpo_torch.kernels import BACKENDS
from grpo_torch.sources import chunks
from grpo_torch.sources.logits import TrackedLogits

ONE_DEVICE = Axes[Tensor]()


def pipeline_for(
    source: SourceName, conditions: Conditions, device: torch.device, axes: Axes[Tensor] = ONE_DEVICE
) -> Pipeline[Tensor]:
    kernels = BACKENDS.load(conditions.backend, device)
    if source == "logits":
        return Pipeline(TrackedLogits(kernels, conditions.overwrite), axes, kernels)
    if conditions.head is not None:
        return Pipeline(Head(kernels, chunks, conditions.head, conditions.wanted), axes, kernels)
    return Pipeline(GivenLogps(xp), axes, kernels)
