"""Attention over a tree of tokens. Nothing else in a transformer mixes tokens, so nothing else needs to know of it.

A branch's tokens are queries, and the keys are those of its whole row, gathered from the tree. That is the attention of
a row with its shared prefix in a cache, so it takes no mask over the tree, and never more keys than the rows have.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from grpo_torch.tree.gather import gather
from grpo_torch.tree.paths import Block, Paths

Attention: TypeAlias = Callable[..., tuple[Tensor, object]]
"""Transformers' interface: `(module, query, key, value, mask, **options)` with operands of `[B, heads, L, D]`."""

# Later versions of PyTorch want to be told that heads share keys.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_PLAIN_OPTIONS = ("scaling", "sliding_window", "position_ids")


class UnfitForTreeError(Exception):
    """The model does something that the tree cannot follow. The argument says what."""


class TreeMask:
    """What the model gets in place of a causal mask, and hands on to its attention function.

    It travels among a layer's arguments, so a checkpointed layer still has it when it is computed again. It is no
    tensor, so a model that would do anything else with its mask fails, and is given the padded layout.
    """

    def __init__(self, paths: Paths, window: int | None, of_block: Callable[[Block], object], standard: bool) -> None:
        self.paths, self.window = paths, window
        self.of_block = of_block  # the model's own mask
        self.standard = standard  # its attention function is one of transformers', and so known to be plain

    def __getitem__(self, index: object) -> "TreeMask":
        """A model that can drop its leading queries slices its mask even when it keeps them all."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(part is not ... and part not in (slice(None), slice(0, None)) for part in parts):
            raise UnfitForTreeError("it takes a part of its attention mask")
        return self


def has_one_kernel(device: torch.device) -> bool:
    """Whether PyTorch's kernel for rows of many lengths can run there."""
    return device.type == "cuda" and bool(torch.version.cuda) and torch.cuda.get_device_capability(device)[0] >= 8


def _fused_dtype(query: Tensor, value: Tensor) -> torch.dtype | None:
    """What that kernel would compute in, if it takes these operands."""
    kind, width = query.device.type, query.shape[-1]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    return dtype if dtype.itemsize == 2 and value.shape[-1] <= width <= 256 and width % 8 == 0 else None


def _one_kernels_dtype(query: Tensor, value: Tensor, mask: TreeMask, options: dict[str, object]) -> torch.dtype | None:
    """None if it cannot run, or there is a cap, sinks, a bias or dropout."""
    extra = [x for name, x in options.items() if name not in _PLAIN_OPTIONS and isinstance(x, Tensor | float)]
    is_plain = options.get("softcap") is None and all(isinstance(x, float) and x == 0 for x in extra)
    same_window = options.get("sliding_window", mask.window) == mask.window
    can_run = mask.paths.may_use_flash and has_one_kernel(query.device)
    return _fused_dtype(query, value) if can_run and mask.standard and same_window and is_plain else None


def _in_one_kernel(query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float | None) -> Tensor:
    """The kernel aligns its causal mask at the last query and key. It sums a row's keys in an order that depends only
    on their positions, so a row's bits do not depend on how much of it is shared.
    """
    paths, device, width = mask.paths, query.device, value.shape[-1]
    if width < query.shape[-1]:  # as in latent attention
        wide = nn.functional.pad(value, (0, query.shape[-1] - width))
        return _in_one_kernel(query, key, wide, mask, scale)[..., :width].contiguous()
    if paths.keys is None:
        key, value = key.to(query.dtype), value.to(query.dtype)
    else:
        key, value = gather(paths.keys, key, value, dtype=query.dtype)
    offsets = paths.query_offsets.to(device), paths.key_offsets.to(device)
    window = (-1 if mask.window is None else mask.window - 1, 0)
    return varlen_attn(  # type: ignore[return-value]
        query, key, value, *offsets, paths.most_queries, paths.most_keys, scale=scale, window_size=window, **_GROUPED
    )


@torch.compiler.disable(recursive=False)  # the number of blocks changes with the batch, but `own` is worth compiling
def _in_blocks(
    own: Attention,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    options: dict[str, object],
) -> Tensor:
    """By the model's own function, on rows as it knows them."""
    shapes, queries, keys, outputs = mask.paths.blocks
    parts = [
        _gather_eagerly(queries, query)[0].split([block.rows * block.queries for block in shapes]),
        *(x.split([block.rows * block.keys for block in shapes]) for x in _gather_eagerly(keys, key, value)),
    ]
    results, device = [], query.device
    for block, *flat in zip(shapes, *parts, strict=True):
        if options.get("position_ids") is not None:
            positions = torch.arange(block.first, block.first + block.queries, device=device)
            options = {**options, "position_ids": positions.expand(block.rows, -1)}
        by_row = (x.unflatten(0, (block.rows, -1)).transpose(1, 2) for x in flat)
        own_mask = mask.of_block(block)
        own_mask = own_mask.to(device) if isinstance(own_mask, Tensor) else own_mask
        results.append(own(module, *by_row, own_mask, **options)[0].flatten(0, 1))
    return torch.cat(results).index_select(0, outputs.to(device))


_gather_eagerly = torch.compiler.disable(gather)


def attend_on_tree(
    own: Attention, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, **options: object
) -> tuple[Tensor, None]:
    """`own` is the attention function that the model would have called."""
    if any(x.ndim != 4 or x.shape[0] != 1 or x.shape[2] != mask.paths.size for x in (query, key, value)):
        raise UnfitForTreeError("its attention covers more than the input's tokens")
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if (dtype := _one_kernels_dtype(query, value, mask, options)) is not None:
        scale: float | None = options.get("scaling")  # type: ignore[assignment]
        return _in_one_kernel(query.to(dtype), key, value, mask, scale).unsqueeze(0), None
    return _in_blocks(own, module, query, key, value, mask, options).unsqueeze(0), None


def attend_on_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, options: dict[str, object]
) -> tuple[Tensor, None] | None:
    """Rows that are padded on the right, as a tree without forks. None if the one kernel cannot take them."""
    fits = all(x.ndim == 4 and x.shape[0] * x.shape[2] == mask.paths.size for x in (query, key, value))
    if not fits or (dtype := _one_kernels_dtype(query, value, mask, options)) is None:
        return None
    rows = len(query)
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scale: float | None = options.get("scaling")  # type: ignore[assignment]
    return _in_one_kernel(query.to(dtype), key, value, mask, scale).unflatten(0, (rows, -1)), None
