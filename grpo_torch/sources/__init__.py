"""PyTorch's sources of log-probabilities, and the pipeline around each."""

import functools

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.surrogate import CustomSurrogate
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import Conditions, source_for
from grpo_jax.semantics.records import SourceName as SourceName
from grpo_jax.semantics.sources.head.source import Head as Head
from grpo_jax.semantics.sources.interface import Source as Source
from grpo_jax.semantics.sources.logits import GivenLogps as GivenLogps
from grpo_jax.semantics.sources.logits import Logits as Logits
from grpo_jax.semantics.sources.supports import SupportHead as SupportHead
from grpo_jax.semantics.sources.supports import SupportLogits as SupportLogits
from grpo_torch.arrays import xp as xp
from grpo_torch.kernels import BACKENDS
from grpo_torch.sources import head as loops
from grpo_torch.surrogate import eager_terms, terms_in_an_operator

ONE_DEVICE = Axes[Tensor]()


def pipeline_for(
    conditions: Conditions, device: torch.device, axes: Axes[Tensor] = ONE_DEVICE, custom: CustomSurrogate | None = None
) -> Pipeline[Tensor]:
    kernels = BACKENDS.load(conditions.backend, device)
    surrogate = custom and functools.partial(terms_in_an_operator if conditions.compiled else eager_terms, custom)
    return Pipeline(
        source_for(conditions, kernels, loops, surrogate, not conditions.compiled), axes, kernels, surrogate
    )
