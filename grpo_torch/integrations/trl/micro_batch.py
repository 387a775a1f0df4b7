"""The loss of one of TRL's micro-batches: by our objective if that is certain to be TRL's, and else by TRL's own."""

import functools

from torch import Tensor

from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.joining import Inputs
from grpo_torch.integrations.trl.objective import logged, loss_mask, loss_of_rows, silent_rows
from grpo_torch.integrations.trl.proxy import IMAGE_INPUTS, token_scores
from grpo_torch.integrations.trl.scoring import Scores, Scoring, unknown_among
from grpo_torch.integrations.trl.stock import is_trls_own, replaced
from grpo_torch.models import Model

_BATCH_KEYS = {
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages", "sampling_mask"),
    *("num_items_in_batch", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps", *IMAGE_INPUTS),
}


class MicroBatchLoss:
    """`adapter` is our trainer's class."""

    def __init__(self, scoring: Scoring, adapter: type) -> None:
        self.scoring, self.trainer, self.adapter = scoring, scoring.trainer, adapter
        if not scoring.is_newer:
            self.uses_our_objective()  # which warns before training starts

    def _tell(self, cause: str) -> None:
        self.scoring.say_once(f"With {cause}, TRL's own objective runs on grpo_torch's log-probabilities.")

    def uses_our_objective(self) -> bool:
        if names := settings.needs_trl_objective(self.trainer):
            self._tell(", ".join(names))
        return not names

    def must_ask_for_scores(self, model: Model, inputs: Inputs) -> bool:
        """Whether the objective beneath the adapter must run as it is, since it may ask for anything."""
        cause = unknown_among(inputs, _BATCH_KEYS)
        cause = cause or replaced(self.trainer, self.adapter, "_get_per_token_logps_and_entropies")
        is_foreign = not is_trls_own(objective := self.scoring.stock._compute_loss)
        if cause:
            self._tell(cause)
        elif is_foreign:
            name = getattr(objective, "__qualname__", "A replaced _compute_loss")
            self.scoring.say_once(f"{name} runs on grpo_torch's log-probabilities, so no row skips its backward pass.")
        return bool(cause) or is_foreign or self.scoring.needs_trls_shapes(model, inputs["completion_ids"])

    def by_trl(self, model: Model, inputs: Inputs, scores: Scores) -> Tensor:
        with self.scoring.answering(scores):
            return self.scoring.stock._compute_loss(model.outer, inputs)

    def count(self, inputs: Inputs) -> None:
        self.scoring.count.add_trls(inputs["prompt_ids"].numel() + inputs["completion_ids"].numel())

    def __call__(self, model: Model, inputs: Inputs) -> Tensor:
        if self.must_ask_for_scores(model, inputs):
            return self.scoring.stock._compute_loss(model.outer, inputs)
        trainer = self.trainer
        run = functools.partial(self.scoring.run, model, inputs, silent=silent_rows(trainer, inputs))
        self.count(inputs)
        if self.uses_our_objective():
            found = loss_of_rows(trainer, inputs, functools.partial(run, mask=loss_mask(inputs)))
            return logged(trainer, inputs, found)
        outputs = run(functools.partial(token_scores, entropy=self.scoring.entropy_use(True)))
        return self.by_trl(model, inputs, (outputs.log_probs, outputs.entropy, outputs.aux_loss))
