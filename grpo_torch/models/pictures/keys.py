"""What rows must have in common to share a token on the tree: their ids, their token types, and their pictures."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from grpo_jax.semantics.tree.builder import Ints
from grpo_torch.arrays import from_host
from grpo_torch.models.pictures.spans import Pictures

_SAMPLES = 61  # of a picture's values, which tell most pictures apart without a look at the rest
_TYPE_SHIFT, _PICTURE_SHIFT = 32, 40


def _originals(pictures: Pictures, given: Mapping[str, object]) -> Ints:
    """For each entry, the first that is equal to it. One that gets a gradient of its own is equal to no other."""
    medium, offsets = pictures.medium, pictures.offsets
    inputs = {name: x for name, x in given.items() if name in medium.names and isinstance(x, Tensor)}
    pixels, originals = inputs.pop(medium.pixels), np.arange(len(offsets) - 1)
    if pixels.requires_grad:
        return originals
    bounds = offsets * pixels[0].numel()
    sampled = bounds[:-1, None] + np.diff(bounds)[:, None] * np.arange(_SAMPLES) // _SAMPLES
    parts = pixels.take(from_host(sampled, pixels.device)), *inputs.values()
    marks = np.hstack([x.reshape(len(originals), -1).cpu().double().numpy() for x in parts])
    contents, alike = pixels.split(np.diff(offsets).tolist()), dict[bytes, list[int]]()
    for entry, mark in enumerate(marks):
        earlier = alike.setdefault(mark.tobytes(), [])
        originals[entry] = next((other for other in earlier if torch.equal(contents[other], contents[entry])), entry)
        earlier += [entry] * int(originals[entry] == entry)
    return originals


def keys_of(ids: Ints, types: Iterable[Ints], media: Sequence[Pictures], given: Mapping[str, object]) -> Ints:
    """A picture's first key stands for all of it, and for the pictures that touch it, whose tokens it may see.

    So a tree never forks inside a picture.
    """
    keys, numbers = ids.copy(), dict[object, int]()
    for number, values in enumerate(types):
        keys += values << (_TYPE_SHIFT + 4 * number)
    for pictures in media:
        contents, following = _originals(pictures, given)[pictures.entries], None
        for start, stop, row, content in zip(*(x[::-1].tolist() for x in (*pictures[1:4], contents)), strict=True):
            touched = int(keys[stop]) if following == (stop, row) else None
            described = pictures.medium, content, keys[start:stop].tobytes(), touched
            keys[start], following = numbers.setdefault(described, len(numbers) + 1) << _PICTURE_SHIFT, (start, row)
    return keys
