"""Runs the pipeline forward without a graph, then ties its results to the inputs with the analytic backward pass."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpo_jax.semantics.arguments.requests import Request, Scoring
from grpo_jax.semantics.arguments.surrogate import CustomSurrogate
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, ChunkLogits, HeldChunk, UnitGradients
from grpo_jax.semantics.kernels.objective import ObjectiveKernels
from grpo_jax.semantics.pipeline import Pipeline, logps_of, slopes_from, with_inverse_temperature
from grpo_jax.semantics.plan import Conditions, plan_loss
from grpo_jax.semantics.records import (
    Backward,
    Batch,
    Gradients,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    map_arrays,
    present,
)
from grpo_jax.semantics.result import GRPOLossResult, flatten, in_shape, make_result, unflatten
from grpo_jax.semantics.sources.head.plan import plan_head
from grpo_torch import arrays
from grpo_torch.arrays import xp
from grpo_torch.kernels import BACKENDS, can_fuse
from grpo_torch.sources import ONE_DEVICE, pipeline_for
from grpo_torch.sources.head import LEAST_CHUNK_TOKENS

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

    saved_tensors: tuple[Any, ...]
    saved: "_Outline"  # of a `_Saved`
    steps: Pipeline[Tensor]
    objective: ObjectiveKernels[Tensor]
    softmax: Softmax
    overwrite: bool
    unspent: bool  # no backward pass has used up what the forward pass carried

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def first_order(backward: Callable[..., R]) -> Callable[..., R]:
    """Refuses a second derivative. `once_differentiable` alone lets one pass as zero when the seed is constant."""
    guarded = once_differentiable(backward)

    def checked(ctx: Context, *upstream: Tensor | None) -> R:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return backward(ctx, *upstream)
        return guarded(ctx, *(None if x is None else x.detach().requires_grad_() for x in upstream))

    return checked


def breaks_the_graph(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler until something is compiled."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            from grpo_torch.compile.custom_ops import call_eagerly

            return call_eagerly(function, *arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def _fresh(x: Tensor) -> Tensor:
    return x.clone() if torch.compiler.is_compiling() else x  # a traced Function must create its outputs


class _Saved(NamedTuple):
    """What a backward pass needs."""

    inputs: Inputs[Tensor]
    batch: Batch[Tensor]
    stats: RowStats[Tensor]  # of which the caller gets only copies, and may change those in place
    carried: Carried[Tensor]
    slopes: Slopes[Tensor] | None = None  # a loss's
    reference: Inputs[Tensor] | None = None  # for an exact KL


class _Forward(NamedTuple):
    """A forward pass that has already run. Autograd does not look inside a tuple."""

    steps: Pipeline[Tensor]
    softmax: Softmax
    overwrite: bool
    saved: _Saved


_Outline: TypeAlias = tuple[type[tuple[Any, ...]], list[Any], list[int]]
"""A record's type, its fields with None for a tensor and an outline for a record, and the places of those."""


def _taken_out(record: tuple[object, ...], tensors: list[Tensor]) -> _Outline:
    fields, places = list(record), []
    for place, x in enumerate(record):
        if x is None:  # as most are, and this test is the cheapest
            continue
        if isinstance(x, Tensor):
            tensors.append(x)
            fields[place] = None
            places.append(place)
        elif isinstance(x, tuple):
            fields[place] = _taken_out(x, tensors)
            places.append(place)
    return type(record), fields, places


def _put_back(outline: _Outline, tensors: Iterator[Tensor]) -> Any:
    kind, saved, places = outline
    fields = list(saved)
    for place in places:
        fields[place] = next(tensors) if fields[place] is None else _put_back(fields[place], tensors)
    return tuple.__new__(kind, fields)


def _save(ctx: Context, done: _Forward) -> None:
    """Every tensor goes through autograd, so that checkpointing and offloading reach it."""
    tensors: list[Tensor] = []
    ctx.steps, ctx.softmax, ctx.overwrite, ctx.unspent = done.steps, done.softmax, done.overwrite, True
    ctx.saved = _taken_out(done.saved, tensors)
    if not torch.compiler.is_compiling():  # autograd refuses one that was made in inference mode
        tensors = [x.clone() if x.is_inference() else x for x in tensors]
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Context, saved: _Saved, slopes: Slopes[Tensor]) -> Gradients[Tensor]:
    inputs, batch, stats, carried, _, reference = saved
    if not torch.compiler.is_compiling():
        # These are written to, which autograd is not told of, so a second backward pass starts afresh.
        if isinstance(carried.held if isinstance(carried, HeldChunk) else carried, (UnitGradients, ChunkLogits)):
            carried = map_arrays(lambda x: x.data, present(carried)) if ctx.unspent else None
        ctx.unspent = False
    if ctx.overwrite:  # a kernel's writes are invisible to autograd
        torch.autograd.graph.increment_version(inputs.scores)
        inputs = inputs._replace(scores=inputs.scores.detach())
    return ctx.steps.gradient(inputs, Backward(batch, stats, slopes), ctx.softmax, carried, reference)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, done: tuple[_Forward, Tensor], *inputs: Tensor | None) -> Tensor:
        _save(ctx, done[0])
        return _fresh(done[1])

    @staticmethod
    @first_order
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = _put_back(ctx.saved, iter(ctx.saved_tensors))
        return None, *_gradients(ctx, saved, present(saved.slopes)._replace(upstream=upstream))


class _Logps(torch.autograd.Function):
    """Gives log-probabilities and, if the softmax has it, entropy."""

    @staticmethod
    def forward(ctx: Context, done: _Forward, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        stats, has_entropy = done.saved.stats, done.softmax.entropy
        _save(ctx, done)
        if has_entropy and not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # entropy that is only logged then costs nothing
        logps = logps_of(stats).clone(memory_format=torch.contiguous_format)
        return (logps, stats.entropy.clone()) if has_entropy else (logps,)

    @staticmethod
    @first_order
    def backward(ctx: Context, by_logp: Tensor | None, by_entropy: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved = _put_back(ctx.saved, iter(ctx.saved_tensors))
        return None, *_gradients(ctx, saved, slopes_from(xp, saved.stats, saved.batch, by_logp, by_entropy))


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


def _prepare(
    scoring: Scoring[Tensor], overwrite: bool, axes: Axes[Tensor], custom: CustomSurrogate | None = None
) -> tuple[Pipeline[Tensor], Conditions]:
    device, tracking = scoring.inputs.scores.device, torch.is_grad_enabled()
    wanted = Inputs(*[tracking and x is not None and x.requires_grad for x in scoring.inputs])
    compiled, head = torch.compiler.is_compiling(), None
    if compiled:
        from grpo_torch.compile import custom_ops, pipeline

    backend = (custom_ops.choose_backend if compiled else BACKENDS.choose)(scoring.backend, device)
    if scoring.head is not None:
        fuses = (custom_ops.can_fuse if compiled else can_fuse)(backend, device)
        head = plan_head(xp, scoring, axes, present(scoring.batch.actions).numel(), LEAST_CHUNK_TOKENS, fuses)
        # An operator's shapes may not depend on how many chunks there turn out to be.
        head = head._replace(prefers_hold=head.fused and not head.paired and not compiled)
    conditions = Conditions(
        scoring.source, backend, wanted, overwrite, compiled, head, scoring.batch.support is not None
    )
    if compiled:
        steps = pipeline.OpaquePipeline(conditions, custom)
        return steps, conditions._replace(traces_surrogate=custom is not None and steps.registered is None)
    return pipeline_for(conditions, device, axes, custom), conditions


def _inverted_once(scoring: Scoring[Tensor]) -> Scoring[Tensor]:
    """For both passes, as each small operation costs host time. Compiled, the operators do it, with these bits."""
    if torch.compiler.is_compiling():
        return scoring
    return scoring._replace(batch=with_inverse_temperature(xp, scoring.batch, scoring.softmax))


def _constants(inputs: Inputs[Tensor]) -> Inputs[Tensor]:
    return Inputs._make([None if x is None else arrays.constant(x) for x in inputs])


def differentiable_loss(
    request: Request[Tensor], overwrite: bool = False, axes: Axes[Tensor] = ONE_DEVICE, **notes: object
) -> GRPOLossResult[Tensor]:
    """`notes` are added to the provenance."""
    scoring = _inverted_once(request.scoring)
    if request.ref_scoring is not None:
        (ref_logps,) = differentiable_logps(request.ref_scoring, axes=axes)
        scoring = scoring._replace(batch=scoring.batch._replace(ref_logps=ref_logps))
    steps, conditions = _prepare(scoring, overwrite, axes, request.custom)

    def fits_on_chip(logits: Tensor, softmax: Softmax) -> bool:
        return BACKENDS.load(conditions.backend, logits.device).fits_on_chip(logits, softmax)

    plan, provenance = plan_loss(xp, request, conditions, axes, fits_on_chip)
    done = steps.evaluate(_constants(scoring.inputs), scoring.reference, scoring.batch, request.coefficients, plan)
    summary, logps = done.summary, done.stats.logps
    if any(conditions.wanted):
        batch = scoring.batch.for_scoring(masked=False)
        reference = None if scoring.softmax.reference is None else scoring.reference
        saved = _Saved(scoring.inputs, batch, done.stats, done.carried, done.slopes, reference)
        forward = _Forward(steps, scoring.softmax, overwrite, saved)
        summary, logps = summary._replace(loss=_Loss.apply((forward, summary.loss), *scoring.inputs)), logps.clone()
    return make_result(request, summary, done.advantages, logps, {**provenance, **notes})


def differentiable_logps(
    scoring: Scoring[Tensor], overwrite: bool = False, axes: Axes[Tensor] = ONE_DEVICE
) -> list[Tensor]:
    """Log-probabilities and, if it was asked for, entropy, in the caller's layout."""
    scoring, (steps, conditions) = _inverted_once(scoring), _prepare(scoring, overwrite, axes)
    stats, carried = steps.stats(_constants(scoring.inputs), scoring.batch, scoring.softmax)
    values: tuple[Tensor, ...] = logps_of(stats).contiguous(), stats.entropy
    if any(conditions.wanted):
        saved = _Saved(scoring.inputs, scoring.batch.for_scoring(), stats, carried)
        values = _Logps.apply(_Forward(steps, scoring.softmax, overwrite, saved), *scoring.inputs)
    shapes = (scoring.logps_shape, scoring.token_shape)[: 1 + scoring.softmax.entropy]
    return [in_shape(x, shape) for x, shape in zip(values, shapes, strict=False)]


def differentiable_ratio_kl(scoring: Scoring[Tensor], overwrite: bool) -> tuple[Tensor, Tensor]:
    steps, conditions = _prepare(scoring, overwrite, ONE_DEVICE)
    (logps,) = differentiable_logps(scoring._replace(token_shape=present(scoring.batch.actions).shape), overwrite)
    ref_logps = frozen = logps.detach()
    if scoring.reference is not None:
        ref_logps = steps.stats(scoring.reference, scoring.batch, scoring.softmax)[0].logps
    # A compiler fuses these few elementwise operations by itself.
    objective = ObjectiveKernels(xp) if conditions.compiled else BACKENDS.load(conditions.backend, logps.device)
    done = objective.ratio_kl(frozen, scoring.batch._replace(ref_logps=ref_logps))
    ratio, kl = _RatioKL.apply((objective, *done), logps)
    return in_shape(ratio, scoring.token_shape), in_shape(kl, scoring.token_shape)
