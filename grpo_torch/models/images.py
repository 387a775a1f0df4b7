"""The inputs that transformers places at a row's placeholder ids, and which rows they belong to."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from grpo_jax.semantics.tree.builder import Ints, offsets_of, ranges
from grpo_jax.semantics.tree.rows import TextRows
from grpo_torch.arrays import from_host

_PIXELS, _GRID = "pixel_values", "image_grid_thw"
_BY_IMAGE = {_PIXELS, _GRID, "image_sizes", "image_position_ids", "pixel_attention_mask", "spatial_shapes"}
AT_PLACEHOLDERS = {*_BY_IMAGE, "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"}


def image_offsets(inputs: Mapping[str, object], rows: TextRows, image_token: int | None) -> Ints | None:
    """Of each row in the batch's list of images, if that is certain, and `inputs` hold nothing else."""
    tensors = {name: x for name, x in inputs.items() if name in _BY_IMAGE and isinstance(x, Tensor) and x.ndim}
    tokens = offsets_of(rows.ids == image_token)[rows.offsets]
    counts = {len(x) for name, x in tensors.items() if name != _PIXELS or _GRID not in tensors}
    if len(tensors) < len(inputs) or len(counts) != 1 or not tokens[-1]:
        return None
    if (count := counts.pop()) == len(rows.lengths) and np.diff(tokens).all():
        return np.arange(count + 1)
    if tensors.keys() - {_GRID} != {_PIXELS} or (_GRID not in tensors and tensors[_PIXELS].ndim != 4):
        return None
    # An image's tokens are then in proportion to its patches, or the same for all.
    patches = offsets_of(tensors[_GRID].prod(-1).tolist() if _GRID in tensors else [1] * count)
    found = np.searchsorted(patches * tokens[-1], tokens * patches[-1])
    return found if (patches[found] * tokens[-1] == tokens * patches[-1]).all() else None


def images_of(inputs: Mapping[str, object], chosen: Ints, offsets: Ints) -> dict[str, object]:
    """A vision tower takes no empty input, so rows without an image get none."""
    images = ranges(offsets[chosen], np.diff(offsets)[chosen])
    picks = dict.fromkeys(inputs, images)
    if isinstance(grid := inputs.get(_GRID), Tensor):  # then pixel_values lists patches
        patches = grid.prod(-1).cpu().numpy()
        picks[_PIXELS] = ranges(offsets_of(patches)[images], patches[images])
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and len(images)}
    return {name: x[from_host(picks[name], x.device)] for name, x in tensors.items()}
