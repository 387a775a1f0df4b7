"""The keywords of PyTorch's public functions, as type checkers see them."""

from typing import Literal, TypeAlias

from torch import Tensor, dtype

from grpo_jax.semantics.arguments import keywords, options

BackendName: TypeAlias = Literal["triton", "native"]
DTypeLike: TypeAlias = dtype | Literal["float32", "bfloat16", "float16"]
Options: TypeAlias = options.Options[Tensor]
BatchKeywords: TypeAlias = keywords.BatchKeywords[Tensor, BackendName]
LossKeywords: TypeAlias = keywords.LossKeywords[Tensor, BackendName]
ScoringKeywords: TypeAlias = keywords.ScoringKeywords[Tensor, BackendName]
HeadLossKeywords: TypeAlias = keywords.HeadLossKeywords[Tensor, BackendName, DTypeLike]
LinearLossKeywords: TypeAlias = keywords.LinearLossKeywords[Tensor, BackendName, DTypeLike]
LinearScoringKeywords: TypeAlias = keywords.LinearScoringKeywords[Tensor, BackendName, DTypeLike]
