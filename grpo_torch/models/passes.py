"""A batch's passes through one model: the layout, what the scheduler may do with the rows, and each pass's inputs."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_jax.semantics.tree.packers import PaddedPacker, TreePacker, round_up
from grpo_jax.semantics.tree.scheduler import Budget, Cost, Packer, Schedule, schedule
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.images import image_offsets, images_of
from grpo_torch.models.layouts import (
    Pass,
    idle_pass,
    padded_pass,
    pass_in_place,
    tree_pass,
    with_kernels,
    with_positions,
)
from grpo_torch.models.model import Model
from grpo_torch.models.probe.cache import ProbeResult
from grpo_torch.models.probe.padding import Effect
from grpo_torch.models.wrappers import Wrapping, is_sharded

LayoutName: TypeAlias = Literal["tree", "padded"]

# An H100 takes as long for a layer of this many tokens × width² as Python takes to queue it.
_WORK_OF_QUEUEING = 1.6e10
_WORK_OF_QUEUEING_A_HYBRID = 3.2e10  # Qwen 3.5's. Assumed for all padded rows, as a pass too many costs the most
_LEAST_TOKENS_ON_A_CPU = 64  # with fewer, reading the weights takes the time
_GREATEST_WIDTH_STEP = 128


class Layout(NamedTuple):
    name: LayoutName
    reason: str


def choose_layout(model: Model, batch: ModelBatch, probe: ProbeResult, asked: LayoutName | None) -> Layout:
    if asked == "padded":
        return Layout("padded", "layout='padded' asks for it")
    if probe.obstacle is None and not batch.beyond_text:
        return Layout("tree", "only attention mixes this model's tokens")
    reason = f"{model.name}: {probe.obstacle}" if probe.obstacle else f"the call gives the model {batch.beyond_text[0]}"
    if asked == "tree":
        raise ValueError(f"layout='tree' cannot run ({reason}). Leave layout out to get the padded layout.")
    return Layout("padded", reason)


def cost_of(model: Model, device: torch.device, is_tree: bool) -> Cost:
    if device.type == "cpu":
        return Cost(_LEAST_TOKENS_ON_A_CPU, always_splits=True)
    return Cost((_WORK_OF_QUEUEING if is_tree else _WORK_OF_QUEUEING_A_HYBRID) / (model.width or 1024) ** 2)


class Passes:
    """`routes` says that a router's loss covers every token of every row, whether it is scored or not.

    Rows can be **parted** if each can be given to the model without the others. If not, every pass holds them all.
    """

    def __init__(
        self, model: Model, batch: ModelBatch, probe: ProbeResult, layout: Layout, routes: bool, budget: Budget
    ) -> None:
        self.model, self.batch, self.probe, self.routes, self.budget = model, batch, probe, routes, budget
        self.is_tree, self.wrapping, rows = layout.name == "tree", Wrapping(model), batch.rows
        self.cost = cost_of(model, batch.device, self.is_tree)
        self.lengths = rows.needed_lengths if self.is_tree and not routes else rows.lengths
        self.reaches = rows.lengths if batch.reaches is None else batch.reaches
        has_images = bool(batch.others) and not batch.unknown
        self.images = image_offsets(batch.others, rows, model.image_token) if has_images else None
        # A pass without an image leaves the vision tower out, so it would get no gradient, and its ranks no partner.
        self.parts_freely = not batch.others or (self.images is not None and bool(np.diff(self.images).all()))
        self.kinds = self._kinds()
        must_part = self.images is not None and len(set(self.kinds)) > 1 and not is_sharded(model)
        self.can_part = self.parts_freely or must_part
        has_use = (rows.lengths if routes else rows.scored_counts) > 0
        self.needed = np.flatnonzero(has_use | (not self.parts_freely))
        self.widths = self._widths()

    def _kinds(self) -> Ints:
        """Rows of different kinds would change each other in one pass."""
        limit, each = self.model.rotary_limit, np.arange(1, len(self.lengths) + 1)
        if self.probe.padding.matters and (self.images is not None or not self.batch.others):
            return each
        kinds = np.zeros_like(each) if limit is None else limit.kinds(self.reaches)
        has_unknown_reaches = self.batch.others and self.batch.reaches is None and self.model.places_images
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

    def _schedule(
        self, kinds: Ints, budget: Budget, by_length: bool, silent: Flags | None, varies: bool
    ) -> Schedule[Ints]:
        packer: Packer[Ints] = TreePacker(self.batch.rows, self.lengths, budget)
        if not self.is_tree:
            packer = PaddedPacker(self.widths, kinds, budget, self.cost if by_length else None)
        agree = self._agree if self.wrapping.peers and (varies or silent is not None) else None
        may_split = self.parts_freely and not self.probe.harmed_without_gradient
        return schedule(packer, self.needed, silent, self.cost, agree, may_split)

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
        batch = self.batch
        if not len(chosen) and len(self.lengths) and batch.others:  # made-up tokens would not reach the vision tower
            chosen = np.argsort(self.lengths)[:1] if self.parts_freely else self.needed[self.kinds == self.kinds[0]]
        if not len(chosen):
            return idle_pass(batch)
        if self.is_tree:
            return tree_pass(batch, chosen, self.lengths[chosen], self.model.implementation, self.routes)
        if not self.can_part:
            return self._of_all_rows(chosen)
        if self.images is None or len(chosen) == len(self.lengths):
            return self._padded(chosen, batch.others)
        return self._padded(chosen, images_of(batch.others, chosen, self.images))

    def _padded(self, chosen: Ints, others: dict[str, object]) -> Pass:
        padded = padded_pass(self.batch, chosen, int(self.widths[chosen].max()), others)
        return with_kernels(padded, self.model, self.batch.device) if self.probe.padding.is_harmless else padded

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
            whole = self._padded(self.needed, batch.others)
        if self.model.rotary_limit is not None and (padding.takes_positions or batch.reaches is not None):
            return with_positions(whole, batch, max(int(self.reaches[scored].max()), 1))
        if self.model.rotary_limit is not None and len(set(self.kinds)) > 1:
            raise self._refuse(str(self.probe.obstacle), "Pass each row that is past the limit in a call of its own.")
        return with_positions(whole, batch) if effect is Effect.ON_POSITIONS else whole
