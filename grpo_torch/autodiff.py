"""Runs the pipeline forward without a graph, then ties its results to the inputs with the analytic backward pass."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpo_jax.semantics.arguments import Request, Scoring
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.pipeline import Steps
from grpo_jax.semantics.plan import Conditions, plan_loss
from grpo_jax.semantics.portable import ObjectiveKernels
from grpo_jax.semantics.records import Batch, Evaluation, Gradients, Inputs, RowStats, Slopes, Softmax
from grpo_jax.semantics.result import GRPOLossResult, flatten, in_shape, make_result, unflatten
from grpo_torch import arrays
from grpo_torch.arrays import xp
from grpo_torch.kernels import BACKENDS
from grpo_torch.sources import ONE_DEVICE, pipeline_for

P = ParamSpec("P")
R = TypeVar("R")

torch.utils._pytree.register_pytree_node(
    GRPOLossResult,
    flatten,
    lambda values, context: unflatten(context, values),
    serialized_type_name="grpo_torch.GRPOLossResult",
)


class Context(Protocol):
    """What the functions here keep on autograd's context."""

    saved_tensors: tuple[Any, ...]  # tensors, and None where None was saved
    steps: Steps[Tensor]
    objective: ObjectiveKernels[Tensor]
    softmax: Softmax
    unit_gradients: Gradients[Tensor] | None

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def first_order(backward: Callable[..., R]) -> Callable[..., R]:
    """Refuses a second derivative. `once_differentiable` alone lets one pass as zero when the seed is constant."""
    guarded = once_differentiable(backward)

    def checked(ctx: Context, *upstream: Tensor) -> R:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return backward(ctx, *upstream)
        return guarded(ctx, *(x.detach().requires_grad_() for x in upstream))

    return checked


def breaks_the_graph(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler until something is compiled."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            from grpo_torch.custom_ops import call_eagerly

            return call_eagerly(function, *arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def _fresh(x: Tensor) -> Tensor:
    return x.clone() if torch.compiler.is_compiling() else x  # a traced Function must create its outputs


def _private(stats: RowStats[Tensor]) -> tuple[Tensor, ...]:
    """With a copy of the log-probabilities, as the caller may change the others in place."""
    return stats.logps.clone(), *stats[1:]


# In each function, `done` is a forward pass that has already run. Autograd does not look inside a tuple.


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, done: tuple[Steps[Tensor], Scoring[Tensor], Evaluation[Tensor]], *inputs: Tensor | None
    ) -> Tensor:
        ctx.steps, scoring, (summary, _, stats, slopes, ctx.unit_gradients) = done
        ctx.softmax = scoring.softmax
        ctx.save_for_backward(
            scoring.batch.actions, slopes.logp, slopes.entropy, slopes.denominator, *_private(stats), *inputs
        )
        return _fresh(summary.loss)

    @staticmethod
    @first_order
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        actions, by_logp, by_entropy, denominator, logps, entropy, top, log2_total, *inputs = ctx.saved_tensors
        stats, slopes = RowStats(logps, entropy, top, log2_total), Slopes(by_logp, by_entropy, upstream, denominator)
        unit_gradients = ctx.unit_gradients
        if not torch.compiler.is_compiling():
            ctx.unit_gradients = None  # autograd takes them over without a copy; a second backward starts afresh
        return None, *ctx.steps.gradient(Inputs(*inputs), Batch(actions), stats, slopes, ctx.softmax, unit_gradients)


class _Logps(torch.autograd.Function):
    """Gives log-probabilities and, if the softmax has it, entropy."""

    @staticmethod
    def forward(
        ctx: Context, done: tuple[Steps[Tensor], Scoring[Tensor], RowStats[Tensor]], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.steps, scoring, stats = done
        ctx.softmax, mask, has_entropy = scoring.softmax, scoring.batch.mask, scoring.softmax.entropy
        movable = stats.logps != -torch.inf if mask is None else (stats.logps != -torch.inf) & mask
        ctx.save_for_backward(scoring.batch.actions, movable, mask if has_entropy else None, *_private(stats), *inputs)
        return (_fresh(stats.logps), stats.entropy.clone()) if has_entropy else (_fresh(stats.logps),)

    @staticmethod
    @first_order
    def backward(ctx: Context, by_logp: Tensor, by_entropy: Tensor | None = None) -> tuple[Tensor | None, ...]:
        actions, movable, mask, logps, entropy, top, log2_total, *inputs = ctx.saved_tensors
        if by_entropy is not None and mask is not None:
            by_entropy = torch.where(mask, by_entropy, 0.0)
        stats, slopes = (
            RowStats(logps, entropy, top, log2_total),
            Slopes(torch.where(movable, by_logp, 0.0), by_entropy),
        )
        return None, *ctx.steps.gradient(Inputs(*inputs), Batch(actions), stats, slopes, ctx.softmax, None)


class _RatioKL(torch.autograd.Function):
    """Ties (ratio, kl, kl's slope), computed from `logps`, to it."""

    @staticmethod
    def forward(
        ctx: Context, done: tuple[ObjectiveKernels[Tensor], Tensor, Tensor, Tensor], logps: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.objective, ratio, kl, kl_slope = done
        ctx.save_for_backward(ratio, kl_slope)
        return _fresh(ratio), _fresh(kl)

    @staticmethod
    @first_order
    def backward(ctx: Context, by_ratio: Tensor, by_kl: Tensor) -> tuple[None, Tensor]:
        return None, ctx.objective.ratio_kl_slope(ctx.saved_tensors, (by_ratio, by_kl))


def _prepare(scoring: Scoring[Tensor], overwrite: bool, axes: Axes[Tensor]) -> tuple[Steps[Tensor], Conditions]:
    device, tracking = scoring.inputs.scores.device, torch.is_grad_enabled()
    wanted = Inputs(*[tracking and x is not None and x.requires_grad for x in scoring.inputs])
    if torch.compiler.is_compiling():
        from grpo_torch.custom_ops import OpaquePipeline, choose_backend

        conditions = Conditions(choose_backend(scoring.backend, device), wanted, compiled=True)
        return OpaquePipeline(scoring.source, conditions), conditions
    conditions = Conditions(BACKENDS.choose(scoring.backend, device), wanted, overwrite)
    return pipeline_for(scoring.source, conditions, device, axes), conditions


def _constants(inputs: Inputs[Tensor]) -> Inputs[Tensor]:
    return Inputs._make([None if x is None else arrays.constant(x) for x in inputs])


def differentiable_loss(
    request: Request[Tensor], overwrite: bool = False, axes: Axes[Tensor] = ONE_DEVICE, **notes: object
) -> GRPOLossResult[Tensor]:
    """`notes` are added to the provenance."""
    scoring = request.scoring
    steps, conditions = _prepare(scoring, overwrite, axes)

    def fits_on_chip(logits: Tensor, softmax: Softmax) -> bool:
        return BACKENDS.load(conditions.backend, logits.device).fits_on_chip(logits, softmax)

    plan, provenance = plan_loss(xp, request, conditions, axes, fits_on_chip)
    done = steps.evaluate(_constants(scoring.inputs), scoring.ref_logits, scoring.batch, request.coefficients, plan)
    summary = done.summary
    if any(conditions.wanted):
        summary = summary._replace(loss=_Loss.apply((steps, scoring, done), *scoring.inputs))
    return make_result(request, summary, done.advantages, done.stats.logps, {**provenance, **notes})


def _score(steps: Steps[Tensor], conditions: Conditions, scoring: Scoring[Tensor]) -> tuple[Tensor, ...]:
    stats = steps.stats(_constants(scoring.inputs), scoring.batch, scoring.softmax)
    if any(conditions.wanted):
        return _Logps.apply((steps, scoring, stats), *scoring.inputs)
    return (stats.logps, stats.entropy) if scoring.softmax.entropy else (stats.logps,)


def differentiable_logps(
    scoring: Scoring[Tensor], overwrite: bool = False, axes: Axes[Tensor] = ONE_DEVICE
) -> list[Tensor]:
    """Log-probabilities and, if it was asked for, entropy, in the caller's layout."""
    return [in_shape(x, scoring.token_shape) for x in _score(*_prepare(scoring, overwrite, axes), scoring)]


def differentiable_ratio_kl(scoring: Scoring[Tensor], overwrite: bool) -> tuple[Tensor, Tensor]:
    steps, conditions = _prepare(scoring, overwrite, ONE_DEVICE)
    (logps,) = _score(steps, conditions, scoring)
    ref_logps = frozen = logps.detach()
    if scoring.ref_logits is not None:
        ref_logps = steps.stats(Inputs(scoring.ref_logits), scoring.batch, scoring.softmax).logps
    # A compiler fuses these few elementwise operations by itself.
    objective = ObjectiveKernels(xp) if conditions.compiled else BACKENDS.load(conditions.backend, logps.device)
    done = objective.ratio_kl(frozen, scoring.batch._replace(ref_logps=ref_logps))
    ratio, kl = _RatioKL.apply((objective, *done), logps)
    return in_shape(ratio, scoring.token_shape), in_shape(kl, scoring.token_shape)
