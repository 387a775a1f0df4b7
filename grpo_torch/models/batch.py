"""What a call hands to the model, checked and sorted by how each input follows the rows.

Only the inputs to which transformers gives a meaning are known to follow. Any other may refer to a column of
`input_ids`, whatever its name or shape, and so holds the padding in place.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from grpo_jax.semantics.tree.builder import Ints
from grpo_jax.semantics.tree.rows import TextRows, read_rows
from grpo_torch.arrays import from_host, xp
from grpo_torch.models.model import Model
from grpo_torch.models.pictures.keys import keys_of
from grpo_torch.models.pictures.spans import Medium, Pictures, find_pictures

_PACKING_ADVICE = "For packed sequences, pass cu_seqlens."
_TAKEN = {
    **dict.fromkeys(("input_ids", "attention_mask"), "Pass it as an argument of its own."),
    **dict.fromkeys(("labels", "logits_to_keep"), "completion_mask says which tokens are scored."),
    **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"), _PACKING_ADVICE),
}
_CACHES = ("past_key_values", "cache", "cache_params")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
Setting = bool | float | str  # not an integer, which may be a column


class ModelBatch(NamedTuple):
    rows: TextRows
    input_ids: Tensor  # on the caller's device, where the results go
    device: torch.device  # of the passes' inputs
    mask_shape: torch.Size  # that of `completion_mask`
    settings: dict[str, Setting]
    per_token: dict[str, Tensor]  # positions and token types, flattened like `input_ids`
    others: dict[str, object]  # such as images, or the caller's own 4-D mask
    keys: Ints  # of each token: rows share a prefix on the tree where these are equal
    host_types: dict[str, Ints]  # the token types of each token
    strays: dict[Medium, Ints]
    pictures: tuple[Pictures, ...] = ()  # if those are all of the others, and it is certain where they belong
    unknown: tuple[str, ...] = ()  # those of the others that may refer to columns
    beyond_text: tuple[str, ...] = ()  # the inputs that a tree has no place for
    reaches: Ints | None = None  # with the caller's own positions: each row's greatest, plus 1
    types_agree: bool = False  # every rank's batch is known to have the same token types

    @property
    def token_types(self) -> tuple[str, ...]:
        return tuple(name for name in TOKEN_TYPES if name in self.per_token)

    @property
    def keyed_rows(self) -> TextRows:
        return self.rows._replace(ids=self.keys)

    @property
    def needed_lengths(self) -> Ints:
        """A row that is computed at all has all its pictures, so that a vision tower's gradient does not go missing."""
        lengths = self.rows.needed_lengths
        for own in self.pictures:
            np.maximum.at(lengths, own.rows, own.stops - self.rows.offsets[own.rows])
        return lengths

    @property
    def changeable_inputs(self) -> list[str]:
        """Those that may keep state from one pass to the next."""
        plain = Tensor | np.ndarray | np.generic | Setting | int | None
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


def _refuse_taken(name: str, value: object) -> None:
    if name in _TAKEN:
        raise ValueError(f"model_inputs cannot hold {name}. {_TAKEN[name]}")
    if name in _CACHES or any(kind.__name__.endswith("Cache") for kind in type(value).__mro__):
        raise ValueError(f"model_inputs cannot hold {name}, a key-value cache. Pass the whole sequence as input_ids.")


def _by_token(name: str, value: object, shape: torch.Size) -> Tensor | None:
    if not isinstance(value, Tensor):
        return None
    if name != "position_ids":
        return value.flatten() if name in TOKEN_TYPES and value.shape == shape else None
    if value.ndim > 3 or value.shape[-1:] != shape[1:] or value.shape[-2:-1] not in ((), (1,), shape[:1]):
        raise ValueError(f"position_ids must have shape {list(shape)} (like input_ids), got {list(value.shape)}.")
    return value.expand(*value.shape[:-2], *shape).flatten(-2).movedim(-1, 0)


def _reaches(rows: TextRows, position_ids: Tensor, width: int) -> Ints | None:
    """None if the positions are the default ones. With several kinds of position, a text token's are all alike."""
    given = position_ids.cpu().numpy()[rows.columns].reshape(len(rows.ids), position_ids.shape[1:].numel())
    falls = np.append(False, (given[1:] < given[:-1]).all(1) & ((given[1:] == 0).all(1) | (given.shape[1] == 1)))
    needed = rows.tokens(np.arange(len(rows.lengths)), np.minimum(rows.needed_lengths + 1, rows.lengths))
    if len(restarts := needed[(falls & (rows.positions > 0))[needed]]):
        raise ValueError(
            f"position_ids start again at input_ids{rows.place_of(restarts[0], width)}, so that row holds several "
            f"sequences. {_PACKING_ADVICE}"
        )
    if position_ids.ndim == 1 and (given[:, 0] == rows.positions).all():
        return None
    return np.array([part.max(initial=-1) + 1 for part in np.split(given, rows.offsets[1:-1])], np.int64)


def _check_ids(rows: TextRows, model: Model, width: int, has_others: bool) -> None:
    """A placeholder is replaced before it is embedded, and some models mark their images with negative ids."""
    if (count := model.embedded_ids) is None:
        return
    outside = np.flatnonzero((rows.ids >= count) | ((rows.ids < 0) & (not has_others)))
    if len(outside) and len(wrong := outside[~np.isin(rows.ids[outside], model.special_ids)]):
        raise ValueError(
            f"input_ids{rows.place_of(wrong[0], width)} is {rows.ids[wrong[0]]}, which is outside the vocabulary "
            f"[0, {count}). Use the model's own tokenizer, and set attention_mask to 0 at padding."
        )


def _check_own_mask(rows: TextRows, mask: Tensor, shape: torch.Size) -> None:
    """Padding cannot be moved out of a 4-D mask, so each scored token must follow a token that it sees."""
    if mask.ndim != 4:
        raise ValueError(
            f"attention_mask must have shape {list(shape)} (like input_ids), got {list(mask.shape)}. A mask over "
            "pairs of tokens needs an axis for the heads: [B, 1, L, L]."
        )
    if mask.shape[2:] != (shape[1], shape[1]):
        return
    before = mask[:, 0].diagonal(-1, 1, 2).expand(shape[0], -1)
    seen = torch.nn.functional.pad(before > -1e4 if mask.is_floating_point() else before != 0, (1, 0))
    if len(blind := rows.scored[~seen.flatten().cpu().numpy()[rows.scored]]):
        raise ValueError(
            f"attention_mask hides the token before input_ids{rows.place_of(blind[0], shape[1])}, which would predict "
            "it. Pad the prompts on the left, or pass a mask of shape [B, L]."
        )


def _with_pictures(batch: ModelBatch, model: Model, same_pictures: Ints | None) -> ModelBatch:
    rows, media = batch.rows, [medium for medium in model.placeholders if batch.others.keys() & medium.names]
    found = {x: find_pictures(x, model.placeholders[x], batch.others, rows, same_pictures) for x in media}
    pictures = tuple(own for own, _ in found.values() if own is not None)
    batch = batch._replace(strays={medium: strays for medium, (_, strays) in found.items()})
    if batch.unknown or not media or len(pictures) < len(media):
        return batch
    return batch._replace(pictures=pictures, keys=keys_of(rows.ids, batch.host_types.values(), pictures, batch.others))


def read_batch(
    model: Model,
    input_ids: Tensor,
    attention_mask: object,
    completion_mask: Tensor,
    model_inputs: Mapping[str, object] | None = None,
    cu_seqlens: object = None,
    same_pictures: Ints | None = None,
) -> ModelBatch:
    """Reads the ids and masks from the device, which is what a layout costs in syncs.

    With `same_pictures`, each row has the pictures of the row that this names, and `model_inputs` list only those of
    the rows that name themselves. Such a batch can run only if its `pictures` have been found.
    """
    if not isinstance(model_inputs, Mapping | None):
        raise TypeError(f"model_inputs must be a dict of the model's keywords, got {type(model_inputs).__name__}.")
    if not isinstance(attention_mask, Tensor | Mapping | None):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(attention_mask).__name__}.")
    padding = attention_mask if isinstance(attention_mask, Tensor) and attention_mask.ndim <= 2 else None
    rows = read_rows(xp, input_ids, padding, completion_mask, cu_seqlens)
    batch = ModelBatch(
        rows, input_ids, model.device_for(input_ids), completion_mask.shape, {}, {}, {}, rows.ids, {}, {}
    )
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
    _check_ids(rows, model, input_ids.shape[1], bool(batch.others))
    unknown = tuple(name for name in batch.others if all(name not in medium.names for medium in model.placeholders))
    if unknown and len(rows.lengths) != len(input_ids):
        raise ValueError(
            f"With cu_seqlens, model_inputs cannot hold {unknown[0]}, as it is not known which part of it belongs to "
            "each sequence. Pass the sequences as padded rows."
        )
    positions = batch.per_token.get("position_ids")
    reaches = None if positions is None else _reaches(rows, positions, input_ids.shape[1])
    batch.host_types.update(
        {x: xp.to_numpy(batch.per_token[x])[rows.columns].astype(np.int64) for x in batch.token_types}
    )
    batch = _with_pictures(batch._replace(unknown=unknown, reaches=reaches), model, same_pictures)
    is_text = ~np.isin(rows.ids, list(model.placeholders.values()))
    marking = [name for name, values in batch.host_types.items() if values[is_text].any()]
    unplaced = () if batch.pictures else (*unknown, *batch.others, *marking)
    if batch.pictures or not batch.others:  # so any other medium's placeholders are strays, whatever their type
        for medium, token in model.placeholders.items():
            batch.strays.setdefault(medium, np.flatnonzero(rows.ids == token))
    return batch._replace(beyond_text=(*unplaced, *["position_ids"] * (reaches is not None)))
