"""What both twins' `token_tree` and `tree_attention` take and return."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import integer, number
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.tree.builder import Branches, Flags, HostTree, Ints, build_tree, read_flags
from grpo_jax.semantics.tree.schedule import Paging, Schedule, schedule_of

ArrayT = TypeVar("ArrayT")

_WIDEST_WINDOW = 1 << 30  # so that a kernel can add a position to it


class _Fields(NamedTuple, Generic[ArrayT]):
    ids: ArrayT
    """`[N]`: the prefix's last token."""
    positions: ArrayT
    """`[N]`: that token's position in its rows, which does not count padding."""
    ends: ArrayT
    """`[N]`: token j is token i, or precedes it in its rows, if and only if j <= i < ends[j]."""
    index: ArrayT  # type: ignore[assignment]  # it hides tuple.index
    """`[B, L]`: where each input token is in the tree, and -1 at padding."""


class TokenTree(_Fields[ArrayT], Generic[ArrayT]):
    """Each distinct prefix of a batch's rows, once and in depth-first order: `ids`, `positions`, `ends` and `index`."""

    # In JAX, further leaves: the tables by which `tree_attention` walks it.
    _schedule: Schedule[ArrayT] | None = None
    _paging: Paging[ArrayT] | None = None


class Attention(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


def _padded_to(size: int | None, tree: HostTree, present: Flags) -> list[Ints]:
    count, index = len(tree.ids), np.full(present.shape, -1)
    if size is not None and size < count:
        raise ValueError(f"size={size} is too small for the {count} tokens of this tree. Raise it, or pass fewer rows.")
    index[present], spare = tree.places, np.arange(count, size or count)
    ids, positions = (np.pad(x, (0, len(spare))) for x in (tree.ids, tree.positions))
    return [ids, positions, np.append(tree.ends, spare + 1), index]


def token_tree(
    xp: Framework[A], upload: Callable[[Ints], A], input_ids: object, attention_mask: object, size: object, fixed: bool
) -> tuple[TokenTree[A], Schedule[Ints]]:
    """If `fixed`, the schedule's shapes follow from the tree's."""
    ids = checks.array(xp, "input_ids", input_ids, "integer")
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have shape [B, L], got {list(ids.shape)}.")
    if xp.is_traced([ids, attention_mask]):
        raise ValueError("token_tree reads input_ids on the host. Call it outside compiled code, and pass the tree in.")
    present = np.ones(ids.shape, bool)
    if attention_mask is not None:
        mask = checks.array(xp, "attention_mask", attention_mask, "real")
        checks.require_shape("attention_mask", mask, tuple(ids.shape), "like input_ids")
        present = read_flags(xp, "attention_mask", mask)
    tree = build_tree([row[flags] for row, flags in zip(xp.to_numpy(ids).astype(np.int64), present, strict=True)])
    fields = _padded_to(None if size is None else integer("size", size, 0), tree, present)
    schedule = schedule_of(tree.branches, tree.paths, len(fields[0]), ids.shape[1] if fixed else None)
    return TokenTree(*map(upload, fields)), schedule


def lost_schedule(xp: Framework[A], tree: TokenTree[A], fixed: bool) -> Schedule[Ints]:
    """Of a tree that was put together from its fields, as wrappers do when they move their inputs."""
    if xp.is_traced(list(tree)):
        raise ValueError("tree was rebuilt from its fields. Pass it to compiled code whole, as token_tree returns it.")
    index = xp.to_numpy(tree.index).astype(np.int64)
    branches = Branches.of(rows := [row[row >= 0] for row in index])
    paths = branches.paths()
    if branches.own.sum() > tree.ids.shape[0] or not all(
        map(np.array_equal, paths, (rows[row] for row in branches.rows))
    ):
        raise ValueError("tree.index does not describe a tree of tree.ids. Pass the tree as token_tree returns it.")
    return schedule_of(branches, paths, tree.ids.shape[0], index.shape[1] if fixed else None)


def checked_operands(
    xp: Framework[A], query: object, key: object, value: object, tree: object, sinks: object
) -> tuple[A, A, A, A | None]:
    if not isinstance(tree, TokenTree):
        raise TypeError(f"tree must be what token_tree returns, got {type(tree).__name__}.")
    like = checks.array(xp, "query", query, "floating")
    return checked_heads(xp, query, key, value, checks.array(xp, "tree.ids", tree.ids, "integer", like).shape[0], sinks)


def checked_heads(
    xp: Framework[A], query: object, key: object, value: object, tokens: int, sinks: object
) -> tuple[A, A, A, A | None]:
    q = checks.array(xp, "query", query, "floating")
    k, v = checks.array(xp, "key", key, "floating", q), checks.array(xp, "value", value, "floating", q)
    for name, x in (("query", q), ("key", k), ("value", v)):
        if x.ndim != 3 or x.shape[0] != tokens or 0 in x.shape[1:]:
            raise ValueError(
                f"{name} must have shape [{tokens}, heads, D], with a row for each of tree.ids, got {list(x.shape)}."
            )
        if xp.dtype_name(x) != xp.dtype_name(q):
            raise TypeError(f"{name} is {xp.dtype_name(x)}, but query is {xp.dtype_name(q)}. Cast them alike.")
    (_, heads, width), key_heads = q.shape, k.shape[1]
    if heads % key_heads:
        raise ValueError(f"query has {heads} heads, which must be a multiple of the {key_heads} of key.")
    checks.require_shape("key", k, (tokens, key_heads, width), "with heads as wide as those of query")
    checks.require_shape("value", v, (tokens, key_heads, v.shape[2]), "with as many heads as key")
    if sinks is None:
        return q, k, v, None
    logits = checks.array(xp, "sinks", sinks, "floating", q)
    checks.require_shape("sinks", logits, (heads,), "one for each head of query")
    return q, k, v, logits


def attention_of(width: int, scale: object, window: object, softcap: object) -> Attention:
    return Attention(
        width**-0.5 if scale is None else number("scale", scale, above=0),
        None if window is None else min(integer("window", window, 1), _WIDEST_WINDOW),
        None if softcap is None else number("softcap", softcap, above=0),
    )
