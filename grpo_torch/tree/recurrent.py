"""The gated delta rule on a tree's segments, by a function that knows only sequences: fla's, or transformers' own."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo_jax.semantics.tree.builder import Ints, offsets_of
from grpo_jax.semantics.tree.segments import BLANK, Call
from grpo_torch.arrays import from_host

Rule: TypeAlias = Callable[..., tuple[Tensor, Tensor]]
"""From `(query, key, value, g=, beta=, initial_state=, output_final_state=)` to the outputs and the final states."""


class _Step:
    """One call. If it is `packed`, each lead is a sequence of its own, so no operand has to be gathered."""

    def __init__(self, call: Call, call_offsets: Ints, lead: int, packed: bool, device: torch.device) -> None:
        self.hands_on, self.lead, self.count = call.hands_on, lead, len(call.lengths)
        self.size = int(call.widths.sum()) + lead * self.count
        owners = np.searchsorted(call_offsets, call.parents, "right") - 1
        self.earlier: list[int] = np.unique(owners[call.parents != BLANK]).tolist()  # the calls of the parents
        known = np.concatenate([[BLANK], *(np.arange(*call_offsets[n : n + 2]) for n in self.earlier)])
        parents = np.searchsorted(known, call.parents)
        self.bounds, self.is_real = dict[str, Tensor](), None
        if packed:
            parents = np.stack([np.zeros_like(parents), parents], 1).ravel()
            bounds = offsets_of(np.stack([np.full(self.count, lead), call.widths], 1).ravel())
            self.bounds = {"cu_seqlens": from_host(bounds, device), "cu_seqlens_cpu": torch.from_numpy(bounds)}
        elif call.hands_on:
            self.is_real = from_host((np.arange(call.widths[0]) < call.lengths[:, None])[..., None], device)
        self.parents = from_host(parents, device)

    def run(
        self, rule: Rule, operands: Sequence[Tensor], finals: list[Tensor], options: dict[str, object]
    ) -> tuple[Tensor, Tensor]:
        if not self.bounds:
            operands = [x[0].unflatten(0, (self.count, -1))[:, self.lead :] for x in operands]
        *heads, g, beta = operands
        if self.is_real is not None:  # padding must neither decay the state nor write to it
            g, beta = g * self.is_real, beta * self.is_real
        states = [finals[number] for number in self.earlier]
        first = torch.cat([torch.zeros_like(states[0][:1]), *states]).index_select(0, self.parents) if states else None
        own = {"initial_state": first, "output_final_state": self.hands_on, **self.bounds}
        output, final = rule(*heads, g=g, beta=beta, **{**options, **own})
        if self.hands_on and len(final) != len(self.parents):  # on a GPU, an index out of range would end the process
            raise ValueError(f"The delta rule gave {len(final)} final states for {len(self.parents)} sequences.")
        if self.bounds:
            return output, final[1::2] if self.hands_on else final
        return pad(output, (0, 0, 0, 0, self.lead, 0)).flatten(0, 1)[None], final


class Recurrence:
    """The calls of `Leaves.with_states`, on a device."""

    def __init__(self, calls: Sequence[Call], lead: int, packed: bool, device: torch.device) -> None:
        offsets = offsets_of([len(call.lengths) for call in calls])
        self._steps = [_Step(call, offsets, lead, packed, device) for call in calls]

    def __call__(self, rule: Rule, *operands: Tensor, **options: object) -> Tensor:
        """The operands are the query, key, value, g and beta of the unrolled tree. A lead's output means nothing."""
        outputs, finals, sizes = list[Tensor](), list[Tensor](), [step.size for step in self._steps]
        parts = (x.split(sizes, 1) if len(sizes) > 1 else [x] for x in operands)
        for step, *own in zip(self._steps, *parts, strict=True):
            output, final = step.run(rule, own, finals, options)
            outputs.append(output)
            finals.append(final)
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
