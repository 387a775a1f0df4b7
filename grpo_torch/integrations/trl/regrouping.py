"""A step's rows on the ranks that have the rest of their groups, where TRL has cut a group between ranks."""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from grpo_torch.integrations.trl.joining import Inputs, join, rows_of, whole_rows
from grpo_torch.integrations.trl.stock import Trainer
from grpo_torch.models import Flags, Model, ModelBatch, Regrouping, Sketches, Wrapping, probe_model


def _apart(batch: Inputs) -> list[Inputs]:
    """Each row's own copy on the host, as a view would be sent with all that it is a part of."""
    host = {name: x.cpu() for name, x in batch.items() if x.ndim}
    return [{name: x[row, None].clone() for name, x in host.items()} for row in range(len(next(iter(host.values()))))]


class Regrouped(NamedTuple):
    regrouping: Regrouping
    batch: Inputs  # the rows that this rank computes, or one that is all padding
    rows: int  # how many of those are real

    def at_home(self, table: dict[str, Tensor], width: int) -> dict[str, Tensor]:
        """From values for each token of the rows that were computed here, to those of this rank's own rows."""
        rows = self.regrouping.to_owners(_apart(table)[: self.rows])
        fitted = {name: [pad(row[name], (0, width - row[name].shape[1])) for row in rows] for name in rows[0]}
        return {name: torch.cat(parts).to(self.regrouping.device) for name, parts in fitted.items()}


def regroup(trainer: Trainer, model: Model, batch: Inputs, rows: ModelBatch, silent: Flags | None) -> Regrouped | None:
    """None if the rows stay. All ranks must call this together."""
    args, peers, device = trainer.args, Wrapping(model).peers, rows.device
    on_each_rank = args.per_device_train_batch_size * (args.steps_per_generation or 1)
    if len(peers) != 1 or on_each_rank % trainer.num_generations == 0:
        return None
    with trainer.accelerator.autocast():
        can_move = probe_model(model, rows).obstacle is None and not rows.pictures
    ids, present = (x.cpu().numpy() for x in whole_rows(batch))
    count, fields = len(ids), [(name, x.ndim) for name, x in batch.items()] if can_move else None
    texts = [row[kept != 0] for row, kept in zip(ids, present, strict=True)]
    sketches = Sketches.of(texts, np.zeros(count, np.int64), np.zeros(count, bool) if silent is None else silent)
    reports = [(fields, sketches)] * peers[0].size()
    dist.all_gather_object(reports, reports[0], peers[0])
    if any(theirs is None or theirs != fields for theirs, _ in reports):
        return None
    regrouping = Regrouping.of(model, [theirs for _, theirs in reports], peers[0], device)
    if (regrouping.workers == regrouping.owners).all():
        return None
    if not (arrived := regrouping.to_workers(_apart(batch))):
        return Regrouped(regrouping, rows_of(batch, np.arange(0)), 0)
    return Regrouped(regrouping, batch | {name: x.to(device) for name, x in join(arrived).items()}, len(arrived))
