"""One optimizer step's gradient and metrics, from passes that ignore where TRL cut its micro-batches.

Those cuts still count: each micro-batch has its own metrics, and may have its own normaliser, entropy threshold or
router's loss. So the passes only fill a table of scores, and each micro-batch is then judged on its rows of that table.
"""

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.accumulation import Accumulation, before_the_last
from grpo_torch.integrations.trl.joining import Inputs, rows_of, whole_rows
from grpo_torch.integrations.trl.micro_batch import MicroBatchLoss
from grpo_torch.integrations.trl.objective import RowsLoss, logged, loss_mask, loss_of_rows, loss_of_scores, silent_rows
from grpo_torch.integrations.trl.proxy import EntropyUse, experts_per_token, model_settings, token_scores
from grpo_torch.integrations.trl.regrouping import Regrouped, regroup
from grpo_torch.integrations.trl.router import balance_loss
from grpo_torch.models import Ints, Model, ModelBatch, RandomState, from_host, read_batch, schedule_rows

Scores = dict[str, Tensor]
"""`log_probs`, `entropy` and perhaps `router_load`, by row."""

_DIVISOR = "grpo_divisor"  # a further column of the batch


class Update:
    """`batch` and `rows` are the micro-batches together, as TRL and as the model see them."""

    def __init__(
        self, loss: MicroBatchLoss, model: Model, micro_batches: Sequence[Inputs], batch: Inputs, rows: ModelBatch
    ) -> None:
        self.loss, self.trainer, self.model, self.micro_batches = loss, loss.trainer, model, micro_batches
        trainer, self.batch, self.rows, self.table = loss.trainer, batch, rows, Scores()
        self.bounds = np.cumsum([0, *(len(inputs["completion_ids"]) for inputs in micro_batches)])
        self.own_objective, self.trains_entropy = loss.uses_our_objective(), settings.has_entropy_bonus(trainer)
        for inputs in micro_batches:
            loss.count(inputs)
        self.is_separable = self.own_objective and not settings.has_router_loss(trainer)
        self.regrouped: Regrouped | None = None
        if self.is_separable:
            self._weigh_and_regroup()
        budget = loss.scoring.budget([(*x["prompt_ids"].shape, x["completion_ids"].shape[1]) for x in micro_batches])
        with trainer.accelerator.autocast():
            self.schedule = schedule_rows(model, self.rows, budget, silent_rows(trainer, self.batch))
        self.accumulation = Accumulation(trainer, len(self.schedule.live))
        self.run_pass = functools.partial(loss.scoring.run, model)

    def _weigh_and_regroup(self) -> None:
        """With its micro-batch's normaliser, a row has all that its gradient depends on."""
        trainer, model, device = self.trainer, self.model, self.rows.device
        divisors = [float(settings.normalization(trainer, x, loss_mask(x))["denominator"]) for x in self.micro_batches]
        self.batch = {**self.batch, _DIVISOR: from_host(np.repeat(np.float32(divisors), np.diff(self.bounds)), device)}
        self.regrouped = regroup(trainer, model, self.batch, self.rows, silent_rows(trainer, self.batch))
        if self.regrouped is not None:
            self.batch = batch = self.regrouped.batch
            self.rows = read_batch(model, *whole_rows(batch), batch["completion_mask"], model_settings(model, {}))

    def _score(self, rows: Ints) -> Scores:
        inputs = rows_of(self.batch, rows)
        use: EntropyUse = "trained" if self.trains_entropy else "logged"
        mask = loss_mask(inputs) if self.own_objective else None
        outputs = self.run_pass(inputs, functools.partial(token_scores, entropy=use), mask, scheduled=(self.rows, rows))
        names = ("log_probs", "entropy", "router_load")
        return {name: x[: len(rows)] for name in names if (x := getattr(outputs, name)) is not None}

    def _index(self, rows: Ints) -> Tensor:
        return from_host(rows, self.batch["completion_ids"].device)

    def _keep(self, rows: Ints, scores: Scores) -> None:
        for name, values in scores.items():
            if name not in self.table:
                self.table[name] = values.new_zeros(len(self.batch["completion_ids"]), *values.shape[1:])
            self.table[name][self._index(rows)] = values.detach()[: len(rows)]

    def _judge(self) -> Tensor:
        """The sum of the micro-batches' losses on the table, with their metrics logged."""
        trainer, losses = self.trainer, list[Tensor]()
        for inputs, start, stop in zip(self.micro_batches, self.bounds, self.bounds[1:], strict=False):
            width, load = inputs["completion_ids"].shape[1], self.table.get("router_load")
            logps, entropy = (self.table[name][start:stop, :width] for name in ("log_probs", "entropy"))
            aux_loss = None if load is None else balance_loss(load[start:stop], experts_per_token(self.model))
            with before_the_last(trainer, len(losses) == len(self.micro_batches) - 1):
                if self.own_objective:
                    found = RowsLoss(loss_of_scores(trainer, inputs, logps, entropy), aux_loss)
                    losses.append(logged(trainer, inputs, found))
                else:
                    losses.append(self.loss.by_trl(self.model, inputs, (logps, entropy, aux_loss)))
        return torch.stack(losses).sum()

    def _row_by_row(self) -> Tensor:
        """Each row's gradient depends on no other row's scores, so each pass computes its own loss."""
        trainer, divisors = self.trainer, self.batch[_DIVISOR].tolist()
        scales = divisors[0] / np.array(divisors, np.float32)
        for rows in self.schedule.live:
            inputs = rows_of(self.batch, rows)
            run = functools.partial(self.run_pass, inputs, mask=loss_mask(inputs), scheduled=(self.rows, rows))
            own = (
                from_host(scales[rows], inputs["completion_ids"].device)
                if len(set(divisors)) > 1 and len(rows)
                else None
            )
            with self.accumulation.next_pass():
                result = loss_of_rows(trainer, inputs, run, divisors[0], own).result
                # The metrics take the entropy only as each row's sum, so its first active token may hold it all.
                mask = loss_mask(inputs)
                entropy = (mask & (mask.cumsum(1) == 1)) * cast(Tensor, result.per_sequence_entropy)[:, None]
                self._keep(rows, {"log_probs": result.logps, "entropy": entropy})
                self.accumulation.add(result.loss)
        if self.regrouped is not None:
            width = max(inputs["completion_ids"].shape[1] for inputs in self.micro_batches)
            self.table = self.regrouped.at_home(self.table, width)
        with torch.no_grad():
            return self._judge()

    def _by_slopes(self) -> Tensor:
        """All rows are scored first, and the objective gives the loss's slope in each score.

        One pass keeps its graph meanwhile. The others run again, with the same dropout.
        """
        (*repeated, kept), device, states = self.schedule.live, self.batch["completion_ids"].device, []
        for rows in repeated:
            states.append(RandomState(device))
            with torch.no_grad():
                self._keep(rows, self._score(rows))

        def add(rows: Ints, scores: Scores) -> None:
            terms = [(scores[name] * slope[self._index(rows)]).sum() for name, slope in slopes.items()]
            self.accumulation.add(torch.stack(terms).sum())

        with self.accumulation.next_pass():
            self._keep(kept, scores := self._score(kept))
            names = [name for name in self.table if name != "entropy" or self.trains_entropy]
            leaves = [self.table[name].requires_grad_() for name in names]
            value = self._judge()
            slopes = dict(zip(names, torch.autograd.grad(value, leaves, materialize_grads=True), strict=True))
            add(kept, scores)
        after = RandomState(device)
        for rows, state in zip(repeated, states, strict=True):
            state.restore()
            with self.accumulation.next_pass():
                add(rows, self._score(rows))
        after.restore()
        return value

    def run(self) -> Tensor:
        """The step's loss. Its backward pass completes the gradient."""
        for rows in self.schedule.silent:
            with torch.no_grad():
                self._keep(rows, self._score(rows))
        return self.accumulation.finish(self._row_by_row() if self.is_separable else self._by_slopes())
