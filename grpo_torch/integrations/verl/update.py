"""One of verl's batches on the tree, with its rows on the ranks that have their groups.

verl's micro-batches still count: each has its own metrics, and some losses judge its rows together. So the passes fill
a table of each row's outputs, and verl's own loop then runs on that table in place of the model.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from grpo_torch.integrations.verl.rows import Row
from grpo_torch.integrations.verl.scoring import Outputs, RowOutputs, Scoring, by_row, end_to_end
from grpo_torch.models import Budget, Flags, Ints, Regrouping, from_host, schedule_rows

Source: TypeAlias = Callable[[Ints], Outputs]
"""Gives the outputs of a micro-batch with these rows."""


class Engine(Protocol):
    def autocast(self) -> contextlib.AbstractContextManager[object]: ...

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[object]: ...

    def backward(self, rows: Sequence[Row], outputs: Outputs) -> None:
        """Of the loss."""

    def judge(self, source: Source, forward_only: bool) -> dict[str, Any]:
        """verl's own loop over its micro-batches."""


def as_jagged(rows: Sequence[Row], outputs: Outputs) -> Outputs:
    offsets = from_host(np.cumsum([0, *(len(row.ids) for row in rows)]), next(iter(outputs.values())).device)
    return {name: torch.nested.nested_tensor_from_jagged(values, offsets) for name, values in outputs.items()}


def _nothing_of(outputs: Outputs) -> Tensor:
    """A loss of 0, whose backward pass the other ranks wait for."""
    return 0 * next(x for x in outputs.values() if x.requires_grad).nan_to_num().sum()


class Update:
    """`own` are this rank's rows in verl, and `rows` those that it computes."""

    def __init__(self, engine: Engine, scoring: Scoring, own: list[Row], regrouping: Regrouping, budget: int) -> None:
        self.engine, self.scoring, self.own, self.regrouping = engine, scoring, own, regrouping
        self.rows, self.budget = regrouping.to_workers(own), Budget(budget, budget)
        self.batch, self._kept = scoring.read(self.rows), list[tuple[Ints, Outputs]]()

    def _schedule(self, silent: Flags | None) -> tuple[list[Ints], list[Ints]]:
        """The silent and the live passes."""
        flags = silent if silent is None or self.rows else np.zeros(1, bool)
        with self.engine.autocast():
            return schedule_rows(self.scoring.model, self.batch, self.budget, flags)

    def _score(self, numbers: Ints) -> tuple[list[Row], Outputs]:
        rows = [self.rows[number] for number in numbers]
        with self.engine.autocast():
            outputs = self.scoring(rows)
        return rows, outputs

    def _keep(self, numbers: Ints, outputs: Outputs) -> None:
        """On the device until all passes are queued, so that the host can run ahead of a backward pass."""
        self._kept.append((numbers, {name: x.detach() for name, x in outputs.items()}))

    @torch.no_grad()
    def _only_score(self, passes: list[Ints]) -> None:
        for numbers in passes:
            self._keep(numbers, self._score(numbers)[1])

    def _from_the_table(self) -> Source:
        computed = dict[int, RowOutputs]()
        for numbers, outputs in self._kept:
            computed |= zip(numbers.tolist(), by_row([self.rows[n] for n in numbers], outputs), strict=True)
        table = self.regrouping.to_owners([computed.get(number, {}) for number in range(len(self.rows))])
        return lambda numbers: end_to_end(
            [self.own[n] for n in numbers], [table[n] for n in numbers], self.scoring.device
        )

    def scores(self) -> dict[str, Any]:
        self._only_score(self._schedule(None)[1])
        return self.engine.judge(self._from_the_table(), True)

    def pass_by_pass(self, skips_silent_rows: bool) -> dict[str, Any]:
        silent, live = self._schedule(np.array([x.is_silent for x in self.rows], bool) if skips_silent_rows else None)
        self._only_score(silent)
        for count, numbers in enumerate(live, 1):
            with self.engine.accumulating(count == len(live)):
                rows, outputs = self._score(numbers)
                if any(row.fields["response_mask"].any() for row in rows):
                    self.engine.backward(rows, as_jagged(rows, outputs))
                else:
                    _nothing_of(outputs).backward()
            self._keep(numbers, outputs)
        return self.engine.judge(self._from_the_table(), True)

    def by_slopes(self) -> dict[str, Any]:
        """For any loss. It shows which rows are silent, and the others run again with a gradient."""
        self._only_score(self._schedule(None)[1])
        scores, leaves = self._from_the_table(), list[tuple[Ints, Outputs]]()

        def source(numbers: Ints) -> Outputs:
            leaves.append(
                (numbers, {name: x.requires_grad_(x.is_floating_point()) for name, x in scores(numbers).items()})
            )
            return leaves[-1][1]

        result, of_own = self.engine.judge(source, False), dict[int, RowOutputs]()
        for numbers, outputs in leaves:
            found = {name: x.grad for name, x in outputs.items() if x.grad is not None}
            of_own |= zip(numbers.tolist(), by_row([self.own[number] for number in numbers], found), strict=False)
        slopes = self.regrouping.to_workers([of_own.get(number, {}) for number in range(len(self.own))])
        silent = np.array([not any(x.any() for x in own.values()) for own in slopes], bool)
        live = self._schedule(silent)[1]
        for count, numbers in enumerate(live, 1):
            with self.engine.accumulating(count == len(live)):
                rows, outputs = self._score(numbers)
                given = end_to_end(rows, [slopes[number] for number in numbers], self.scoring.device)
                sum(((outputs[name] * x).sum() for name, x in given.items()), _nothing_of(outputs)).backward()
        return result

    def by_micro_batches(self) -> dict[str, Any]:
        """For any loss, with no second forward pass. The rows must not have moved."""
        return self.engine.judge(lambda numbers: self._score(numbers)[1], False)
