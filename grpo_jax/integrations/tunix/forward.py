"""Calls a model with the padded inputs that Tunix gives it, and scores a head."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from tunix.rl import common

from grpo_jax import linear_token_logps_and_entropy
from grpo_jax.integrations.versions import is_newer
from grpo_jax.models import Head, OtherHead, Program, find_head
from grpo_jax.semantics.sources.head.plan import default_chunk_tokens
from grpo_jax.sources.head import LEAST_CHUNK_TOKENS


class ModelTokens(NamedTuple):
    """The model's inputs, under the names that they have in `compute_per_token_logps`."""

    prompt_tokens: Array
    completion_tokens: Array
    images: Array | None = None
    segment_ids: Array | None = None
    segment_positions: Array | None = None
    routed_experts: Array | None = None
    token_mask: Array | None = None


class ScoringOptions(NamedTuple):
    """The static arguments of `compute_per_token_logps`."""

    pad_id: int
    eos_id: int
    temperature: float | None = 1.0
    stop_gradient: bool = True
    return_entropy: bool = False
    chunk_size: int = 0


def _logits(model: nnx.Module, tokens: ModelTokens, pad_id: int, eos_id: int) -> Array:
    segments = tokens.segment_ids
    ids, positions, attention_mask, not_padding = common.process_ids(
        tokens.prompt_tokens,
        tokens.completion_tokens,
        pad_id,
        eos_id,
        segments,
        tokens.segment_positions,
        token_mask=tokens.token_mask,
    )
    if segments is not None and not is_newer("tunix"):
        # Tunix passes no mask. Without flash attention its models then see later tokens, and some see other sequences.
        attention_mask = jnp.tril(segments[:, :, None] == segments[:, None, :])
    keywords = {"positions": positions, "cache": None, "attention_mask": attention_mask}
    if common.model_call_contains(model, "segment_ids"):
        segments = not_padding if segments is None else segments
        # Tunix's attention kernels need a token in every row, even in one that pads the batch.
        keywords["segment_ids"] = segments.at[:, 0].add((~segments.any(axis=1)).astype(segments.dtype))
    if tokens.images is not None:
        keywords["images"] = tokens.images
    if tokens.routed_experts is not None and common.model_call_contains(model, "forced_routed_experts"):
        keywords["forced_routed_experts"] = common.decode_routed_experts_jax(tokens.routed_experts)
    return model(ids, **keywords)[0]


def run_to_head(
    graphdef: nnx.GraphDef, state: nnx.State, tokens: ModelTokens, pad_id: int, eos_id: int
) -> Head | OtherHead:
    """Each sequence of a packed row attends as it would in a row of its own."""

    def logits_of(state: nnx.State) -> Array:
        return _logits(nnx.merge(graphdef, state), tokens, pad_id, eos_id)

    return find_head(Program(logits_of, state))


def from_head(head: Head, ids: Array, mask: Array | None, options: ScoringOptions, rows: int) -> tuple[Array, Array]:
    """The log-probabilities and the entropy. Tunix's chunks have `chunk_size` tokens of each of its `rows`."""
    chunk_tokens, default = options.chunk_size * rows, default_chunk_tokens(head.weight.shape[1], LEAST_CHUNK_TOKENS)
    return linear_token_logps_and_entropy(
        **head._asdict(),
        action_ids=ids,
        mask=mask,
        temperature=options.temperature or 1.0,  # 0 means greedy sampling
        chunk_tokens=chunk_tokens if 0 < chunk_tokens < default else None,
    )
