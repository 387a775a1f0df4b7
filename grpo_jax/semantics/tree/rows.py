"""A batch as the host sees it: each row's own tokens, wherever its padding lay, and which of them are scored."""

from typing import NamedTuple

import numpy as np

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.tree.builder import Flags, Ints, offsets_of, ranges, read_flags


class TextRows(NamedTuple):
    """A **token** here is an index into `ids`. A scored token is predicted by the token before it."""

    ids: Ints  # all rows end to end, without padding
    offsets: Ints  # of each row in them
    columns: Ints  # where each token is in the flattened `input_ids`
    scored: Ints  # the tokens at which `completion_mask` is 1
    scored_offsets: Ints  # of each row in those
    slots: Ints  # where each scored token is in the flattened `completion_mask`

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def scored_counts(self) -> Ints:
        return np.diff(self.scored_offsets)

    @property
    def needed_lengths(self) -> Ints:
        """Up to the token that predicts the row's last scored one."""
        last = np.append(0, self.scored)[self.scored_offsets[1:]]
        return np.where(self.scored_counts > 0, last - self.offsets[:-1], 0)

    @property
    def positions(self) -> Ints:
        return ranges(np.zeros_like(self.lengths), self.lengths)

    def tokens(self, chosen: Ints, lengths: Ints) -> Ints:
        """The first `lengths` tokens of the chosen rows."""
        return ranges(self.offsets[chosen], lengths)

    def cut(self, chosen: Ints, lengths: Ints) -> list[Ints]:
        """The first `lengths` ids of each chosen row."""
        return [self.ids[start : start + length] for start, length in zip(self.offsets[chosen], lengths, strict=True)]

    def scored_in(self, chosen: Ints) -> Ints:
        """Indices into `scored`."""
        return ranges(self.scored_offsets[chosen], self.scored_counts[chosen])

    def any_scored(self, flags: Flags) -> Flags:
        """For each row, whether any of its scored tokens has this flag."""
        return np.diff(offsets_of(flags)[self.scored_offsets]) > 0

    def place_of(self, token: int, width: int) -> list[int]:
        return list(divmod(int(self.columns[token]), width))


def _check_shapes(xp: Framework[A], input_ids: A, completion_mask: A, packed: bool) -> None:
    for name, value in (("input_ids", input_ids), ("completion_mask", completion_mask)):
        if not xp.is_array(value):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
    if checks.array(xp, "input_ids", input_ids, "integer").ndim != 2:
        raise ValueError(f"input_ids must have shape [B, L], got {list(input_ids.shape)}.")
    (batch, length), shape = input_ids.shape, completion_mask.shape
    if packed and (batch != 1 or shape != input_ids.shape):
        raise ValueError(
            "With cu_seqlens, input_ids and completion_mask must both have shape [1, N], got "
            f"{list(input_ids.shape)} and {list(shape)}. Put the sequences end to end, and mask their prompts."
        )
    if len(shape) != 2 or shape[0] != batch or shape[1] > length:
        raise ValueError(
            f"completion_mask must have shape [{batch}, T] with T at most {length}, as it covers the last T positions "
            f"of input_ids, got {list(shape)}. Pass the prompts and completions together as input_ids."
        )


def read_rows(
    xp: Framework[A], input_ids: A, attention_mask: A | None, completion_mask: A, cu_seqlens: object
) -> TextRows:
    """`attention_mask` is `[B, L]`, if there is one."""
    _check_shapes(xp, input_ids, completion_mask, cu_seqlens is not None)
    (batch, length), width = input_ids.shape, completion_mask.shape[1]
    present, wanted = np.ones((batch, length), bool), np.zeros((batch, length), bool)
    wanted[:, length - width :] = read_flags(xp, "completion_mask", completion_mask)
    if attention_mask is not None:
        checks.require_shape("attention_mask", attention_mask, (batch, length), "like input_ids")
        present = read_flags(xp, "attention_mask", attention_mask)
    bounds = np.arange(batch + 1) * length
    if cu_seqlens is not None:
        given = checks.offsets(xp, "cu_seqlens", cu_seqlens, input_ids, read=True)
        bounds = np.array(given)
        checks.check_offsets("cu_seqlens", bounds.tolist(), length, partition=False)
        if len(bounds) < 2:
            raise ValueError("cu_seqlens must hold at least one sequence: [0, end of the first, ...].")
        present[:, bounds[-1] :] = wanted[:, bounds[-1] :] = False
    columns = np.flatnonzero(present)
    offsets, scored = np.searchsorted(columns, bounds), np.flatnonzero(wanted[present])
    ids, slots = xp.to_numpy(input_ids)[present].astype(np.int64), np.flatnonzero(wanted[:, length - width :])
    rows = TextRows(ids, offsets, columns, scored, np.searchsorted(scored, offsets), slots)
    if firsts := scored[np.isin(scored, offsets)].tolist():
        raise ValueError(
            f"completion_mask is 1 at input_ids{rows.place_of(firsts[0], length)}, the first token of its sequence, "
            "which nothing predicts. Pass the prompts and completions together as input_ids, and mask the prompts."
        )
    if len(wrong := np.argwhere(wanted & ~present)):
        raise ValueError(
            f"completion_mask is 1 where attention_mask is 0, at input_ids{wrong[0].tolist()}, so it would train on "
            f"padding. It covers the last {width} positions of input_ids: set it to 0 wherever they are padding."
        )
    return rows
