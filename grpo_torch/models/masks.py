"""Reading which keys a mask function of transformers allows, from the small closures that it is composed of."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Pattern(NamedTuple):
    """The keys that are less than `window` positions before a query, and if `causal`, none after it."""

    causal: bool
    window: int | None = None


def _is_made_by(function: object, example: Callable[..., object]) -> bool:
    return getattr(function, "__code__", None) is example.__code__


def _is_empty(function: Callable[..., object]) -> bool:
    """Whether it lets the tokens of each image see each other, in a pass without images."""
    from transformers.masking_utils import blockwise_overlay

    if not _is_made_by(function, blockwise_overlay(torch.empty(0))):
        return False
    return bool((function.__closure__[0].cell_contents < 0).all())  # type: ignore[index]


def pattern_of(function: Callable[..., object]) -> Pattern | None:
    """It holds at any length. None is any other mask."""
    from transformers.masking_utils import and_masks, causal_mask_function, or_masks, sliding_window_overlay

    if function is causal_mask_function:
        return Pattern(causal=True)
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    if _is_made_by(function, sliding_window_overlay(1)):
        return Pattern(False, int(held[0]))
    if _is_made_by(function, or_masks()):
        rest = [part for part in held[0] if not _is_empty(part)]
        return pattern_of(rest[0]) if len(rest) == 1 else None
    if _is_made_by(function, and_masks()):
        parts = [pattern for part in held[0] if (pattern := pattern_of(part)) is not None]
        if len(parts) == len(held[0]):
            windows = [part.window for part in parts if part.window is not None]
            return Pattern(any(part.causal for part in parts), min(windows, default=None))
    return None
