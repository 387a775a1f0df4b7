"""What TRL's scoring method calls in place of the model, and what it must leave to TRL."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from grpo_torch.integrations.trl.router import balance_loss, router_load
from grpo_torch.models import Budget, Flags, Ints, Keywords, Model, Scorer, probe_model, read_batch, score_model

IMAGE_INPUTS = (
    "images",  # in TRL 1.21, which has a processor make the model's inputs; 1.20 passes those below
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
KNOWN_INPUTS = {"input_ids", "attention_mask", "labels", "fused_lm_head", "support_ids"}
_IGNORED = -100

EntropyUse = Literal["none", "logged", "perhaps trained", "trained"]

Score = Callable[[Scorer, Keywords], Mapping[str, Any]]
"""From a scorer and the keywords that describe the sampling, to the fields that TRL reads."""


class UnknownToAdapterError(Exception):
    """TRL passed, or asked for, something that the adapter does not know. The argument is its name."""


class Outputs:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        raise UnknownToAdapterError(f"the output {name}")


def token_scores(scorer: Scorer, sampling: Keywords, *, entropy: EntropyUse) -> dict[str, Tensor]:
    """TRL's entropy is the whole vocabulary's, also where its log-probabilities are a support's."""
    if entropy == "none":
        return {"log_probs": scorer.logps(sampling)}
    truncated, whole = sampling["support_ids"] is not None, {"support_ids": None, "entropy_bonus": entropy == "trained"}
    with torch.no_grad() if truncated and entropy == "logged" else contextlib.nullcontext():
        logps, entropies = scorer.logps_and_entropy({**sampling, **whole})
    return {"log_probs": scorer.logps(sampling) if truncated else logps, "entropy": entropies}


def experts_per_token(model: Model) -> int:
    return getattr(model.config, "num_experts_per_tok", 1)


def _collects_router_logits(model: Model) -> bool:
    """If not, TRL takes their loss to be 0."""
    return any("router_logits" in getattr(module, "can_record_outputs", ()) for module in model.modules)


def model_settings(model: Model, given: Mapping[str, object]) -> dict[str, object]:
    """TRL takes a router's loss only if it asks for it."""
    return {**({"output_router_logits": False} if model.reports_router_loss({}) else {}), **given}


@dataclasses.dataclass
class TokenCounts:
    """The positions that the models computed, and those that they would have in TRL, with its padding."""

    forward: int = 0
    backward: int = 0
    trls_forward: int = 0
    trls_backward: int = 0

    def add_ours(self, forward: int, backward: int) -> None:
        self.forward, self.backward = self.forward + forward, self.backward + backward

    def add_trls(self, tokens: int) -> None:
        self.trls_forward += tokens
        self.trls_backward += tokens * torch.is_grad_enabled()

    def take(self) -> tuple[int, ...]:
        counts = dataclasses.astuple(self)
        self.forward = self.backward = self.trls_forward = self.trls_backward = 0
        return counts


@dataclasses.dataclass
class ModelProxy:
    """TRL's method cuts a batch and its images into parts, and calls this on each for its last `length` tokens."""

    model: Model
    length: int
    score: Score
    temperature: float
    float32: bool
    for_the_model: Collection[str]  # the names of further inputs that it gets as they are
    width_multiple: int
    counts: TokenCounts
    checks_noise: bool = False  # unless that was done for the whole step
    scheduled: bool = False
    mask: Tensor | None = None  # if there is one part: fewer tokens than TRL would score
    silent: Flags | None = None
    images: tuple[Mapping[str, Tensor], Ints] | None = None  # from `take_rows`, in place of those that TRL would make
    outputs: Outputs | None = None  # of the last part

    def __getattr__(self, name: str) -> object:
        """Not an `AttributeError`, which a method might take to mean that the model lacks something."""
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnknownToAdapterError(f"a scoring method that reads model.{name}")

    def __call__(self, *positional: object, **inputs: Any) -> Outputs:
        unknown = [name for name in inputs.keys() - {*KNOWN_INPUTS, *self.for_the_model} if inputs[name] is not None]
        if unknown or positional or not inputs.get("fused_lm_head") or "labels" not in inputs:
            raise UnknownToAdapterError(", ".join(sorted(unknown)) or "this way of calling the model")
        last, supports = slice(inputs["labels"].shape[1] - self.length, None), inputs.get("support_ids")
        sampling = {"support_ids": None if supports is None else supports[:, last], "temperature": self.temperature}
        own = model_settings(self.model, {name: value for name, value in inputs.items() if name in self.for_the_model})
        labelled = (inputs["labels"][:, last] != _IGNORED) & inputs["attention_mask"][:, last].bool()
        mask = labelled if self.mask is None else self.mask
        images, same = self.images or ({}, None)
        batch = read_batch(
            self.model, inputs["input_ids"], inputs["attention_mask"], mask, {**own, **images}, None, same
        )
        if self.checks_noise and probe_model(self.model, batch).padding.scales_noise:
            raise UnknownToAdapterError("noise whose scale depends on the shape of a pass, as NEFTune's does")
        scored = score_model(
            self.model,
            batch,
            lambda scorer: self.score(scorer, sampling),
            silent=self.silent,
            budget=Budget(width=inputs["input_ids"].shape[1], width_multiple=self.width_multiple),
            scheduled=self.scheduled,
            float32=self.float32,
        )
        self.counts.add_ours(scored.tokens, scored.backward_tokens)
        load = aux_loss = None
        if own.get("output_router_logits"):
            if (logits := scored.output.router_logits) is None and _collects_router_logits(self.model):
                raise ValueError(f"{self.model.name} returns no router_logits. Set router_aux_loss_coef=0.")
            chosen, load = experts_per_token(self.model), torch.zeros(len(mask), 2, 0, device=mask.device)
            load = router_load(logits, chosen, scored).to(mask.device) if logits else load
            aux_loss = balance_loss(load, chosen)
        self.outputs = Outputs({**scored.scores, "aux_loss": aux_loss, "router_load": load})
        return self.outputs
