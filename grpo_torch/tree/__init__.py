"""A batch's distinct prefixes, and attention on them, for a model of your own."""

from typing import Literal

import torch
from torch import Tensor

from grpo_jax.semantics.tree import interface as shared
from grpo_jax.semantics.tree.interface import TokenTree
from grpo_jax.semantics.tree.schedule import Schedule
from grpo_torch.arrays import xp
from grpo_torch.autodiff import breaks_the_graph
from grpo_torch.tree.attention import attend, autocast_dtype
from grpo_torch.tree.paths import uploaded

# An attribute of a tree's `index`. On the tuple, the compiler would not see it, and DDP and FSDP would drop it.
_SCHEDULE = "_grpo_schedule"


@breaks_the_graph
def token_tree(
    input_ids: Tensor, attention_mask: Tensor | None = None, *, size: int | None = None
) -> TokenTree[Tensor]:
    """The rows as one sequence without padding, in which a prefix that several rows share stands once.

    Run a model on `ids` at `positions`, with `tree_attention` in place of its attention. Its output at `index` is then
    what each row would give alone. The tree is built on the host, and returned on the device of `input_ids`.

    Args:
        input_ids: `[B, L]`, in any order.
        attention_mask: `[B, L]`, with 0 at padding, which may lie anywhere.
        size: Pads the tree to this length, with tokens that no row has.

    >>> tree = token_tree(torch.tensor([[5, 6, 7], [5, 6, 8]]))
    >>> tree.ids.tolist(), tree.ends.tolist(), tree.index.tolist()
    ([5, 6, 7, 8], [4, 4, 3, 4], [[0, 1, 2], [0, 1, 3]])
    """
    tree, schedule = shared.token_tree(
        xp, lambda x: torch.from_numpy(x).to(input_ids.device), input_ids, attention_mask, size, fixed=size is not None
    )
    setattr(tree.index, _SCHEDULE, uploaded(schedule, input_ids.device))
    return tree


@breaks_the_graph
def _found_again(tree: TokenTree[Tensor]) -> Schedule[Tensor]:
    setattr(tree.index, _SCHEDULE, schedule := uploaded(shared.lost_schedule(xp, tree, fixed=False), tree.ids.device))
    return schedule


def schedule_of(tree: TokenTree[Tensor]) -> Schedule[Tensor]:
    return getattr(tree.index, _SCHEDULE) if hasattr(tree.index, _SCHEDULE) else _found_again(tree)


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: TokenTree[Tensor],
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: Literal["triton", "native"] | None = None,
) -> Tensor:
    """Gives each token of a tree the causal attention of its own row, as `[N, heads, Dv]`.

    Args:
        query: `[N, heads, D]`, in the order of `tree.ids`. Autocast applies to it, and to `key` and `value`.
        key: `[N, kv_heads, D]`. Each key head serves `heads / kv_heads` neighbouring heads.
        value: `[N, kv_heads, Dv]`.
        tree: From `token_tree`. The tokens that its `size` adds get zeros.
        scale: Of the scores. The default is `D ** -0.5`.
        window: A token sees this many of its row's tokens, itself included.
        softcap: Replaces a scaled score s with `softcap * tanh(s / softcap)`.
        sinks: `[heads]` logits that join each softmax's sum. They have a gradient.
        backend: By default, the fastest that can run.

    >>> tree, zeros = token_tree(torch.tensor([[5, 6], [5, 7]])), torch.zeros(3, 1, 1)
    >>> tree_attention(zeros, zeros, torch.tensor([0.0, 2, 4]).view(3, 1, 1), tree).flatten().tolist()
    [0.0, 1.0, 2.0]
    """
    cast = [x.to(autocast_dtype(x)) if isinstance(x, Tensor) else x for x in (query, key, value)]
    query, key, value, sinks = shared.checked_operands(xp, cast[0], cast[1], cast[2], tree, sinks)
    attention = shared.attention_of(query.shape[2], scale, window, softcap)
    schedule = schedule_of(tree)
    return attend(query, key, value, sinks, schedule, attention, backend)
