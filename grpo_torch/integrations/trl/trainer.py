"""The trainer: TRL's hooks for scoring and for the loss, on shared prompts and the linear head."""

from typing import Any, cast

import trl
from torch import Tensor, nn

from grpo_torch.integrations.trl.joining import Inputs
from grpo_torch.integrations.trl.metrics import log_token_shares
from grpo_torch.integrations.trl.micro_batch import MicroBatchLoss
from grpo_torch.integrations.trl.scoring import Scores, Scoring
from grpo_torch.integrations.trl.steps import Steps
from grpo_torch.integrations.trl.stock import Trainer


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments, gradients and metrics, less the work that they do not need.

    Each optimizer step computes a prompt once, no padding, and no backward pass for a row without a gradient. A setting
    that the loss cannot express, or an input or a method that this class does not know, runs through TRL's own code,
    with a warning that names it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._grpo_scoring = Scoring(cast(Trainer, self), cast(Trainer, super()))
        self._grpo_steps = Steps(MicroBatchLoss(self._grpo_scoring, GRPOTrainer))

    def _get_image_inputs(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Whatever the model's own processor makes is meant for the model."""
        inputs: dict[str, Tensor] = super()._get_image_inputs(*args, **kwargs)
        self._grpo_scoring.for_the_model.update(inputs)
        return inputs

    def _get_per_token_logps_and_entropies(self, model: nn.Module, *args: Any, **kwargs: Any) -> Scores:
        return self._grpo_scoring.scores(model, args, kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._grpo_steps.watching():
            return super().train(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._grpo_steps.micro_batch():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        found = super().prediction_step(*args, **kwargs)
        log_token_shares(self._grpo_scoring.trainer, self._grpo_scoring.count)
        return found

    def _compute_loss(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Tensor:
        if self._grpo_scoring.is_newer or args or kwargs:
            return super()._compute_loss(model, inputs, *args, **kwargs)
        return self._grpo_steps.compute_loss(model, inputs)
