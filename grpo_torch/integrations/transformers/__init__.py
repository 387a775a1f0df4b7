"""The loss and log-probabilities of any Hugging Face causal language model, without its full logits."""

from collections.abc import Collection, Mapping
from typing import Unpack

from torch import Tensor, nn

from grpo_jax.semantics import checks
from grpo_jax.semantics.keywords import KNOWN_TO_LOSS, KNOWN_TO_SCORING, refuse_unknown
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.integrations.transformers.forward import score_model
from grpo_torch.keywords import LinearLossKeywords, LinearScoringKeywords
from grpo_torch.ranks import ProcessGroup

__all__ = ["model_grpo_loss", "model_token_logps"]

_TAKEN_KEYWORDS = {
    "action_ids": "The actions are the last positions of input_ids.",
    "logits_offset": "The shift follows from the shapes of input_ids and completion_mask.",
    "position_ids": "Pass it as model_inputs={'position_ids': ...}.",
    "cu_seqlens": "For packed sequences, call linear_grpo_loss on the model's hidden states.",
    "tp_group": "For a head that is split by vocabulary, call linear_grpo_loss on the model's hidden states.",
    "reduce_hidden_grad": "It belongs to tp_group.",
    "bias": "The model's own bias is used.",
}
_TAKEN_INPUTS = {
    **dict.fromkeys(("input_ids", "attention_mask"), "Pass it as an argument of its own."),
    **dict.fromkeys(("labels", "logits_to_keep"), "completion_mask says which tokens are scored."),
    "past_key_values": "Pass the whole sequence as input_ids.",
}


def _check_keywords(keywords: Collection[str], known: Collection[str]) -> None:
    for name in keywords:
        if name in _TAKEN_KEYWORDS:
            raise TypeError(f"{name} is not a keyword here. {_TAKEN_KEYWORDS[name]}")
    try:
        refuse_unknown(keywords, known)
    except TypeError as error:
        raise TypeError(f"{error} A keyword for the model goes in the dict model_inputs.") from None


def _completion_ids(input_ids: Tensor, completion_mask: Tensor) -> Tensor:
    for name, value in (("input_ids", input_ids), ("completion_mask", completion_mask)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must have shape [B, L], got {list(input_ids.shape)}.")
    (batch, length), shape = input_ids.shape, completion_mask.shape
    if len(shape) != 2 or shape[0] != batch or shape[1] > length:
        raise ValueError(
            f"completion_mask must have shape [{batch}, T] with T at most {length}, as it covers the last T positions "
            f"of input_ids, got {list(shape)}. Pass the prompts and completions together as input_ids."
        )
    if shape[1] == length and completion_mask[:, :1].any():
        raise ValueError(
            "completion_mask is set at the first position of input_ids, which nothing predicts. Pass the prompts and "
            "completions together as input_ids."
        )
    return input_ids[:, length - shape[1] :]


def _forward_inputs(
    input_ids: Tensor, attention_mask: Tensor | None, model_inputs: Mapping[str, object] | None
) -> dict[str, object]:
    if not isinstance(model_inputs, Mapping | None):
        raise TypeError(f"model_inputs must be a dict of the model's keywords, got {type(model_inputs).__name__}.")
    for name in model_inputs or ():
        if name in _TAKEN_INPUTS:
            raise ValueError(f"model_inputs cannot hold {name}. {_TAKEN_INPUTS[name]}")
    if attention_mask is None:
        return {"input_ids": input_ids, **(model_inputs or {})}
    if not isinstance(attention_mask, Tensor | Mapping):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(attention_mask).__name__}.")
    if isinstance(attention_mask, Tensor) and attention_mask.ndim <= 2:
        checks.require_shape("attention_mask", attention_mask, tuple(input_ids.shape), "like input_ids")
    return {"input_ids": input_ids, "attention_mask": attention_mask, **(model_inputs or {})}


def model_grpo_loss(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    completion_mask: Tensor,
    model_inputs: Mapping[str, object] | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    dp_group: ProcessGroup = None,
    preflight: bool = True,
    **keywords: Unpack[LinearLossKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` of the logits that `model` gives, computed by `linear_grpo_loss` inside the model's own forward.

    A scale or a soft cap that the model applies to its logits is found and kept. If its output layer is not a plain
    linear one, or it does something else to the logits, they are computed in full, with one warning that says why.

    Args:
        model: A causal language model, bare or wrapped in PEFT, DDP, FSDP2 or `torch.compile`.
        input_ids: `[B, L]`, each prompt followed by its completion. `attention_mask` goes to the model with it.
        completion_mask: `[B, T]`, for the last T positions of `input_ids`. So are all other per-token arguments and
            results. Do not shift any of them.
        model_inputs: Further keywords for the model, such as `pixel_values` or `position_ids`.
        **keywords: Those of `linear_grpo_loss`, such as `advantages`, `ref_logps`, `beta` and `temperature`.
    """
    _check_keywords(keywords, KNOWN_TO_LOSS["head"])
    given = {
        "action_ids": _completion_ids(input_ids, completion_mask),
        "completion_mask": completion_mask,
        "old_logps": old_logps,
        "rewards": rewards,
        "dp_group": dp_group,
        "preflight": preflight,
        **keywords,
    }
    inputs = _forward_inputs(input_ids, attention_mask, model_inputs)
    return score_model(model, inputs, completion_mask.shape, lambda scorer: scorer.loss(given)).scores


def model_token_logps(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    completion_mask: Tensor,
    model_inputs: Mapping[str, object] | None = None,
    **keywords: Unpack[LinearScoringKeywords],
) -> Tensor:
    """The log-probability of each of the last T tokens of `input_ids`: `[B, T]` in float32, and 0 where masked.

    The arguments are those of `model_grpo_loss`, with the keywords of `linear_token_logps`. The result is
    differentiable, so call this under `torch.no_grad()` for old and reference log-probabilities.
    """
    _check_keywords(keywords, KNOWN_TO_SCORING["head"])
    given = {"action_ids": _completion_ids(input_ids, completion_mask), "mask": completion_mask, **keywords}
    inputs = _forward_inputs(input_ids, attention_mask, model_inputs)
    return score_model(model, inputs, completion_mask.shape, lambda scorer: scorer.logps(given)).scores
