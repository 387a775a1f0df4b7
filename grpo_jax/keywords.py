"""The keywords of JAX's public functions, as type checkers see them."""

from typing import Literal, TypeAlias

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from grpo_jax.semantics.arguments import keywords, options

ArrayLike: TypeAlias = Array | np.ndarray
BackendName: TypeAlias = Literal["pallas", "xla"]
Options: TypeAlias = options.Options[ArrayLike]
BatchKeywords: TypeAlias = keywords.BatchKeywords[ArrayLike, BackendName]
LossKeywords: TypeAlias = keywords.LossKeywords[ArrayLike, BackendName]
ScoringKeywords: TypeAlias = keywords.ScoringKeywords[ArrayLike, BackendName]
LinearLossKeywords: TypeAlias = keywords.LinearLossKeywords[ArrayLike, BackendName, DTypeLike]
HeadLossKeywords: TypeAlias = keywords.HeadLossKeywords[ArrayLike, BackendName, DTypeLike]
LinearScoringKeywords: TypeAlias = keywords.LinearScoringKeywords[ArrayLike, BackendName, DTypeLike]
