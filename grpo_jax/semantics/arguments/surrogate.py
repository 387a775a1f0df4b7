"""The caller's own surrogate. Each twin's `surrogate` module maps it over tokens and differentiates it."""

from typing import NamedTuple

from grpo_jax.semantics.arguments.options import SurrogateFunction
from grpo_jax.semantics.namespace import A, Framework

CALLING_RULE = (
    "surrogate is called as surrogate(logp, old_logp, advantage, **extras) under vmap, on one token's scalars. Select "
    "with where, not if. Pass anything that differs between tokens or sequences in extras. With score_ids it also gets "
    "the keyword score_logps, a vector of K."
)
SCORE_LOGPS = "score_logps"


class CustomSurrogate(NamedTuple):
    function: SurrogateFunction
    names: tuple[str, ...]  # of its keywords: any `SCORE_LOGPS`, and then the batch's extras

    @property
    def differentiated(self) -> tuple[int, ...]:
        """Among the arrays that `loss` takes."""
        return (0, 3) if self.names[:1] == (SCORE_LOGPS,) else (0,)

    @property
    def extras(self) -> tuple[str, ...]:
        return self.names[len(self.differentiated) - 1 :]

    def loss(self, xp: Framework[A], logp: A, old_logp: A, advantage: A, *extras: A) -> A:
        """Of one token, in float32."""
        value = self.function(logp, old_logp, advantage, **dict(zip(self.names, extras, strict=True)))
        if not xp.is_array(value) or not xp.dtype_name(value).startswith(("float", "bfloat")):
            found = f"an array of {xp.dtype_name(value)}" if xp.is_array(value) else type(value).__name__
            raise TypeError(f"surrogate must return a token's loss as one floating-point array, got {found}.")
        if value.ndim != 0:
            raise ValueError(f"surrogate must return a scalar, the loss of one token, got shape {list(value.shape)}.")
        return xp.float32(value)
