"""What a call hands to the model, checked and sorted by how each input follows the rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from grpo_jax.semantics.tree.builder import Ints, offsets_of, ranges
from grpo_jax.semantics.tree.rows import TextRows, read_rows
from grpo_torch.arrays import from_host, xp

_PACKING_ADVICE = "For packed sequences, pass cu_seqlens."
_TAKEN = {
    **dict.fromkeys(("input_ids", "attention_mask"), "Pass it as an argument of its own."),
    **dict.fromkeys(("labels", "logits_to_keep"), "completion_mask says which tokens are scored."),
    **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"), _PACKING_ADVICE),
}
_CACHES = ("past_key_values", "cache", "cache_params")
_IMAGES = ("pixel_", "image_", "spatial_shapes")  # how the names of a picture's inputs begin
_GRID = "image_grid_thw"
Setting = bool | int | float | str


class ModelBatch(NamedTuple):
    rows: TextRows
    input_ids: Tensor  # on the caller's device, where the results go
    device: torch.device  # of the passes' inputs
    mask_shape: torch.Size  # that of `completion_mask`
    settings: dict[str, Setting]
    per_token: dict[str, Tensor]  # flattened like `input_ids`
    others: dict[str, object]  # such as images, or the caller's own 4-D mask
    own_positions: bool = False  # `per_token` has position_ids, and they are not those that the tree would give

    @property
    def further_inputs(self) -> list[str]:
        """Those that a tree has no place for."""
        return [*(name for name in self.per_token if name != "position_ids" or self.own_positions), *self.others]

    @property
    def changeable_inputs(self) -> list[str]:
        """Those that may keep state from one pass to the next."""
        plain = Tensor | np.ndarray | np.generic | Setting | None
        return [
            name for name, value in self.others.items() if not all(isinstance(x, plain) for x in tree_leaves(value))
        ]

    def per_token_inputs(self, tokens: Ints, shape: tuple[int, int], places: Ints) -> dict[str, Tensor]:
        """These tokens' values at their `places` in an array of this shape, and 0 elsewhere."""
        placed = {}
        for name, values in self.per_token.items():
            source, target = (from_host(x, values.device) for x in (self.rows.columns[tokens], places))
            filled = values.new_zeros(shape[0] * shape[1], *values.shape[1:]).index_copy(0, target, values[source])
            filled = filled.unflatten(0, shape)
            placed[name] = filled.movedim(2, 0) if name == "position_ids" and filled.ndim == 3 else filled
        return placed

    def image_offsets(self, image_token: int | None) -> Ints | None:
        """Of each row in the batch's list of images, if that is certain, and nothing else follows the rows.

        Every row must have an image, so that every pass reaches the vision tower.
        """
        others, rows = {name: x for name, x in self.others.items() if isinstance(x, Tensor) and x.ndim}, self.rows
        tokens = offsets_of(rows.ids == image_token)[rows.offsets]
        if len(others) < len(self.others) or not all(name.startswith(_IMAGES) for name in others):
            return None
        counts = {len(x) for name, x in others.items() if name != "pixel_values" or _GRID not in others}
        if len(counts) != 1 or not np.diff(tokens).all():
            return None
        if (count := counts.pop()) == len(rows.lengths):
            return np.arange(count + 1)
        if others.keys() - {_GRID} != {"pixel_values"}:
            return None
        # An image's tokens are then in proportion to its patches, or the same for all.
        patches = offsets_of(others[_GRID].prod(-1).tolist() if _GRID in others else [1] * count)
        found = np.searchsorted(patches * tokens[-1], tokens * patches[-1])
        return found if (patches[found] * tokens[-1] == tokens * patches[-1]).all() else None

    def others_of(self, chosen: Ints, image_offsets: Ints | None) -> dict[str, object]:
        """Without `image_offsets`, all rows must be chosen."""
        if image_offsets is None:
            return self.others
        images = ranges(image_offsets[chosen], np.diff(image_offsets)[chosen])
        picks = dict.fromkeys(self.others, images)
        if isinstance(grid := self.others.get(_GRID), Tensor):  # then pixel_values lists patches
            patches = grid.prod(-1).cpu().numpy()
            picks["pixel_values"] = ranges(offsets_of(patches)[images], patches[images])
        return {name: x[from_host(picks[name], x.device)] for name, x in self.others.items() if isinstance(x, Tensor)}


def _refuse_taken(name: str, value: object) -> None:
    if name in _TAKEN:
        raise ValueError(f"model_inputs cannot hold {name}. {_TAKEN[name]}")
    if name in _CACHES or any(kind.__name__.endswith("Cache") for kind in type(value).__mro__):
        raise ValueError(f"model_inputs cannot hold {name}, a key-value cache. Pass the whole sequence as input_ids.")


def _by_token(name: str, value: object, shape: torch.Size) -> Tensor | None:
    if not isinstance(value, Tensor) or name.startswith(_IMAGES):
        return None
    if name != "position_ids":
        return value.flatten(0, 1) if value.shape[:2] == shape else None
    if value.ndim > 3 or value.shape[-1:] != shape[1:] or value.shape[-2:-1] not in ((), (1,), shape[:1]):
        raise ValueError(f"position_ids must have shape {list(shape)} (like input_ids), got {list(value.shape)}.")
    return value.expand(*value.shape[:-2], *shape).flatten(-2).movedim(-1, 0)


def _has_own_positions(rows: TextRows, position_ids: Tensor, width: int) -> bool:
    """Whether they differ from the default. With several kinds of position, a text token's are all alike."""
    given = position_ids.cpu().numpy()[rows.columns].reshape(len(rows.ids), position_ids.shape[1:].numel())
    falls = np.append(False, (given[1:] < given[:-1]).all(1) & ((given[1:] == 0).all(1) | (given.shape[1] == 1)))
    needed = rows.tokens(np.arange(len(rows.lengths)), np.minimum(rows.needed_lengths + 1, rows.lengths))
    if len(restarts := needed[(falls & (rows.positions > 0))[needed]]):
        raise ValueError(
            f"position_ids start again at input_ids{rows.place_of(restarts[0], width)}, so that row holds several "
            f"sequences. {_PACKING_ADVICE}"
        )
    return position_ids.ndim > 1 or bool((given[:, 0] != rows.positions).any())


def _check_own_mask(rows: TextRows, mask: Tensor, shape: torch.Size) -> None:
    """Padding cannot be moved out of a 4-D mask, so each scored token must follow a token that it sees."""
    if mask.ndim != 4 or mask.shape[2:] != (shape[1], shape[1]):
        return
    before = mask[:, 0].diagonal(-1, 1, 2).expand(shape[0], -1)
    seen = torch.nn.functional.pad(before > -1e4 if mask.is_floating_point() else before != 0, (1, 0))
    if len(blind := rows.scored[~seen.flatten().cpu().numpy()[rows.scored]]):
        raise ValueError(
            f"attention_mask hides the token before input_ids{rows.place_of(blind[0], shape[1])}, which would predict "
            "it. Pad the prompts on the left, or pass a mask of shape [B, L]."
        )


def read_batch(
    input_ids: Tensor,
    attention_mask: object,
    completion_mask: Tensor,
    model_inputs: Mapping[str, object] | None = None,
    cu_seqlens: object = None,
) -> ModelBatch:
    """Reads the ids and masks from the device, which is what a layout costs in syncs."""
    if not isinstance(model_inputs, Mapping | None):
        raise TypeError(f"model_inputs must be a dict of the model's keywords, got {type(model_inputs).__name__}.")
    if not isinstance(attention_mask, Tensor | Mapping | None):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(attention_mask).__name__}.")
    padding = attention_mask if isinstance(attention_mask, Tensor) and attention_mask.ndim <= 2 else None
    rows = read_rows(xp, input_ids, padding, completion_mask, cu_seqlens)
    batch = ModelBatch(rows, input_ids, input_ids.device, completion_mask.shape, {}, {}, {})
    for name, value in (model_inputs or {}).items():
        if value is not None:
            _refuse_taken(name, value)
        if isinstance(value, Setting):
            batch.settings[name] = value
        elif (values := _by_token(name, value, input_ids.shape)) is not None:
            batch.per_token[name] = values
        elif value is not None:
            batch.others[name] = value
    if attention_mask is not padding:
        if cu_seqlens is not None:
            raise ValueError("With cu_seqlens, attention_mask must have shape [1, N]. Drop it: cu_seqlens is enough.")
        if isinstance(attention_mask, Tensor):
            _check_own_mask(rows, attention_mask, input_ids.shape)
        batch.others["attention_mask"] = attention_mask
    positions = batch.per_token.get("position_ids")
    return batch._replace(
        own_positions=positions is not None and _has_own_positions(rows, positions, input_ids.shape[1])
    )
