"""verl's FSDP engine for a language model, with its batches on the tree."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from grpo_torch.integrations.verl.forwards import always_runs_its_tower, original_forwards, remember_forwards
from grpo_torch.integrations.verl.losses import Traits, traits_of
from grpo_torch.integrations.verl.processor import UNKNOWN_PROCESSOR, loss_config_of, only_verl_knows
from grpo_torch.integrations.verl.rows import Row, UnfitBatchError, batch_of, rows_of, settings_of
from grpo_torch.integrations.verl.scoring import Outputs, Scoring, Wanted
from grpo_torch.integrations.verl.update import Source, Update, as_jagged
from grpo_torch.models import FORWARD_SHARE, Model, Regrouping, Sketches, Wrapping, layout_of, probe_model

LossFunction = Callable[..., tuple[Tensor, dict[str, Any]]] | None

_ROW_NUMBER = "grpo_row"  # a column that follows the rows into verl's micro-batches
_FOR_THE_LOOP = "input_ids", "loss_mask"  # by which verl cuts its micro-batches, and counts their tokens
_SHARES = "computed_tokens/forward", "computed_tokens/backward"
_STEPS = "prepare_model_inputs", "prepare_model_outputs", "forward_step"  # which the tree does not call


def _is_as_written(method: object) -> bool:
    """By verl or by us. A wrapper can copy a function's module, but not its globals."""
    return getattr(method, "__globals__", {}).get("__name__", "").startswith(("verl.", f"{__package__}."))


class _Report(NamedTuple):
    """What a rank tells the others of its batch."""

    obstacle: str | None
    sketches: Sketches
    tokens: int


class _Call:
    """One call of `forward_backward_batch`."""

    def __init__(self, engine: "TreeEngine", data: TensorDict, loss_function: LossFunction, forward_only: bool) -> None:
        self.engine, self.data, self.loss_function, self.forward_only = engine, data, loss_function, forward_only
        self.device = torch.empty(0, device=engine.device_mesh.device_type).device
        self.group = engine.get_data_parallel_group()
        self.traits: Traits = traits_of(loss_function)
        self.keeps_outputs = forward_only or self.setting("return_model_output")
        self.by_pass = self.traits.is_a_sum_over_rows and not forward_only  # each pass has a loss of its own
        self.own: list[Row] = []
        self.counts: dict[str, int] = {}  # over all ranks

    def setting(self, name: str, default: object = False) -> Any:
        return tensordict_utils.get_non_tensor_data(self.data, name, default)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = self.engine._autocast_dtype
        return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[object]:
        return self.engine._gradient_sync_context(is_last_micro_batch=is_last)

    def _loss(self, batch: TensorDict, outputs: Outputs) -> tuple[Tensor, dict[str, Any]]:
        assert self.loss_function is not None
        with self.autocast():
            return self.loss_function(model_output=outputs, data=batch, dp_group=self.group)

    def _batch_of(self, rows: Sequence[Row]) -> TensorDict:
        return batch_of(rows, self.data, self.device, self.counts)

    def backward(self, rows: Sequence[Row], outputs: Outputs) -> None:
        loss, scaler = self._loss(self._batch_of(rows), outputs)[0], self.engine.scaler
        (loss if scaler is None else scaler.scale(loss)).backward()

    def _step(self, source: Source, micro_batch: TensorDict) -> tuple[Tensor, dict[str, Any]]:
        numbers = np.array(micro_batch[_ROW_NUMBER].tolist(), np.int64)
        rows = [self.own[number] for number in numbers]
        outputs = as_jagged(rows, source(numbers))
        if self.loss_function is None:
            loss, metrics = torch.ones(()), dict[str, Any]()
        else:
            loss, metrics = self._loss(self._batch_of(rows) if self.by_pass else micro_batch.to(self.device), outputs)
        kept = {name: x.detach() for name, x in outputs.items() if self.keeps_outputs}
        return loss, {"model_output": kept, "loss": loss.item(), "metrics": metrics}

    def judge(self, source: Source, forward_only: bool) -> dict[str, Any]:
        """The device is idle while verl cuts each column into micro-batches, so it gets only those that are read."""
        reads_columns = self.loss_function is not None and not self.by_pass
        data = self.data.copy() if reads_columns else self.data.select(*_FOR_THE_LOOP, *settings_of(self.data))
        numbered = data.set(_ROW_NUMBER, torch.arange(len(data), device=data.device))
        self.engine.in_place_of_the_model = functools.partial(self._step, source)
        try:
            return FSDPEngineWithLMHead.forward_backward_batch(self.engine, numbered, self.loss_function, forward_only)  # type: ignore[arg-type,return-value]
        finally:
            self.engine.in_place_of_the_model = None

    def _wanted(self) -> Wanted:
        distillation = None
        if self.setting("distillation_use_topk") and not (distillation := loss_config_of(self.loss_function, "fsdp")):
            raise UnfitBatchError(f"it has {UNKNOWN_PROCESSOR}")
        entropy, sum_pi_squared = self.setting("calculate_entropy"), self.setting("calculate_sum_pi_squared")
        return Wanted(entropy, sum_pi_squared, distillation, not self.setting("distillation_only"))

    def _reports(self, model: Model) -> list[_Report]:
        """Of all ranks, which all leave the tree if one must."""
        by_pass, obstacle = self.by_pass, None
        try:
            self.own = rows_of(model, self.data, self.traits.reads_prompts, by_pass)
        except UnfitBatchError as error:
            obstacle = str(error)
        obstacle = obstacle or (self.engine.picture_obstacle if any(row.pictures for row in self.own) else None)
        silent = np.array([by_pass and self.traits.needs_an_advantage and row.is_silent for row in self.own], bool)
        sketches = Sketches.of(
            [row.ids for row in self.own], np.array([row.salt for row in self.own], np.int64), silent
        )
        reports = [_Report(obstacle, sketches, int(self.data["loss_mask"].sum()))] * self.group.size()
        dist.all_gather_object(reports, reports[0], self.group)
        if obstacle := next((report.obstacle for report in reports if report.obstacle), None):
            raise UnfitBatchError(obstacle)
        return reports

    def _budget(self) -> int:
        """The tokens of verl's largest micro-batch."""
        if self.setting("use_dynamic_bsz", True):
            return int(self.setting("max_token_len_per_gpu"))
        size = self.setting("micro_batch_size_per_gpu") * self.setting("force_group_size", 1)
        lengths = [len(row.ids) for row in self.own]
        return max(sum(lengths[start : start + size]) for start in range(0, len(lengths), size))

    def prepare(self) -> Callable[[], dict[str, Any]]:
        """Gives the call's work. Up to then, nothing has a gradient.

        Raises:
            UnfitBatchError: On all ranks, if the tree cannot take the model or one rank's batch.
        """
        model = Model(self.engine.module)
        self.scoring = Scoring(model, self.device, self._wanted())
        with self.autocast():
            probe = probe_model(model, self.scoring.read([]))
        if probe.obstacle is not None:
            raise UnfitBatchError(probe.obstacle)
        reports = self._reports(model)
        regrouping = Regrouping.of(model, [report.sketches for report in reports], self.group, self.device)
        # Of a loss that is not known, the slopes cost a second forward pass, which must draw no other dropout.
        in_verl = max(int(report.sketches.lengths.sum()) for report in reports)
        pays = (1 + FORWARD_SHARE) * regrouping.busiest < in_verl and probe.noise is None
        stays = not (self.forward_only or self.traits.is_a_sum_over_rows or pays)
        regrouping = regrouping._replace(workers=regrouping.owners) if stays else regrouping
        update = Update(self, self.scoring, self.own, regrouping, self._budget())
        with self.autocast():
            layout = layout_of(model, update.batch)
        if Wrapping(model).greatest([layout.name != "tree"], self.device)[0]:
            if update.batch.pictures and layout.name != "tree":  # so that no later batch sends its pictures in vain
                self.engine.picture_obstacle = layout.reason
            raise UnfitBatchError(layout.reason if layout.name != "tree" else "another rank's rows cannot take it")
        if self.forward_only:
            return update.scores
        if not self.traits.is_a_sum_over_rows:
            self.engine.say_once(
                "grpo_torch does not know this loss to be a sum over rows. So an update either scores its rows "
                "twice, or shares prompts only within a micro-batch, which saves less."
            )
            return update.by_micro_batches if stays else update.by_slopes
        tokens = sum(report.tokens for report in reports)
        self.counts = {"batch_num_tokens": tokens, "dp_size": self.group.size(), "sp_size": 1}
        return functools.partial(update.pass_by_pass, self.traits.needs_an_advantage)


class TreeEngine(FSDPEngineWithLMHead):
    """A call has verl's results and metrics. One that the tree cannot take runs verl's code, and says why."""

    in_place_of_the_model: Callable[[TensorDict], tuple[Tensor, dict[str, Any]]] | None = None
    picture_obstacle: str | None = None
    _said: frozenset[str] = frozenset()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said |= {message}
            warnings.warn(message, stacklevel=1)

    def _build_module(self) -> torch.nn.Module:
        remember_forwards(self.model_config.hf_config)
        return super()._build_module()

    def forward_step(self, micro_batch: TensorDict, loss_function: LossFunction, forward_only: bool) -> Any:
        if self.in_place_of_the_model is None:
            return super().forward_step(micro_batch, loss_function, forward_only)
        return self.in_place_of_the_model(micro_batch)

    def _on_the_tree(self, call: _Call) -> dict[str, Any] | None:
        try:
            if self.use_ulysses_sp:
                raise UnfitBatchError("Ulysses splits each row between ranks")
            if self.model_config.enable_activation_offload:
                raise UnfitBatchError("enable_activation_offload expects a backward pass after every forward pass")
            if settings := only_verl_knows(self.engine_config, call.setting("score_centering")):
                raise UnfitBatchError(f"{settings[0]} is on")
            steps = ((name, getattr(owner, name)) for name in _STEPS for owner in (self, FSDPEngineWithLMHead))
            if replaced := [name for name, method in steps if not _is_as_written(method)]:
                raise UnfitBatchError(f"the engine's {replaced[0]} has been replaced")
            work = call.prepare()
        except UnfitBatchError as error:
            self.say_once(f"grpo_torch runs this batch as verl lays it out, and not on the tree, because {error}.")
            return None
        return work()

    def forward_backward_batch(self, data: TensorDict, loss_function: LossFunction, forward_only: bool = False) -> Any:
        call, shares = _Call(self, data, loss_function, forward_only), (1.0, float(not forward_only))
        with original_forwards(), torch.no_grad() if forward_only else contextlib.nullcontext():
            result: Any = self._on_the_tree(call)
        if result is None:
            result = super().forward_backward_batch(data, loss_function, forward_only)  # type: ignore[arg-type]
        else:
            tokens = sum(len(row.ids) for row in call.own)
            shares = call.scoring.tokens / tokens, call.scoring.backward_tokens / tokens
            fills_gradients = not forward_only and always_runs_its_tower(call.scoring.model.modules)
            for parameter in self.module.parameters() if fills_gradients else ():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        if result["metrics"]:  # a trainer whose loss has none expects only numbers here
            result["metrics"] |= {name: [share] for name, share in zip(_SHARES, shares, strict=True)}
        return result
