"""One optimizer step's gradient and metrics, from passes that ignore where TRL cut its micro-batches.

Those cuts still count: each micro-batch has its own metrics, and may have its own normaliser, entropy threshold or
router's loss. So the passes only fill a table of scores, and each micro-batch is then judged on its rows of that table.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from accelerate.utils import DistributedType
from torch import Tensor

from grpo_jax.semantics.records import present
from grpo_jax.semantics.tree.builder import Ints, offsets_of
from grpo_torch.arrays import from_host
from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.dealing import Dealer, Room
from grpo_torch.integrations.trl.joining import join, rows_of, whole_rows
from grpo_torch.integrations.trl.objective import (
    Inputs,
    RowsLoss,
    logged,
    loss_mask,
    loss_of_rows,
    loss_of_scores,
    silent_rows,
)
from grpo_torch.integrations.trl.router import balance_loss
from grpo_torch.integrations.trl.scoring import experts_per_token, token_scores
from grpo_torch.models.batch import read_batch
from grpo_torch.models.forward import random_state
from grpo_torch.models.model import Model

if TYPE_CHECKING:
    from grpo_torch.integrations.trl.trainer import GRPOTrainer

Scores = dict[str, Tensor]
"""`log_probs`, `entropy` and perhaps `router_load`, by row."""


@contextlib.contextmanager
def _before_the_last(trainer: "GRPOTrainer", is_last: bool) -> Iterator[None]:
    """As in a micro-batch that does not end its step. At the end, DeepSpeed steps and TRL adapts its entropy bonus."""
    syncs = trainer.accelerator.sync_gradients
    trainer.accelerator.sync_gradients = syncs and is_last
    try:
        yield
    finally:
        trainer.accelerator.sync_gradients = syncs


class Accumulation:
    """The backward passes of a step. The last one is left to the trainer, whose wrappers then exchange gradients."""

    def __init__(self, trainer: "GRPOTrainer", model: Model, passes: int) -> None:
        self.trainer, self.model, self.left = trainer, model, passes
        self.last: Tensor | None = None

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Around a forward pass and its `add`."""
        self.left -= 1
        accelerator = self.trainer.accelerator
        always_syncs = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        defers = self.left and not always_syncs and accelerator.distributed_type != DistributedType.DEEPSPEED
        with accelerator.no_sync(self.model.outer) if defers else contextlib.nullcontext():
            yield

    def add(self, loss: Tensor) -> None:
        if not self.left:
            self.last = loss
            return
        accelerator = self.trainer.accelerator
        unscaled = {"scale_wrt_gas": False} if accelerator.distributed_type == DistributedType.DEEPSPEED else {}
        with _before_the_last(self.trainer, False):
            accelerator.backward(loss, **unscaled)

    def finish(self, value: Tensor) -> Tensor:
        """The whole step's loss, with the gradient that is still missing."""
        last = present(self.last)
        return value.detach() + (last - last.detach())


def in_turn(trainer: "GRPOTrainer", model: Model, micro_batches: Sequence[Inputs]) -> Tensor:
    """A pass for each of TRL's own micro-batches."""
    accumulation, values = Accumulation(trainer, model, len(micro_batches)), []
    for inputs in micro_batches:
        with accumulation.one_pass(), _before_the_last(trainer, not accumulation.left):
            loss = trainer._loss_of_micro_batch(model, inputs)
            accumulation.add(loss)
        values.append(loss.detach())
    return accumulation.finish(torch.stack(values).sum())


class Update:
    def __init__(self, trainer: "GRPOTrainer", model: Model, micro_batches: Sequence[Inputs]) -> None:
        self.trainer, self.model, self.micro_batches = trainer, model, micro_batches
        self.batch, self.table = join(micro_batches), Scores()
        self.bounds = offsets_of([len(inputs["completion_ids"]) for inputs in micro_batches])
        self.own_objective = not settings.needs_trl_objective(trainer)
        self.trains_entropy = settings.has_entropy_bonus(trainer)
        sizes = [(*x["completion_ids"].shape, x["prompt_ids"].shape[1]) for x in micro_batches]
        room = Room(*np.max([(rows, rows * (prompt + width), rows * width) for rows, width, prompt in sizes], 0))
        routers = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
        read = read_batch(*whole_rows(self.batch), self.batch["completion_mask"], routers)
        with trainer.accelerator.autocast():
            self.deal = Dealer(model, read, room).deal(silent_rows(trainer, self.batch))
        self.accumulation = Accumulation(trainer, model, len(self.deal.live))

    def _score(self, rows: Ints) -> Scores:
        inputs, use = rows_of(self.batch, rows), "trained" if self.trains_entropy else "logged"
        mask = loss_mask(inputs) if self.own_objective else None
        outputs = self.trainer._run(self.model, inputs, functools.partial(token_scores, entropy=use), mask)  # type: ignore[arg-type]
        names = ("log_probs", "entropy", "router_load")
        return {name: x[: len(rows)] for name in names if (x := getattr(outputs, name)) is not None}

    def _index(self, rows: Ints) -> Tensor:
        return from_host(rows, self.batch["completion_ids"].device)

    def _keep(self, rows: Ints, scores: Scores) -> None:
        for name, values in scores.items():
            if name not in self.table:
                self.table[name] = values.new_zeros(self.bounds[-1], *values.shape[1:])
            self.table[name][self._index(rows)] = values.detach()[: len(rows)]

    def _judge(self) -> Tensor:
        """The sum of the micro-batches' losses on the table, with their metrics logged."""
        trainer, losses = self.trainer, list[Tensor]()
        for inputs, start, stop in zip(self.micro_batches, self.bounds, self.bounds[1:], strict=False):
            width, load = inputs["completion_ids"].shape[1], self.table.get("router_load")
            logps, entropy = (self.table[name][start:stop, :width] for name in ("log_probs", "entropy"))
            aux_loss = None if load is None else balance_loss(load[start:stop], experts_per_token(self.model))
            with _before_the_last(trainer, len(losses) == len(self.micro_batches) - 1):
                if self.own_objective:
                    found = RowsLoss(loss_of_scores(trainer, inputs, logps, entropy), aux_loss)
                    losses.append(logged(trainer, inputs, found))
                else:
                    losses.append(trainer._trl_loss_of_scores(self.model, inputs, (logps, entropy, aux_loss)))
        return torch.stack(losses).sum()

    def _row_by_row(self) -> Tensor:
        """Each row's gradient depends on no other row's scores, so each pass computes its own loss."""
        trainer = self.trainer
        divisors = [float(settings.normalization(trainer, x, loss_mask(x))["denominator"]) for x in self.micro_batches]
        scales = np.repeat(divisors[0] / np.array(divisors, np.float32), np.diff(self.bounds))
        for rows in self.deal.live:
            inputs = rows_of(self.batch, rows)
            run = functools.partial(trainer._run, self.model, inputs, mask=loss_mask(inputs))
            own = (
                from_host(scales[rows], inputs["completion_ids"].device)
                if len(set(divisors)) > 1 and len(rows)
                else None
            )
            with self.accumulation.one_pass():
                result = loss_of_rows(trainer, inputs, run, divisors[0], own).result
                # The metrics take the entropy only as each row's sum, so its first active token may hold it all.
                mask = loss_mask(inputs)
                entropy = (mask & (mask.cumsum(1) == 1)) * present(result.per_sequence_entropy)[:, None]
                self._keep(rows, {"log_probs": result.logps, "entropy": entropy})
                self.accumulation.add(result.loss)
        with torch.no_grad():
            return self._judge()

    def _by_slopes(self) -> Tensor:
        """All rows are scored first, and the objective gives the loss's slope in each score.

        One pass keeps its graph meanwhile. The others run again, with the same dropout.
        """
        (*repeated, held), like, states = self.deal.live, self.batch["completion_ids"], []
        for rows in repeated:
            states.append(random_state(like))
            with torch.no_grad():
                self._keep(rows, self._score(rows))

        def add(rows: Ints, scores: Scores) -> None:
            terms = [(scores[name] * slope[self._index(rows)]).sum() for name, slope in slopes.items()]
            self.accumulation.add(torch.stack(terms).sum())

        with self.accumulation.one_pass():
            self._keep(held, scores := self._score(held))
            names = [name for name in self.table if name != "entropy" or self.trains_entropy]
            leaves = [self.table[name].requires_grad_() for name in names]
            value = self._judge()
            slopes = dict(zip(names, torch.autograd.grad(value, leaves, materialize_grads=True), strict=True))
            add(held, scores)
        restore = random_state(like)
        for rows, replay in zip(repeated, states, strict=True):
            replay()
            with self.accumulation.one_pass():
                add(rows, self._score(rows))
        restore()
        return value

    def run(self) -> Tensor:
        """The step's loss. Its backward pass completes the gradient."""
        for rows in self.deal.silent:
            with torch.no_grad():
                self._keep(rows, self._score(rows))
        separable = self.own_objective and not self.trainer.aux_loss_enabled
        return self.accumulation.finish(self._row_by_row() if separable else self._by_slopes())
