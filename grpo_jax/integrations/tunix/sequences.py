"""The sequences of a batch, whether each has a row or several are packed into one."""

from typing import NamedTuple

import jax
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

    def totals(self, values: Array) -> Array:
        """For each token, the sum of `values` over the tokens that count in its sequence."""
        values = jnp.where(self.mask, values, 0.0)
        if self.starts is None:
            return jnp.broadcast_to(values.sum(axis=1, keepdims=True), values.shape)

        def in_row(row: Array, index: Array) -> Array:
            return jax.ops.segment_sum(row, index, len(row) + 1, indices_are_sorted=True)[index]

        return jax.vmap(in_row)(values, jnp.cumsum(self.starts, axis=1))

    def lengths(self) -> Array:
        """For each token, how many count in its sequence."""
        return self.totals(jnp.ones(self.mask.shape))

    def count_not_empty(self) -> Array:
        has_tokens = self.lengths() > 0
        return (has_tokens[:, 0] if self.starts is None else has_tokens & self.starts).sum()


def padded_length(example: Example, config: Config) -> int:
    """The completions' width in the padded layout, which `"sequence-mean-token-scale"` divides by."""
    if example.segment_ids is None:
        return example.completion_ids.shape[1]
    length = getattr(config, "max_response_length", None)
    if not isinstance(length, int) or length < 1:
        raise ValueError(
            "loss_agg_mode='sequence-mean-token-scale' divides by the length that completions are padded to, which "
            f"packed rows do not show. Set the config's max_response_length to that length; it is {length!r}."
        )
    return length
