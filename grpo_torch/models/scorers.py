"""The two things that a model's tokens can be scored from, behind one interface: its head's operands, or its logits.

Both have one row for each scored token. Their keywords and results have the shape of the caller's `completion_mask`.
"""

from math import inf
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from grpo_jax.semantics.arguments.options import checked_softmax
from grpo_jax.semantics.result import GRPOLossResult
from grpo_jax.semantics.sources.head.plan import default_chunk_tokens
from grpo_torch.distributed.functions import distributed_grpo_loss
from grpo_torch.linear import linear_grpo_loss, linear_token_logps, linear_token_logps_and_entropy
from grpo_torch.logps import token_logps, token_logps_and_entropy
from grpo_torch.loss import grpo_loss
from grpo_torch.models.lm_head.intercept import HeadOperands
from grpo_torch.models.lm_head.transform import LogitTransform
from grpo_torch.models.packing import Keywords, Packing
from grpo_torch.sources.head import LEAST_CHUNK_TOKENS

_ONLY_FOR_A_HEAD = ("logits_dtype", "chunk_tokens", "entropy_bonus")
_FOR_RANKS = ("dp_group", "preflight", "num_vocab_tiles")
_RANKED = 1024  # tokens whose logits are searched at a time


def _largest(logits: Tensor, count: int) -> Tensor:
    return logits.detach().topk(min(count, logits.shape[1]), sorted=False).indices


class HeadScorer(NamedTuple):
    operands: HeadOperands
    transform: LogitTransform
    packing: Packing

    @property
    def columns(self) -> int:
        return self.transform.vocab_size or len(self.operands.weight)

    def _after_transform(self, keywords: Keywords) -> LogitTransform:
        """The caller's scale, cap and vocabulary size apply to the model's logits, and so after the model's own."""
        asked = checked_softmax(**{name: keywords[name] for name in LogitTransform._fields if name in keywords})
        scale, cap = asked["logit_scale"], asked["softcap"]
        if self.transform.softcap is not None:
            if cap is not None:
                raise ValueError(f"The model already caps its logits at {self.transform.softcap:g}. Leave softcap out.")
            cap = scale * self.transform.softcap
        size = min(filter(None, (asked["vocab_size"], self.transform.vocab_size)), default=None)
        return LogitTransform(scale * self.transform.logit_scale, cap, size)

    def _arguments(self, keywords: Keywords, sequences: bool = False) -> Keywords:
        hidden, weight, logits_dtype = self.operands.for_kernels()
        head: dict[str, object] = {
            "hidden": hidden[None],
            "weight": weight,
            "bias": self.operands.bias,
            "logits_dtype": logits_dtype,
        }
        if weight.dtype == torch.float32:  # smaller chunks make up for float32 logits, or for autocast's copy
            head["chunk_tokens"] = default_chunk_tokens(hidden.shape[-1], LEAST_CHUNK_TOKENS) // 2
        return {
            **head,
            **self.packing.pack(keywords, hidden.device, sequences),
            **self._after_transform(keywords)._asdict(),
        }

    def with_copied_head(self) -> "HeadScorer":
        _, weight, bias, _ = self.operands
        copies = self.operands._replace(weight=weight.clone(), bias=None if bias is None else bias.clone())
        return self._replace(operands=copies)

    def as_second_head(self, keywords: Keywords) -> Keywords:
        """The keywords that make this head the reference of another's loss."""
        (hidden, weight, bias, _), transform = self.operands, self._after_transform(keywords)
        return {
            "ref_hidden": hidden[None],
            "ref_weight": weight.detach()[: self.columns],
            "ref_bias": None if bias is None else bias.detach()[: self.columns],
            "ref_logit_scale": transform.logit_scale,
            "ref_softcap": transform.softcap or inf,
        }

    def multiplied_out(self) -> "LogitsScorer":
        hidden, weight, bias, _ = self.operands  # whose dtypes may differ, if its pass had an autocast of its own
        logits = nn.functional.linear(hidden.to(weight.dtype), weight, bias)[:, : self.columns]
        return LogitsScorer(
            logits if self.transform == LogitTransform() else self.transform(logits.float()), self.packing
        )

    @torch.no_grad()
    def likeliest(self, count: int) -> Tensor:
        """The ids of each token's largest logits, in no order."""
        parts = (self._replace(operands=self.operands._replace(hidden=x)) for x in self.operands.hidden.split(_RANKED))
        return self.packing.unpack(torch.cat([_largest(part.multiplied_out().logits, count) for part in parts])[None])

    def loss(self, keywords: Keywords) -> GRPOLossResult[Tensor]:
        return self.packing.unpack_result(linear_grpo_loss(**self._arguments(keywords, True)), keywords)

    def logps(self, keywords: Keywords) -> Tensor:
        return self.packing.unpack(linear_token_logps(**self._arguments(keywords)))

    def logps_and_entropy(self, keywords: Keywords) -> tuple[Tensor, Tensor]:
        logps, entropy = linear_token_logps_and_entropy(**self._arguments(keywords))
        return self.packing.unpack(logps), self.packing.unpack(entropy)


class LogitsScorer(NamedTuple):
    logits: Tensor
    packing: Packing

    @property
    def columns(self) -> int:
        return self.logits.shape[-1]

    def multiplied_out(self) -> "LogitsScorer":
        return self

    def likeliest(self, count: int) -> Tensor:
        return self.packing.unpack(_largest(self.logits, count)[None])

    def _arguments(self, keywords: Keywords, sequences: bool = False, on_ranks: bool = False) -> Keywords:
        unused = _ONLY_FOR_A_HEAD if on_ranks else (*_ONLY_FOR_A_HEAD, *_FOR_RANKS)
        return self.packing.pack({k: v for k, v in keywords.items() if k not in unused}, self.logits.device, sequences)

    def loss(self, keywords: Keywords) -> GRPOLossResult[Tensor]:
        tiles = keywords.get("num_vocab_tiles")
        if keywords.get("dp_group") is None and tiles is None:
            result = grpo_loss(self.logits[None], **self._arguments(keywords, True))
        else:
            arguments = self._arguments({**keywords, "num_vocab_tiles": 1 if tiles is None else tiles}, True, True)
            result = distributed_grpo_loss(self.logits[None], **arguments)
        return self.packing.unpack_result(result, keywords)

    def logps(self, keywords: Keywords) -> Tensor:
        return self.packing.unpack(token_logps(self.logits[None], **self._arguments(keywords)))

    def logps_and_entropy(self, keywords: Keywords) -> tuple[Tensor, Tensor]:
        logps, entropy = token_logps_and_entropy(self.logits[None], **self._arguments(keywords))
        return self.packing.unpack(logps), self.packing.unpack(entropy)


Scorer: TypeAlias = HeadScorer | LogitsScorer
