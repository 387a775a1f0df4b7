"""A batch's distinct prefixes, for a model of your own."""

import torch
from torch import Tensor

from grpo_jax.semantics.tree import builder as shared
from grpo_torch.arrays import xp
from grpo_torch.autodiff import breaks_the_graph


@breaks_the_graph
def token_tree(
    input_ids: Tensor, attention_mask: Tensor | None = None, *, size: int | None = None
) -> shared.TokenTree[Tensor]:
    """The rows as one sequence without padding, in which a prefix that several rows share stands once.

    Run a model on `ids` at `positions`, and its attention on the rows that `index` gathers. Its output at `index` is
    then what each row would give alone. The tree is built on the host, and returned on the device of `input_ids`.

    Args:
        input_ids: `[B, L]`, in any order.
        attention_mask: `[B, L]`, with 0 at padding, which may lie anywhere.
        size: Pads the tree to this length, with tokens that attend only to themselves.

    >>> tree = token_tree(torch.tensor([[5, 6, 7], [5, 6, 8]]))
    >>> tree.ids.tolist(), tree.ends.tolist(), tree.index.tolist()
    ([5, 6, 7, 8], [4, 4, 3, 4], [[0, 1, 2], [0, 1, 3]])
    """
    return shared.token_tree(xp, lambda x: torch.from_numpy(x).to(input_ids.device), input_ids, attention_mask, size)
