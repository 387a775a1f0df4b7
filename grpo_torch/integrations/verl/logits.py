"""An engine's logits, whole or split along the vocabulary, and the two ways in which we read them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_torch.distributed.functions import distributed_token_logps, distributed_token_logps_and_entropy
from grpo_torch.distributed.ranks import ProcessGroup
from grpo_torch.integrations.verl.labels import Labels
from grpo_torch.logps import token_logps, token_logps_and_entropy

MIN_TEMPERATURE = 1e-8  # verl's floor


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return values.max(-1, keepdim=True) if count == 1 else values.topk(count, sorted=False)  # `max` takes one pass


def _side_by_side(values: Tensor, group: "torch.distributed.ProcessGroup") -> Tensor:
    parts = [values.new_empty(values.shape) for _ in range(group.size())]
    torch.distributed.all_gather(parts, values.contiguous(), group=group)
    return torch.cat(parts, -1)


class Logits(NamedTuple):
    """As in verl, the columns with which Megatron pads the vocabulary are part of the softmax."""

    values: Tensor  # not divided by the temperature
    temperature: Tensor | float = 1.0
    mask: Tensor | None = None
    group: ProcessGroup = None  # the ranks that hold equal shards of the vocabulary

    @property
    def vocab_size(self) -> int:
        return self.values.shape[-1] * (1 if self.group is None else self.group.size())

    def score(self, ids: Tensor, *, with_entropy: bool = False, overwrite: bool = False) -> dict[str, Tensor]:
        """`"log_probs"` in the shape of `ids`, and perhaps `"entropy"`, from one read and at most one all-gather."""
        whole = token_logps_and_entropy if with_entropy else token_logps
        sharded = distributed_token_logps_and_entropy if with_entropy else distributed_token_logps
        safe, score = Labels.within(self.vocab_size, ids), functools.partial(whole)
        if self.group is not None:  # Equal shards need no preflight, and a tile for each rank fits any width.
            score = functools.partial(sharded, tp_group=self.group, num_vocab_tiles=self.group.size(), preflight=False)
        scores = score(self.values, safe.ids, self.mask, temperature=self.temperature, inplace_backward=overwrite)
        if isinstance(scores, Tensor):
            return {"log_probs": safe.zero_outside(scores)}
        return {"log_probs": safe.zero_outside(scores[0]), "entropy": scores[1]}

    def likeliest(self, count: int) -> Tensor:
        """The global ids of each token's `count` largest logits, in no order."""
        width = self.values.shape[-1]
        largest, columns = _largest(self.values.detach(), min(count, width))
        if self.group is None or self.group.size() == 1:
            return columns
        ids = _side_by_side(columns + self.group.rank() * width, self.group)
        return ids.gather(-1, _largest(_side_by_side(largest, self.group), count)[1])
