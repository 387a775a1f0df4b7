"""A batch of verl's as separate rows on the host, which can go to another rank, and any rows as a batch again."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from grpo_torch.integrations.verl.logits import MIN_TEMPERATURE
from grpo_torch.models import Ints, Model, from_host

_BY_RESPONSE = ("response_mask", "advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights")
_BY_TOKEN = ("teacher_ids", "teacher_logprobs")
_FOR_COUNTING = "images_seqlens"  # verl's count of operations reads it, and no model does
_SAMPLES = 61  # of a picture's values, by which the ranks tell it from others
_HOST = torch.device("cpu")


class UnfitBatchError(Exception):
    """The argument says what the tree cannot follow."""


class Row(NamedTuple):
    ids: Ints
    prompt: int  # so many tokens are not scored
    temperature: float
    pictures: dict[str, Tensor]
    fields: dict[str, np.ndarray]  # that verl's own losses read

    @property
    def is_silent(self) -> bool:
        return not (self.fields["advantages"] * self.fields["response_mask"]).any()

    @property
    def salt(self) -> int:
        flat = (x.flatten() for _, x in sorted(self.pictures.items()))
        return zlib.crc32(b"".join(to_host(x[:: len(x) // _SAMPLES + 1]).tobytes() for x in flat))


def to_host(values: Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()


def jagged(rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Without its longest length, it would be padded to the length of all."""
    values, offsets = (from_host(x, device) for x in (np.concatenate(rows), np.cumsum([0, *map(len, rows)])))
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=max(map(len, rows)))


def _by_row(values: Tensor, lengths: Ints | None = None) -> list[np.ndarray]:
    """Of jagged values, or of those that are padded on the right."""
    if values.is_nested:
        return np.split(to_host(values.values()), to_host(values.offsets())[1:-1])  # type: ignore[attr-defined]
    return [row[:length] for row, length in zip(to_host(values), cast(Ints, lengths), strict=True)]


def _prompt_lengths(data: TensorDict) -> Ints:
    prompts: Any = data["prompts"]
    if prompts.is_nested:
        return to_host(prompts.offsets().diff())
    return to_host(data["attention_mask"][:, : prompts.shape[1]].sum(1))


def _pictures(model: Model, data: TensorDict) -> list[dict[str, Tensor]]:
    known = {name for medium in model.placeholders for name in medium.names}
    given = tensordict_utils.get(data, "multi_modal_inputs") or [None] * len(data)
    each = [{name: x for name, x in (own or {}).items() if x is not None and name != _FOR_COUNTING} for own in given]
    if unknown := sorted(
        {name for own in each for name, x in own.items() if name not in known or not torch.is_tensor(x)}
    ):
        raise UnfitBatchError(f"the batch has the input {unknown[0]}")
    if len({(name, x.shape[1:]) for own in each for name, x in own.items()}) > len(
        {name for own in each for name in own}
    ):
        raise UnfitBatchError("the rows' images are padded to different shapes")
    return each


def _check_positions(model: Model, data: TensorDict, lengths: Ints, has_pictures: Sequence[bool]) -> None:
    """A picture's come from the model's own function, as verl's do."""
    counted = np.concatenate([np.arange(length) for length in lengths])
    differs = to_host(cast(Tensor, data["position_ids"]).values()).reshape(-1, len(counted)) != counted
    if (differs & ~np.repeat(np.logical_and(has_pictures, bool(model.places_pictures)), lengths)).any():
        raise UnfitBatchError("its position_ids do not count each row's tokens from 0")


def rows_of(model: Model, data: TensorDict, with_prompts: bool, with_fields: bool) -> list[Row]:
    """`with_prompts` scores those too, and `with_fields` keeps what a pass's own loss needs.

    Raises:
        UnfitBatchError: If the model would get something that the rows do not hold.
    """
    if not data["input_ids"].is_nested:
        raise UnfitBatchError("its input_ids are padded")
    ids, pictures = _by_row(data["input_ids"]), _pictures(model, data)
    lengths = np.array(list(map(len, ids)))
    _check_positions(model, data, lengths, list(map(bool, pictures)))
    prompts = np.ones_like(lengths) if with_prompts or "prompts" not in data else _prompt_lengths(data).clip(1)
    temperatures = np.broadcast_to(to_host(torch.as_tensor(data["temperature"]).double()).ravel(), len(ids))
    names = [name for name in (*_BY_RESPONSE * with_fields, *_BY_TOKEN) if name in data]
    fields = {name: _by_row(data[name], lengths - prompts) for name in names}
    return [
        Row(
            own.astype(np.int64),
            int(prompt),
            max(float(temperature), MIN_TEMPERATURE),
            shown,
            {x: fields[x][row] for x in names},
        )
        for row, (own, prompt, temperature, shown) in enumerate(zip(ids, prompts, temperatures, pictures, strict=True))
    ]


def _padded(rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    lengths = np.array(list(map(len, rows)))
    values = np.zeros((len(rows), lengths.max()), rows[0].dtype)
    values[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return from_host(values, device)


def settings_of(data: TensorDict) -> dict[str, Any]:
    return {name: x.data for name, x in data.items() if isinstance(x, NonTensorData)}


def batch_of(rows: Sequence[Row], like: TensorDict, device: torch.device, counts: Mapping[str, int]) -> TensorDict:
    """What verl's own losses read of these rows, with the dtypes and settings of `like`."""
    tensors: dict[str, Any] = {
        name: (_padded if name in _BY_RESPONSE else jagged)([x.fields[name] for x in rows], device).to(like[name].dtype)
        for name in rows[0].fields
    }
    # A loss only slices by their lengths, which on a device would cost several syncs for each row.
    tensors["prompts"] = jagged([row.ids[: row.prompt] for row in rows], _HOST)
    tensors["responses"] = jagged([row.ids[row.prompt :] for row in rows], _HOST)
    return tensordict_utils.get_tensordict(tensors, {**settings_of(like), **counts, "max_response_len": -1})
