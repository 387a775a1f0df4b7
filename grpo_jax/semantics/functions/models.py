"""A whole model's loss before the model runs: its keywords in the caller's shapes, and the rows without a gradient."""

from collections.abc import Collection, Mapping

import numpy as np

from grpo_jax.semantics.arguments.keywords import SecondHeadKeywords
from grpo_jax.semantics.arguments.operands import Operands
from grpo_jax.semantics.arguments.options import OPTION_NAMES, Objective
from grpo_jax.semantics.arguments.requests import Request
from grpo_jax.semantics.kernels.objective import ObjectiveKernels
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.objective import Plan
from grpo_jax.semantics.records import Batch, Inputs
from grpo_jax.semantics.tree.builder import Flags
from grpo_jax.semantics.tree.rows import TextRows


def refuse_taken(keywords: Collection[str], reference: str, taken: Mapping[str, str]) -> None:
    """`reference` is the keyword for a reference model. `taken` has further keywords to refuse, with the remedy."""
    remedies = {
        "action_ids": "The actions are the last positions of input_ids.",
        "logits_offset": "The shift follows from the shapes of input_ids and completion_mask.",
        "bias": "The model's own bias is used.",
        **dict.fromkeys(("ref_logits", *SecondHeadKeywords.__annotations__), f"Pass the loss {reference}."),
        **taken,
    }
    for name in keywords:
        if name in remedies:
            raise TypeError(f"{name} is not a keyword here. {remedies[name]}")


def empty_head(xp: Framework[A], ids: A, columns: int) -> Operands[A]:
    """One that could score these ids, and takes no memory."""
    hidden, weight = (xp.zeros(shape, "float32", ids) for shape in ((*ids.shape, 0), (columns, 0)))
    return Operands("head", "hidden", Inputs(hidden, weight), columns)


def empty_reference(
    head: Operands[A], keywords: Mapping[str, object], reference: str, has_reference: bool
) -> dict[str, A | None]:
    """Keywords of the kind that a reference model will give the loss, once it is certain that there is just one."""
    objective = Objective(**{name: value for name, value in keywords.items() if name in OPTION_NAMES})  # type: ignore[arg-type]
    hidden, has_logps = head.inputs.scores, keywords.get("ref_logps") is not None
    if has_reference:
        if has_logps:
            raise ValueError(f"Got both {reference} and ref_logps. Pass one of them.")
        if objective.kl_is_exact:
            return {"ref_hidden": hidden, "ref_weight": head.inputs.weight}
        return {"ref_logps": hidden.sum(-1)}
    if objective.kl_is_exact and has_logps:
        raise ValueError(
            f"kl_estimator={objective.kl_estimator!r} needs the reference's whole distribution, which ref_logps cannot "
            f"give. Pass {reference} in its place, or choose an estimator such as 'k3'."
        )
    if objective.needs_reference and not has_logps:
        remedy = reference if objective.kl_is_exact else f"{reference} or ref_logps"
        raise ValueError(f"beta needs a reference policy. Pass {remedy}, or drop it.")
    return {}


def silent_rows(xp: Framework[A], request: Request[A], tokens: Batch[A], rows: TextRows) -> Flags | None:
    """By the linear head's own rule, for `tokens` that have their advantages. None if every row has a gradient."""
    kernels = ObjectiveKernels(xp)
    if tokens.cu_seqlens is not None:
        tokens = kernels.delimit(tokens, request.scoring.token_shape[-1])
    plan = Plan(request.scoring.softmax, request.objective.variant(), 0)
    if (live := kernels.may_have_slope(tokens, request.coefficients, plan)) is None:
        return None
    return np.logical_not(rows.any_scored(xp.to_numpy(live).ravel()[rows.slots] != 0))
