"""One call's rows on the ranks that have the rest of their groups.

Only ids go there, and only the states that predict scored tokens come back. So each rank still computes the loss of its
own rows, with its own keywords, and the sums keep their order.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from grpo_jax.semantics.tree.builder import Flags, Ints, offsets_of
from grpo_jax.semantics.tree.ranks import Sketches
from grpo_jax.semantics.tree.rows import TextRows
from grpo_torch.models.batch import ModelBatch, read_batch
from grpo_torch.models.packing import Packing
from grpo_torch.models.passes import Passes
from grpo_torch.models.regrouping import Regrouping
from grpo_torch.models.scorers import HeadScorer

_LEAST_GAIN = 0.95  # as the states and their gradients must cross between the ranks


class Prompts(NamedTuple):
    """What a rank tells the others at every call, which is far less than its rows' sketches."""

    checksums: frozenset[int]
    cuts_a_group: bool

    @classmethod
    def of(cls, batch: ModelBatch, samples_per_prompt: object) -> "Prompts":
        """Beside a picture, equal ids do not show an equal prompt."""
        rows, size = batch.rows, samples_per_prompt if isinstance(samples_per_prompt, int) else 0
        scored = np.flatnonzero(rows.scored_counts * (not batch.others))
        prompts = rows.cut(scored, rows.scored[rows.scored_offsets[scored]] - rows.offsets[scored])
        return cls(frozenset(zlib.crc32(ids.data) for ids in prompts), size > 0 and len(rows.lengths) % size > 0)


def groups_span(of_ranks: Sequence[Prompts]) -> bool:
    checksums = [x for own in of_ranks for x in own.checksums]
    return len(set(checksums)) < len(checksums) or any(own.cuts_a_group for own in of_ranks)


class _Row(NamedTuple):
    ids: Ints
    scored: Flags
    silent: bool


def _apart(rows: TextRows, silent: Flags) -> list[_Row]:
    scored = np.zeros(len(rows.ids), bool)
    scored[rows.scored] = True
    return list(map(_Row, np.split(rows.ids, rows.offsets[1:-1]), np.split(scored, rows.offsets[1:-1]), silent))


def _joined(plan: Passes, rows: Sequence[_Row]) -> ModelBatch:
    """With the settings of the rank's own batch. Text has the default positions, and token types of 0."""
    own, offsets = plan.batch, offsets_of([len(row.ids) for row in rows]).tolist()
    ids = torch.from_numpy(np.concatenate([row.ids for row in rows]))[None]
    mask = torch.from_numpy(np.concatenate([row.scored for row in rows]))[None]
    batch = read_batch(plan.model, ids, None, mask, own.settings | dict.fromkeys(own.token_types, 0 * ids), offsets)
    types = {name: x.to(own.device) for name, x in batch.per_token.items()}
    return batch._replace(input_ids=ids.to(own.input_ids.device), device=own.device, per_token=types)


class Moved(NamedTuple):
    regrouping: Regrouping
    own: ModelBatch
    batch: ModelBatch  # that this rank computes
    silent: Flags | None

    def at_home(self, scorer: HeadScorer) -> HeadScorer:
        """From the scorer of the rows that were computed here, to that of this rank's own."""
        counts = self.batch.rows.scored_counts, self.own.rows.scored_counts
        hidden = self.regrouping.states_to_owners(scorer.operands.hidden, *counts)
        return scorer._replace(operands=scorer.operands._replace(hidden=hidden), packing=Packing(self.own))


class Mover(NamedTuple):
    group: "dist.ProcessGroup"
    device: torch.device  # on which the group exchanges tensors

    def move(self, plan: Passes, silent: Flags | None, can_move: bool) -> Moved | None:
        """None if the rows stay. All ranks must call this together, and get the same answer."""
        batch, count = plan.batch, len(plan.lengths)
        flags = np.zeros(count, bool) if silent is None else silent
        sketches = Sketches.of(batch.rows.cut(np.arange(count), plan.lengths), np.zeros(count, np.int64), flags)
        inputs = (batch.settings, batch.token_types) if can_move else None
        reports = [(inputs, sketches)] * self.group.size()
        dist.all_gather_object(reports, reports[0], self.group)
        of_ranks = [theirs for _, theirs in reports]
        if any(theirs is None or theirs != inputs for theirs, _ in reports):
            return None
        if max(theirs.lengths.sum() for theirs in of_ranks) <= plan.cost.least_tokens:  # so the host bounds the call
            return None
        regrouping = Regrouping.of(plan.model, of_ranks, self.group, self.device, _LEAST_GAIN)
        if (regrouping.workers == regrouping.owners).all():
            return None
        unscored = _Row(np.array([plan.model.plain_id]), np.array([False]), False)
        arrived = regrouping.to_workers(_apart(batch.rows, flags)) or [unscored]
        theirs = None if silent is None else np.array([row.silent for row in arrived])
        return Moved(regrouping, batch, _joined(plan, arrived), theirs)
