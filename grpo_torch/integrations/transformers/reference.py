"""The reference model: its pass without a gradient, and the policy's loss against what that pass leaves.

It runs to its end before the policy starts, so the two need not share a layout, a wrapper or a device.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from grpo_jax.semantics.arguments.keywords import KNOWN_TO_SCORING
from grpo_torch import GRPOLossResult
from grpo_torch.integrations.transformers.adapters import adapters_off, peft_model_in
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.forward import score_model
from grpo_torch.models.layouts import LayoutName
from grpo_torch.models.model import Model
from grpo_torch.models.packing import Keywords, moved
from grpo_torch.models.scorers import HeadScorer, Scorer
from grpo_torch.models.wrappers import is_sharded

RefModel: TypeAlias = nn.Module | Literal["base"]


@dataclasses.dataclass(frozen=True)
class Reference:
    """No named tuple, whose tensors `score_model` would move to the caller's device."""

    scores: Tensor | Scorer  # the sampled tokens' log-probabilities, or for an exact KL what gives all logits
    columns: int
    provenance: dict[str, object] = dataclasses.field(default_factory=dict)


def _vocabulary_error(theirs: int, own: int) -> ValueError:
    return ValueError(
        f"ref_model has {theirs} ids, and model has {own}. They must share a tokenizer. If they differ only in "
        f"padding, pass the tokenizer's size, which is at most {min(theirs, own)}, as vocab_size."
    )


@contextlib.contextmanager
def _naming_the_argument() -> Iterator[None]:
    """The errors of a pass speak of `model`."""
    try:
        yield
    except Exception as error:
        error.add_note("The model in question is ref_model.")
        raise


def check_ref_model(ref_model: RefModel, policy: Model, batch: ModelBatch) -> None:
    if changeable := batch.changeable_inputs:
        raise ValueError(
            f"Both models get model_inputs[{changeable[0]!r}], which ref_model's pass may change. Pass only tensors "
            "and plain values, or pass ref_logps from model_token_logps."
        )
    if isinstance(ref_model, nn.Module):
        with _naming_the_argument():
            theirs, own, ids = Model(ref_model).vocabulary, policy.vocabulary, batch.rows.ids
        if theirs and own and ((theirs <= ids) & (ids < own)).any():  # on which its embedding would fail
            raise _vocabulary_error(theirs, own)
    elif not isinstance(ref_model, str):
        raise TypeError(f"ref_model must be a causal language model, 'base' or None, got {type(ref_model).__name__}.")
    elif ref_model != "base":
        raise ValueError(f"ref_model must be a model or 'base', got {ref_model!r}. Load it with from_pretrained.")
    else:
        peft_model_in(policy)


@contextlib.contextmanager
def _frozen(ref_model: RefModel, policy: Model) -> Iterator[Model]:
    """Without gradients or dropout."""
    with torch.no_grad(), contextlib.nullcontext() if isinstance(ref_model, nn.Module) else adapters_off(policy):
        model = Model(ref_model if isinstance(ref_model, nn.Module) else policy.outer)
        with model.keeping_modes():
            model.set_mode(training=False)
            yield model


def _on_its_device(model: Model, policy: Model, batch: ModelBatch) -> ModelBatch:
    """Parameters that are sharded or offloaded do not show where a model computes."""
    first = next(model.inner.parameters(), None)
    if model.outer is policy.outer or first is None or first.is_meta or is_sharded(model):
        return batch
    device = first.device
    return batch._replace(device=device, per_token=moved(batch.per_token, device), others=moved(batch.others, device))


def run_reference(
    ref_model: RefModel, policy: Model, batch: ModelBatch, keywords: Keywords, layout: LayoutName | None, exact: bool
) -> Reference:
    with _naming_the_argument(), _frozen(ref_model, policy) as model:
        own = _on_its_device(model, policy, batch)

        def keep(scorer: Scorer) -> Reference:
            if not exact:
                sampling = {name: x for name, x in keywords.items() if name in KNOWN_TO_SCORING["head"]}
                return Reference(scorer.logps(moved(sampling, own.device)).to(batch.device), scorer.columns)
            if isinstance(scorer, HeadScorer) and is_sharded(model):  # whose weight is freed after this pass
                scorer = scorer.with_copied_head()
            return Reference(scorer, scorer.columns)

        scored = score_model(model, own, keep, layout=layout)
    provenance = {f"ref_{key}": scored.provenance[key] for key in ("layout", "layout_reason")}
    return dataclasses.replace(scored.scores, provenance=provenance)


def loss_against(reference: Reference, policy: Scorer, keywords: Keywords) -> GRPOLossResult[Tensor]:
    theirs, sizes = reference.scores, (reference.columns, policy.columns)
    if sizes[0] != sizes[1] and (keywords.get("vocab_size") or max(sizes)) > min(sizes):
        raise _vocabulary_error(*sizes)
    if isinstance(theirs, Tensor):
        return policy.loss({**keywords, "ref_logps": theirs})
    if isinstance(theirs, HeadScorer) and isinstance(policy, HeadScorer):
        with _naming_the_argument():
            second_head = theirs.as_second_head(keywords)
        return policy.loss({**keywords, **second_head})
    with torch.no_grad():
        ref_logits = theirs.multiplied_out().logits[None]
    return policy.multiplied_out().loss({**keywords, "ref_logits": ref_logits})
