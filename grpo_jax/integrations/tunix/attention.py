"""Brings a Tunix model's attention to the tree, by way of the mask that its layers hand to their attention function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array
from tunix.models import gpu_kernels, reference_attention

from grpo_jax.models import Attend, UnfitForTreeError

# These work their windows into the mask, by indices that mean nothing on a tree.
_WINDOWED = {f"tunix.models.{module}.Attention" for module in ("gemma.model", "gemma3.model", "gemma4.attention")}
_WITHOUT_EFFECT = ("is_causal", "mask_value", "softmax_dtype", "query_sharding_spec")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeMask:
    """It is a pytree, so it passes through a checkpoint. It is no array, so a model that computes with it fails."""

    attend: Attend
    window: int | None = dataclasses.field(default=None, metadata={"static": True})

    def __getitem__(self, index: object) -> "TreeMask":
        """Gemma 4 cuts its mask to the keys, which are all the tokens."""
        if not (isinstance(index, tuple) and index[0] is ... and index[1].start is index[1].step is None):
            raise UnfitForTreeError("it takes a part of its attention mask")
        return self

    def attention(
        self,
        query: Array,
        key: Array,
        value: Array,
        *,
        scale: float | None = None,
        logits_soft_cap: float | None = None,
        local_window_size: object = None,
        **others: object,
    ) -> Array:
        unknown = [name for name, x in others.items() if x is not None and name not in _WITHOUT_EFFECT]
        if unknown or local_window_size not in (None, self.window):
            raise UnfitForTreeError(f"its attention takes `{next(iter(unknown), 'local_window_size')}`")
        heads = query, key.astype(query.dtype), value.astype(query.dtype)
        return self.attend(*heads, scale=scale, softcap=logits_soft_cap, window=self.window).astype(value.dtype)


def _switch(own: Callable[..., Array], mask_name: str) -> Callable[..., Array]:
    @functools.wraps(own)
    def attention(*heads: Array, **options: Any) -> Array:
        if not isinstance(options.get(mask_name), TreeMask):
            return own(*heads, **options)
        mask: TreeMask = options.pop(mask_name)
        return mask.attention(*heads, **options)

    return attention


@functools.cache
def _passing_its_window(attention: Any) -> type:
    def call(self: Any, *arguments: object, **keywords: object) -> object:
        def narrowed(x: object) -> object:
            return dataclasses.replace(x, window=self.sliding_window_size) if isinstance(x, TreeMask) else x

        return attention.__call__(self, *map(narrowed, arguments), **{k: narrowed(x) for k, x in keywords.items()})

    return type(attention)(attention.__name__, (attention,), {"__call__": call, "__module__": __name__})


def prepare(copy: nnx.Module) -> None:
    """Changes a copy of the model, so that each layer's window reaches the tree."""
    module: Any
    for _, module in nnx.iter_modules(copy):
        if getattr(getattr(module, "config", None), "use_flash_attention", False) and jax.default_backend() != "gpu":
            raise UnfitForTreeError("without a GPU, use_flash_attention is splash attention, which takes no tree")
        if f"{type(module).__module__}.{type(module).__name__}" in _WINDOWED:
            module.attn_type = type(module.attn_type).GLOBAL
            object.__setattr__(module, "__class__", _passing_its_window(module.__class__))


def install() -> None:
    reference_attention.reference_attention = _switch(reference_attention.reference_attention, "attn_mask")
    gpu_kernels.gpu_flash_attention = _switch(gpu_kernels.gpu_flash_attention, "mask")
