"""How a tree reaches a model's attention, through transformers' two tables of functions. The model is not changed."""

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_variadic

from grpo_torch.tree.attention import (
    Attention,
    Block,
    Paths,
    TreeMask,
    UnfitForTreeError,
    attend_on_tree,
)

_TABLE_IN_USE = threading.RLock()


def attend(own: Attention, *args: Any, **options: Any) -> object:
    """Any other mask goes straight to the model's own function."""
    mask = args[4] if len(args) > 4 else options.get("attention_mask")
    if not isinstance(mask, TreeMask):
        return own(*args, **options)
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

    if not hasattr(table, "get_interface"):
        raise UnfitForTreeError("the tree needs transformers 5.17 or newer")
    look_up = table.get_interface

    def get_interface(attn_implementation: str, default: Attention) -> Callable[..., object]:
        return functools.partial(attend, look_up(attn_implementation, default))

    table.get_interface = get_interface  # type: ignore[method-assign,assignment]


def _same_closure(a: object, b: object) -> bool:
    """Transformers composes a mask from small closures. Equal code on equal numbers is the same mask at any length."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (a, b))
        return a.__code__ is b.__code__ and _same_closure(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_closure, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _is_checkpointed() -> bool:
    """Whether the running part of the model will run again in the backward pass, when the table is as it was."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (module := frame.f_globals.get("__name__", "")) == f"{__package__}.model":
            break
        if module.endswith((".checkpoint", ".checkpointing")) or "Checkpoint" in frame.f_code.co_qualname.split(".")[0]:
            return True
    return False


@torch.compiler.disable
def _tree_mask(own: Callable[..., object], paths: Paths, thread: int, standard: bool, **given: Any) -> object:
    from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

    if threading.get_ident() != thread:
        return own(**given)
    if _is_checkpointed():
        raise UnfitForTreeError("it builds its attention mask inside a checkpoint")
    window = given.get("local_size")
    known = causal_mask_function if window is None else sliding_window_causal_mask_function(window)
    if not _same_closure(given.get("mask_function"), known):

        def refuse(_: Block) -> object:  # only when it is used, as a model may build masks that no layer takes
            raise UnfitForTreeError("its attention mask is neither causal nor a sliding window")

        return TreeMask(paths, None, refuse, standard=False)

    @functools.cache
    def of_block(block: Block) -> object:
        sizes = {"q_length": block.length - block.first, "q_offset": block.first, "kv_length": block.length}
        return own(**{**given, **sizes, "batch_size": 1, "attention_mask": None})

    return TreeMask(paths, window, torch.compiler.disable(of_block), standard)


@contextlib.contextmanager
def masks_on(paths: Paths, implementation: str) -> Iterator[None]:
    """Meanwhile, each mask that a model builds in this thread is a `TreeMask`."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as table
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    _route_attention()
    if implementation not in table:
        raise UnfitForTreeError(f"its attention, {implementation!r}, takes no mask from transformers")
    home = getattr(ALL_ATTENTION_FUNCTIONS.get(implementation), "__module__", "")
    with _TABLE_IN_USE:
        own = table[implementation]
        standard = home.startswith("transformers.") and own.__module__.startswith("transformers.")
        table[implementation] = functools.partial(_tree_mask, own, paths, threading.get_ident(), standard)
        try:
            yield
        finally:
            del table[implementation]
            if table.get(implementation) is not own:  # it was the caller's own entry, and not a registered one
                table[implementation] = own
