"""The pipeline as torch.compile sees it: a few operators, whose results have shapes that no data decides."""

import functools
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.surrogate import CustomSurrogate
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, ChunkLogits, Exponentials, HeldChunk, Jacobian, Scored, UnitGradients
from grpo_jax.semantics.formulas.advantages import Scaling
from grpo_jax.semantics.kernels.objective import ObjectiveKernels, as_scalars
from grpo_jax.semantics.objective import Coefficients, Plan, Summary, Totals
from grpo_jax.semantics.pipeline import Evaluation, Pipeline
from grpo_jax.semantics.plan import Conditions
from grpo_jax.semantics.records import (
    Backward,
    Batch,
    Gradients,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    map_arrays,
    new_stats,
    present,
)
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.interface import map_gradients
from grpo_jax.semantics.sources.logits import GivenLogps
from grpo_torch import kernels
from grpo_torch.arrays import is_capturing, xp
from grpo_torch.compile.custom_ops import advantages
from grpo_torch.compile.operators import operator
from grpo_torch.compile.surrogate import REGISTERED, register, traced_terms
from grpo_torch.sources import ONE_DEVICE, pipeline_for


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


_Prepared: TypeAlias = Jacobian[Tensor] | HeldChunk[Tensor] | None
"""What a forward pass that knows no slopes can carry."""


class _Scored(NamedTuple):
    stats: RowStats[Tensor]
    carried: Carried[Tensor]


def _empty_gradients(inputs: Inputs[Tensor], wanted: Inputs[bool]) -> Gradients[Tensor]:
    return Inputs(
        *[x.new_empty(x.shape) if x is not None and keep else None for x, keep in zip(inputs, wanted, strict=True)]
    )


def _carried_shapes(conditions: Conditions, inputs: Inputs[Tensor], tokens: Tensor) -> _Prepared:
    head, hidden, rows = conditions.head, inputs.scores, tokens.numel()
    if head is None or conditions.has_supports or (route := head.route(conditions.wanted)) == "recompute":
        return None
    if route == "jacobian":
        return Jacobian(_floats(hidden, *hidden.shape))
    shape, index = (rows, (present(inputs.weight).shape[0] + 7) // 8 * 8), tokens.new_empty(rows)
    if head.hold_for(route) == "exponentials":
        return HeldChunk(Exponentials(hidden.new_empty(shape), _floats(hidden, rows)), index)
    return HeldChunk(ChunkLogits(_floats(hidden, *shape) if head.float32_logits else hidden.new_empty(shape)), index)


def _at_full_size(
    carried: Carried[Tensor], conditions: Conditions, inputs: Inputs[Tensor], batch: Batch[Tensor]
) -> Carried[Tensor]:
    """A held chunk has a row for each token that may have a slope, and an operator's shapes may not depend on that."""
    if not isinstance(carried, HeldChunk):
        return carried
    full = cast(HeldChunk[Tensor], _carried_shapes(conditions, inputs, present(batch.actions)))
    full.indices.fill_(len(full.indices))
    for target, source in zip((*full.held, full.indices), (*carried.held, carried.indices), strict=True):
        target[tuple(map(slice, source.shape))] = source
    return full


def _at_own_size(carried: HeldChunk[Tensor], width: int) -> HeldChunk[Tensor]:
    """Undoes `_at_full_size`. Logits are copied, as their gradient goes over them."""
    if not is_capturing(indices := carried.indices):
        rows = int((indices < len(indices)).sum())
        carried = map_arrays(lambda x: x[:rows], carried)
    matrix = carried.held.matrix.clone() if isinstance(carried.held, ChunkLogits) else carried.held.matrix
    return carried._replace(held=carried.held._replace(matrix=matrix[:, :width]))


def _stats_shapes(
    conditions: Conditions,
    inputs: Inputs[Tensor],
    reference: Inputs[Tensor] | None,
    batch: Batch[Tensor],
    softmax: Softmax,
) -> _Scored:
    tokens = inputs.scores if batch.actions is None else batch.actions
    paired = reference is not None and softmax.reference is not None
    row_stats = new_stats(lambda shape: _floats(tokens, *shape), tokens, batch.score_ids, paired)
    return _Scored(row_stats, _carried_shapes(conditions, inputs, tokens))


@operator(_stats_shapes)
def stats(
    conditions: Conditions,
    inputs: Inputs[Tensor],
    reference: Inputs[Tensor] | None,
    batch: Batch[Tensor],
    softmax: Softmax,
) -> _Scored:
    row_stats, carried = pipeline_for(conditions, inputs.scores.device).stats(inputs, batch, softmax, reference)
    return _Scored(row_stats, _at_full_size(carried, conditions, inputs, batch))


class _Concluded(NamedTuple):
    summary: Summary[Tensor]
    slopes: Slopes[Tensor]


def _conclude_shapes(
    backend: str, stats: RowStats[Tensor], batch: Batch[Tensor], c: Coefficients[Tensor], plan: Plan
) -> _Concluded:
    like, tokens = stats.logps, stats.logps.shape
    sequences = tokens[0] if batch.cu_seqlens is None else batch.cu_seqlens.shape[0] - 1
    totals = Totals(_floats(like, 4, sequences), _floats(like, 4, sequences).int())
    summary = Summary(_floats(like), _floats(like, 6), _floats(like).int(), _floats(like), totals)
    at_ids = None if stats.score_ids is None else _floats(like, *tokens, stats.score_ids.logps.shape[2] - 1)
    kl = None if stats.divergence is None else _floats(like, *tokens)
    return _Concluded(summary, Slopes(_floats(like, *tokens), _floats(like, *tokens), None, _floats(like), at_ids, kl))


@operator(_conclude_shapes)
def conclude(
    backend: str, stats: RowStats[Tensor], batch: Batch[Tensor], c: Coefficients[Tensor], plan: Plan
) -> _Concluded:
    pipeline = Pipeline(GivenLogps(xp), ONE_DEVICE, kernels.BACKENDS.load(backend, stats.logps.device))
    return _Concluded(*pipeline.conclude(stats, batch, c, plan))


def _evaluate_shapes(
    conditions: Conditions,
    inputs: Inputs[Tensor],
    reference: Inputs[Tensor] | None,
    batch: Batch[Tensor],
    c: Coefficients[Tensor],
    plan: Plan,
    surrogate: int | None,
) -> Evaluation[Tensor]:
    row_stats, carried = _stats_shapes(conditions, inputs, reference, batch, plan.softmax)
    like = inputs.scores
    summary, slopes = _conclude_shapes(conditions.backend, row_stats, batch, c, plan)
    if plan.single_pass:  # of a head, which keeps its parameters' gradients in float32
        empty = _empty_gradients(inputs, conditions.wanted)
        carried = UnitGradients(map_gradients(lambda g, x: g if x is like else g.float(), empty, inputs))
    shape = summary.totals.sums.shape[1:] if batch.advantages is None else batch.advantages.shape
    return Evaluation(summary, _floats(like, *shape), row_stats, slopes, carried)


@operator(_evaluate_shapes)
def evaluate(
    conditions: Conditions,
    inputs: Inputs[Tensor],
    reference: Inputs[Tensor] | None,
    batch: Batch[Tensor],
    c: Coefficients[Tensor],
    plan: Plan,
    surrogate: int | None,
) -> Evaluation[Tensor]:
    custom = None if surrogate is None else REGISTERED[surrogate]
    pipeline = pipeline_for(conditions, inputs.scores.device, custom=custom)
    done = pipeline.evaluate(inputs, reference, batch, c, plan)
    return done._replace(carried=_at_full_size(done.carried, conditions, inputs, batch))


def _is_only_logged(head: HeadPlan, by_entropy: Tensor | None) -> bool:
    """A compiled backward pass gets zeros for an output that nothing used."""
    if head.entropy_slope != "perhaps" or by_entropy is None or is_capturing(by_entropy):
        return False
    return not by_entropy.any()


def _gradient_shapes(
    conditions: Conditions,
    inputs: Inputs[Tensor],
    reference: Inputs[Tensor] | None,
    done: Backward[Tensor],
    softmax: Softmax,
    carried: _Prepared,
) -> Inputs[Tensor | None]:
    return _empty_gradients(inputs, conditions.wanted)


@operator(_gradient_shapes)
def gradient(
    conditions: Conditions,
    inputs: Inputs[Tensor],
    reference: Inputs[Tensor] | None,
    done: Backward[Tensor],
    softmax: Softmax,
    carried: _Prepared,
) -> Inputs[Tensor | None]:
    if isinstance(carried, HeldChunk):
        carried = _at_own_size(carried, len(present(inputs.weight)))
    elif carried is not None and _is_only_logged(present(conditions.head), done.slopes.entropy):
        done = done._replace(slopes=done.slopes._replace(entropy=None))
    gradients = pipeline_for(conditions, inputs.scores.device).gradient(inputs, done, softmax, carried, reference)
    return Inputs(*[g if keep else None for g, keep in zip(gradients, conditions.wanted, strict=True)])


class _OpaqueSource(GivenLogps[Tensor]):
    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions

    def forward(
        self,
        axes: Axes[Tensor],
        inputs: Inputs[Tensor],
        reference: Inputs[Tensor] | None,
        batch: Batch[Tensor],
        softmax: Softmax,
        early: object,
    ) -> Scored[Tensor]:
        return stats(self.conditions, inputs, reference, batch, softmax)


class _OpaqueObjective(ObjectiveKernels[Tensor]):
    def advantages(self, rewards: Tensor, size: int, boundaries: Tensor | None, scaling: Scaling) -> Tensor:
        return advantages(rewards, size, boundaries, scaling)


class OpaquePipeline(Pipeline[Tensor]):
    """The pipeline on one device, as operators. A function that none can be given is traced between two of them."""

    def __init__(self, conditions: Conditions, custom: CustomSurrogate | None) -> None:
        surrogate = None if custom is None else functools.partial(traced_terms, custom)
        super().__init__(_OpaqueSource(conditions), ONE_DEVICE, _OpaqueObjective(xp), surrogate)
        self.conditions = conditions
        self.registered = None if custom is None else register(custom)

    def stats(
        self, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax, reference: Inputs[Tensor] | None = None
    ) -> Scored[Tensor]:
        return stats(self.conditions, inputs, reference, batch, softmax)

    def _rows(self, inputs: Inputs[Tensor], batch: Batch[Tensor], softmax: Softmax) -> tuple[Batch[Tensor], Softmax]:
        return batch, softmax  # which the operator prepares

    def conclude(
        self, stats: RowStats[Tensor], batch: Batch[Tensor], c: Coefficients[Tensor | float], plan: Plan
    ) -> tuple[Summary[Tensor], Slopes[Tensor]]:
        return conclude(self.conditions.backend, stats, batch, as_scalars(xp, c, stats.logps), plan)

    def evaluate(
        self,
        inputs: Inputs[Tensor],
        reference: Inputs[Tensor] | None,
        batch: Batch[Tensor],
        c: Coefficients[Tensor | float],
        plan: Plan,
    ) -> Evaluation[Tensor]:
        if self.surrogate is not None and self.registered is None:
            return super().evaluate(inputs, reference, batch, c, plan)
        scalars = as_scalars(xp, c, inputs.scores)  # as tensors, so that a schedule compiles nothing
        return evaluate(self.conditions, inputs, reference, batch, scalars, plan, self.registered)

    def gradient(
        self,
        inputs: Inputs[Tensor],
        done: Backward[Tensor],
        softmax: Softmax,
        carried: Carried[Tensor],
        reference: Inputs[Tensor] | None = None,
    ) -> Gradients[Tensor]:
        if isinstance(carried, UnitGradients):
            upstream = present(done.slopes.upstream)
            return map_gradients(lambda g, x: (g * upstream).to(x.dtype), carried.gradients, inputs)
        return gradient(self.conditions, inputs, reference, done, softmax, cast(_Prepared, carried))
