"""A batch's distinct prefixes, for a model of your own."""

import jax
import numpy as np
from jax.typing import ArrayLike

from grpo_jax.arrays import xp
from grpo_jax.semantics.tree import builder as shared


def token_tree(
    input_ids: ArrayLike, attention_mask: ArrayLike | None = None, *, size: int | None = None
) -> shared.TokenTree[jax.Array]:
    """The rows as one sequence without padding, in which a prefix that several rows share stands once.

    Run a model on `ids` at `positions`, and its attention on the rows that `index` gathers. Its output at `index` is
    then what each row would give alone. The tree is built on the host, so call this outside `jit`.

    Args:
        input_ids: `[B, L]`, in any order.
        attention_mask: `[B, L]`, with 0 at padding, which may lie anywhere.
        size: Pads the tree to this length, with tokens that attend only to themselves, so that `jit` compiles once.

    >>> tree = token_tree(np.array([[5, 6, 7], [5, 6, 8]]))
    >>> tree.ids.tolist(), tree.ends.tolist(), tree.index.tolist()
    ([5, 6, 7, 8], [4, 4, 3, 4], [[0, 1, 2], [0, 1, 3]])
    """
    return shared.token_tree(xp, lambda x: jax.device_put(x.astype(np.int32)), input_ids, attention_mask, size)
