"""PyTorch's sources of log-probabilities, and the pipeline around each."""

import functools

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.surrogate import CustomSurrogate
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import Conditions
from grpo_jax.semantics.records import SourceName
from grpo_jax.semantics.sources.head.source import Head
from grpo_jax.semantics.sources.interface import Source
from grpo_jax.semantics.sources.logits import GivenLogps, Logits
from grpo_jax.semantics.sources.supports import SupportHead, SupportLogits
from grpo_torch.arrays import xp
from grpo_torch.kernels import BACKENDS
from grpo_torch.sources import head as loops
from grpo_torch.surrogate import eager_terms, terms_in_an_operator

ONE_DEVICE = Axes[Tensor]()


def pipeline_for(
    source: SourceName,
    conditions: Conditions,
    device: torch.device,
    axes: Axes[Tensor] = ONE_DEVICE,
    custom: CustomSurrogate | None = None,
) -> Pipeline[Tensor]:
    kernels, head, wanted = BACKENDS.load(conditions.backend, device), conditions.head, conditions.wanted
    surrogate = custom and functools.partial(terms_in_an_operator if conditions.compiled else eager_terms, custom)
    carries = not conditions.compiled
    chosen: Source[Tensor]
    if source == "logps":
        chosen = GivenLogps(xp)
    elif head is not None and conditions.has_supports:
        chosen = SupportHead(kernels, wanted, carries, head.float32_logits)
    elif head is not None:
        chosen = Head(kernels, loops, head, wanted, surrogate)
    elif conditions.has_supports:
        chosen = SupportLogits(kernels, wanted, carries, conditions.overwrite)
    else:
        chosen = Logits(kernels, conditions.overwrite)
    return Pipeline(chosen, axes, kernels, surrogate)
