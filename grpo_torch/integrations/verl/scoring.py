"""Some rows through the model on the tree, with the outputs that verl's engine would give for them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from grpo_torch.integrations.verl.distillation import Teacher, check_teacher_ids, distil
from grpo_torch.integrations.verl.processor import LossConfig
from grpo_torch.integrations.verl.rows import Row, to_host
from grpo_torch.models import Ints, Model, ModelBatch, Scorer, from_host, read_batch, score_model

Outputs: TypeAlias = dict[str, Tensor]
"""Under verl's names, with the rows end to end. As in verl, a token's place holds the next token's score."""
RowOutputs: TypeAlias = dict[str, np.ndarray]
"""One row's, at its scored tokens alone."""

_NO_ROW = Row(np.zeros(2, np.int64), 2, 1.0, {}, {})  # for a pass that only other ranks need


class Wanted(NamedTuple):
    entropy: bool
    sum_pi_squared: bool
    distillation: LossConfig | None
    log_probs: bool


def _same_pictures(rows: Sequence[Row]) -> Ints:
    """For each row, the first that has its pictures."""
    alike, same = dict[int, list[int]](), list[int]()
    for number, row in enumerate(rows):
        earlier, own = alike.setdefault(row.salt, []), row.pictures
        equal = (
            n for n in earlier if all(torch.equal(x, rows[n].pictures.get(name, x[:0])) for name, x in own.items())
        )
        same.append(next(equal, number))
        earlier += [number] * (same[-1] == number)
    return np.array(same, np.int64)


def _scored(rows: Sequence[Row]) -> np.ndarray:
    return np.concatenate([np.arange(len(row.ids)) >= row.prompt for row in rows])


def by_row(rows: Sequence[Row], outputs: Outputs) -> list[RowOutputs]:
    if not rows:
        return []
    kept, bounds = np.roll(_scored(rows), -1), np.cumsum([len(row.ids) - row.prompt for row in rows])[:-1]
    parts = [np.split(to_host(values)[kept], bounds) for values in outputs.values()]
    return [dict(zip(outputs, own, strict=True)) for own in zip(*parts, strict=True)]


def end_to_end(rows: Sequence[Row], each: Sequence[RowOutputs], device: torch.device) -> Outputs:
    """With 0 wherever no token was scored, or a row lacks an output."""
    offsets, outputs = np.cumsum([0, *(len(row.ids) for row in rows)]), RowOutputs()
    for row, own, stop in zip(rows, each, offsets[1:], strict=True):
        for name, values in own.items():
            if name not in outputs:
                outputs[name] = np.zeros(offsets[-1], values.dtype)
            outputs[name][stop - len(row.ids) + row.prompt - 1 : stop - 1] = values
    return {name: from_host(values, device) for name, values in outputs.items()}


@dataclasses.dataclass
class Scoring:
    model: Model
    device: torch.device
    wanted: Wanted
    tokens: int = 0  # that the model has computed
    backward_tokens: int = 0

    def read(self, rows: Sequence[Row], to_run: bool = False) -> ModelBatch:
        """On the host, so that no pass waits for the one before. The pictures go to the device only `to_run`."""
        rows, model = rows or [_NO_ROW], self.model
        ids, mask = (torch.from_numpy(x[None]) for x in (np.concatenate([x.ids for x in rows]), _scored(rows)))
        same = _same_pictures(rows)
        listed = [rows[number].pictures for number in sorted(set(same.tolist()))]
        inputs: dict[str, object] = {"output_router_logits": False} if model.reports_router_loss({}) else {}
        for name in sorted({name for own in listed for name in own}):
            inputs[name] = torch.cat([own[name].to(self.device if to_run else "cpu") for own in listed if name in own])
        if any(listed) and model.places_pictures:  # verl drops the types, once it has made its positions from them
            kinds = enumerate(model.placeholders.values(), 1)
            inputs["mm_token_type_ids"] = sum(kind * (ids == token) for kind, token in kinds)
        batch = read_batch(model, ids, None, mask, inputs, np.cumsum([0, *(len(row.ids) for row in rows)]), same)
        on_device = from_host(ids.numpy(), self.device)
        return batch._replace(input_ids=on_device, device=self.device, types_agree=not model.places_pictures)

    def _teacher(self, rows: Sequence[Row], config: LossConfig) -> Teacher:
        names = "teacher_ids", "teacher_logprobs"
        ids, logps = (np.roll(np.concatenate([row.fields[name] for row in rows]), 1, 0)[None] for name in names)
        floor = config.log_prob_min_clamp
        return Teacher(from_host(ids, self.device).long(), from_host(logps, self.device), floor, floors_masses=False)

    def _outputs(self, scorer: Scorer, temperature: Tensor | float, teacher: Teacher | None) -> Outputs:
        keywords: dict[str, object] = {"temperature": temperature}
        if teacher is not None:
            check_teacher_ids(teacher.ids, scorer.columns)
            keywords["further_ids"] = teacher.ids
        logps, *entropy = scorer.logps_and_entropy(keywords) if self.wanted.entropy else [scorer.logps(keywords)]
        outputs = dict(
            zip(("log_probs", "entropy"), (logps if teacher is None else logps[..., 0], *entropy), strict=False)
        )
        if teacher is not None:
            outputs |= distil(scorer.columns, scorer.likeliest(teacher.ids.shape[-1]), teacher, logps[..., 1:])
        if self.wanted.sum_pi_squared:  # at half the temperature, any id has the probability p² / Σp²
            sharper = scorer.logps({"temperature": temperature / 2})
            outputs["sum_pi_squared"] = (2 * outputs["log_probs"] - sharper).exp()
        return {name: x for name, x in outputs.items() if name != "log_probs" or self.wanted.log_probs}

    def __call__(self, rows: Sequence[Row]) -> Outputs:
        """One pass. Without rows, its one output is zeros, which still has a backward pass."""
        temperatures, config = np.array([row.temperature for row in rows or [_NO_ROW]]), self.wanted.distillation
        temperature: Tensor | float = float(temperatures[0])
        if (temperatures != temperature).any():
            temperature = from_host(
                temperatures.astype(np.float32).repeat([len(x.ids) for x in rows])[None], self.device
            )
        teacher = self._teacher(rows, config) if rows and config is not None else None

        def score(scorer: Scorer) -> Outputs:
            return self._outputs(scorer, temperature, teacher) if rows else {"log_probs": scorer.logps({})}

        scored = score_model(self.model, self.read(rows, to_run=True), score, scheduled=True)
        self.tokens, self.backward_tokens = self.tokens + scored.tokens, self.backward_tokens + scored.backward_tokens
        return {name: x[0].roll(-1) for name, x in scored.scores.items()}
