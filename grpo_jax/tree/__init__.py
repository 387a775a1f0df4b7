"""A batch's distinct prefixes, and attention on them, for a model of your own."""

from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from grpo_jax.arrays import xp
from grpo_jax.semantics.tree import interface as shared
from grpo_jax.semantics.tree.builder import Ints
from grpo_jax.semantics.tree.interface import TokenTree
from grpo_jax.semantics.tree.schedule import Schedule, Tables, paging_of
from grpo_jax.tree.attention import attend

_LEAVES = (*TokenTree._fields, "_schedule", "_paging")


def _from_leaves(_: None, leaves: Iterable[Any]) -> TokenTree[Array]:
    *fields, schedule, paging = leaves
    tree = TokenTree(*fields)
    tree._schedule, tree._paging = schedule, paging
    return tree


jax.tree_util.register_pytree_with_keys(
    TokenTree, lambda tree: ([(jax.tree_util.GetAttrKey(x), getattr(tree, x)) for x in _LEAVES], None), _from_leaves
)


def _upload(values: Any) -> Any:
    return jax.device_put(jax.tree.map(lambda x: x.astype(np.int32), values))


def _tables(schedule: Schedule[Ints]) -> Tables[Array]:
    return _upload(Tables(schedule, paging_of(schedule)))


def token_tree(
    input_ids: ArrayLike, attention_mask: ArrayLike | None = None, *, size: int | None = None
) -> TokenTree[Array]:
    """The rows as one sequence without padding, in which a prefix that several rows share stands once.

    Run a model on `ids` at `positions`, with `tree_attention` in place of its attention. Its output at `index` is then
    what each row would give alone. The tree is built on the host, so call this outside `jit`.

    Args:
        input_ids: `[B, L]`, in any order.
        attention_mask: `[B, L]`, with 0 at padding, which may lie anywhere.
        size: Pads the tree to this length, with tokens that no row has, so that `jit` compiles once.

    >>> tree = token_tree(np.array([[5, 6, 7], [5, 6, 8]]))
    >>> tree.ids.tolist(), tree.ends.tolist(), tree.index.tolist()
    ([5, 6, 7, 8], [4, 4, 3, 4], [[0, 1, 2], [0, 1, 3]])
    """
    tree, schedule = shared.token_tree(xp, _upload, input_ids, attention_mask, size, fixed=True)
    tree._schedule, tree._paging = _tables(schedule)
    return tree


def tree_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    tree: TokenTree[Array],
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    backend: Literal["pallas", "xla"] | None = None,
) -> Array:
    """Gives each token of a tree the causal attention of its own row, as `[N, heads, Dv]`.

    Args:
        query: `[N, heads, D]`, in the order of `tree.ids`.
        key: `[N, kv_heads, D]`. Each key head serves `heads / kv_heads` neighbouring heads.
        value: `[N, kv_heads, Dv]`.
        tree: From `token_tree`. Under `jit` it is traced. The tokens that its `size` adds get zeros.
        scale: Of the scores. The default is `D ** -0.5`.
        window: A token sees this many of its row's tokens, itself included.
        softcap: Replaces a scaled score s with `softcap * tanh(s / softcap)`.
        sinks: `[heads]` logits that join each softmax's sum. They have a gradient.
        backend: By default, the fastest that can run.

    >>> tree, zeros = token_tree(np.array([[5, 6], [5, 7]])), np.zeros((3, 1, 1), np.float32)
    >>> tree_attention(zeros, zeros, np.float32([0, 2, 4]).reshape(3, 1, 1), tree).ravel().tolist()
    [0.0, 1.0, 2.0]
    """
    *operands, checked_sinks = shared.checked_operands(xp, query, key, value, tree, sinks)
    attention = shared.attention_of(operands[0].shape[2], scale, window, softcap)
    if tree._schedule is None or tree._paging is None:
        tables = _tables(shared.lost_schedule(xp, tree, fixed=True))
    else:
        tables = Tables(tree._schedule, tree._paging)
    return attend(tuple(map(xp.asarray, operands)), checked_sinks, tables, tree.index.shape[1], attention, backend)
