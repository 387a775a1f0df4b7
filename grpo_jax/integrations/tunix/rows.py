"""Tunix's tokens, padded or packed, as rows that each get what they would get alone."""

import numpy as np
from jax import Array

from grpo_jax.arrays import to_numpy
from grpo_jax.integrations.tunix.forward import ModelTokens
from grpo_jax.models import TextRows, UnfitForTreeError, rows_of


def _padded(ids: np.ndarray, present: np.ndarray, wanted: np.ndarray | None, width: int) -> TextRows:
    """Tunix predicts a token from the column before it, even if that is padding."""
    follows, prompt = np.pad(present, ((0, 0), (1, 0)))[:, :-1], ids.shape[1] - width
    scored = follows[:, prompt:] if wanted is None else wanted
    if ((scored | present[:, prompt:]) & ~follows[:, prompt:]).any() or ((present & ~follows).sum(1) > 1).any():
        raise UnfitForTreeError("a row has padding between its tokens, or no prompt")
    return rows_of(ids, present | np.pad(scored, ((0, 0), (prompt, 0))), scored)


def _packed(ids: np.ndarray, segments: np.ndarray, positions: np.ndarray, wanted: np.ndarray | None) -> TextRows:
    """Segment 0 is padding."""
    present = segments != 0
    starts = present & (np.diff(segments, axis=1, prepend=0) != 0)
    scored, offsets = present & ~starts if wanted is None else wanted, np.append(np.flatnonzero(starts), ids.size)
    if not (scored & (starts | ~present)).any():
        rows = rows_of(ids.reshape(1, -1), present.reshape(1, -1), scored.reshape(1, -1), np.union1d(0, offsets))
        if (rows.positions == positions[present]).all():
            return rows
    raise UnfitForTreeError("a packed sequence does not count its positions from 0, or has no prompt")


def read_tokens(tokens: ModelTokens, mask: Array | None, pad_id: int) -> TextRows:
    """Without `mask`, every token of a completion is scored.

    Raises:
        UnfitForTreeError: If Tunix would give a row something else than it gets alone.
    """
    for name in ("images", "routed_experts"):
        if getattr(tokens, name) is not None:
            raise UnfitForTreeError(f"the batch has {name}")
    ids = np.concatenate([to_numpy(tokens.prompt_tokens), to_numpy(tokens.completion_tokens)], 1)
    wanted = None if mask is None else to_numpy(mask) > 0
    if tokens.segment_ids is None:
        present = ids != pad_id if tokens.token_mask is None else to_numpy(tokens.token_mask) != 0
        return _padded(ids, present, wanted, tokens.completion_tokens.shape[1])
    if tokens.segment_positions is None or tokens.prompt_tokens.shape[1]:
        raise UnfitForTreeError("the packed rows lack their positions, or have prompts apart")
    return _packed(ids, to_numpy(tokens.segment_ids), to_numpy(tokens.segment_positions), wanted)
