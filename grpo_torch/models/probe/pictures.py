"""Whether the tree gives rows with a picture what padded rows give them."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch, read_batch
from grpo_torch.models.layouts import Pass, padded_pass, tree_pass, with_mixers
from grpo_torch.models.mixers.steering import Mixer
from grpo_torch.models.pictures.examples import Example
from grpo_torch.models.pictures.placing import with_pictures
from grpo_torch.models.probe.passes import PROMPT, Prober
from grpo_torch.models.turns import for_this_thread

_SEEDS = (0, 1, 0)  # of the rows' pictures
_COMPLETION = 4


def _rows(prober: Prober, example: Example) -> ModelBatch:
    device, text = prober.conditions.device, prober.ids(len(_SEEDS), PROMPT + _COMPLETION)
    ids = from_host(np.insert(text, [PROMPT] * len(example.ids), example.ids, axis=1), device)
    inputs: dict[str, object] = dict.fromkeys(prober.conditions.token_types, torch.zeros_like(ids))
    for name, values in example.types.items():
        inputs[name] = from_host(np.pad(values, (PROMPT, _COMPLETION)), device).repeat(len(ids), 1)
    pictures = [example.with_pixels(device, seed) for seed in _SEEDS]
    inputs |= {name: torch.cat([own[name] for own in pictures]) for name in example.inputs}
    return read_batch(prober.model, ids, None, ids[:, :0], {**dict(prober.conditions.settings), **inputs})


def _run(prober: Prober, layout: Pass, batch: ModelBatch) -> tuple[Tensor, Tensor]:
    """The completions' logits, and the position that the decoder was told for each token."""
    model, rows, told = prober.model, batch.rows, list[object]()
    places = layout.places_of(np.flatnonzero(rows.positions >= rows.lengths[0] - _COMPLETION))
    if "logits_to_keep" in model.takes:
        columns, places = layout.narrowed_to(places)
        kept = from_host(columns, batch.device) if layout.is_tree else len(columns)
        layout = layout._replace(inputs={**layout.inputs, "logits_to_keep": kept})
    note = for_this_thread(lambda _, __, kwargs: told.append(kwargs.get("position_ids")))
    with cast(nn.Module, model.inner.get_decoder()).register_forward_pre_hook(note, with_kwargs=True):  # type: ignore[operator,arg-type]
        logits = prober.run(layout, gradient=False).logits.flatten(0, 1)
    known = *told, layout.inputs.get("position_ids"), torch.arange(layout.shape[1])
    positions = next(x for x in known if isinstance(x, Tensor))
    positions = positions.cpu().expand(*positions.shape[:-2], *layout.shape).flatten(-2)
    return logits[from_host(places, logits.device)].float(), positions[..., layout.places]


def picture_obstacle(prober: Prober, example: Example, mixers: tuple[Mixer, ...]) -> str | None:
    """16 bits would hide wrong positions, so those are compared apart."""
    model, batch = prober.model, _rows(prober, example)
    if batch.beyond_text:
        return f"it is not certain which placeholders its {example.medium.pixels} fill"
    everyone, lengths = np.arange(len(_SEEDS)), batch.rows.lengths
    wanted, right_positions = _run(prober, padded_pass(batch, everyone, int(lengths[0]), batch.others), batch)
    tree = with_pictures(
        tree_pass(batch, everyone, lengths, model.implementation, False), model, batch, everyone, lengths
    )
    found, positions = _run(prober, with_mixers(tree, mixers, 0), batch)
    if (positions != right_positions).any():
        return "it gives its pictures positions that get_rope_index does not tell"
    return "on made-up rows with a picture, the tree changes its logits" if prober.error(found, wanted) >= 1 else None
