"""Runs the pipeline forward without a graph, then ties its results to the inputs with the analytic backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpo_jax.semantics.arguments.requests import Request, Scoring
from grpo_jax.semantics.arguments.surrogate import CustomSurrogate
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels import ObjectiveKernels
from grpo_jax.semantics.pipeline import Steps, with_inverse_temperature
from grpo_jax.semantics.plan import Conditions, plan_loss
from grpo_jax.semantics.records import (
    Batch,
    Carried,
    Entries,
    Evaluation,
    Factors,
    Gradients,
    Held,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    Support,
    present,
)
from grpo_jax.semantics.result import GRPOLossResult, flatten, in_shape, make_result, unflatten
from grpo_jax.semantics.sources.head.plan import plan_head
from grpo_torch import arrays
from grpo_torch.arrays import xp
from grpo_torch.kernels import BACKENDS, can_fuse
from grpo_torch.sources import ONE_DEVICE, pipeline_for
from grpo_torch.sources.chunks import default_chunk_tokens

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
    inverse_temperature: float | None  # unless it is among the tensors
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


class _Forward(NamedTuple):
    """A forward pass that has already run. Autograd does not look inside a tuple."""

    steps: Steps[Tensor]
    scoring: Scoring[Tensor]
    overwrite: bool
    stats: RowStats[Tensor]
    carried: Carried[Tensor] | None


def _savable(x: Tensor | None) -> Tensor | None:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return x.clone() if x is not None and not torch.compiler.is_compiling() and x.is_inference() else x


def _fields_of(carried: Carried[Tensor]) -> tuple[Tensor | None, ...]:
    return (
        *(carried.unit_gradients or [None] * 4),
        *(carried.factors or [None] * 3),
        *(carried.held or [None] * 2),
        _savable(carried.held_tokens),
        carried.directions,
        carried.entry_logits,
        *(carried.entries or [None] * 3),
    )


def _carried_from(fields: Sequence[Any], unspent: bool) -> Carried[Tensor] | None:
    """Undoes `_fields_of`. A backward pass uses gradients and held chunks up, so a second one starts afresh."""

    def writable(x: Tensor | None) -> Tensor | None:
        return x if x is None or torch.compiler.is_compiling() else x.data  # autograd is not told of the writes

    unit_gradients, factors, (matrix, norms, held_tokens) = fields[:4], Factors(*fields[4:7]), fields[7:10]
    directions, entry_logits, *entries = fields[10:]
    if directions is not None:
        return Carried(directions=directions)
    if entry_logits is not None:
        return Carried(entries=Entries(*entries), entry_logits=entry_logits)
    if not unspent:
        return None
    if matrix is not None:
        return Carried(held=Held(present(writable(matrix)), norms), held_tokens=held_tokens)
    if factors.matrix is None and all(x is None for x in unit_gradients):  # no token needed a chunk
        return None
    return Carried(Inputs(*[writable(x) for x in unit_gradients]), None if factors.matrix is None else factors)


def _save(ctx: Context, done: _Forward, *own: Tensor | None) -> None:
    """Every tensor goes through autograd, so that checkpointing and offloading reach it."""
    batch, carried = done.scoring.batch, done.carried
    ctx.steps, ctx.softmax, ctx.overwrite, ctx.unspent = done.steps, done.scoring.softmax, done.overwrite, True
    inverse = batch.inverse_temperature
    ctx.inverse_temperature, inverses = (None, inverse) if isinstance(inverse, Tensor) else (inverse, None)
    ctx.save_for_backward(
        *own,
        _savable(batch.actions),
        _savable(batch.temperature) if isinstance(batch.temperature, Tensor) else None,
        inverses,
        *([None] * 3 if batch.support is None else [_savable(x) for x in batch.support]),
        *done.stats,  # of which the caller gets only copies, and may change those in place
        *done.scoring.inputs,
        *(() if carried is None else _fields_of(carried)),
    )


def _gradients(ctx: Context, saved: Sequence[Any], slopes: Slopes[Tensor]) -> Gradients[Tensor]:
    """`saved` is what `_save` added to a function's own tensors."""
    actions, temperature, inverses, support_ids, starts, ends, logps, entropy, top, log2_total, *rest = saved
    (scores, *parameters), carried = rest[:4], _carried_from(rest[4:], ctx.unspent) if rest[4:] else None
    if not torch.compiler.is_compiling():
        ctx.unspent = False
    if ctx.overwrite:  # a kernel's writes are invisible to autograd
        torch.autograd.graph.increment_version(scores)
        scores = scores.detach()
    batch = Batch(
        actions,
        temperature=temperature,
        inverse_temperature=ctx.inverse_temperature if inverses is None else inverses,
        support=None if support_ids is None else Support(support_ids, starts, ends),
    )
    stats = RowStats(logps, entropy, top, log2_total)
    return ctx.steps.gradient(Inputs(scores, *parameters), batch, stats, slopes, ctx.softmax, carried)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, done: tuple[_Forward, Evaluation[Tensor]], *inputs: Tensor | None) -> Tensor:
        forward, (summary, _, _, slopes, _) = done
        _save(ctx, forward, slopes.logp, slopes.entropy, slopes.denominator)
        return _fresh(summary.loss)

    @staticmethod
    @first_order
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        by_logp, by_entropy, denominator, *saved = ctx.saved_tensors
        return None, *_gradients(ctx, saved, Slopes(by_logp, by_entropy, upstream, denominator))


class _Logps(torch.autograd.Function):
    """Gives log-probabilities and, if the softmax has it, entropy."""

    @staticmethod
    def forward(ctx: Context, done: _Forward, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        stats, mask, has_entropy = done.stats, done.scoring.batch.mask, done.scoring.softmax.entropy
        movable = stats.logps != -torch.inf if mask is None else (stats.logps != -torch.inf) & mask
        _save(ctx, done, movable, _savable(mask) if has_entropy else None)
        if has_entropy and not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # entropy that is only logged then costs nothing
        return (stats.logps.clone(), stats.entropy.clone()) if has_entropy else (stats.logps.clone(),)

    @staticmethod
    @first_order
    def backward(ctx: Context, by_logp: Tensor | None, by_entropy: Tensor | None = None) -> tuple[Tensor | None, ...]:
        movable, mask, *saved = ctx.saved_tensors
        if by_entropy is not None and mask is not None:
            by_entropy = torch.where(mask, by_entropy, 0.0)
        by_logp = (
            torch.zeros_like(movable, dtype=torch.float32) if by_logp is None else torch.where(movable, by_logp, 0.0)
        )
        return None, *_gradients(ctx, saved, Slopes(by_logp, by_entropy))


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
) -> tuple[Steps[Tensor], Conditions]:
    device, tracking = scoring.inputs.scores.device, torch.is_grad_enabled()
    wanted = Inputs(*[tracking and x is not None and x.requires_grad for x in scoring.inputs])
    compiled, head = torch.compiler.is_compiling(), None
    if compiled:
        from grpo_torch.compile import custom_ops, pipeline

    backend = (custom_ops.choose_backend if compiled else BACKENDS.choose)(scoring.backend, device)
    if scoring.head is not None:
        tokens, chunk_tokens = (
            present(scoring.batch.actions).numel(),
            default_chunk_tokens(scoring.inputs.scores.shape[2]),
        )
        head = plan_head(
            xp, scoring, axes, tokens, chunk_tokens, (custom_ops.can_fuse if compiled else can_fuse)(backend, device)
        )
        # An operator's shapes may not depend on how many chunks there turn out to be.
        head = head._replace(may_postpone=head.fused and not compiled)
    conditions = Conditions(backend, wanted, overwrite, compiled, head, scoring.batch.support is not None)
    if compiled:
        steps = pipeline.OpaquePipeline(scoring.source, conditions, custom)
        return steps, conditions._replace(traces_surrogate=custom is not None and steps.registered is None)
    return pipeline_for(scoring.source, conditions, device, axes, custom), conditions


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
    steps, conditions = _prepare(scoring, overwrite, axes, request.custom)

    def fits_on_chip(logits: Tensor, softmax: Softmax) -> bool:
        return BACKENDS.load(conditions.backend, logits.device).fits_on_chip(logits, softmax)

    plan, provenance = plan_loss(xp, request, conditions, axes, fits_on_chip)
    done = steps.evaluate(_constants(scoring.inputs), scoring.ref_logits, scoring.batch, request.coefficients, plan)
    summary, logps = done.summary, done.stats.logps
    if any(conditions.wanted):
        forward = _Forward(steps, scoring, overwrite, done.stats, done.carried)
        summary, logps = summary._replace(loss=_Loss.apply((forward, done), *scoring.inputs)), logps.clone()
    return make_result(request, summary, done.advantages, logps, {**provenance, **notes})


def _score(steps: Steps[Tensor], conditions: Conditions, scoring: Scoring[Tensor]) -> tuple[Tensor, ...]:
    scoring = _inverted_once(scoring)
    stats, carried = steps.stats(_constants(scoring.inputs), scoring.batch, scoring.softmax)
    if any(conditions.wanted):
        return _Logps.apply(_Forward(steps, scoring, conditions.overwrite, stats, carried), *scoring.inputs)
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
        ref_logps = steps.stats(Inputs(scoring.ref_logits), scoring.batch, scoring.softmax)[0].logps
    # A compiler fuses these few elementwise operations by itself.
    objective = ObjectiveKernels(xp) if conditions.compiled else BACKENDS.load(conditions.backend, logps.device)
    done = objective.ratio_kl(frozen, scoring.batch._replace(ref_logps=ref_logps))
    ratio, kl = _RatioKL.apply((objective, *done), logps)
    return in_shape(ratio, scoring.token_shape), in_shape(kl, scoring.token_shape)
