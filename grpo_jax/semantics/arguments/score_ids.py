"""From K score ids for each token to a batch's `score_ids`, or to a clear error."""

import numpy as np

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.tokens import Tokens
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.records import Batch, present


def parse_score_ids(tokens: Tokens[A], name: str, value: object) -> A:
    """As `[B, T, K]`."""
    ids = tokens.xp.index(checks.array(tokens.xp, name, value, "integer", tokens.like))
    if ids.ndim < 2 or not tokens.fits(ids.shape[:-1]) or not ids.shape[-1]:
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, tokens.shape))}, K] with K > 0 (some ids for each token, "
            f"padded with -1), got {list(ids.shape)}."
        )
    return ids if ids.ndim == 3 else ids[None]


def first_of(xp: Framework[A], ids: A) -> A:
    """An action for a call that has only score ids. The first is usually the likeliest, which gains most digits."""
    return xp.where(ids[..., 0] == -1, 0, ids[..., 0])


def check_score_ids(tokens: Tokens[A], name: str, ids: A, active: A | None, vocab_size: int) -> None:
    values = tokens.xp.to_numpy(ids)
    wrong = ((values < -1) | (values >= vocab_size)) & (active is None or tokens.xp.to_numpy(active)[..., None] != 0)
    if len(places := np.argwhere(wrong.reshape(*tokens.shape, ids.shape[2]))):
        raise ValueError(
            f"{name}{places[0].tolist()} is {values[wrong][0]}, outside the vocabulary [0, {vocab_size}). Pad with -1, "
            "mask that token, or check vocab_size and the tokenizer."
        )


def with_score_ids(xp: Framework[A], batch: Batch[A], name: str, ids: A, vocab_size: int) -> Batch[A]:
    """An id outside the vocabulary makes its token's action invalid, which is how the error surfaces without a sync."""
    if batch.support is not None:
        raise ValueError(
            f"{name} cannot go with support_ids, as its ids are scored over the whole vocabulary. Drop one of "
            "them. To truncate, pass the support's ids in its place, and normalise their log-probabilities."
        )
    actions = xp.where(((ids < -1) | (ids >= vocab_size)).sum(-1) > 0, -1, present(batch.actions))
    return batch._replace(actions=actions, score_ids=xp.concatenate([actions[..., None], ids], -1))
