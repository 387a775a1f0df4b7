"""The one place that picks a call's source, and decides how many passes or matmuls it makes, and why."""

from collections.abc import Callable
from typing import NamedTuple

from grpo_jax.semantics.arguments.requests import Request
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.kernels.objective import TokenFunction
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.objective import Plan
from grpo_jax.semantics.records import Inputs, Softmax, SourceName
from grpo_jax.semantics.sources.head.loops import Loops
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.source import Head
from grpo_jax.semantics.sources.interface import Source
from grpo_jax.semantics.sources.logits import GivenLogps, Logits
from grpo_jax.semantics.sources.supports import SupportHead, SupportLogits


class Conditions(NamedTuple):
    """What the framework knows about a call, beyond its arguments."""

    source: SourceName
    backend: str
    wanted: Inputs[bool]  # which inputs will get a gradient
    overwrite: bool = False
    compiled: bool = False  # by torch.compile
    head: HeadPlan | None = None
    has_supports: bool = False
    traces_surrogate: bool = False  # the caller's function must run between operators, and not inside one


def source_for(
    conditions: Conditions, kernels: Kernels[A], loops: Loops[A], surrogate: TokenFunction[A] | None, carries: bool
) -> Source[A]:
    """Unless it `carries` them, a source on supports finds its entries again in the backward pass."""
    head, wanted = conditions.head, conditions.wanted
    if conditions.source == "logps":
        return GivenLogps(kernels.xp)
    if head is not None and conditions.has_supports:
        return SupportHead(kernels, wanted, carries, head.float32_logits)
    if head is not None:
        return Head(kernels, loops, head, wanted, surrogate)
    if conditions.has_supports:
        return SupportLogits(kernels, wanted, carries, conditions.overwrite)
    return Logits(kernels, conditions.overwrite)


def _obstacle(
    xp: Ops[A], request: Request[A], conditions: Conditions, axes: Axes[A], fits_on_chip: Callable[[A, Softmax], bool]
) -> str | None:
    """Why the forward pass cannot, or should not, compute the gradient too."""
    source, scores = request.scoring.source, request.scoring.inputs.scores
    if not request.single_pass:
        return "single_pass is off"
    if request.scoring.batch.support is not None:
        return "a support's few logits are cheaper to keep than its gradient"
    if request.custom is not None and source == "logits":
        return "a surrogate function cannot run inside a kernel"
    if request.scoring.softmax.reference is not None and source == "logits":
        return "an exact KL reads two rows for each token, which do not stay on chip together"
    if conditions.traces_surrogate:
        return "under torch.compile, only a function from the top level of a module can run between the matmuls"
    if request.objective.ratio_level != "token":
        return "a sequence-level ratio needs every token of the sequence first"
    if axes.tiles and source == "logits":
        return "the vocabulary is reduced by tiles, which must be merged first"
    if source == "head" and xp.dtype_name(scores) == "float16":
        return "a float16 gradient needs the loss scale before it is rounded, and only the backward pass has that"
    if source == "logits":
        # If the upstream gradient is not 1, the backward pass reads the logits again and rewrites the gradient.
        if conditions.overwrite:
            return "inplace_backward must keep the logits until the backward pass"
        if conditions.compiled:
            return "a compiled backward pass may not rewrite a gradient that the forward pass saved"
        if not fits_on_chip(scores, request.scoring.softmax):
            return "this backend cannot keep these rows on chip"
    return None if any(conditions.wanted) else "no input needs a gradient"


def plan_loss(
    xp: Ops[A], request: Request[A], conditions: Conditions, axes: Axes[A], fits_on_chip: Callable[[A, Softmax], bool]
) -> tuple[Plan, dict[str, object]]:
    """The plan, and the provenance that describes it. `fits_on_chip` is the backend's."""
    obstacle = _obstacle(xp, request, conditions, axes, fits_on_chip)
    passes = 1 if obstacle is None else 2
    provenance: dict[str, object] = {
        "backend": conditions.backend,
        "passes": passes,
        "reason": obstacle or "single_pass is on",
    }
    if conditions.head is not None and request.scoring.batch.support is not None:
        provenance.update(matmuls=0, first_matmul="none", first_matmul_reason="a support needs only dot products")
    elif (head := conditions.head) is not None:
        wanted, dtype = conditions.wanted, xp.dtype_name(request.scoring.inputs.scores)
        recomputes = obstacle is not None and any(wanted) and head.route(wanted) == "recompute"
        for_logits = (1 + head.paired) * (1 + recomputes) + (request.ref_scoring is not None)
        provenance["matmuls"] = for_logits + wanted.scores + bool(wanted.weight)
        provenance["first_matmul"] = "fused" if head.fused else "library"
        provenance["first_matmul_reason"] = (
            "the operands are bfloat16, and the backend has the fused kernel"
            if head.fused
            else f"the fused kernel needs bfloat16 operands, got {dtype}"
            if dtype != "bfloat16"
            else "the fused kernel needs the tuned backend and a Hopper GPU"
        )
        if head.prefers_hold and head.one_chunk and axes.degree("batch") == 1:  # which spares a count as well
            passes = 2
    plan = Plan(request.scoring.softmax, request.objective.variant(), request.groups.size, passes == 1)
    return plan, provenance


def plan_on(axes: Axes[A], plan: Plan) -> Plan:
    """A plan for logits, on axes that a compiler chose after it was made."""
    return plan._replace(single_pass=False) if axes.tiles else plan
