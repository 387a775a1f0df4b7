"""Runs an engine forward without a graph, then ties its results to the inputs with the analytic backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpo_jax.semantics.arguments import Request, Scoring
from grpo_jax.semantics.options import flag
from grpo_jax.semantics.pipeline import Evaluation, Inputs, chain
from grpo_jax.semantics.records import RowStats, Slopes, Softmax
from grpo_jax.semantics.result import GRPOLossResult, flatten, make_result, unflatten
from grpo_torch import arrays
from grpo_torch.engine import needs_gradient

torch.utils._pytree.register_pytree_node(
    GRPOLossResult,
    lambda result: (list(flatten(result)[0].values()), flatten(result)[1]),
    lambda values, context: unflatten(context, values),
    serialized_type_name="grpo_torch.GRPOLossResult",
)


def first_order(backward: Any) -> Any:
    """Refuses a second derivative. `once_differentiable` alone lets one pass as zero when the seed is constant."""
    guarded = once_differentiable(backward)

    def checked(ctx: Any, *upstream: Tensor) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return backward(ctx, *upstream)
        return guarded(ctx, *(None if x is None else x.detach().requires_grad_() for x in upstream))

    return staticmethod(checked)


def _fresh(x: Tensor) -> Tensor:
    return x.clone() if torch.compiler.is_compiling() else x  # a traced Function must create its outputs


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Softmax, Tensor, Evaluation], *inputs: Tensor | None) -> Tensor:
        ctx.engine, ctx.softmax, actions, (summary, _, stats, slopes, ctx.early) = call
        ctx.save_for_backward(actions, *stats[1:], *slopes[:2], slopes.denominator, *inputs)
        return _fresh(summary.loss)

    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Inputs:
        actions, entropy, top, log2_total, by_logp, by_entropy, denominator, *inputs = ctx.saved_tensors
        stats, slopes = (
            RowStats(None, entropy, top, log2_total),
            Slopes(by_logp, by_entropy, upstream, denominator),
        )
        early = ctx.early
        if not torch.compiler.is_compiling():
            ctx.early = None  # autograd takes it over without a copy; a second backward starts afresh
        return None, *ctx.engine.gradient(tuple(inputs), actions, stats, slopes, ctx.softmax, early)


class _Logps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Scoring, RowStats], *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.engine, scoring, stats = call
        ctx.softmax = scoring.softmax
        movable = stats.logps != -torch.inf
        movable = movable if scoring.mask is None else movable & scoring.mask
        mask = scoring.mask if ctx.softmax.entropy else None
        ctx.save_for_backward(scoring.actions, movable, mask, *stats[1:], *inputs)
        return _fresh(stats.logps), stats.entropy.clone()

    @first_order
    def backward(ctx: Any, by_logp: Tensor, by_entropy: Tensor) -> Inputs:
        actions, movable, mask, entropy, top, log2_total, *inputs = ctx.saved_tensors
        by_entropy = by_entropy if mask is None else torch.where(mask, by_entropy, 0.0)
        slopes = Slopes(torch.where(movable, by_logp, 0.0), by_entropy if ctx.softmax.entropy else None)
        stats = RowStats(None, entropy, top, log2_total)
        return None, *ctx.engine.gradient(tuple(inputs), actions, stats, slopes, ctx.softmax, None)


class RatioKL(torch.autograd.Function):
    """Ties (ratio, kl, kl's slope), computed from `logps`, to it."""

    @staticmethod
    def forward(ctx: Any, values: tuple[Tensor, Tensor, Tensor], logps: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(values[0], values[2])
        return _fresh(values[0]), _fresh(values[1])

    @first_order
    def backward(ctx: Any, by_ratio: Tensor, by_kl: Tensor) -> tuple[None, Tensor]:
        return None, chain(arrays, ctx.saved_tensors, (by_ratio, by_kl))


def _constants(inputs: Inputs) -> Inputs:
    return tuple(None if x is None else arrays.constant(x) for x in inputs)


def may_overwrite(name: str, logits: Tensor, inplace_backward: bool) -> bool:
    """Whether the gradient goes over `logits`. A compiled backward may not change its inputs."""
    if not flag("inplace_backward", inplace_backward) or torch.compiler.is_compiling():
        return False
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach and logits.numel():
            raise ValueError(
                f"inplace_backward=True needs {name} whose elements do not overlap, got shape {list(logits.shape)} "
                f"with strides {list(logits.stride())}. Pass {name}.contiguous(), or drop inplace_backward."
            )
        reach += (size - 1) * stride
    return True


def differentiable_loss(
    engine: Any, inputs: Inputs, request: Request, single_pass: bool, **provenance: Any
) -> GRPOLossResult[Tensor]:
    wanted = any(needs_gradient(inputs))
    plan = request.plan._replace(single_pass=single_pass and wanted)
    evaluation = engine.evaluate(_constants(inputs), request.ref_logits, request.batch, request.coefficients, plan)
    summary = evaluation.summary
    if wanted:
        summary = summary._replace(loss=_Loss.apply((engine, plan.softmax, request.batch.actions, evaluation), *inputs))
    provenance = {"backend": engine.backend, "passes": 1 if plan.single_pass else 2, **provenance}
    return make_result(request, summary, evaluation.advantages, evaluation.stats.logps, provenance)


def differentiable_logps(engine: Any, inputs: Inputs, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropy in the caller's layout."""
    stats = engine.stats(_constants(inputs), scoring.actions, scoring.mask, scoring.softmax)
    logps, entropy = _Logps.apply((engine, scoring, stats), *inputs) if any(needs_gradient(inputs)) else stats[:2]
    return (logps, entropy) if len(scoring.token_shape) == 2 else (logps[0], entropy[0])
