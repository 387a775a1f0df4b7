"""Stepping in at a model's output layer for one forward pass.

The tokens are scored inside the layer's forward, because FSDP holds the weight only while that runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_torch.integrations.transformers.placeholder import Placeholder, Watch
from grpo_torch.integrations.transformers.scorers import LinearHead, Scorer
from grpo_torch.integrations.transformers.tail import Tail

R = TypeVar("R")


def is_plain(head: nn.Module | None) -> bool:
    """PEFT's `modules_to_save` only chooses between copies of the layer."""
    copies = getattr(head, "modules_to_save", None)
    layers = [getattr(head, "original_module", None), *copies.values()] if isinstance(copies, nn.ModuleDict) else [head]
    return all(isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward for layer in layers)


class _InPlaceOfLinear(TorchFunctionMode):
    """Leaves alone whatever else the layer's forward does, such as Accelerate's moves between devices."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.replacement = replacement

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return (self.replacement if func is nn.functional.linear else func)(*args, **(kwargs or {}))


def _exact_in_16_bits(head: LinearHead, dtype: torch.dtype, stored: Tensor) -> LinearHead:
    """A float32 head on operands of `dtype`, with float32 accumulators, if that rounds nothing."""
    needs_float32_gradient = torch.is_grad_enabled() and stored.requires_grad and stored.dtype != dtype
    if dtype.itemsize == 2 and not needs_float32_gradient:
        weight = stored.to(dtype)
        if weight is stored or torch.equal(weight.to(stored.dtype), stored):
            return head._replace(hidden=head.hidden.to(dtype), weight=weight, logits_dtype=torch.float32)
    return head._replace(hidden=head.hidden.float())


class Visit(Generic[R]):
    """Scores the tokens with `tail` as the guess of the model's, or with None lets the layer compute its logits.

    With `float32`, the layer is one that TRL has cast, and autocast does not apply to it.
    """

    def __init__(self, score: Callable[[Scorer], R], shape: torch.Size, tail: Tail | None, float32: bool) -> None:
        self.score, self.shape, self.tail, self.float32 = score, shape, tail, float32
        self.scores: R | None = None
        self.watch: Watch | None = None
        self.error: Exception | None = None
        self.why_not = "its forward does not multiply by its output layer"

    @contextlib.contextmanager
    def at(self, layer: nn.Module) -> Iterator[None]:
        before = vars(layer).get("forward")
        layer.forward = functools.partial(_forward, self, layer, layer.forward)
        try:
            yield
        finally:
            del layer.forward
            if before is not None:
                layer.forward = before

    def _can_score(self, hidden: Tensor, weight: Tensor, stored: Tensor) -> bool:
        if not all(type(x) in (Tensor, nn.Parameter) for x in (hidden, weight)):
            self.why_not = f"its output layer multiplies by a {type(weight).__name__}"
        elif hidden.ndim != 3 or len(hidden) != self.shape[0] or hidden.shape[1] < self.shape[1]:
            self.why_not = f"its output layer gets hidden states of shape {list(hidden.shape)}"
        else:
            return weight.shape == stored.shape
        return False

    def linear(
        self, layer: nn.Module, dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """`dtype` is that of the hidden states as the layer got them."""
        stored: Tensor = layer.weight  # type: ignore[assignment]
        with torch.autocast(input.device.type, enabled=False) if self.float32 else contextlib.nullcontext():
            if self.tail is None or not self._can_score(input, weight, stored):
                return nn.functional.linear(input, weight, bias)
            if self.watch is not None:
                self.watch.objection = "it uses its output layer more than once"
                return nn.functional.linear(input, weight, bias)
            head = LinearHead(input, weight, bias, self.tail, self.shape[1])
            try:
                self.scores = self.score(_exact_in_16_bits(head, dtype, stored) if self.float32 else head)
            except Exception as error:  # raised later, as FSDP is left halfway by a forward that does not finish
                self.error = error
            with torch.no_grad():
                like = nn.functional.linear(input[:0, 0], weight[:0])
        placeholder, self.watch = Placeholder.after(self.scores, (*input.shape[:-1], len(weight)), like)
        return placeholder


@torch.compiler.disable
def _forward(
    visit: Visit[R], layer: nn.Module, own_forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor
) -> Tensor:
    hidden = (*args, *kwargs.values())[0]
    with _InPlaceOfLinear(functools.partial(visit.linear, layer, hidden.dtype)):
        return own_forward(*args, **kwargs)
