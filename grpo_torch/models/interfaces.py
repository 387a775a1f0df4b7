"""How a layout reaches a model's attention, through transformers' two tables of functions. The model is not changed."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from grpo_torch.models.attention import (
    OwnAttention,
    PassTree,
    TreeMask,
    UnfitForTreeError,
    attend_on_rows,
    attend_on_tree,
)
from grpo_torch.models.batch import TOKEN_TYPES
from grpo_torch.models.checkpoints import is_checkpointed
from grpo_torch.models.masks import pattern_of, with_blocks
from grpo_torch.tree.paths import Rectangle

_TABLE_IN_USE = threading.RLock()
_NOTE = "_grpo_rows"


def _rows_of(mask: object) -> TreeMask | None:
    """If `_noted_mask` made it, and the model has not written to it."""
    rows, version = getattr(mask, _NOTE, (None, None))
    return rows if rows is not None and cast(Tensor, mask)._version == version else None


def attend(own: OwnAttention, *args: Any, **options: Any) -> object:
    """Any other mask goes straight to the model's own function."""
    mask = args[4] if len(args) > 4 else options.get("attention_mask")
    if not isinstance(mask, TreeMask):
        rows = None if torch.compiler.is_compiling() or len(args) != 5 else _rows_of(mask)
        return (rows and attend_on_rows(own, args[0], args[1], args[2], args[3], rows, **options)) or own(
            *args, **options
        )
    for name in TOKEN_TYPES:  # a model without a use for them hands them on, though they cannot matter to its attention
        options.pop(name, None)
    if has_torch_function_variadic(args[1]):  # so that a watcher sees one operation
        return handle_torch_function(attend, args[1:2], own, *args, **options)
    options.pop("attention_mask", None)
    if len(args) > 5:
        raise UnfitForTreeError("its attention takes further arguments by position")
    return attend_on_tree(own, args[0], args[1], args[2], args[3], mask, **options)


@functools.cache
def _route_attention() -> None:
    """For good, because a checkpointed layer looks its function up again in the backward pass."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as table

    look_up = table.get_interface

    def get_interface(attn_implementation: str, default: OwnAttention) -> Callable[..., object]:
        return functools.partial(attend, look_up(attn_implementation, default))

    table.get_interface = get_interface  # type: ignore[method-assign,assignment]


def _unusable(_: Rectangle) -> object:
    """It is raised only when the mask is used, as a model may build masks that no layer takes."""
    raise UnfitForTreeError("its attention mask is neither causal nor a sliding window")


@torch.compiler.disable
def _tree_mask(own: Callable[..., object], tree: PassTree, thread: int, standard: bool, **given: Any) -> object:
    from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

    if threading.get_ident() != thread or type(given.get("config")) in tree.tower_configs:
        return own(**given)
    if is_checkpointed():  # so it will be built again, when the table is as it was
        raise UnfitForTreeError("it builds its attention mask inside a checkpoint")
    if (pattern := pattern_of(given["mask_function"])) is None or not pattern.causal:
        return TreeMask(tree, None, _unusable, standard=False)
    if pattern.blocks is not None and (pattern.blocks[0] >= 0).cpu().numpy()[~tree.in_picture].any():
        return TreeMask(tree, None, _unusable, standard=False)

    window = pattern.window
    function = causal_mask_function if window is None else sliding_window_causal_mask_function(window)
    plain = {**given, "mask_function": function, "local_size": window, "batch_size": 1, "attention_mask": None}

    def build(shape: Rectangle, **more: object) -> object:
        sizes = {"q_length": shape.queries, "q_offset": shape.first, "kv_length": shape.keys}
        return own(**{**plain, **sizes, "use_vmap": False, **more})

    @functools.cache
    def of_rows(shape: Rectangle) -> object:
        # Without a mask, older releases would align the causal one at the last key.
        may_skip = given.get("allow_is_causal_skip", True) and shape.queries == shape.keys
        return build(shape, allow_is_causal_skip=may_skip)

    mask = TreeMask(tree, window, torch.compiler.disable(of_rows), standard)
    if pattern.blocks is not None:
        shapes, _, keys, _ = tree.pictures[1]
        for shape, flat in zip(shapes, keys.split([x.rows * x.keys for x in shapes]), strict=True):
            tokens = flat.view(shape.rows, -1).to(pattern.blocks.device)
            blocks = pattern.blocks[0, tokens].masked_fill(tokens.diff(prepend=tokens[:, :1] - 1) == 0, -1)  # padding
            seeing = with_blocks(given["mask_function"], blocks)
            mask.of_pictures.append(
                build(shape, mask_function=seeing, batch_size=shape.rows, allow_is_causal_skip=False)
            )
    return mask


def _noted_mask(
    padding: Tensor, own: Callable[..., object], tree: PassTree, thread: int, standard: bool, **given: Any
) -> object:
    """The model's own mask, with a note if it is plainly causal on rows with this `padding` on their right.

    With a mask, PyTorch computes the scores above the diagonal too, and cuDNN plans each new shape for some 0.2 s. Our
    kernels do neither. Whatever else the model does with its mask, it does with the real one.
    """
    if torch.compiler.is_compiling() or threading.get_ident() != thread:
        return own(**given)
    with torch.inference_mode(False):  # so that it has a version
        mask = own(**given)
    seen, sizes = given["attention_mask"], (given["q_length"], given["kv_length"])
    if not isinstance(mask, Tensor) or seen is None or sizes != (padding.shape[1],) * 2 or is_checkpointed():
        return mask
    pattern = pattern_of(given["mask_function"])
    if pattern is not None and pattern.causal and pattern.blocks is None and torch.equal(seen, padding.to(seen)):
        setattr(mask, _NOTE, (TreeMask(tree, pattern.window, _unusable, standard), mask._version))
    return mask


@contextlib.contextmanager
def masks_on(tree: PassTree, padding: Tensor | None = None) -> Iterator[None]:
    """Meanwhile, each mask that a model builds in this thread is a `TreeMask`, or with `padding`, may carry one."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as table
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    _route_attention()
    if (implementation := tree.implementation) not in table:
        raise UnfitForTreeError(f"its attention, {implementation!r}, takes no mask from transformers")
    home = getattr(ALL_ATTENTION_FUNCTIONS.get(implementation), "__module__", "")
    is_theirs = implementation == "eager" or home.startswith("transformers.")  # an eager function is met in its layer
    with _TABLE_IN_USE:
        own = table[implementation]
        standard = is_theirs and own.__module__.startswith("transformers.")
        build = _tree_mask if padding is None else functools.partial(_noted_mask, padding)
        table[implementation] = functools.partial(build, own, tree, threading.get_ident(), standard)
        try:
            yield
        finally:
            del table[implementation]
            if table.get(implementation) is not own:  # it was the caller's own entry, and not a registered one
                table[implementation] = own
