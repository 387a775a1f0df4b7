"""What torch.compile traces in place of the eager code: operators that run that code, and so give its bits.

An operator costs tens of microseconds of host time, and this module imports the compiler, so eager calls use
neither. Traced code imports it when it is first needed.
"""

from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from grpo_jax.semantics.advantages import Scaling
from grpo_jax.semantics.plan import Conditions, HeadPlan, Plan
from grpo_jax.semantics.portable.objective import as_scalars
from grpo_jax.semantics.records import (
    Batch,
    Carried,
    Coefficients,
    Evaluation,
    Gradients,
    Held,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    SourceName,
    Summary,
    Totals,
    present,
)
from grpo_jax.semantics.sources import Scored, map_gradients
from grpo_torch import kernels
from grpo_torch.arrays import is_capturing, xp
from grpo_torch.operators import operator
from grpo_torch.sources import pipeline_for

P = ParamSpec("P")
R = TypeVar("R")


@torch.compiler.assume_constant_result
def choose_backend(name: object, device: torch.device) -> str:
    return kernels.BACKENDS.choose(name, device)


@torch.compiler.assume_constant_result
def can_fuse(backend: str, device: torch.device) -> bool:
    return kernels.can_fuse(backend, device)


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


class _Scored(NamedTuple):
    stats: RowStats[Tensor]
    carried: Carried[Tensor] | None


def _empty_gradients(inputs: Inputs[Tensor], wanted: Inputs[bool]) -> Gradients[Tensor]:
    return Inputs(
        *[x.new_empty(x.shape) if x is not None and keep else None for x, keep in zip(inputs, wanted, strict=True)]
    )


def _carried_shapes(conditions: Conditions, inputs: Inputs[Tensor], tokens: Tensor) -> Carried[Tensor] | None:
    """Of a forward pass that knows no slopes."""
    head, hidden = conditions.head, inputs.scores
    if head is None or (carry := head.carry(conditions.wanted)) == "nothing":
        return None
    if carry == "directions":
        return Carried(directions=_floats(hidden, *hidden.shape))
    holds_logits, width = head.hold_for(head.entropy_slope != "never") == "logits", present(inputs.weight).shape[0]
    dtype = torch.float32 if holds_logits and head.float32_logits else hidden.dtype
    matrix = hidden.new_empty((tokens.numel(), (width + 7) // 8 * 8), dtype=dtype)
    held = Held(matrix, None if holds_logits else _floats(hidden, tokens.numel()))
    return Carried(
        held=held, held_tokens=torch.empty_like(tokens, dtype=torch.bool, memory_format=torch.contiguous_format)
    )


def _at_full_size(
    carried: Carried[Tensor] | None, conditions: Conditions, inputs: Inputs[Tensor], batch: Batch[Tensor]
) -> Carried[Tensor] | None:
    """A held chunk has a row for each token that may have a slope, and an operator's shapes may not depend on that."""
    if carried is None or carried.unit_gradients is not None or carried.directions is not None:
        return carried
    full = present(_carried_shapes(conditions, inputs, present(batch.actions)))
    for target, source in zip(present(full.held), carried.held or (), strict=False):
        if target is not None and source is not None:
            target[tuple(map(slice, source.shape))] = source
    present(full.held_tokens)[:] = True if carried.held_tokens is None else carried.held_tokens
    return full


def _stats_shapes(
    source: SourceName, conditions: Conditions, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax
) -> _Scored:
    tokens = inputs.scores if batch.actions is None else batch.actions
    row_stats = RowStats(*[_floats(tokens, *tokens.shape) for _ in RowStats._fields])
    return _Scored(row_stats, _carried_shapes(conditions, inputs, tokens))


@operator(_stats_shapes)
def stats(
    source: SourceName, conditions: Conditions, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax
) -> _Scored:
    row_stats, carried = pipeline_for(source, conditions, inputs.scores.device).stats(inputs, batch, softmax)
    return _Scored(row_stats, _at_full_size(carried, conditions, inputs, batch))


def _evaluate_shapes(
    source: SourceName,
    conditions: Conditions,
    inputs: Inputs[Tensor],
    ref_logits: Tensor | None,
    batch: Batch[Tensor],
    c: Coefficients[Tensor],
    plan: Plan,
) -> Evaluation[Tensor]:
    row_stats, carried = _stats_shapes(source, conditions, inputs, batch, plan.softmax)
    like, tokens = inputs.scores, row_stats.logps.shape
    sequences = tokens[0] if batch.cu_seqlens is None else batch.cu_seqlens.shape[0] - 1
    totals = Totals(sums=_floats(like, 4, sequences), counts=_floats(like, 4, sequences).int())
    if plan.single_pass:  # of a head, which keeps its parameters' gradients in float32
        empty = _empty_gradients(inputs, conditions.wanted)
        carried = Carried(map_gradients(lambda g, x: g if x is like else g.float(), empty, inputs))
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
        carried=carried,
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
    done = pipeline_for(source, conditions, inputs.scores.device).evaluate(inputs, ref_logits, batch, c, plan)
    return done._replace(carried=_at_full_size(done.carried, conditions, inputs, batch))


def _is_only_logged(head: HeadPlan, by_entropy: Tensor | None) -> bool:
    """A compiled backward pass gets zeros for an output that nothing used."""
    if head.entropy_slope != "perhaps" or by_entropy is None or is_capturing(by_entropy):
        return False
    return not by_entropy.any()


def _gradient_shapes(
    source: SourceName,
    conditions: Conditions,
    inputs: Inputs[Tensor],
    batch: Batch[Tensor],
    stats: RowStats[Tensor],
    slopes: Slopes[Tensor],
    softmax: Softmax,
    carried: Carried[Tensor] | None,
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
    carried: Carried[Tensor] | None,
) -> Inputs[Tensor | None]:
    if carried is not None and carried.held is not None and carried.held.norms is None:
        carried = carried._replace(held=Held(carried.held.matrix.clone()))  # the gradient goes over these logits
    elif carried is not None and _is_only_logged(present(conditions.head), slopes.entropy):
        slopes = slopes._replace(entropy=None)
    gradients = pipeline_for(source, conditions, inputs.scores.device).gradient(
        inputs, batch, stats, slopes, softmax, carried
    )
    return Inputs(*[g if keep else None for g, keep in zip(gradients, conditions.wanted, strict=True)])


class OpaquePipeline:
    """The pipeline on one device, as three operators."""

    def __init__(self, source: SourceName, conditions: Conditions) -> None:
        self.source, self.conditions = source, conditions

    def stats(self, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax) -> Scored[Tensor]:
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
        carried: Carried[Tensor] | None,
    ) -> Gradients[Tensor]:
        if carried is None or carried.unit_gradients is None:
            return gradient(self.source, self.conditions, inputs, batch, stats, slopes, softmax, carried)
        return map_gradients(lambda g, x: (g * present(slopes.upstream)).to(x.dtype), carried.unit_gradients, inputs)
