"""What torch.compile traces in place of the eager code: operators that run that code, and so give its bits.

An operator costs tens of microseconds of host time, and this module imports the compiler, so eager calls use
neither. Traced code imports it when it is first needed.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from grpo_jax.semantics.advantages import Scaling
from grpo_jax.semantics.plan import Conditions, Plan
from grpo_jax.semantics.portable.objective import as_scalars
from grpo_jax.semantics.records import (
    Batch,
    Coefficients,
    Evaluation,
    Gradients,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    SourceName,
    Summary,
    Totals,
    present,
)
from grpo_jax.semantics.sources import map_gradients
from grpo_torch import kernels
from grpo_torch.arrays import xp
from grpo_torch.operators import operator
from grpo_torch.sources import pipeline_for

P = ParamSpec("P")
R = TypeVar("R")


@torch.compiler.assume_constant_result
def choose_backend(name: object, device: torch.device) -> str:
    return kernels.BACKENDS.choose(name, device)


@torch.compiler.disable
def call_eagerly(function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
    return function(*arguments, **keywords)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _advantages_shapes(rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
    return _floats(rewards, rewards.shape[0])


@operator(_advantages_shapes)
def advantages(rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
    """Traced, the sums' loops would compile anew for each batch size."""
    return kernels.select(None, rewards).advantages(rewards, size, boundaries, scaling)


def _stats_shapes(
    source: SourceName, conditions: Conditions, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax
) -> RowStats[Tensor]:
    tokens = inputs.scores if batch.actions is None else batch.actions
    return RowStats(*[_floats(tokens, *tokens.shape) for _ in RowStats._fields])


@operator(_stats_shapes)
def stats(
    source: SourceName, conditions: Conditions, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax
) -> RowStats[Tensor]:
    return pipeline_for(source, conditions, inputs.scores.device).stats(inputs, batch, softmax)


def _empty_gradients(inputs: Inputs[Tensor], wanted: Inputs[bool]) -> Gradients[Tensor]:
    return Inputs(
        *[x.new_empty(x.shape) if x is not None and keep else None for x, keep in zip(inputs, wanted, strict=True)]
    )


def _evaluate_shapes(
    source: SourceName,
    conditions: Conditions,
    inputs: Inputs[Tensor],
    ref_logits: Tensor | None,
    batch: Batch[Tensor],
    c: Coefficients[Tensor],
    plan: Plan,
) -> Evaluation[Tensor]:
    row_stats = _stats_shapes(source, conditions, inputs, batch, plan.softmax)
    like, tokens = inputs.scores, row_stats.logps.shape
    sequences = tokens[0] if batch.cu_seqlens is None else batch.cu_seqlens.shape[0] - 1
    totals = Totals(sums=_floats(like, 4, sequences), counts=_floats(like, 4, sequences).int())
    unit_gradients = None
    if plan.single_pass:  # of a head, which keeps its parameters' gradients in float32
        empty = _empty_gradients(inputs, conditions.wanted)
        unit_gradients = map_gradients(lambda g, x: g if x is like else g.float(), empty, inputs)
    return Evaluation(
        summary=Summary(
            loss=_floats(like),
            metrics=_floats(like, 6),
            invalid_actions=_floats(like).int(),
            denominator=_floats(like),
            totals=totals,
        ),
        advantages=_floats(like, *((sequences,) if batch.advantages is None else batch.advantages.shape)),
        stats=row_stats,
        slopes=Slopes(logp=_floats(like, *tokens), entropy=_floats(like, *tokens), denominator=_floats(like)),
        unit_gradients=unit_gradients,
    )


@operator(_evaluate_shapes)
def evaluate(
    source: SourceName,
    conditions: Conditions,
    inputs: Inputs[Tensor],
    ref_logits: Tensor | None,
    batch: Batch[Tensor],
    c: Coefficients[Tensor],
    plan: Plan,
) -> Evaluation[Tensor]:
    return pipeline_for(source, conditions, inputs.scores.device).evaluate(inputs, ref_logits, batch, c, plan)


def _gradient_shapes(
    source: SourceName,
    conditions: Conditions,
    inputs: Inputs[Tensor],
    batch: Batch[Tensor],
    stats: RowStats[Tensor],
    slopes: Slopes[Tensor],
    softmax: Softmax,
) -> Inputs[Tensor | None]:
    return _empty_gradients(inputs, conditions.wanted)


@operator(_gradient_shapes)
def gradient(
    source: SourceName,
    conditions: Conditions,
    inputs: Inputs[Tensor],
    batch: Batch[Tensor],
    stats: RowStats[Tensor],
    slopes: Slopes[Tensor],
    softmax: Softmax,
) -> Inputs[Tensor | None]:
    gradients = pipeline_for(source, conditions, inputs.scores.device).gradient(
        inputs, batch, stats, slopes, softmax, None
    )
    return Inputs(*[g if keep else None for g, keep in zip(gradients, conditions.wanted, strict=True)])


class OpaquePipeline:
    """The pipeline on one device, as three operators."""

    def __init__(self, source: SourceName, conditions: Conditions) -> None:
        self.source, self.conditions = source, conditions

    def stats(self, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax) -> RowStats[Tensor]:
        return stats(self.source, self.conditions, inputs, batch, softmax)

    def evaluate(
        self,
        inputs: Inputs[Tensor],
        ref_logits: Tensor | None,
        batch: Batch[Tensor],
        c: Coefficients[Tensor | float],
        plan: Plan,
    ) -> Evaluation[Tensor]:
        scalars = as_scalars(xp, c, inputs.scores)  # as tensors, so that a schedule compiles nothing
        return evaluate(self.source, self.conditions, inputs, ref_logits, batch, scalars, plan)

    def gradient(
        self,
        inputs: Inputs[Tensor],
        batch: Batch[Tensor],
        stats: RowStats[Tensor],
        slopes: Slopes[Tensor],
        softmax: Softmax,
        unit_gradients: Gradients[Tensor] | None,
    ) -> Gradients[Tensor]:
        if unit_gradients is None:
            return gradient(self.source, self.conditions, inputs, batch, stats, slopes, softmax)
        return map_gradients(lambda g, x: (g * present(slopes.upstream)).to(x.dtype), unit_gradients, inputs)
