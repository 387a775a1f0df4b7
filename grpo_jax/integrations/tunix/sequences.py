"""The sequences of a batch, whether each has a row or several are packed into one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from grpo_jax.integrations.tunix.protocols import Config, Example


class Sequences(NamedTuple):
    mask: Array  # the tokens that count
    starts: Array | None  # in packed rows, each sequence's first token

    @classmethod
    def of(cls, example: Example) -> "Sequences":
        mask, segments = jnp.asarray(example.completion_mask, bool), example.segment_ids
        if segments is None:
            return cls(mask, None)
        return cls(mask, (segments != 0) & (jnp.diff(segments, axis=1, prepend=0) != 0))  # segment 0 is padding


def padded_length(config: Config) -> int:
    """The completions' width in the padded layout, which `"sequence-mean-token-scale"` divides by."""
    length = getattr(config, "max_response_length", None)
    if not isinstance(length, int) or length < 1:
        raise ValueError(
            "loss_agg_mode='sequence-mean-token-scale' divides by the length that completions are padded to, which "
            f"packed rows do not show. Set the config's max_response_length to that length; it is {length!r}."
        )
    return length
