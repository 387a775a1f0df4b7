"""The one place that decides how many passes over the logits a loss makes, and why."""

from collections.abc import Callable
from typing import NamedTuple

from grpo_jax.semantics.arguments import Request
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.records import Inputs, Softmax, Variant


class Plan(NamedTuple):
    """Everything about a loss that is not an array. None of it changes with B, T or a coefficient."""

    softmax: Softmax
    variant: Variant
    group_size: int  # 0 unless groups are uniform
    single_pass: bool = False


class Conditions(NamedTuple):
    """What the framework knows about a call, beyond its arguments."""

    backend: str
    wanted: Inputs[bool]  # which inputs will get a gradient
    overwrite: bool = False
    compiled: bool = False  # by torch.compile


def _obstacle(
    xp: Ops[A], request: Request[A], conditions: Conditions, axes: Axes[A], fits_on_chip: Callable[[A, Softmax], bool]
) -> str | None:
    """Why the forward pass cannot, or should not, compute the gradient too."""
    source, scores = request.scoring.source, request.scoring.inputs.scores
    if not request.single_pass:
        return "single_pass is off"
    if request.objective.ratio_level != "token":
        return "a sequence-level ratio needs every token of the sequence first"
    if axes.tiles:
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
    if request.scoring.source == "head":
        wanted = conditions.wanted
        provenance["matmuls"] = passes + wanted.scores + bool(wanted.weight) if any(wanted) else 1
    plan = Plan(request.scoring.softmax, request.objective.variant(), request.groups.size, obstacle is None)
    return plan, provenance


def plan_on(axes: Axes[A], plan: Plan) -> Plan:
    """The plan on axes that a compiler chose after it was made."""
    return plan._replace(single_pass=False) if axes.tiles else plan


def row_stays_on_chip(width: int, itemsize: int) -> bool:
    """Whether enough of a row survives in cache for a single pass to beat two, on an H100.

    Rows that do not start on 16 bytes load slowly, so more of them are in flight at once.
    """
    return width * itemsize <= (640 if width % 8 == 0 else 256) * 1024
