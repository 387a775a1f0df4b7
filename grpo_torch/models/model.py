"""A causal language model inside its wrappers: what it says of itself, and one call of it."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from grpo_torch.models.lm_head.intercept import features_of
from grpo_torch.models.pictures.spans import MEDIA, Medium
from grpo_torch.models.rotary import RotaryLimit

_ROUTER_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_SPECIAL, _TEXT = ("_token_id", "_token_index"), ("pad_", "bos_", "eos_")


class Output(NamedTuple):
    logits: Tensor
    aux_loss: Tensor | None
    router_logits: tuple[Tensor, ...] | None


def _causal_lm(model: nn.Module, modules: list[nn.Module]) -> nn.Module:
    """The language model inside the wrappers, which may hold a critic too."""
    found = (module for module in modules if hasattr(type(module), "get_output_embeddings"))
    outermost = next(found, None)
    with_head = (x for x in chain([outermost], found) if x is not None and x.get_output_embeddings() is not None)  # type: ignore[operator]
    inner = next(with_head, outermost)
    name = type(model if inner is None else inner).__name__
    is_seq2seq = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    if inner is None or is_seq2seq or name.endswith(("MaskedLM", "Classification")):
        raise TypeError(
            f"model must be a Hugging Face causal language model or a wrapper of one, got {name}. "
            "For another model, call linear_grpo_loss or linear_token_logps on its hidden states."
        )
    if getattr(inner, "dtype", None) == torch.float64:
        raise TypeError("model must have float16, bfloat16 or float32 weights, got float64. Pass model.float().")
    return inner


class Model:
    """Made for each call, and so never out of date."""

    def __init__(self, outer: nn.Module) -> None:
        self.outer, self.modules = outer, list(outer.modules()) if isinstance(outer, nn.Module) else []
        self.inner = _causal_lm(outer, self.modules)
        self.name = type(self.inner).__name__
        self.head: nn.Module | None = self.inner.get_output_embeddings()  # type: ignore[operator]
        self.takes = inspect.signature(type(self.inner).forward).parameters
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.takes.values())
        whole = getattr(self.inner, "config", None)
        self.config: object = whole.get_text_config() if hasattr(whole, "get_text_config") else whole  # type: ignore[union-attr]
        self.implementation: str = getattr(self.config, "_attn_implementation", None) or ""
        self.placeholders: dict[Medium, int] = {
            medium: token for medium in MEDIA if isinstance(token := getattr(whole, medium.token, None), int)
        }
        self.rotary_limit = RotaryLimit.of(self.config)
        outputs, inputs = features_of(self.head)
        self.vocabulary: int | None = outputs or getattr(self.config, "vocab_size", None)
        self.width: int | None = inputs or getattr(self.config, "hidden_size", None)

    @property
    def embedding(self) -> nn.Module | None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            return self.inner.get_input_embeddings()  # type: ignore[operator]
        return None

    @property
    def embedded_ids(self) -> int | None:
        """Some models take more ids than they predict."""
        rows = sum(getattr(self.embedding, name, 0) for name in ("num_embeddings", "num_additional_embeddings"))
        return max(rows, self.vocabulary or 0) or None

    @property
    def special_ids(self) -> list[int]:
        """Those that stand for an image, a video or a sound."""
        given = getattr(getattr(self.inner, "config", None), "__dict__", {}).items()
        return [x for name, x in given if type(x) is int and name.endswith(_SPECIAL) and not name.startswith(_TEXT)]

    @property
    def attended_per_token(self) -> int:
        """A layer has 24·width² operations for each token, and 2·width for each pair of a row's tokens."""
        return 12 * (self.width or 1024)

    @property
    def is_trained(self) -> bool:
        return any(x.requires_grad and not x.is_inference() for x in self.outer.parameters())

    @functools.cached_property
    def class_names(self) -> frozenset[str]:
        """Of all its modules, with their base classes."""
        return frozenset(base.__name__ for kind in set(map(type, self.modules)) for base in kind.__mro__)

    @functools.cached_property
    def places_pictures(self) -> nn.Module | None:
        """The module that computes its positions, if a picture's tokens do not count one each."""
        return next((module for module in self.modules if hasattr(type(module), "get_rope_index")), None)

    @property
    def plain_id(self) -> int:
        """One that is no placeholder. Some models embed their padding's in place of those."""
        ids = getattr(self.config, "pad_token_id", None), *range(3)
        return next(x for x in ids if x is not None and x >= 0 and x not in self.placeholders.values())

    @property
    def tower_configs(self) -> tuple[type, ...]:
        """The classes of its config's other parts than the language model's."""
        whole = getattr(self.inner, "config", None)
        parts = (getattr(whole, name, None) for name in getattr(whole, "sub_configs", ()))
        return tuple(type(part) for part in parts if part is not None and type(part) is not type(self.config))

    def device_for(self, input_ids: Tensor) -> torch.device:
        """DDP and `device_map` take ids from the host."""
        first = next(self.inner.parameters(), input_ids)
        return first.device if input_ids.is_cpu and not first.is_meta else input_ids.device

    def multiplies_coarsely(self, device: torch.device) -> bool:
        """In 16 bits or in TensorFloat-32, as far as that shows from outside."""
        tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return tf32 or torch.is_autocast_enabled(device.type) or getattr(self.inner, "dtype", None) != torch.float32

    def reports_router_loss(self, settings: Mapping[str, object]) -> bool:
        return bool(settings.get("output_router_logits", getattr(self.config, "output_router_logits", False)))

    def router_coefficient(self) -> float:
        for owner in (self.inner, self.config, getattr(self.config, "ffn_config", None)):
            for name in _ROUTER_COEFFICIENTS:
                if (coefficient := getattr(owner, name, None)) is not None:
                    return float(coefficient)
        raise ValueError(f"model reports an aux_loss, but no coefficient for it. Set {_ROUTER_COEFFICIENTS[0]} on it.")

    def run(self, inputs: Mapping[str, object], unseen: bool = False) -> Output:
        """A pass that is `unseen` goes around DDP, which would send rank 0's buffers and expect a backward pass."""
        uncompiled = getattr(self.outer, "_orig_mod", self.outer)
        is_ddp = isinstance(uncompiled, nn.parallel.DistributedDataParallel)
        entry = cast(nn.Module, uncompiled.module) if unseen and is_ddp else self.outer
        defaults = {"use_cache": False} if self.takes_any or "use_cache" in self.takes else {}
        given = tree_map(lambda x: x, inputs)  # a wrapper that fills a list must not fill the caller's
        if not self.takes_any and "attention_mask" not in self.takes:
            del given["attention_mask"]
        try:
            output = entry(**{**defaults, **given})
        finally:
            if not torch.is_grad_enabled():  # or a later pass would find weights that were cast without a gradient
                torch.clear_autocast_cache()
        if isinstance(output, tuple) and not hasattr(output, "logits"):  # a router's loss then comes first
            aux_loss = output[0] if output[0].ndim == 0 else None
            return Output(output[aux_loss is not None], aux_loss, None)
        if (logits := getattr(output, "logits", None)) is None:
            raise TypeError(f"model returns no logits. Load it with AutoModelForCausalLM, not {self.name}.")
        aux_loss = getattr(output, "aux_loss", None)
        aux_loss = aux_loss if isinstance(aux_loss, Tensor) else None
        return Output(logits, aux_loss, getattr(output, "router_logits", None))
