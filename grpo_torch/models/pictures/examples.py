"""An **example** is one picture of a real batch, without its pixels, between the two tokens around it.

The probe makes its rows of one. So does a pass without a picture, if other ranks have one and wait for its vision
tower.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.semantics.tree.builder import Ints, offsets_of
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.model import Model
from grpo_torch.models.pictures.spans import MEDIA, Medium, Pictures
from grpo_torch.models.wrappers import Wrapping, is_sharded


class Example(NamedTuple):
    medium: Medium
    ids: Ints
    types: dict[str, Ints]
    inputs: dict[str, Tensor]  # on the host, and the pixels on no device

    @property
    def names(self) -> frozenset[str]:
        return frozenset([*self.inputs, *self.types])

    def with_pixels(self, device: torch.device, seed: int | None = None) -> dict[str, Tensor]:
        """Of noise, or without a seed of zeros."""
        pixels = torch.zeros_like(self.inputs[self.medium.pixels], device=device)
        if seed is not None:
            pixels.copy_(from_host(np.random.default_rng(seed).standard_normal(pixels.shape, np.float32), device))
        return {name: pixels if x.is_meta else x.to(device) for name, x in self.inputs.items()}


_KEPT: WeakKeyDictionary[nn.Module, dict[Medium, Example]] = WeakKeyDictionary()  # the same on all ranks


def _smallest(model: Model, batch: ModelBatch, pictures: Pictures) -> Example:
    one = (pictures.stops - pictures.starts).argmin(keepdims=True)
    start, stop, row = (int(x[one[0]]) for x in pictures[1:4])
    tokens = np.arange(start - 1, stop + 1).clip(batch.rows.offsets[row], batch.rows.offsets[row + 1] - 1)
    ids, types = batch.rows.ids[tokens], {name: values[tokens] for name, values in batch.host_types.items()}
    for edge in (0, -1):  # which must not belong to another picture
        if ids[edge] in model.placeholders.values():
            ids[edge] = model.plain_id
            for values in types.values():
                values[edge] = 0
    inputs = pictures.inputs(batch.others, one).items()
    kept = {name: x.detach().to("meta" if name == pictures.medium.pixels else "cpu", copy=True) for name, x in inputs}
    return Example(pictures.medium, ids, types, kept)


class Examples(NamedTuple):
    """One for each medium of a call."""

    each: Sequence[Example] = ()
    in_every_pass: bool = False


def examples_for(model: Model, batch: ModelBatch) -> Examples:
    """Ranks that exchange weights or gradients call this together, and get the same."""
    own = {pictures.medium: _smallest(model, batch, pictures) for pictures in batch.pictures}
    wrapping = Wrapping(model) if model.placeholders and (torch.is_grad_enabled() or is_sharded(model)) else None
    if wrapping is None or not wrapping.peers:
        return Examples(list(own.values()))
    kept = _KEPT.setdefault(model.outer, {})
    has_news = any(medium not in kept or kept[medium].names != example.names for medium, example in own.items())
    any_news, *in_use = wrapping.greatest([has_news, *(medium in own for medium in MEDIA)], batch.device)
    for theirs in wrapping.gathered(own) if any_news else ():
        kept |= theirs
    return Examples([kept[medium] for medium, used in zip(MEDIA, in_use, strict=True) if used], True)


def with_spare_row(model: Model, batch: ModelBatch, example: Example) -> ModelBatch:
    """The example is its last row, is not scored, and has the only picture of its medium."""
    rows, count, first = batch.rows, len(example.ids), len(batch.rows.ids)
    flat = len(next(iter(batch.per_token.values()), batch.input_ids.flatten()))
    longer = rows._replace(
        ids=np.append(rows.ids, example.ids),
        offsets=np.append(rows.offsets, first + count),
        columns=np.append(rows.columns, flat + np.arange(count)),
        scored_offsets=np.append(rows.scored_offsets, len(rows.scored)),
    )
    per_token, host_types = {}, {}
    for name in [*batch.per_token, *(name for name in example.types if name not in batch.per_token)]:
        own = batch.per_token.get(name, torch.zeros(flat, dtype=torch.int64, device=batch.device))
        values = np.arange(count) if name == "position_ids" else example.types.get(name, np.zeros(count, np.int64))
        per_token[name] = torch.cat([own, from_host(values, own.device).to(own.dtype).expand(*own.shape[1:], -1).t()])
        if name != "position_ids":
            host_types[name] = np.append(batch.host_types.get(name, np.zeros(first, np.int64)), values)
    medium, place = example.medium, np.array([[first + 1], [first + count - 1], [len(rows.lengths)], [0]])
    picture = Pictures(medium, *place, offsets_of([len(example.inputs[medium.pixels])]))  # type: ignore[call-arg]
    others = {name: x for name, x in batch.others.items() if name not in medium.names}
    return batch._replace(
        rows=longer,
        per_token=per_token,
        host_types=host_types,
        others=others | example.with_pixels(batch.device),
        pictures=(*(x for x in batch.pictures if x.medium != medium), picture),
        strays={**batch.strays, medium: np.flatnonzero(rows.ids == model.placeholders[medium])},
        keys=np.append(batch.keys, -1 - first - np.arange(count)),  # which it shares with no row
    )
