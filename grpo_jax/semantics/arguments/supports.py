"""From `support_ids` and `support_offsets` to a `Support`, or to a clear error.

Values that cannot be read here are checked on the device, by `ObjectiveKernels.vet_supports`.
"""

from collections.abc import Mapping
from itertools import pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.tokens import Tokens
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.records import Batch, Support, present


def _offsets(tokens: Tokens[A], given: object, size: int, read: bool) -> A:
    offsets, wanted = checks.offsets(tokens.xp, "support_offsets", given, tokens.like, read), prod(tokens.shape) + 1
    if (count := len(offsets) if isinstance(offsets, list) else offsets.shape[0]) != wanted:
        raise ValueError(f"support_offsets must have {wanted} entries, one more than the tokens, got {count}.")
    if not isinstance(offsets, list):
        return tokens.xp.index(offsets)
    if offsets[0] < 0 or offsets[-1] > size or any(a > b for a, b in pairwise(offsets)):
        raise ValueError(
            f"support_offsets must never fall, and lie between 0 and the {size} ids in support_ids; got "
            f"{np.array2string(np.array(offsets), threshold=24)}."
        )
    return tokens.xp.upload(offsets, tokens.like)


def _check_values(
    xp: Framework[A], support: Support[A], vocab_size: int, active: A | None, shape: tuple[int, ...]
) -> None:
    ids = xp.to_numpy(support.ids)

    def any_in_each(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if support.starts is None:
            return np.asarray(flags.any(-1))
        before = np.append(0, flags.cumsum())
        return before[np.int64(xp.to_numpy(present(support.ends)))] > before[np.int64(xp.to_numpy(support.starts))]

    faults = {
        f"an id outside the vocabulary [0, {vocab_size}). Pad with -1": any_in_each((ids < -1) | (ids >= vocab_size)),
        "no id. List what it was drawn from": ~any_in_each(ids >= 0),
    }
    for fault, flags in faults.items():
        if len(wrong := np.argwhere((flags if active is None else flags & (xp.to_numpy(active) != 0)).reshape(shape))):
            raise ValueError(f"For the token at {wrong[0].tolist()}, support_ids has {fault}, or mask that token.")


def with_supports(
    tokens: Tokens[A], batch: Batch[A], given: Mapping[str, object], vocab_size: int, active: A | None, read: bool
) -> Batch[A]:
    xp, offsets = tokens.xp, given.get("support_offsets")
    if given.get("support_ids") is None:
        if offsets is not None:
            raise ValueError("support_offsets cuts support_ids into tokens, but there are none. Pass both.")
        return batch
    ids = xp.index(checks.array(xp, "support_ids", given["support_ids"], "integer", tokens.like))
    if offsets is None and (ids.ndim < 2 or not tokens.fits(ids.shape[:-1])):
        raise ValueError(
            f"support_ids must have shape [{', '.join(map(str, tokens.shape))}, K] (some ids for each token, padded "
            f"with -1), got {list(ids.shape)}. Flat ids need support_offsets."
        )
    if offsets is not None and ids.ndim != 1:
        raise ValueError(f"With support_offsets, support_ids must be flat, got shape {list(ids.shape)}.")
    if offsets is None:
        support = Support(ids if ids.ndim == 3 else ids[None])
    else:
        bounds, shape = _offsets(tokens, offsets, ids.shape[0], read), present(batch.actions).shape
        support = Support(ids, bounds[:-1].reshape(shape), bounds[1:].reshape(shape))
    if read:
        _check_values(xp, support, vocab_size, active, tokens.shape)
    return batch._replace(support=support)
