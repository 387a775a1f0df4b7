"""Stepping in at a model's output layer for one forward pass.

The tokens are scored inside the layer's forward, because FSDP holds the weight only while that runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_torch.models.lm_head.placeholder import Placeholder, Watch

R = TypeVar("R")


def why_not_plain(head: nn.Module | None) -> str | None:
    """PEFT's `modules_to_save` only chooses between copies of the layer."""
    if head is None:
        return "it names no output layer"
    copies = getattr(head, "modules_to_save", None)
    layers = [getattr(head, "original_module", None), *copies.values()] if isinstance(copies, nn.ModuleDict) else [head]
    if all(isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward for layer in layers):
        return None
    kind = next(cls for cls in type(head).__mro__ if not cls.__name__.startswith("FSDP"))
    return f"its output layer is a {kind.__module__}.{kind.__name__}"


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


class HeadOperands(NamedTuple):
    """What the output layer was about to multiply."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    uncast: tuple[torch.dtype, Tensor] | None  # in a float32 head: the hidden states' dtype and the weight, before it

    def for_kernels(self) -> tuple[Tensor, Tensor, torch.dtype | None]:
        """With the logits' dtype. A float32 head runs on 16-bit operands with float32 sums, if that rounds nothing."""
        if self.uncast is None:
            return self.hidden, self.weight, None
        dtype, stored = self.uncast
        needs_float32_gradient = torch.is_grad_enabled() and stored.requires_grad and stored.dtype != dtype
        if dtype.itemsize == 2 and not needs_float32_gradient:
            weight = stored.to(dtype)
            if weight is stored or torch.equal(weight.to(stored.dtype), stored):
                return self.hidden.to(dtype), weight, torch.float32
        return self.hidden.float(), self.weight, None


class HeadIntercept(Generic[R]):
    """Hands the operands of a pass of this shape to `take`, or with None lets the layer compute its logits.

    With `float32`, the layer is one that TRL has cast, and autocast does not apply to it.
    """

    def __init__(self, take: Callable[[HeadOperands], R] | None, shape: tuple[int, int], float32: bool) -> None:
        self.take, self.shape, self.float32 = take, shape, float32
        self.taken: R | None = None
        self.watch: Watch | None = None
        self.error: Exception | None = None
        self.multiplied = False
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

    def _can_take(self, layer: nn.Module, hidden: Tensor, weight: Tensor) -> bool:
        if not all(type(x) in (Tensor, nn.Parameter) for x in (hidden, weight)):
            self.why_not = f"its output layer multiplies by a {type(weight).__name__}"
        elif hidden.ndim != 3 or len(hidden) != self.shape[0] or hidden.shape[1] < self.shape[1]:
            self.why_not = f"its output layer gets hidden states of shape {list(hidden.shape)}"
        elif weight.shape != layer.weight.shape or len(weight) < layer.out_features:  # type: ignore[operator]
            self.why_not = "its output layer multiplies by only a part of its weight"
        else:
            return True
        return False

    def linear(
        self, layer: nn.Module, dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """`dtype` is that of the hidden states as the layer got them."""
        stored: Tensor = layer.weight  # type: ignore[assignment]
        self.multiplied = True
        with torch.autocast(input.device.type, enabled=False) if self.float32 else contextlib.nullcontext():
            if self.take is None or not self._can_take(layer, input, weight):
                return nn.functional.linear(input, weight, bias)
            if self.watch is not None:
                self.watch.objection = "it uses its output layer more than once"
                return nn.functional.linear(input, weight, bias)
            try:
                self.taken = self.take(HeadOperands(input, weight, bias, (dtype, stored) if self.float32 else None))
            except Exception as error:  # raised later, as FSDP is left halfway by a forward that does not finish
                self.error = error
            with torch.no_grad():
                like = nn.functional.linear(input[:0, 0], weight[:0])
        placeholder, self.watch = Placeholder.after(self.taken, (*input.shape[:-1], len(weight)), like)
        return placeholder


@torch.compiler.disable
def _forward(
    intercept: HeadIntercept[R], layer: nn.Module, own_forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor
) -> Tensor:
    hidden = (*args, *kwargs.values())[0]
    if getattr(own_forward, "__func__", None) is nn.Linear.forward:  # ZeRO-3 replaces the function that it calls
        return intercept.linear(layer, hidden.dtype, hidden, layer.weight, layer.bias)  # type: ignore[arg-type]
    with _InPlaceOfLinear(functools.partial(intercept.linear, layer, hidden.dtype)):
        return own_forward(*args, **kwargs)
