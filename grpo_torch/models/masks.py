"""Reading which keys a mask function of transformers allows, from the small closures that it is composed of."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

MaskFunction: TypeAlias = Callable[..., object]


class Pattern(NamedTuple):
    """The keys that are less than `window` positions before a query, and if `causal`, none after it.

    The tokens of a **block** may also see each other. `blocks` has each token's, or -1.
    """

    causal: bool
    window: int | None = None
    blocks: Tensor | None = None


def _is_made_by(function: object, example: MaskFunction) -> bool:
    return getattr(function, "__code__", None) is example.__code__


def _held(function: MaskFunction) -> Any:
    return function.__closure__[0].cell_contents  # type: ignore[index]


def _is_blockwise(function: MaskFunction) -> bool:
    from transformers.masking_utils import blockwise_overlay

    return _is_made_by(function, blockwise_overlay(torch.empty(0)))


def pattern_of(function: MaskFunction) -> Pattern | None:
    """It holds at any length. None is any other mask."""
    from transformers.masking_utils import and_masks, causal_mask_function, or_masks, sliding_window_overlay

    if function is causal_mask_function:
        return Pattern(causal=True)
    if _is_made_by(function, sliding_window_overlay(1)):
        return Pattern(False, int(_held(function)))
    if _is_made_by(function, or_masks()):
        rest = [pattern_of(part) for part in _held(function) if not _is_blockwise(part)]
        blocks = [_held(part) for part in _held(function) if _is_blockwise(part) and (_held(part) >= 0).any()]
        parts = [*rest, *(Pattern(False, None, ids) for ids in blocks)] if len(rest) == 1 else [None]
    elif _is_made_by(function, and_masks()):
        parts = [pattern_of(part) for part in _held(function)]
    else:
        return None
    known = [part for part in parts if part is not None]
    windows = [part.window for part in known if part.window is not None]
    blocks = [part.blocks for part in known if part.blocks is not None]
    if len(known) < len(parts) or len(blocks) > 1:
        return None
    return Pattern(any(part.causal for part in known), min(windows, default=None), *blocks)


def with_blocks(function: MaskFunction, blocks: Tensor) -> MaskFunction:
    """A function that has a pattern, for other rows."""
    from transformers.masking_utils import and_masks, blockwise_overlay, or_masks

    if _is_blockwise(function):
        return blockwise_overlay(blocks)
    for join in (and_masks, or_masks):
        if _is_made_by(function, join()):
            kept = (part for part in _held(function) if not _is_blockwise(part) or (_held(part) >= 0).any())
            return join(*(with_blocks(part, blocks) for part in kept))
    return function
