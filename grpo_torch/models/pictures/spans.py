"""Which placeholders belong to which picture, where the inputs' shapes leave no doubt."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from grpo_jax.semantics.tree.builder import Ints, offsets_of, ranges
from grpo_jax.semantics.tree.rows import TextRows
from grpo_torch.arrays import from_host


class Medium(NamedTuple):
    """By the names that transformers gives."""

    token: str  # in the config
    pixels: str
    grid: str  # with which the pixels are a list of patches
    sizes: tuple[str, ...]  # with which an entry is a whole image, of any number of tokens
    more: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.pixels, self.grid, *self.sizes, *self.more


_IMAGE_SIZES = ("image_sizes", "image_position_ids", "spatial_shapes")
MEDIA = (
    Medium("image_token_id", "pixel_values", "image_grid_thw", _IMAGE_SIZES, ("pixel_attention_mask",)),
    Medium("video_token_id", "pixel_values_videos", "video_grid_thw", (), ("second_per_grid_ts", "video_position_ids")),
)


class Pictures(NamedTuple):
    """Those of one medium, in the order of a batch's tokens."""

    medium: Medium
    starts: Ints  # each one's first placeholder
    stops: Ints  # past its last, with any other tokens between them
    rows: Ints
    entries: Ints  # of the inputs
    offsets: Ints  # of each entry in the pixels

    def of_rows(self, chosen: Ints) -> Ints:
        return np.flatnonzero(np.isin(self.rows, chosen))

    def inputs(self, given: Mapping[str, object], chosen: Ints) -> dict[str, Tensor]:
        """Of the chosen pictures. A vision tower takes no empty input, so for none there are none."""
        entries, tensors = self.entries[chosen], _tensors(self.medium, given if len(chosen) else {})
        if np.array_equal(entries, np.arange(len(self.offsets) - 1)):
            return tensors
        patches = ranges(self.offsets[entries], np.diff(self.offsets)[entries])
        picks = {name: patches if name == self.medium.pixels else entries for name in tensors}
        return {name: x[from_host(picks[name], x.device)] for name, x in tensors.items()}


def _tensors(medium: Medium, given: Mapping[str, object]) -> dict[str, Tensor]:
    return {name: x for name, x in given.items() if name in medium.names and isinstance(x, Tensor) and x.ndim}


def _offsets(medium: Medium, given: Mapping[str, object]) -> Ints | None:
    """None unless every input has one part for each entry."""
    tensors = _tensors(medium, given)
    if medium.pixels not in tensors or tensors.keys() != given.keys() & medium.names:
        return None
    pixels, grid = tensors.pop(medium.pixels), tensors.get(medium.grid)
    offsets = offsets_of([1] * len(pixels) if grid is None else grid.reshape(len(grid), -1).prod(1).tolist())
    return (
        offsets if 0 < offsets[-1] == len(pixels) and {len(x) for x in tensors.values()} <= {len(offsets) - 1} else None
    )


def _runs(rows: TextRows, tokens: Ints) -> Ints:
    """The offsets among these tokens of the runs of neighbours. A run is in one row, and is all scored or none."""
    ends = (np.diff(tokens) > 1) | np.isin(tokens[1:], rows.offsets) | np.diff(np.isin(tokens, rows.scored))
    return np.unique([0, *np.flatnonzero(ends) + 1, len(tokens)])


def _readings(rows: TextRows, token: int) -> Iterator[Ints]:
    """Of which placeholders are real: all, all but the single ones that are scored, and all that are not scored."""
    yield (tokens := np.flatnonzero(rows.ids == token))
    if (is_scored := np.isin(tokens, rows.scored)).any():
        lengths = np.diff(_runs(rows, tokens))
        yield tokens[~is_scored | (lengths.repeat(lengths) > 1)]
        yield tokens[~is_scored]


def _by_shapes(medium: Medium, given: Mapping[str, object], offsets: Ints, runs: Ints) -> Ints | None:
    """The offsets of the entries among the placeholders."""
    if medium.grid in given:  # a square of patches makes a token
        merged, rest = divmod(int(offsets[-1]), int(runs[-1]))
        is_whole = merged > 0 and not rest and math.isqrt(merged) ** 2 == merged and not (offsets % merged).any()
        return offsets // merged if is_whole else None
    if given.keys() & medium.sizes:
        return runs if len(runs) == len(offsets) else None
    each, rest = divmod(int(runs[-1]), len(offsets) - 1)
    are_alike = _tensors(medium, given)[medium.pixels].ndim == 4
    return offsets * each if are_alike and not rest and not (runs % each).any() else None


def _placed(medium: Medium, rows: TextRows, tokens: Ints, bounds: Ints, offsets: Ints, like: Ints) -> Pictures | None:
    """`bounds` are the entries' offsets among the placeholders of the rows that are listed."""
    by_row, is_listed = np.searchsorted(tokens, rows.offsets), like == np.arange(len(like))
    listed = offsets_of(np.diff(by_row) * is_listed)
    if not np.isin(listed, bounds).all() or (np.diff(by_row) != np.diff(by_row)[like]).any():
        return None
    firsts = np.searchsorted(bounds, listed)
    entries = ranges(firsts[like], counts := np.diff(firsts)[like])
    own = offsets_of(np.diff(bounds)[entries])
    return Pictures(
        medium, tokens[own[:-1]], tokens[own[1:] - 1] + 1, np.arange(len(like)).repeat(counts), entries, offsets
    )


def find_pictures(
    medium: Medium, token: int, given: Mapping[str, object], rows: TextRows, like: Ints | None
) -> tuple[Pictures | None, Ints]:
    """The pictures if they are certain, and the strays. `like` is as `same_pictures` in `read_batch`."""
    readings, offsets = list(_readings(rows, token)), _offsets(medium, given)
    like = np.arange(len(rows.lengths)) if like is None else like
    is_listed = (like == np.arange(len(like))).repeat(rows.lengths)

    def ways(offsets: Ints) -> Iterator[tuple[Ints, Ints | None]]:
        for tokens in filter(len, readings):
            if len(listed := tokens[is_listed[tokens]]):
                yield tokens, _by_shapes(medium, given, offsets, _runs(rows, listed))
        if medium.grid not in given:  # one entry for each row, of which none is without a picture
            by_row = np.searchsorted((tokens := readings[:2][-1])[is_listed[tokens]], rows.offsets)
            if len(bounds := np.unique(by_row)) == len(offsets) == len(np.unique(like)) + 1:
                yield tokens, bounds

    if offsets is not None:
        for tokens, bounds in ways(offsets):
            if bounds is not None and (found := _placed(medium, rows, tokens, bounds, offsets, like)):
                return found, np.setdiff1d(readings[0], tokens, assume_unique=True)
    return None, np.setdiff1d(readings[0], readings[:2][-1] if len(readings[-1]) else readings[0])
