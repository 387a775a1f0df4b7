"""The micro-batches that wait for the end of their optimizer step, and what becomes of them if that never comes."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from grpo_torch.integrations.trl.accumulation import Accumulation, backward, before_the_last, without_reduction
from grpo_torch.integrations.trl.joining import Inputs, can_join, images_of, join, whole_rows
from grpo_torch.integrations.trl.micro_batch import MicroBatchLoss
from grpo_torch.integrations.trl.settings import router_settings
from grpo_torch.integrations.trl.update import Update
from grpo_torch.models import Model, Wrapping


class Waiting:
    def __init__(self, loss: MicroBatchLoss) -> None:
        self.loss, self.trainer = loss, loss.trainer
        self.micro_batches: list[Inputs] = []
        self.is_open = True  # until the step has a gradient, which an attempt that fails could not be told from
        self._caught_up = 0.0  # the loss of the micro-batches whose turn had passed

    def add(self, model: Model, inputs: Inputs) -> Tensor:
        """The micro-batch's loss is 0, unless it is the last. Then it is the whole step's."""
        if not self.trainer.accelerator.sync_gradients:
            self.micro_batches.append(inputs)
            return torch.zeros((), device=self.trainer.args.device)
        micro_batches, earlier, self.micro_batches = [*self.micro_batches, inputs], self.micro_batches, []
        try:
            with self._all_or_nothing():
                return self._whole_step(model, micro_batches)
        except Exception:
            self.micro_batches = earlier
            raise

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        metrics = self.trainer._metrics["train"]
        lengths = {name: len(values) for name, values in metrics.items()}
        try:
            yield
        except Exception:
            self.trainer.model.zero_grad()
            for name, values in metrics.items():
                del values[lengths.get(name, 0) :]
            raise

    def _whole_step(self, model: Model, micro_batches: list[Inputs]) -> Tensor:
        last, rows = micro_batches[-1], None
        if not self.loss.must_ask_for_scores(model, last) and can_join(micro_batches):
            batch, routers = join(micro_batches), router_settings(self.trainer)
            length = batch["completion_ids"].shape[1]
            rows = self.loss.scoring.read(model, *whole_rows(batch), length, images_of(micro_batches), routers)
        if not Wrapping(model).greatest([rows is None], last["completion_ids"].device)[0] and rows is not None:
            return Update(self.loss, model, micro_batches, batch, rows).run()
        accumulation, values = Accumulation(self.trainer, len(micro_batches)), []
        for inputs in micro_batches:
            with accumulation.next_pass(), before_the_last(self.trainer, not accumulation.left):
                accumulation.add(loss := self.loss(model, inputs))
            values.append(loss.detach())
        return accumulation.finish(torch.stack(values).sum())

    def catch_up(self) -> None:
        """Gives the waiting micro-batches the gradient that they would have by now in TRL. One that fails stays."""
        trainer, self.is_open = self.trainer, False
        while self.micro_batches:
            is_last = len(self.micro_batches) == 1
            with contextlib.nullcontext() if is_last else without_reduction(trainer), before_the_last(trainer, False):
                with trainer.compute_loss_context_manager():
                    loss = self.loss(Model(trainer.model_wrapped), self.micro_batches[0])
                backward(trainer, loss)
            self._caught_up += loss.item()
            del self.micro_batches[0]

    def end_step(self) -> float:
        """Just before the optimizer steps. Returns the loss that the trainer has not yet been told of."""
        while self.micro_batches:  # the last micro-batch raised or was skipped, and the caller has chosen to go on
            try:
                self.catch_up()
            except Exception as error:
                del self.micro_batches[0]
                warnings.warn(f"A micro-batch has no gradient, because it raised {error!r}.", stacklevel=1)
        untold, self._caught_up, self.is_open = self._caught_up, 0.0, True
        return untold
