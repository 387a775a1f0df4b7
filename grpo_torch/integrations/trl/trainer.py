"""The trainer: TRL's two loss hooks on the linear head."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
import trl
from torch import Tensor, nn

from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.objective import micro_batch_loss
from grpo_torch.integrations.trl.scoring import (
    IMAGE_INPUTS,
    EntropyUse,
    Outputs,
    Score,
    StandIn,
    UnknownToAdapterError,
    stand_in,
    token_scores,
)

Scores = tuple[Tensor, Tensor | None, Tensor | None]
"""Log-probabilities, entropies and a router's auxiliary loss."""

_FIRST_ARGUMENTS = ("model", "input_ids", "attention_mask", "logits_to_keep")
_SCORING_ARGUMENTS = {
    *_FIRST_ARGUMENTS,
    "batch_size",
    "compute_entropy",
    "compute_aux_loss",
    "sampling_mask",
    *IMAGE_INPUTS,
}
_BATCH_KEYS = {
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"),
    *("num_items_in_batch", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    *("importance_sampling_ratio", "sampling_mask", *IMAGE_INPUTS),
}


def _by_name(method: Callable[..., object], args: Sequence[object]) -> dict[str, Any]:
    """A newer TRL may have more positional arguments, or another order after the first few."""
    later = list(inspect.signature(method).parameters)[len(_FIRST_ARGUMENTS) :]
    return dict(zip(chain(_FIRST_ARGUMENTS, later, repeat("more arguments")), args, strict=False))


def _unknown(given: Mapping[str, object], known: set[str]) -> str:
    return ", ".join(name for name, value in given.items() if name not in known and value is not None)


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments, loss and metrics, computed by `linear_grpo_loss`.

    A setting that the loss cannot express, or an input that this class does not know, runs through TRL's own code,
    with a warning that names it.
    """

    args: Any  # the base class declares both more loosely than it sets them
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._release = settings.Release.installed()
        self._warnings_given: set[str] = set()
        if names := settings.needs_trl_head():
            self._warn_of_trl_head(", ".join(names))
        elif not self._release.newer and (names := settings.needs_trl_objective(self, self._release)):
            self._warn_of_trl_objective(", ".join(names))

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, stacklevel=4)

    def _warn_of_trl_head(self, cause: str) -> None:
        self._warn_once(f"With {cause}, TRL's own head and loss run, not grpo_torch.")

    def _warn_of_trl_objective(self, cause: str) -> None:
        self._warn_once(f"With {cause}, TRL's own objective runs on grpo_torch's log-probabilities.")

    def _stand_in(self, model: nn.Module, length: int, score: Score) -> StandIn:
        return stand_in(model, length, score, temperature=self.temperature, float32=self.args.cast_lm_head_to_fp32)

    def _entropy_use(self, computed: bool) -> EntropyUse:
        """A subclass, or a newer TRL, may train on the entropy without saying so."""
        if not computed:
            return "none"
        has_bonus = not self._release.newer and (self.entropy_coef or self.use_adaptive_entropy)
        return "trained" if has_bonus else "perhaps trained"

    def _get_per_token_logps_and_entropies(self, model: nn.Module, *args: Any, **kwargs: Any) -> Scores:
        """The old, the reference and the current log-probabilities all come from the same kernels."""
        trl_method = super()._get_per_token_logps_and_entropies
        if not settings.needs_trl_head():
            given = _by_name(trl_method, (model, *args)) | kwargs
            try:
                if unknown := _unknown(given, _SCORING_ARGUMENTS):
                    raise UnknownToAdapterError(unknown)
                score = functools.partial(token_scores, entropy=self._entropy_use(given.get("compute_entropy", False)))
                return trl_method(self._stand_in(model, given["logits_to_keep"], score), *args, **kwargs)
            except UnknownToAdapterError as error:
                self._warn_of_trl_head(str(error))
        return trl_method(model, *args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        release = self._release
        if not (release.newer or settings.needs_trl_head() or settings.needs_trl_objective(self, release)):
            known = _BATCH_KEYS if release.has_sampling_masks else _BATCH_KEYS - {"sampling_mask"}
            unknown = _unknown({**inputs, **kwargs, "more arguments": args or None}, known)
            try:
                if not unknown:
                    return self._own_loss(model, inputs)
                self._warn_of_trl_objective(unknown)
            except UnknownToAdapterError as error:
                self._warn_of_trl_head(str(error))
        return super()._compute_loss(model, inputs, *args, **kwargs)

    def _run(self, model: nn.Module, inputs: dict[str, Any], score: Score) -> Outputs:
        """TRL's method prepares the model's inputs. The whole micro-batch is one part."""
        length, parts = inputs["completion_ids"].shape[1], []

        def call(**model_inputs: object) -> Outputs:
            parts.append(self._stand_in(model, length, score)(**model_inputs))
            return parts[-1]

        super()._get_per_token_logps_and_entropies(
            call,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            length,
            compute_aux_loss=self.aux_loss_enabled,
            **{name: inputs[name] for name in (*IMAGE_INPUTS, "sampling_mask") if inputs.get(name) is not None},
        )
        return parts[0]

    def _own_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        loss, metrics = micro_batch_loss(self, self._release, inputs, functools.partial(self._run, model, inputs))
        for name, value in metrics.items():
            self._metrics["train" if self.model.training else "eval"][name].append(value)
        return loss
