"""A loss's keywords before the model runs: checked in the caller's shapes, and read for the rows without a gradient."""

import contextlib

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.operands import Operands
from grpo_jax.semantics.arguments.requests import Request, parse_loss, parse_scoring
from grpo_jax.semantics.functions import models as shared
from grpo_jax.semantics.tree.builder import Flags
from grpo_torch.advantages import group_advantages
from grpo_torch.arrays import xp
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.model import Model
from grpo_torch.models.packing import Keywords

_GROUPINGS = ("samples_per_prompt", "group_boundaries")
_FOR_THE_HEAD = ("dp_group", "preflight", "logits_dtype")  # which it checks itself


def _empty_head(model: Model, batch: ModelBatch) -> tuple[Operands[Tensor], Tensor]:
    """And the ids that it would score."""
    ids = batch.input_ids[:, batch.input_ids.shape[1] - batch.mask_shape[1] :].to(batch.device)
    return shared.empty_head(xp, ids, model.vocabulary or torch.iinfo(torch.int32).max), ids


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
    reference = shared.empty_reference(head, given, "ref_model", has_ref_model)
    return parse_loss(xp, head, {**given, **reference, "action_ids": ids})


def silent_rows(
    request: Request[Tensor], batch: ModelBatch, keywords: Keywords, rewards: Tensor | None, first: int
) -> Flags | None:
    """None if the objective gives every row a gradient.

    `rewards` are those of all ranks, among which this rank's begin at `first`.
    """
    tokens = request.scoring.batch
    if rewards is not None:
        advantages = torch.ones_like(rewards)
        with contextlib.suppress(ValueError, TypeError):  # the loss raises it, and on all ranks
            groups: Keywords = {name: keywords.get(name) for name in _GROUPINGS}
            advantages = group_advantages(rewards, **groups)
        tokens = tokens._replace(advantages=advantages[first : first + len(batch.rows.lengths)], rewards=None)
    return shared.silent_rows(xp, request, tokens, batch.rows)
