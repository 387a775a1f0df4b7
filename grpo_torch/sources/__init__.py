"""PyTorch's sources of log-probabilities, and the pipeline around each."""

import functools

import torch
from torch import Tensor

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.custom import Custom
from grpo_jax.semantics.head import Head
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import Conditions
from grpo_jax.semantics.records import SourceName
from grpo_jax.semantics.sources import GivenLogps, Logits, Source
from grpo_jax.semantics.supports import TruncatedHead, TruncatedLogits
from grpo_torch.arrays import xp
from grpo_torch.kernels import BACKENDS
from grpo_torch.sources import chunks
from grpo_torch.surrogate import eager_terms, terms_in_an_operator

ONE_DEVICE = Axes[Tensor]()


def pipeline_for(
    source: SourceName,
    conditions: Conditions,
    device: torch.device,
    axes: Axes[Tensor] = ONE_DEVICE,
    custom: Custom | None = None,
) -> Pipeline[Tensor]:
    kernels, head, wanted = BACKENDS.load(conditions.backend, device), conditions.head, conditions.wanted
    surrogate = custom and functools.partial(terms_in_an_operator if conditions.compiled else eager_terms, custom)
    carries = not conditions.compiled
    chosen: Source[Tensor]
    if source == "logps":
        chosen = GivenLogps(xp)
    elif head is not None and conditions.truncated:
        chosen = TruncatedHead(kernels, wanted, carries, head.float32_logits)
    elif head is not None:
        chosen = Head(kernels, chunks, head, wanted, surrogate)
    elif conditions.truncated:
        chosen = TruncatedLogits(kernels, wanted, carries, conditions.overwrite)
    else:
        chosen = Logits(kernels, conditions.overwrite)
    return Pipeline(chosen, axes, kernels, surrogate)
