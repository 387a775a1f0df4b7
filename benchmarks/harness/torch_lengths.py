"""A PyTorch program's arguments at other sequence lengths."""

from typing import Any

import torch
from torch import Tensor

from harness.framework import Arrays
from workloads.cases import Call, Shape
from workloads.lengths import longest
from workloads.problems import beta_of

_PER_TOKEN = ("ids", "old_logps", "ref_logps", "by_ratio", "by_kl", "temperature", "support_ids")


class Resized:
    """Each row keeps its own token, so no ratio comes to be clipped."""

    def __init__(self, shape: Shape, call: Call, inputs: Arrays, arrays: dict[str, Tensor]) -> None:
        self.shape, self.call, self.head, self.arrays = shape, call, inputs[1:], arrays
        self.trained = inputs[0].requires_grad
        self.active = arrays["mask"].sum().item() / shape.rows
        self.flat_support = "support_offsets" in arrays
        per_token = {
            name: x.view(shape.sequences, -1, *x.shape[2:])
            for name, x in arrays.items()
            if name in _PER_TOKEN and not (name == "support_ids" and self.flat_support)
        }
        if call.spare_row:  # it repeats row 0
            per_token = {name: torch.cat([x, x[:, :1]], 1) for name, x in per_token.items()}
        per_row = {"scores": inputs[0].detach(), "ref_logits": arrays.get("ref_logits"), **per_token}
        more = shape.sequences * (longest(shape) - shape.tokens)
        rows = {name: x.flatten(0, 1) for name, x in per_row.items() if x is not None}
        self.rows = {name: torch.cat([x, x[:more]]) for name, x in rows.items()}
        if self.flat_support:
            ids, offsets = arrays["support_ids"], arrays["support_offsets"]
            self.support_ids = torch.cat([ids, ids])
            self.support_offsets = torch.cat([offsets, offsets[1:] + len(ids)])

    def at(self, length: int) -> tuple[Arrays, dict[str, Any]]:
        layout = self.shape.sequences, length + self.call.spare_row
        cut = {name: x[: layout[0] * layout[1]].unflatten(0, layout) for name, x in self.rows.items()}
        tokens = {name: cut.pop(name)[:, :length].contiguous() for name in _PER_TOKEN if name in cut}
        # A half rounds to even, so a pair of lengths has as many active tokens as two of their mean.
        active = torch.arange(length, device=cut["scores"].device) < round(self.active * length)
        tokens["mask"] = active.to(self.arrays["mask"].dtype).repeat(layout[0], 1)
        if self.call.packed:
            tokens = {name: x.flatten() for name, x in tokens.items()}
            tokens["cu_seqlens"] = (self.arrays["cu_seqlens"].long() * length // self.shape.tokens).int()
        if self.flat_support:
            offsets = self.support_offsets[: layout[0] * length + 1]
            tokens |= {"support_ids": self.support_ids[: int(offsets[-1])], "support_offsets": offsets}
        inputs = cut.pop("scores").detach().requires_grad_(self.trained), *self.head
        return inputs, {**self.arrays, **cut, **tokens, "beta": beta_of(self.call) * length / self.shape.tokens}
