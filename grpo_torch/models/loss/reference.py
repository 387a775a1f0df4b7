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
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.forward import probe_model, score_model
from grpo_torch.models.loss.adapters import adapters_off, check_base
from grpo_torch.models.model import Model
from grpo_torch.models.moving import Mover
from grpo_torch.models.packing import Keywords, moved
from grpo_torch.models.passes import LayoutName
from grpo_torch.models.randomness import active_rates
from grpo_torch.models.scorers import HeadScorer, Scorer
from grpo_torch.models.snapshot import restoring
from grpo_torch.models.turns import turn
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


def _check_apart(ref_model: nn.Module, policy: Model) -> None:
    """Frozen weights may be shared."""
    theirs = {id(parameter) for parameter in ref_model.parameters()}
    shared = [(id(x) in theirs, x.requires_grad) for x in policy.outer.parameters()]
    if all(is_shared for is_shared, _ in shared) or any(map(all, shared)):
        raise ValueError(
            "ref_model shares the weights that model trains, so it would follow the policy. get_peft_model causes "
            "that, as it edits a model in place. Pass ref_model='base' for a PEFT model with its adapters off, or a "
            "copy.deepcopy of the model from before training."
        )


def _check_sees(reference: Model, policy: Model, batch: ModelBatch) -> None:
    """A model takes any keyword, and ignores those that it has no use for."""
    if unseen := [name for name in batch.others if name in policy.takes and name not in reference.takes]:
        raise ValueError(
            f"ref_model is a {reference.name}, which would ignore model_inputs[{unseen[0]!r}]. Load it with the class "
            f"of model, such as AutoModelForImageTextToText, or pass ref_logps from model_token_logps."
        )


def check_ref_model(ref_model: RefModel, policy: Model, batch: ModelBatch) -> None:
    if changeable := batch.changeable_inputs:
        raise ValueError(
            f"Both models get model_inputs[{changeable[0]!r}], which ref_model's pass may change. Pass only tensors "
            "and plain values, or pass ref_logps from model_token_logps."
        )
    if isinstance(ref_model, nn.Module):
        with _naming_the_argument():
            reference = Model(ref_model)
        _check_sees(reference, policy, batch)
        theirs, own, ids = reference.vocabulary, policy.vocabulary, batch.rows.ids
        if theirs and own and ((theirs <= ids) & (ids < own)).any():  # on which its embedding would fail
            raise _vocabulary_error(theirs, own)
        _check_apart(ref_model, policy)
    elif not isinstance(ref_model, str):
        raise TypeError(f"ref_model must be a causal language model, 'base' or None, got {type(ref_model).__name__}.")
    elif ref_model != "base":
        raise ValueError(f"ref_model must be a model or 'base', got {ref_model!r}. Load it with from_pretrained.")
    else:
        check_base(policy)


def _on_its_device(model: Model, batch: ModelBatch) -> ModelBatch:
    """Parameters that are sharded or offloaded do not show where a model computes."""
    first = next(model.inner.parameters(), None)
    if first is None or first.is_meta or is_sharded(model):
        return batch
    device = first.device
    return batch._replace(device=device, per_token=moved(batch.per_token, device), others=moved(batch.others, device))


def _needs_evaluation_mode(model: Model, batch: ModelBatch, layout: LayoutName | None) -> bool:
    """To turn its noise off, or to keep its running statistics."""
    training = [module for module in model.modules if module.training]
    if active_rates(training) or any(vars(module).get("track_running_stats") for module in training):
        return True
    return bool(training) and probe_model(model, batch, layout).noise is not None


@contextlib.contextmanager
def _frozen(
    ref_model: RefModel, policy: Model, batch: ModelBatch, layout: LayoutName | None
) -> Iterator[tuple[Model, ModelBatch]]:
    """Without gradients or dropout. The base keeps the policy's mode, as a policy with dropout is refused."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if isinstance(ref_model, nn.Module):
            batch = _on_its_device(model := Model(ref_model), batch)
            with turn(model.inner, alone=False):
                changes_mode = _needs_evaluation_mode(model, batch, layout)
            if changes_mode:
                stack.enter_context(turn(model.inner, alone=True))
                stack.enter_context(restoring(list(model.inner.modules()), is_sharded(model)))
                for module in model.inner.modules():
                    module.training = False  # `eval()` may do more, such as merge adapters
        else:
            stack.enter_context(turn(policy.inner, alone=True))
            stack.enter_context(adapters_off(policy))
            model = Model(policy.outer)
        yield model, batch


def run_reference(
    ref_model: RefModel,
    policy: Model,
    batch: ModelBatch,
    keywords: Keywords,
    layout: LayoutName | None,
    exact: bool,
    mover: Mover | None,
) -> Reference:
    with _naming_the_argument(), _frozen(ref_model, policy, batch, layout) as (model, own):

        def keep(scorer: Scorer) -> Reference:
            if not exact:
                sampling = {name: x for name, x in keywords.items() if name in KNOWN_TO_SCORING["head"]}
                return Reference(scorer.logps(moved(sampling, own.device)).to(batch.device), scorer.columns)
            if isinstance(scorer, HeadScorer) and is_sharded(model):  # whose weight is freed after this pass
                scorer = scorer.with_copied_head()
            return Reference(scorer, scorer.columns)

        scored = score_model(model, own, keep, layout=layout, mover=mover)
    provenance: dict[str, object] = {"ref_layout": scored.layout.name, "ref_layout_reason": scored.layout.reason}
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
