"""Giving a pass its pictures, with their positions, and keeping its strays from being taken for them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.semantics.tree.builder import Ints, ranges
from grpo_torch.arrays import from_host
from grpo_torch.models.attention import PassTree
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import Pass, filled
from grpo_torch.models.lm_head.intercept import InPlaceOf
from grpo_torch.models.model import Model
from grpo_torch.models.turns import for_this_thread


def inputs_of_rows(batch: ModelBatch, chosen: Ints) -> dict[str, Tensor]:
    return {name: x for own in batch.pictures for name, x in own.inputs(batch.others, own.of_rows(chosen)).items()}


def take_rows(batch: ModelBatch, chosen: Ints) -> tuple[dict[str, Tensor], Ints]:
    """The `model_inputs` and `same_pictures` of some ascending rows. The batch has only pictures and token types."""
    shown = [tuple(tuple(own.entries[own.rows == row]) for own in batch.pictures) for row in chosen]
    firsts: dict[object, int] = {}
    same = np.array([firsts.setdefault(entries, number) for number, entries in enumerate(shown)], np.int64)
    types = {name: x.view(batch.input_ids.shape)[from_host(chosen, x.device)] for name, x in batch.per_token.items()}
    return inputs_of_rows(batch, chosen[np.unique(same)]) | types, same


def _positions(model: Model, batch: ModelBatch, tree: Pass, chosen: Ints, lengths: Ints) -> Tensor:
    """From the model's own function, which counts row by row, on the host."""
    place = cast(nn.Module, model.places_pictures).get_rope_index
    present = np.arange(lengths.max()) < lengths[:, None]
    is_stray = np.isin(tree.tokens, np.concatenate([*batch.strays.values()]))
    given = {"attention_mask": torch.from_numpy(present).long()}
    for name, values in {"input_ids": batch.rows.ids, **batch.host_types}.items():
        padded = np.zeros(present.shape, np.int64)
        padded[present] = np.where(is_stray, model.plain_id * (name == "input_ids"), values[tree.tokens])
        given[name] = torch.from_numpy(padded)
    for own in batch.pictures:
        small = {name: x for name, x in batch.others.items() if name != own.medium.pixels}
        given |= {name: x.cpu() for name, x in own.inputs(small, own.of_rows(chosen)).items()}
    takes = inspect.signature(place).parameters  # type: ignore[arg-type]
    by_row = place(**{name: x for name, x in given.items() if name in takes})[0].numpy()  # type: ignore[operator]
    positions = np.zeros((*by_row.shape[:-2], *tree.shape), by_row.dtype)
    positions[..., 0, tree.places] = by_row[..., present]
    return from_host(positions, batch.device)


def with_pictures(tree: Pass, model: Model, batch: ModelBatch, chosen: Ints, lengths: Ints) -> Pass:
    """Each picture of the tree once, in the tree's order. The `lengths` must cover the chosen rows' pictures."""
    inputs, in_picture = dict[str, Tensor](), np.zeros(tree.shape[1], bool)
    for own in batch.pictures:
        held = own.of_rows(chosen)
        starts, firsts = np.unique(tree.places_of(own.starts[held]), return_index=True)
        inputs |= own.inputs(batch.others, held[firsts])
        in_picture[ranges(starts, (own.stops - own.starts)[held[firsts]])] = True
    if not inputs:
        return tree
    if model.places_pictures:
        inputs["position_ids"] = _positions(model, batch, tree, chosen, lengths)
    cast(PassTree, tree.tree).show(in_picture, model.tower_configs)
    return tree._replace(inputs={**tree.inputs, **inputs})


class _WithStrays(InPlaceOf):
    """A compiled graph does not notice a new hook, but it does notice a new kind of mode."""


@contextlib.contextmanager
def _embedding_strays(model: Model, sources: Tensor) -> Iterator[dict[str, object]]:
    def restore(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        is_the_pass = args and args[0].shape == sources.shape
        return (args[0].take(sources.to(args[0].device)), *args[1:]) if is_the_pass else None

    with cast(nn.Module, model.embedding).register_forward_pre_hook(for_this_thread(restore)), _WithStrays():
        yield {}


def with_plain_strays(layout: Pass, model: Model, batch: ModelBatch) -> Pass:
    """The model sees another id there. Its embedding gets what it gets at a real placeholder, as the sampler's did."""
    held = {medium: strays[np.isin(strays, layout.tokens)] for medium, strays in batch.strays.items()}
    if not any(map(len, held.values())):
        return layout
    inputs, sources = dict(layout.inputs), np.arange(layout.shape[0] * layout.shape[1])
    for medium, strays in held.items():
        real = np.setdiff1d(layout.tokens[batch.rows.ids[layout.tokens] == model.placeholders[medium]], strays)
        places, fills = layout.places_of(strays), dict.fromkeys(batch.token_types, 0)
        if len(real):
            sources[places], fills["input_ids"] = layout.places_of(real[:1]), model.plain_id
        inputs |= {name: filled(inputs[name], places, fill) for name, fill in fills.items()}
    restoring = functools.partial(_embedding_strays, sources=from_host(sources.reshape(layout.shape), batch.device))
    return layout._replace(inputs=inputs, additions=(*layout.additions, restoring))
