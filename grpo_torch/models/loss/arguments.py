"""A loss's keywords before the model runs: checked in the caller's shapes, and read for the rows without a gradient."""

import contextlib

import numpy as np
import torch
from torch import Tensor

import grpo_torch
from grpo_jax.semantics.arguments.operands import Operands
from grpo_jax.semantics.arguments.options import OPTION_NAMES, Objective
from grpo_jax.semantics.arguments.requests import Request, parse_loss, parse_scoring
from grpo_jax.semantics.objective import Plan
from grpo_jax.semantics.records import Inputs
from grpo_jax.semantics.tree.builder import Flags
from grpo_torch.arrays import xp
from grpo_torch.kernels.native import NativeKernels
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.model import Model
from grpo_torch.models.packing import Keywords

_GROUPINGS = ("samples_per_prompt", "group_boundaries")
_FOR_THE_HEAD = ("dp_group", "preflight", "logits_dtype")  # which it checks itself


def _empty_head(model: Model, batch: ModelBatch) -> tuple[Operands[Tensor], Tensor]:
    """A head that takes no memory, and the ids that it would score."""
    shape, columns = batch.mask_shape, model.vocabulary or torch.iinfo(torch.int32).max
    hidden = torch.empty((*shape, 0), dtype=torch.float32, device=batch.device)
    ids = batch.input_ids[:, batch.input_ids.shape[1] - shape[1] :].to(batch.device)
    return Operands("head", "hidden", Inputs(hidden, hidden.new_empty(columns, 0)), columns), ids


def _empty_reference(head: Operands[Tensor], keywords: Keywords, has_ref_model: bool) -> Keywords:
    """Keywords of the kind that `ref_model` will give the loss, once it is certain that there is one reference."""
    objective = Objective(**{name: value for name, value in keywords.items() if name in OPTION_NAMES})
    hidden, has_logps = head.inputs.scores, keywords.get("ref_logps") is not None
    if has_ref_model:
        if has_logps:
            raise ValueError("Got both ref_model and ref_logps. Pass one of them.")
        if objective.kl_is_exact:
            return {"ref_hidden": hidden, "ref_weight": head.inputs.weight}
        return {"ref_logps": hidden.new_zeros(hidden.shape[:-1])}
    if objective.kl_is_exact and has_logps:
        raise ValueError(
            f"kl_estimator={objective.kl_estimator!r} needs the reference's whole distribution, which ref_logps cannot "
            "give. Pass ref_model in its place, or choose an estimator such as 'k3'."
        )
    if objective.needs_reference and not has_logps:
        remedy = "ref_model" if objective.kl_is_exact else "ref_model or ref_logps"
        raise ValueError(f"beta needs a reference policy. Pass {remedy}, or drop it.")
    return {}


def check_scoring(model: Model, batch: ModelBatch, keywords: Keywords) -> None:
    """The scoring functions know of no packed sequences, so those go through the loss's checks."""
    mask = keywords["completion_mask"]
    if keywords["cu_seqlens"] is not None:
        check_loss(model, batch, {**keywords, "advantages": mask})
        return
    (head, ids), others = _empty_head(model, batch), (*_FOR_THE_HEAD, "completion_mask", "cu_seqlens")
    parse_scoring(xp, head, ids, mask, {name: x for name, x in keywords.items() if name not in others})


def check_loss(model: Model, batch: ModelBatch, keywords: Keywords, has_ref_model: bool = False) -> Request[Tensor]:
    """Groups that span ranks are left to the loss itself."""
    head, ids = _empty_head(model, batch)
    given = {name: value for name, value in keywords.items() if name not in _FOR_THE_HEAD}
    rewards = given.get("rewards")
    if keywords.get("dp_group") is not None and isinstance(rewards, Tensor) and given.get("advantages") is None:
        if rewards.shape != (len(batch.rows.lengths),):
            raise ValueError(f"rewards must have shape [{len(batch.rows.lengths)}], got {list(rewards.shape)}.")
        given |= {"rewards": None, "advantages": rewards, **dict.fromkeys(_GROUPINGS)}
    return parse_loss(xp, head, {**given, **_empty_reference(head, given, has_ref_model), "action_ids": ids})


def silent_rows(
    request: Request[Tensor], batch: ModelBatch, keywords: Keywords, rewards: Tensor | None, first: int
) -> Flags | None:
    """By the linear head's own rule. None if the objective gives every row a gradient.

    `rewards` are those of all ranks, among which this rank's begin at `first`.
    """
    tokens, kernels = request.scoring.batch, NativeKernels()
    if rewards is not None:
        advantages = torch.ones_like(rewards)
        with contextlib.suppress(ValueError, TypeError):  # the loss raises it, and on all ranks
            groups: Keywords = {name: keywords.get(name) for name in _GROUPINGS}
            advantages = grpo_torch.group_advantages(rewards, **groups)
        tokens = tokens._replace(advantages=advantages[first : first + len(batch.rows.lengths)], rewards=None)
    if tokens.cu_seqlens is not None:
        tokens = kernels.delimit(tokens, batch.mask_shape[1])
    plan = Plan(request.scoring.softmax, request.objective.variant(), 0)
    if (live := kernels.may_have_slope(tokens, request.coefficients, plan)) is None:
        return None
    return np.logical_not(batch.rows.any_scored(live.flatten().cpu().numpy()[batch.rows.slots]))
