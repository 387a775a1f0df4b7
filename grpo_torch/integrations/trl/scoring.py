"""What TRL's scoring method calls in place of the model, and what it must leave to TRL."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from grpo_torch.integrations.transformers.forward import Output, causal_lm, score_model
from grpo_torch.integrations.transformers.scorers import Keywords, Scorer

IMAGE_INPUTS = (
    "pixel_values",
    "image_grid_thw",
    "num_images",
    "pixel_attention_mask",
    "spatial_shapes",
    "num_tiles",
    "image_sizes",
    "token_type_ids",
    "mm_token_type_ids",
    "image_position_ids",
)
_FOR_THE_MODEL = {"input_ids", "attention_mask", "output_router_logits", *IMAGE_INPUTS}
_FOR_THE_HEAD = {"labels", "fused_lm_head", "support_ids"}
_IGNORED = -100

EntropyUse = Literal["none", "logged", "perhaps trained", "trained"]

Score = Callable[[Scorer, Keywords, Tensor], Mapping[str, Any]]
"""From a scorer, the keywords that describe the tokens, and their mask, to the fields that TRL reads."""


class UnknownToAdapterError(Exception):
    """TRL passed, or asked for, something that the adapter does not know. The argument is its name."""


class Outputs:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        raise UnknownToAdapterError(f"the output {name}")


StandIn = Callable[..., Outputs]


def token_scores(scorer: Scorer, tokens: Keywords, mask: Tensor, *, entropy: EntropyUse) -> dict[str, Tensor]:
    """TRL's entropy is the whole vocabulary's, also where its log-probabilities are a support's."""
    keywords = {**tokens, "mask": mask}
    if entropy == "none":
        return {"log_probs": scorer.logps(keywords)}
    truncated, whole = tokens["support_ids"] is not None, {"support_ids": None, "entropy_bonus": entropy == "trained"}
    with torch.no_grad() if truncated and entropy == "logged" else contextlib.nullcontext():
        logps, entropies = scorer.logps_and_entropy({**keywords, **whole})
    return {"log_probs": scorer.logps(keywords) if truncated else logps, "entropy": entropies}


def _router_loss(model: nn.Module, output: Output, attention_mask: Tensor) -> Tensor:
    """Many models report their routers' logits but no loss. TRL gives those Mixtral's."""
    if isinstance(loss := getattr(output, "aux_loss", None), Tensor):
        return loss
    if not hasattr(output, "router_logits"):
        raise UnknownToAdapterError("a model whose output lacks its routers' logits")
    if not output.router_logits:  # none of its layers has experts
        return torch.zeros((), device=output.logits.device)
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    chosen = causal_lm(model).config.get_text_config().num_experts_per_tok  # type: ignore[operator,union-attr]
    return load_balancing_loss_func(output.router_logits, output.router_logits[0].shape[-1], chosen, attention_mask)


def stand_in(model: nn.Module, length: int, score: Score, *, temperature: float, float32: bool) -> StandIn:
    """TRL's method cuts a batch and its images into parts, and calls this on each for its last `length` tokens."""

    def call(*positional: object, **inputs: Any) -> Outputs:
        unknown = [name for name in inputs.keys() - _FOR_THE_MODEL - _FOR_THE_HEAD if inputs[name] is not None]
        if unknown or positional or not inputs.get("fused_lm_head") or "labels" not in inputs:
            raise UnknownToAdapterError(", ".join(sorted(unknown)) or "this way of calling the model")
        ids, supports = inputs["labels"][:, -length:], inputs.get("support_ids")
        supports = None if supports is None else supports[:, -length:]
        tokens, mask = {"action_ids": ids, "support_ids": supports, "temperature": temperature}, ids != _IGNORED
        own = {name: value for name, value in inputs.items() if name in _FOR_THE_MODEL}
        fields, output = score_model(model, own, ids.shape, lambda scorer: score(scorer, tokens, mask), float32)
        aux_loss = _router_loss(model, output, own["attention_mask"]) if own.get("output_router_logits") else None
        return Outputs({**fields, "aux_loss": aux_loss})

    return call
