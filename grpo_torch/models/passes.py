"""A batch's passes through one model: the layout, what the scheduler may do with the rows, and each pass's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_jax.semantics.tree.packers import MixedPacker, PaddedPacker, TreePacker, round_up
from grpo_jax.semantics.tree.scheduler import Budget, Cost, Packer, Schedule, schedule
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import (
    Pass,
    idle_pass,
    only_before,
    padded_pass,
    pass_in_place,
    tree_pass,
    with_kernels,
    with_mixers,
    with_positions,
)
from grpo_torch.models.mixers.routes import CHUNK, Way
from grpo_torch.models.model import Model
from grpo_torch.models.pictures.examples import Examples, with_spare_row
from grpo_torch.models.pictures.placing import inputs_of_rows, with_pictures, with_plain_strays
from grpo_torch.models.probe.cache import ProbeResult
from grpo_torch.models.probe.padding import Effect
from grpo_torch.models.wrappers import Wrapping

LayoutName: TypeAlias = Literal["tree", "padded"]

# An H100 takes as long for a layer of this many tokens × width² as Python takes to queue it.
_WORK_OF_QUEUEING = 1.6e10
_WORK_OF_QUEUEING_A_HYBRID = 3.2e10  # Qwen 3.5's. Assumed for all padded rows, as a pass too many costs the most
_LEAST_TOKENS_ON_A_CPU = 64  # with fewer, reading the weights takes the time
_GREATEST_WIDTH_STEP = 128
_CALL_SHARE = 0.25  # of the time to queue a hybrid's layer, which one more call of its recurrence takes
_REPEATED = {Way.ROWS: math.inf, Way.PREDECESSORS: 0, Way.PACKED_STATES: CHUNK // 2, Way.PADDED_STATES: CHUNK // 2}


class Layout(NamedTuple):
    name: LayoutName
    reason: str


def choose_layout(
    model: Model, batch: ModelBatch, examples: Examples, probe: ProbeResult, asked: LayoutName | None
) -> Layout:
    if asked == "padded":
        return Layout("padded", "layout='padded' asks for it")
    if (obstacle := probe.obstacle_with(examples)) is None and not batch.beyond_text:
        names = " and ".join(sorted({type(model.modules[mixer.module]).__name__ for mixer in probe.mixers}))
        return Layout("tree", f"only attention {f'and {names} mix' if names else 'mixes'} this model's tokens")
    reason = f"{model.name}: {obstacle}" if obstacle else f"the call gives the model {batch.beyond_text[0]}"
    if asked == "tree":
        raise ValueError(f"layout='tree' cannot run ({reason}). Leave layout out to get the padded layout.")
    return Layout("padded", reason)


def cost_of(model: Model, device: torch.device, is_plain: bool) -> Cost:
    if device.type == "cpu":
        return Cost(_LEAST_TOKENS_ON_A_CPU, always_splits=True)
    queueing = _WORK_OF_QUEUEING if is_plain else _WORK_OF_QUEUEING_A_HYBRID
    return Cost(queueing / (model.width or 1024) ** 2, attended_per_token=model.attended_per_token)


class Passes:
    """`routes` says that a router's loss covers every token of every row, whether it is scored or not.

    Rows can be **parted** if each can be given to the model without the others. If not, every pass holds them all.
    """

    def __init__(
        self,
        model: Model,
        batch: ModelBatch,
        examples: Examples,
        probe: ProbeResult,
        layout: Layout,
        routes: bool,
        budget: Budget,
    ) -> None:
        self.model, self.batch, self.probe, self.routes, self.budget = model, batch, probe, routes, budget
        self.layout, self.spares = layout, examples.each if examples.in_every_pass else ()
        self.is_tree, self.wrapping, rows = layout.name == "tree", Wrapping(model), batch.rows
        self.cost = cost_of(model, batch.device, self.is_tree and not probe.mixers)
        self.lengths = batch.needed_lengths if self.is_tree and not routes else rows.lengths
        self.reaches = rows.lengths if batch.reaches is None else batch.reaches
        self.can_part = not batch.others or bool(batch.pictures)
        self.kinds = self._kinds()
        has_use = (rows.lengths if routes else rows.scored_counts) > 0
        self.needed = np.flatnonzero(has_use | (not self.can_part))
        self.widths = self._widths()

    def _kinds(self) -> Ints:
        """Rows of different kinds would change each other in one pass."""
        limit, each = self.model.rotary_limit, np.arange(1, len(self.lengths) + 1)
        if self.probe.padding.matters and self.can_part:
            return each
        kinds = np.zeros_like(each) if limit is None else limit.kinds(self.reaches)
        has_unknown_reaches = self.batch.others and self.batch.reaches is None and self.model.places_pictures
        return each * (kinds > 0) if has_unknown_reaches else kinds

    def _widths(self) -> Ints:
        """Few distinct ones. They exceed the caller's only far from the model's last position."""
        lengths, multiple = np.maximum(self.lengths, 1), self.budget.width_multiple
        if self.is_tree or self.probe.padding.matters:
            return lengths
        widths = round_up(lengths, 4, *((multiple, multiple) if multiple else (1, _GREATEST_WIDTH_STEP)))
        positions = 0 if self.probe.raised else getattr(self.model.config, "max_position_embeddings", None) or 0
        widths = np.minimum(widths, self.budget.width or max(self.batch.input_ids.shape[1], positions // 2))
        if (limit := self.model.rotary_limit) is not None and self.batch.reaches is None:
            widths = np.minimum(widths, limit.widest(lengths))
        return np.maximum(widths, lengths)

    def _agree(self, values: Sequence[float]) -> list[float]:
        return self.wrapping.greatest(values, self.batch.device)

    def _packer(self, kinds: Ints, budget: Budget, by_length: bool) -> Packer[Ints]:
        padded = PaddedPacker(self.widths, kinds, budget, self.cost if by_length else None)
        if not self.is_tree:
            return padded
        repeated = max((_REPEATED[mixer.route.way] for mixer in self.probe.mixers), default=0)
        tree = TreePacker(self.batch.keyed_rows, self.lengths, budget, self.cost, repeated, self.probe.gathers_keys)
        return MixedPacker(tree, padded, self.cost) if by_length and repeated == math.inf else tree

    def _schedule(
        self, kinds: Ints, budget: Budget, by_length: bool, silent: Flags | None, varies: bool
    ) -> Schedule[Ints]:
        agree = self._agree if self.wrapping.peers and (varies or silent is not None) else None
        may_split, needed = self.can_part and not self.probe.harmed_without_gradient, self.needed
        for own in self.batch.pictures:  # one row gives the vision tower its gradient, which may be zeros
            if not np.isin(own.rows, needed if silent is None else needed[~silent[needed]]).any():
                needed = np.union1d(needed, row := own.rows[self.lengths[own.rows].argmin()])
                silent = None if silent is None else silent & (np.arange(len(silent)) != row)
        return schedule(self._packer(kinds, budget, by_length), needed, silent, self.cost, agree, may_split)

    def for_calls(self, silent: Flags | None) -> Schedule[Ints]:
        """Rows for several calls, each within the budget, and each with its own backward pass."""
        return self._schedule(np.zeros_like(self.kinds), self.budget, True, silent, True)

    def for_one_call(self, silent: Flags | None, scheduled: bool) -> list[Pass]:
        """The last one has a gradient. `silent` is None, on all ranks, if no row can be."""
        # Beside reentrant checkpoints, DDP allows a parameter only one use in each backward pass. A vision tower would
        # cost each pass more than its padding does.
        by_length = not (scheduled or self.routes or self.wrapping.peers or self.batch.others)
        varies = self.model.rotary_limit is not None or self.probe.padding.matters
        budget = Budget(rows=max(len(self.lengths), 1))
        plan = self._schedule(self.kinds, budget, by_length, None if self.routes else silent, varies)
        passes = [self._pass(rows)._replace(scored_rows=rows, silent=True) for rows in plan.silent]
        passes += [self._pass(rows)._replace(scored_rows=rows) for rows in plan.live]
        return [*passes, self._pass(self.needed)] if self.routes and len(passes) > 1 else passes

    def _pass(self, chosen: Ints) -> Pass:
        if not self.can_part:  # made-up tokens would not reach the vision tower, so even an idle pass has the rows
            whole = self._of_all_rows(chosen if len(chosen) else self.needed[self.kinds == self.kinds[0]])
            return with_plain_strays(whole, self.model, self.batch)
        batch, lengths, widths = self.batch, self.lengths[chosen], self.widths[chosen]
        for example in self.spares:
            if not any(own.medium == example.medium and len(own.of_rows(chosen)) for own in batch.pictures):
                batch, chosen = with_spare_row(self.model, batch, example), np.append(chosen, len(batch.rows.lengths))
                lengths, widths = (np.append(x, len(example.ids)) for x in (lengths, widths))
        if not len(chosen):
            return idle_pass(batch)
        if self.is_tree:
            built = tree_pass(batch, chosen, lengths, self.model.implementation, self.routes)
            built = with_pictures(built, self.model, batch, chosen, lengths)
            built = with_mixers(built, self.probe.mixers, _CALL_SHARE * self.cost.least_tokens)
        else:
            built = self._padded(batch, chosen, int(widths.max()), inputs_of_rows(batch, chosen))
        built = with_plain_strays(built, self.model, batch)
        return built if batch is self.batch else only_before(built, len(self.batch.rows.ids), self.routes)

    def _padded(self, batch: ModelBatch, chosen: Ints, width: int, others: Mapping[str, object]) -> Pass:
        padded = padded_pass(batch, chosen, width, others)
        return with_kernels(padded, self.model, batch.device) if self.probe.padding.is_harmless else padded

    def _refuse(self, cause: str, remedy: str) -> ValueError:
        name = self.batch.beyond_text[0]
        argument = name if name == "attention_mask" else f"model_inputs[{name!r}]"
        return ValueError(
            f"{self.model.name} would not score each row as if it were alone, because {cause}. The rows cannot be "
            f"rearranged, as it is not known how {argument} would follow them. {remedy}"
        )

    def _padding_in_place(self) -> Effect:
        rows, padding, width = self.batch.rows, self.probe.padding, self.batch.input_ids.shape[1]
        shifts = rows.columns % width - rows.positions  # how much padding precedes each token
        has_inner = bool((np.diff(shifts) != 0)[rows.positions[1:] > 0].any())
        spans = (getattr(self.model.config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        is_windowed = min(filter(None, spans), default=math.inf) < width  # and a window counts columns
        inner = Effect.ON_LOGITS if is_windowed else padding.inner
        return max(inner if has_inner else Effect.NONE, padding.leading if shifts.any() else Effect.NONE)

    def _of_all_rows(self, scored: Ints) -> Pass:
        """In which the `scored` rows are right, which are of one kind."""
        batch, padding = self.batch, self.probe.padding
        width = batch.input_ids.shape[1] if batch.unknown else int(self.widths.max())
        if padding.matters and not padding.scales_noise and (len(self.lengths) > 1 or width > self.lengths[0]):
            raise self._refuse(str(self.probe.obstacle), "Pass one row in each call, without padding.")
        effect = self._padding_in_place() if batch.unknown else Effect.NONE
        if effect is Effect.ON_LOGITS:
            raise self._refuse("padding before or between its tokens changes them", "Move all padding to the right.")
        if batch.unknown:
            whole = pass_in_place(batch, self.model.embedded_ids)
        else:
            whole = self._padded(batch, self.needed, width, batch.others)
        if self.model.rotary_limit is not None and (padding.takes_positions or batch.reaches is not None):
            return with_positions(whole, batch, max(int(self.reaches[scored].max()), 1))
        if self.model.rotary_limit is not None and len(set(self.kinds)) > 1:
            raise self._refuse(str(self.probe.obstacle), "Pass each row that is past the limit in a call of its own.")
        return with_positions(whole, batch) if effect is Effect.ON_POSITIONS else whole
