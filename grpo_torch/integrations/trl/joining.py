"""An optimizer step's micro-batches as one batch, from which any rows can be taken."""

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo_torch.integrations.trl.proxy import IMAGE_INPUTS
from grpo_torch.models import Ints, from_host

Inputs: TypeAlias = dict[str, Any]
"""A batch as TRL holds it."""

_TYPES = ("token_type_ids", "mm_token_type_ids")  # of the prompt and the completion together


def _given(inputs: Inputs) -> set[str]:
    return {name for name, value in inputs.items() if value is not None}


def can_join(micro_batches: Sequence[Inputs]) -> bool:
    """Those of two generations may differ in whether they have images, and in how those are padded."""
    kinds = {(frozenset(_given(inputs) - {"images"}), inputs["advantages"].ndim) for inputs in micro_batches}
    listed = [name for name in IMAGE_INPUTS if name not in _TYPES and torch.is_tensor(micro_batches[0].get(name))]
    return len(kinds) == 1 and all(len({x[name].shape[1:] for x in micro_batches}) == 1 for name in listed)


def _padded(name: str, parts: list[Tensor]) -> Tensor:
    if parts[0].ndim < 2:
        return torch.cat(parts) if parts[0].ndim else parts[0]
    widths = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]

    def widened(part: Tensor) -> Tensor:
        gaps = [width - size for width, size in zip(widths, part.shape[1:], strict=True)]
        sides = [side for gap in reversed(gaps) for side in ((gap, 0) if name.startswith("prompt") else (0, gap))]
        return pad(part, sides, value=-1 if name == "sampling_mask" else 0) if any(gaps) else part

    return torch.cat([widened(part) for part in parts])


def join(micro_batches: Sequence[Inputs]) -> Inputs:
    """Without their images. `num_items_in_batch` is the first one's."""

    def part(inputs: Inputs, name: str) -> Tensor:
        value = torch.as_tensor(inputs[name])
        return value.expand_as(inputs["completion_ids"]) if name == "advantages" and value.ndim == 2 else value

    names = sorted(_given(micro_batches[0]).difference(IMAGE_INPUTS))
    return {name: _padded(name, [part(x, name) for x in micro_batches]) for name in names}


def images_of(micro_batches: Sequence[Inputs]) -> Inputs:
    """What TRL's scoring method takes for the images of all their rows."""

    def joined(name: str) -> object:
        if name in _TYPES:
            halves = zip(*(x[name].tensor_split([x["prompt_ids"].shape[1]], 1) for x in micro_batches), strict=True)
            return torch.cat(
                [_padded(side, list(x)) for side, x in zip(("prompt", "completion"), halves, strict=True)], 1
            )
        parts = [[None] * len(x["prompt_ids"]) if x.get(name) is None else x[name] for x in micro_batches]
        if isinstance(parts[0], Tensor):
            return torch.cat(cast(list[Tensor], parts)) if len(parts) > 1 else parts[0]
        return [row for part in parts for row in part]

    return {name: joined(name) for name in IMAGE_INPUTS if any(x.get(name) is not None for x in micro_batches)}


def rows_of(batch: Inputs, rows: Ints) -> Inputs:
    """No rows give one that is all padding."""
    index = from_host(rows, batch["completion_ids"].device) if len(rows) else slice(1)
    taken = {name: value[index] if value.ndim else value for name, value in batch.items()}
    blank = () if len(rows) else ("prompt_mask", "completion_mask")
    return taken | {name: torch.zeros_like(taken[name]) for name in blank}


def whole_rows(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The ids and the attention mask of the prompts with their completions."""
    ids, mask = (torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    return ids, mask
