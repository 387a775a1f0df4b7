"""The caller's per-token arrays as one row of only the scored tokens, and results back in the caller's shape."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from grpo_jax.semantics.result import GRPOLossResult
from grpo_jax.semantics.tree.builder import offsets_of, ranges
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch

Keywords: TypeAlias = Mapping[str, Any]  # each function that gets them checks them

_PER_TOKEN = ("old_logps", "ref_logps", "advantages", "token_weights", "temperature")


def moved(keywords: Keywords, device: torch.device) -> dict[str, Any]:
    """A scalar stays, as the kernels take one from the host."""

    def move(name: str, value: object) -> object:
        if name == "extras" and isinstance(value, Mapping):
            return moved(value, device)
        return value.to(device) if isinstance(value, Tensor) and value.ndim else value

    return {name: move(name, value) for name, value in keywords.items()}


class Packing:
    """The arguments must have been checked against the caller's shape."""

    def __init__(self, batch: ModelBatch) -> None:
        self._rows, self._shape = rows, _ = batch.rows, batch.mask_shape
        columns = rows.slots, rows.ids[rows.scored], np.repeat(np.arange(len(rows.lengths)), rows.scored_counts)
        self._slots, self._ids, self._sequences = from_host(np.stack(columns), batch.device)
        self._offsets = from_host(rows.scored_offsets, batch.device)

    def _is_per_token(self, value: object) -> bool:
        """Beside `cu_seqlens` a flat array may be too, unless it has one value for each sequence."""
        if not isinstance(value, Tensor):
            return False
        flat = self._shape[0] == 1 and value.shape == self._shape[1:] and len(value) != len(self._rows.lengths)
        return flat or value.shape == self._shape

    def _packed(self, value: Tensor) -> Tensor:
        return value.flatten()[self._slots][None] if self._is_per_token(value) else value

    def _packed_lists(self, value: Tensor) -> Tensor:
        """Of an array with a last axis K."""
        return value.flatten(0, -2)[self._slots][None]

    def _extra(self, value: Tensor | float, keywords: Keywords) -> Tensor | float:
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        if (ids := keywords.get("score_ids")) is not None:
            is_flat = keywords.get("cu_seqlens") is not None and value.shape == ids.shape[-2:]
            if value.ndim == 3 or is_flat:
                return self._packed_lists(value)
        packed = self._packed(value)
        return packed.flatten() if packed.shape[-1] == 1 else packed  # a column could pass for [N, K] with K = 1

    def _supports(self, ids: Tensor, offsets: Any) -> Keywords:
        if offsets is None:
            return {"support_ids": self._packed_lists(ids)}
        bounds = offsets.cpu().numpy() if isinstance(offsets, Tensor) else np.asarray(offsets)
        sizes = np.diff(bounds)[self._rows.slots]
        if bounds[0] < 0 or bounds[-1] > len(ids) or (np.diff(bounds) < 0).any():
            raise ValueError(
                f"support_offsets must never fall, and lie between 0 and the {len(ids)} ids in support_ids."
            )
        kept, offsets = (from_host(x, ids.device) for x in (ranges(bounds[self._rows.slots], sizes), offsets_of(sizes)))
        return {"support_ids": ids[kept], "support_offsets": offsets}

    def pack(self, keywords: Keywords, device: torch.device, sequences: bool) -> dict[str, Any]:
        """For states on `device`, which may not be where the model starts. Only a loss knows of `sequences`."""
        packed = {name: x for name, x in keywords.items() if name not in ("completion_mask", "mask", "cu_seqlens")}
        packed |= {name: self._packed(packed[name]) for name in _PER_TOKEN if name in packed}
        temperature = keywords.get("temperature")
        if isinstance(temperature, Tensor) and temperature.ndim and not self._is_per_token(temperature):
            packed["temperature"] = temperature.flatten()[self._sequences][None]
        if packed.get("support_ids") is not None:
            packed |= self._supports(packed["support_ids"], packed.get("support_offsets"))
        packed |= {"action_ids": self._ids[None], **({"cu_seqlens": self._offsets} if sequences else {})}
        if (further := packed.pop("further_ids", None)) is not None:  # to be scored after each token's own
            packed["action_ids"] = torch.cat([self._ids[None, :, None], self._packed_lists(further)], 2)
        if packed.get("score_ids") is not None:
            packed["score_ids"] = self._packed_lists(packed["score_ids"])
        if packed.get("extras") is not None:
            packed["extras"] = {name: self._extra(x, keywords) for name, x in packed["extras"].items()}
        return moved(packed, device)

    def unpack(self, values: Tensor) -> Tensor:
        """0 where a token is not scored."""
        slots = self._slots.to(values.device)
        return (
            values.new_zeros(self._shape.numel(), *values.shape[2:])
            .index_copy(0, slots, values[0])
            .unflatten(0, self._shape)
        )

    def unpack_result(self, result: GRPOLossResult[Tensor], keywords: Keywords) -> GRPOLossResult[Tensor]:
        given = keywords.get("advantages")
        advantages = result.advantages if given is None else given.detach().float()
        return dataclasses.replace(result, logps=self.unpack(result.logps), advantages=advantages)
