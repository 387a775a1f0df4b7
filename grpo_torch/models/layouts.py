"""The ways to lay some of a batch's rows out for one forward pass."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from grpo_jax.semantics.tree.builder import Ints, build_tree, ranges
from grpo_jax.semantics.tree.scheduler import NO_ROWS
from grpo_jax.semantics.tree.segments import Leaves
from grpo_torch.arrays import from_host
from grpo_torch.models import attention
from grpo_torch.models.attention import PassTree
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.interfaces import masks_on
from grpo_torch.models.mixers.routes import layouts_of
from grpo_torch.models.mixers.steering import Mixer, steering
from grpo_torch.models.model import Model, Output

_TREE_INPUTS = ("input_ids", "position_ids", "attention_mask")

Addition: TypeAlias = Callable[[Model], contextlib.AbstractContextManager[dict[str, object]]]
"""What a pass needs while it runs. It gives any further keywords."""


class Pass(NamedTuple):
    """A **place** is an index into the flattened `input_ids` of a pass."""

    inputs: dict[str, object]  # the model's keywords
    shape: tuple[int, int]
    tokens: Ints  # those of the batch that it holds
    places: Ints  # of each of them
    tree: PassTree | None = None  # if our attention may run
    padding: Tensor | None = None  # its attention mask, if that is on padded rows
    scored_rows: Ints = NO_ROWS
    silent: bool = False
    additions: tuple[Addition, ...] = ()

    def run(self, model: Model, unseen: bool = False, **more: object) -> Output:
        with contextlib.ExitStack() as stack:
            if self.tree is not None:
                stack.enter_context(masks_on(self.tree, self.padding))
            for addition in self.additions:
                more |= stack.enter_context(addition(model))
            return model.run({**self.inputs, **more}, unseen)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] if len(self.tokens) else 0

    @property
    def is_tree(self) -> bool:
        return self.tree is not None and self.padding is None

    def places_of(self, tokens: Ints) -> Ints:
        return self.places[np.searchsorted(self.tokens, tokens)]

    def narrowed_to(self, places: Ints) -> tuple[Ints, Ints]:
        """Fewer columns that still hold these places, and the places among those. Padded rows keep their last ones."""
        rows, wanted = np.divmod(places, width := self.shape[1])
        columns = (
            np.flatnonzero(np.bincount(wanted)) if self.is_tree else np.arange(wanted.min(initial=width - 1), width)
        )
        return columns, rows * len(columns) + np.searchsorted(columns, wanted)


def tree_pass(batch: ModelBatch, chosen: Ints, lengths: Ints, implementation: str, counts_copies: bool) -> Pass:
    """The first `lengths` tokens of the chosen rows, which ascend, as one row that has each distinct prefix once.

    A router's loss weighs tokens by the attention mask. With `counts_copies`, that mask holds how many rows share each
    token, so the model's own formula gives the padded batch's loss.
    """
    tree, tokens = build_tree(batch.keyed_rows.cut(chosen, lengths)), batch.rows.tokens(chosen, lengths)
    size, mask = len(tree.ids), np.bincount(tree.places) if counts_copies else np.ones_like(tree.ids)
    sources = np.zeros_like(tree.ids)
    sources[tree.places] = tokens
    columns = np.stack(
        [batch.rows.ids[sources], tree.positions, mask, *(x[sources] for x in batch.host_types.values())]
    )
    # Even a mask of ones must be given: without one, transformers would look for packed rows in the positions.
    inputs = dict(zip((*_TREE_INPUTS, *batch.host_types), from_host(columns[:, None], batch.device), strict=True))
    inputs |= {name: inputs[name].to(batch.per_token[name].dtype) for name in batch.host_types}
    walked = PassTree(tree.branches, tree.paths, batch.device, implementation)
    return Pass({**batch.settings, **inputs}, (1, size), tokens, tree.places, walked)


def with_mixers(tree: Pass, mixers: Sequence[Mixer], call_tokens: float) -> Pass:
    """`call_tokens` take as long as one more call of a recurrence."""
    if not mixers or tree.tree is None:
        return tree
    layouts = layouts_of(Leaves(tree.tree.branches, tree.tree.paths), call_tokens)
    return tree._replace(additions=(*tree.additions, functools.partial(steering, mixers=mixers, layouts=layouts)))


def _rectangle(batch: ModelBatch, tokens: Ints, places: Ints, ids: Ints, others: Mapping[str, object]) -> Pass:
    """`ids` give the shape, and what stands at padding."""
    (count, width), columns = ids.shape, np.stack([ids, np.zeros_like(ids)])
    columns[0].flat[places], columns[1].flat[places] = batch.rows.ids[tokens], 1
    columns[1, :, 0] |= ~columns[1].any(1)  # a row with nothing to attend to may give NaN
    inputs = dict(zip(("input_ids", "attention_mask"), from_host(columns, batch.device), strict=True))
    per_token = batch.per_token_inputs(tokens, (count, width), places)
    return Pass({**batch.settings, **inputs, **per_token, **others}, (count, width), tokens, places)


def padded_pass(batch: ModelBatch, chosen: Ints, width: int, others: Mapping[str, object]) -> Pass:
    """The chosen rows, which ascend, padded on the right. There a causal model needs no positions to be told."""
    lengths = batch.rows.lengths[chosen]
    tokens, places = batch.rows.tokens(chosen, lengths), ranges(np.arange(len(chosen)) * width, lengths)
    return _rectangle(batch, tokens, places, np.zeros((len(chosen), width), np.int64), others)


def with_kernels(padded: Pass, model: Model, device: torch.device) -> Pass:
    """Lets rows that are padded on the right attend without a mask, where the model would call PyTorch's attention."""
    if model.implementation != "sdpa" or not attention.has_kernels(device):
        return padded
    tree = PassTree.without_forks(*padded.shape, device, model.implementation)
    return padded._replace(tree=tree, padding=cast(Tensor, padded.inputs["attention_mask"]))


def pass_in_place(batch: ModelBatch, embedded_ids: int | None) -> Pass:
    """All rows, with their padding where the caller put it. A model may find its padding by its id."""
    ids = batch.input_ids.cpu().numpy().astype(np.int64)
    ids[(ids < 0) | (ids >= (embedded_ids or np.inf))] = 0
    return _rectangle(batch, np.arange(len(batch.rows.ids)), batch.rows.columns, ids, batch.others)


def with_positions(padded: Pass, batch: ModelBatch, reach: int | None = None) -> Pass:
    """Tells the model each token's position in its row, but none from `reach` on."""
    if not isinstance(positions := padded.inputs.get("position_ids"), Tensor):
        counted = np.zeros(padded.shape, np.int64)
        counted.flat[padded.places] = batch.rows.positions[padded.tokens]
        positions = from_host(counted, batch.device)
    told = positions if reach is None else torch.clamp(positions, max=reach - 1)
    return padded._replace(inputs={**padded.inputs, "position_ids": told})


def filled(values: object, places: Ints, fill: int) -> Tensor:
    """A copy of one of a pass's inputs."""
    given = cast(Tensor, values)
    return given.flatten().index_fill(0, from_host(places, given.device), fill).view_as(given)


def only_before(layout: Pass, token: int, routes: bool) -> Pass:
    """Disowns the rows from this token on. If a router's loss reads the mask, that no longer counts them."""
    own, inputs = layout.tokens < token, dict(layout.inputs)
    if routes and own.any():
        inputs["attention_mask"] = filled(inputs["attention_mask"], layout.places[~own], 0)
    return layout._replace(inputs=inputs, tokens=layout.tokens[own], places=layout.places[own])


def idle_pass(batch: ModelBatch) -> Pass:
    """Two made-up tokens, for a pass that has no rows but must take place: ranks exchange parameters during it, and its
    backward pass gives each parameter a gradient of zeros.
    """
    ids, mask = from_host(np.array([[[0, 0]], [[1, 1]]]), batch.device)
    further = batch.per_token_inputs(NO_ROWS, (1, 2), NO_ROWS)
    return Pass({**batch.settings, "input_ids": ids, "attention_mask": mask, **further}, (1, 2), NO_ROWS, NO_ROWS)
