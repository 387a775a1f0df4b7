"""The two things that a model's tokens can be scored from, behind one interface: its head's operands, or its logits.

In both, the last row follows the last token, and `tokens` rows before it score the completion.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import grpo_torch
from grpo_jax.semantics.options import checked_softmax
from grpo_torch import GRPOLossResult
from grpo_torch.integrations.transformers.tail import Tail
from grpo_torch.sources.chunks import default_chunk_tokens

Keywords: TypeAlias = Mapping[str, Any]  # each function that gets them checks them

_ONLY_FOR_A_HEAD = ("logits_dtype", "chunk_tokens", "entropy_bonus")
_FOR_RANKS = ("dp_group", "preflight", "num_vocab_tiles")


def _placed(rows: Tensor, tokens: int, keywords: Keywords) -> tuple[Tensor, Keywords]:
    """Adds the shift, and follows a model that ends on another device than it starts on."""
    if rows.shape[1] == tokens:  # the first token, which nothing predicts, is masked
        rows = torch.nn.functional.pad(rows, (0, 0, 1, 0))
    moved = {
        name: value.to(rows.device) if isinstance(value, Tensor) and value.ndim else value
        for name, value in keywords.items()
    }
    if isinstance(extras := keywords.get("extras"), dict):
        moved["extras"] = tree_map_only(Tensor, lambda x: x.to(rows.device), extras)
    return rows, {**moved, "logits_offset": rows.shape[1] - tokens - 1}


class LinearHead(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    tail: Tail
    tokens: int
    logits_dtype: torch.dtype | None = None

    def _after_tail(self, keywords: Keywords) -> Keywords:
        """The caller's scale, cap and vocabulary size apply to the model's logits, and so after the model's own."""
        asked = checked_softmax(**{name: keywords[name] for name in Tail._fields if name in keywords})
        scale, cap = asked["logit_scale"], asked["softcap"]
        if self.tail.softcap is not None:
            if cap is not None:
                raise ValueError(f"The model already caps its logits at {self.tail.softcap:g}. Leave softcap out.")
            cap = scale * self.tail.softcap
        size = min(filter(None, (asked["vocab_size"], self.tail.vocab_size)), default=None)
        return Tail(scale * self.tail.logit_scale, cap, size)._asdict()

    def _arguments(self, keywords: Keywords) -> Keywords:
        hidden, placed = _placed(self.hidden, self.tokens, keywords)
        head: dict[str, object] = {
            "hidden": hidden,
            "weight": self.weight,
            "bias": self.bias,
            "logits_dtype": self.logits_dtype,
        }
        if self.weight.dtype == torch.float32:  # smaller chunks make up for float32 logits, or for autocast's copy
            head["chunk_tokens"] = default_chunk_tokens(hidden.shape[-1]) // 2
        return {**head, **placed, **self._after_tail(keywords)}

    def loss(self, keywords: Keywords) -> GRPOLossResult[Tensor]:
        return grpo_torch.linear_grpo_loss(**self._arguments(keywords))

    def logps(self, keywords: Keywords) -> Tensor:
        return grpo_torch.linear_token_logps(**self._arguments(keywords))

    def logps_and_entropy(self, keywords: Keywords) -> tuple[Tensor, Tensor]:
        return grpo_torch.linear_token_logps_and_entropy(**self._arguments(keywords))


class Logits(NamedTuple):
    logits: Tensor
    tokens: int

    def _arguments(self, keywords: Keywords, on_ranks: bool = False) -> tuple[Tensor, Keywords]:
        unused = _ONLY_FOR_A_HEAD if on_ranks else (*_ONLY_FOR_A_HEAD, *_FOR_RANKS)
        return _placed(self.logits, self.tokens, {k: v for k, v in keywords.items() if k not in unused})

    def loss(self, keywords: Keywords) -> GRPOLossResult[Tensor]:
        tiles = keywords.get("num_vocab_tiles")
        if keywords.get("dp_group") is None and tiles is None:
            logits, arguments = self._arguments(keywords)
            return grpo_torch.grpo_loss(logits, **arguments)
        logits, arguments = self._arguments({**keywords, "num_vocab_tiles": 1 if tiles is None else tiles}, True)
        return grpo_torch.distributed_grpo_loss(logits, **arguments)

    def logps(self, keywords: Keywords) -> Tensor:
        logits, arguments = self._arguments(keywords)
        return grpo_torch.token_logps(logits, **arguments)

    def logps_and_entropy(self, keywords: Keywords) -> tuple[Tensor, Tensor]:
        logits, arguments = self._arguments(keywords)
        return grpo_torch.token_logps_and_entropy(logits, **arguments)


Scorer: TypeAlias = LinearHead | Logits
