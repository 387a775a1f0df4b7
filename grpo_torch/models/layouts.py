"""The two ways to lay some of a batch's rows out for one forward pass."""

import contextlib
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from grpo_jax.semantics.tree.builder import Branches, Ints, ranges
from grpo_jax.semantics.tree.rows import TextRows
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.interfaces import masks_on
from grpo_torch.tree.attention import Paths

LayoutName: TypeAlias = Literal["tree", "padded"]


class Pass(NamedTuple):
    """A **place** is an index into the flattened `input_ids` of a pass."""

    inputs: dict[str, object]  # the model's keywords
    shape: tuple[int, int]
    tokens: Ints  # those of the batch that it holds
    places: Ints  # of each of them
    context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] if len(self.tokens) else 0

    @property
    def is_tree(self) -> bool:
        return self.context is not contextlib.nullcontext

    def places_of(self, tokens: Ints) -> Ints:
        return self.places[np.searchsorted(self.tokens, tokens)]

    def narrowed_to(self, places: Ints) -> tuple[Ints, Ints]:
        """Fewer columns that still hold these places, and the places among those. Padded rows keep their last ones."""
        rows, wanted = np.divmod(places, width := self.shape[1])
        columns = np.unique(wanted) if self.is_tree else np.arange(wanted.min(initial=width - 1), width)
        return columns, rows * len(columns) + np.searchsorted(columns, wanted)


def branches_of(rows: TextRows, chosen: Ints, lengths: Ints) -> Branches:
    """`Branches.rows` index `chosen`."""
    return Branches.of([rows.ids[start : start + n] for start, n in zip(rows.offsets[chosen], lengths, strict=True)])


def tree_pass(batch: ModelBatch, chosen: Ints, lengths: Ints, implementation: str, counts_copies: bool) -> Pass:
    """The first `lengths` tokens of the chosen rows, which ascend, as one row that has each distinct prefix once.

    A router's loss weighs tokens by the attention mask. With `counts_copies`, that mask holds how many rows share each
    token, so the model's own formula gives the padded batch's loss.
    """
    branches = branches_of(batch.rows, chosen, lengths)
    sorted_paths, size = branches.paths(), int(branches.own.sum())
    tokens = batch.rows.tokens(chosen, lengths)
    places = np.concatenate([sorted_paths[rank] for rank in np.argsort(branches.rows)])
    ids, positions, mask = columns = np.ones((3, size), np.int64)
    ids[places], positions[:] = batch.rows.ids[tokens], ranges(branches.shared, branches.own)
    if counts_copies:
        mask[:] = np.bincount(places)
    # Even a mask of ones must be given: without one, transformers would look for packed rows in the positions.
    inputs = dict(
        zip(("input_ids", "position_ids", "attention_mask"), from_host(columns[:, None], batch.device), strict=True)
    )
    paths = Paths(branches, sorted_paths, batch.device)
    return Pass({**batch.settings, **inputs}, (1, size), tokens, places, lambda: masks_on(paths, implementation))


def padded_pass(batch: ModelBatch, chosen: Ints, image_offsets: Ints | None = None) -> Pass:
    """The chosen rows, which ascend, padded on the right. There a causal model needs no positions to be told."""
    lengths = batch.rows.lengths[chosen]
    shape, tokens = (len(chosen), max(int(lengths.max()), 1)), batch.rows.tokens(chosen, lengths)
    places = ranges(np.arange(len(chosen)) * shape[1], lengths)
    columns = np.zeros((2, *shape), np.int64)
    columns[0].flat[places], columns[1].flat[places] = batch.rows.ids[tokens], 1
    columns[1, :, 0] = 1  # a row with nothing to attend to may give NaN
    ids, mask = from_host(columns, batch.device)
    further = {**batch.per_token_inputs(tokens, shape, places), **batch.others_of(chosen, image_offsets)}
    return Pass({**batch.settings, "input_ids": ids, "attention_mask": mask, **further}, shape, tokens, places)


def idle_pass(batch: ModelBatch) -> Pass:
    """Two made-up tokens, for a pass that has no rows but must take place: ranks exchange parameters during it, and its
    backward pass gives each parameter a gradient of zeros.
    """
    nothing = np.zeros(0, np.int64)
    ids, mask = from_host(np.array([[[0, 0]], [[1, 1]]]), batch.device)
    further = batch.per_token_inputs(nothing, (1, 2), nothing)
    return Pass({**batch.settings, "input_ids": ids, "attention_mask": mask, **further}, (1, 2), nothing, nothing)
