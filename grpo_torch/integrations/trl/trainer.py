"""The trainer: TRL's hooks for scoring and for the loss, on shared prompts and the linear head."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, TypeAlias

import torch
import trl
from torch import Tensor, nn

from grpo_jax.integrations.versions import is_newer
from grpo_jax.semantics.tree.builder import Flags
from grpo_torch.arrays import from_host
from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.dealing import Dealer, Room
from grpo_torch.integrations.trl.joining import can_join, whole_rows
from grpo_torch.integrations.trl.objective import Inputs, logged, loss_mask, loss_of_rows, silent_rows
from grpo_torch.integrations.trl.scoring import (
    IMAGE_INPUTS,
    EntropyUse,
    ModelProxy,
    Outputs,
    Score,
    UnknownToAdapterError,
    token_scores,
)
from grpo_torch.integrations.trl.update import Update, in_turn
from grpo_torch.models.batch import read_batch
from grpo_torch.models.model import Model
from grpo_torch.models.wrappers import Wrapping

Scores: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]
"""Log-probabilities, entropies and a router's auxiliary loss."""

_FIRST_ARGUMENTS = ("model", "input_ids", "attention_mask", "logits_to_keep")
_TEXT_ARGUMENTS = {*_FIRST_ARGUMENTS, "batch_size", "compute_entropy", "compute_aux_loss", "sampling_mask"}
_BATCH_KEYS = {
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages", "sampling_mask"),
    *("num_items_in_batch", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps", *IMAGE_INPUTS),
}


def _by_name(method: Callable[..., object], args: Sequence[object]) -> dict[str, Any]:
    """A newer TRL may have more positional arguments, or another order after the first few."""
    later = list(inspect.signature(method).parameters)[len(_FIRST_ARGUMENTS) :]
    return dict(zip(chain(_FIRST_ARGUMENTS, later, repeat("more arguments")), args, strict=False))


def _unknown(given: Mapping[str, object], known: set[str]) -> str:
    return ", ".join(name for name, value in given.items() if name not in known and value is not None)


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments, gradients and metrics, less the work that they do not need.

    Each optimizer step computes a prompt once, no padding, and no backward pass for a row without a gradient. A setting
    that the loss cannot express, or an input that this class does not know, runs through TRL's own code, with a warning
    that names it.
    """

    args: Any  # the base class declares both more loosely than it sets them
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._newer = is_newer("trl")
        self._head_temperature: float = self.temperature  # TRL's head keeps this one, whatever is set later
        self._for_the_model = {"output_router_logits", *IMAGE_INPUTS}
        self._warnings_given: set[str] = set()
        self._in_training_step = False
        self._waiting: list[Inputs] = []  # the micro-batches of this optimizer step so far
        self._scores_for_trl: Scores | None = None
        if not self._newer and (names := settings.needs_trl_objective(self)):
            self._warn_of_trl_objective(", ".join(names))

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, stacklevel=4)

    def _warn_of_trl_head(self, cause: str) -> None:
        self._warn_once(f"With {cause}, TRL's own head and loss run, not grpo_torch.")

    def _warn_of_trl_objective(self, cause: str) -> None:
        self._warn_once(f"With {cause}, TRL's own objective runs on grpo_torch's log-probabilities.")

    def _overridden(self, *names: str) -> str:
        methods = ((name, getattr(getattr(self, name), "__func__", None)) for name in names)
        return ", ".join(f"your own {name}" for name, method in methods if method is not getattr(GRPOTrainer, name))

    def _proxy(self, model: Model, length: int, score: Score, *tokens: Any) -> ModelProxy:
        head = self._head_temperature, self.args.cast_lm_head_to_fp32
        return ModelProxy(model, length, score, *head, self._for_the_model, *tokens)

    def _get_image_inputs(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Whatever the model's own processor makes is meant for the model."""
        inputs: dict[str, Tensor] = super()._get_image_inputs(*args, **kwargs)
        self._for_the_model.update(inputs)
        return inputs

    def _entropy_use(self, computed: bool) -> EntropyUse:
        """A subclass, or a newer TRL, may train on the entropy without saying so."""
        if not computed:
            return "none"
        return "trained" if not self._newer and settings.has_entropy_bonus(self) else "perhaps trained"

    def _get_per_token_logps_and_entropies(self, model: nn.Module, *args: Any, **kwargs: Any) -> Scores:
        """The old, the reference and the current log-probabilities all come from the same layout and kernels."""
        if self._scores_for_trl is not None:
            return self._scores_for_trl
        trl_method = super()._get_per_token_logps_and_entropies
        given = _by_name(trl_method, (model, *args)) | kwargs
        try:
            if unknown := _unknown(given, {*_TEXT_ARGUMENTS, *IMAGE_INPUTS}):
                raise UnknownToAdapterError(unknown)
            score = functools.partial(token_scores, entropy=self._entropy_use(given.get("compute_entropy", False)))
            proxy = self._proxy(Model(model), given["logits_to_keep"], score)
            if self._deals_scoring(proxy.model, given):
                return self._logps_by_prompt(proxy, given), None, None
            return trl_method(proxy, *args, **kwargs)
        except UnknownToAdapterError as error:
            self._warn_of_trl_head(str(error))
        return trl_method(model, *args, **kwargs)

    def _deals_scoring(self, model: Model, given: dict[str, Any]) -> bool:
        """As TRL asks for the old and reference log-probabilities of a whole generation, if no rank has images."""
        more = given.get("compute_entropy") or given.get("compute_aux_loss") or torch.is_grad_enabled()
        if more or not given.get("batch_size"):
            return False
        has_images = bool(_unknown(given, _TEXT_ARGUMENTS))
        return not Wrapping(model).greatest([has_images], given["input_ids"].device)[0]

    def _logps_by_prompt(self, proxy: ModelProxy, given: dict[str, Any]) -> Tensor:
        ids, mask, length, size = (given[name] for name in (*_FIRST_ARGUMENTS[1:], "batch_size"))
        batch, supports = read_batch(ids, mask, mask[:, -length:]), given.get("sampling_mask")
        with self.accelerator.autocast():
            passes = Dealer(proxy.model, batch, Room(size, size * ids.shape[1], size * length)).deal(None).live
        logps = torch.zeros(len(ids), length, dtype=torch.float32, device=ids.device)
        for rows in passes:
            index = from_host(rows, ids.device) if len(rows) else slice(1)
            present = mask[index] * bool(len(rows))  # a pass that only another rank needs is all padding
            more = {} if supports is None else {"sampling_mask": supports[index]}
            logps[index] += super()._get_per_token_logps_and_entropies(proxy, ids[index], present, length, **more)[0]
        return logps

    def _run(
        self, model: Model, inputs: Inputs, score: Score, mask: Tensor | None = None, silent: Flags | None = None
    ) -> Outputs:
        """TRL's method prepares the model's inputs. All rows are one part."""
        proxy = self._proxy(model, length := inputs["completion_ids"].shape[1], score, mask, silent)
        more = {name: inputs[name] for name in (*IMAGE_INPUTS, "sampling_mask") if inputs.get(name) is not None}
        super()._get_per_token_logps_and_entropies(
            proxy, *whole_rows(inputs), length, compute_aux_loss=self.aux_loss_enabled, **more
        )
        assert proxy.outputs is not None
        return proxy.outputs

    def _trl_loss_of_scores(self, model: Model, inputs: Inputs, scores: Scores) -> Tensor:
        self._scores_for_trl = scores
        try:
            return super()._compute_loss(model.outer, inputs)
        finally:
            self._scores_for_trl = None

    def _unfit(self, inputs: Inputs) -> str:
        """Why TRL's objective must call for the scores itself, if it must."""
        return _unknown(inputs, _BATCH_KEYS) or self._overridden("_get_per_token_logps_and_entropies")

    def _loss_of_micro_batch(self, model: Model, inputs: Inputs) -> Tensor:
        if cause := self._unfit(inputs):
            self._warn_of_trl_objective(cause)
            return super()._compute_loss(model.outer, inputs)
        run = functools.partial(self._run, model, inputs, silent=silent_rows(self, inputs))
        if not settings.needs_trl_objective(self):
            return logged(self, inputs, loss_of_rows(self, inputs, functools.partial(run, mask=loss_mask(inputs))))
        outputs = run(functools.partial(token_scores, entropy=self._entropy_use(True)))
        return self._trl_loss_of_scores(model, inputs, (outputs.log_probs, outputs.entropy, outputs.aux_loss))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = []  # left over if a run stopped in the middle of an optimizer step
        return super().train(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """A micro-batch that waits has no backward pass, not even an empty one, which DeepSpeed cannot take."""
        backward = self.accelerator.backward
        self.accelerator.backward = lambda loss, **more: None if self._waiting else backward(loss, **more)
        self._in_training_step = True
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self._in_training_step, self.accelerator.backward = False, backward

    def _waits_for_the_step(self) -> bool:
        """Whether a micro-batch's gradient may be computed later in its optimizer step."""
        if not self._in_training_step or self.args.gradient_accumulation_steps == 1:
            return False
        causes = {
            self._overridden("compute_loss", "_compute_loss"): True,  # it may do anything to each loss
            f"optim={self.args.optim.value!r}": "lomo" in self.args.optim.value,  # it steps in each backward pass
            "DataParallel": self.args.n_gpu > 1,
        }
        if cause := ", ".join(name for name, applies in causes.items() if name and applies):
            self._warn_once(
                f"With {cause}, prompts are shared only within each of TRL's micro-batches, which saves less."
            )
        return not cause

    def _compute_loss(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Tensor:
        """All of an optimizer step's work is done at its last micro-batch, when all its rows are known."""
        if self._newer or args or kwargs:
            return super()._compute_loss(model, inputs, *args, **kwargs)
        if not self._waits_for_the_step():
            return self._loss_of_micro_batch(Model(model), inputs)
        self._waiting.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        held, micro_batches, self._waiting = Model(model), self._waiting, []
        apart = not can_join(micro_batches) or bool(self._unfit(inputs))
        if Wrapping(held).greatest([apart], inputs["completion_ids"].device)[0]:
            return in_turn(self, held, micro_batches)
        return Update(self, held, micro_batches).run()
