"""Stepping in at a model's output layer for one forward pass.

The tokens are scored inside the layer's forward, because FSDP holds the weight only while that runs. Two hooks mark
that time, and act only in the thread of the call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_torch.models.lm_head.placeholder import Placeholder, Watch
from grpo_torch.models.turns import for_this_thread

R = TypeVar("R")


def features_of(head: nn.Module | None) -> tuple[int | None, int | None]:
    """Its outputs and inputs. PEFT swaps the two in its copy of a tied layer, and a weight may be packed or sharded."""
    sizes = getattr(head, "out_features", None), getattr(head, "in_features", None)
    weight = getattr(head, "weight", None)
    is_swapped = tuple(getattr(weight, "ds_shape", getattr(weight, "shape", ()))) == sizes[::-1]
    return sizes[::-1] if is_swapped else sizes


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


class InPlaceOf(TorchFunctionMode):
    """Replaces functions by name. It leaves alone whatever else runs, such as Accelerate's moves between devices."""

    def __init__(self, **replacements: Callable[..., Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        chosen = self.replacements.get(getattr(func, "__name__", ""), func) if self.replacements else func
        return chosen(*args, **(kwargs or {}))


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
        self.reached = self.multiplied = self._skipped = False
        self._inside = contextlib.ExitStack()
        self.why_not = "its forward does not multiply by its output layer"

    @contextlib.contextmanager
    def at(self, layer: nn.Module) -> Iterator[None]:
        """Within the layer's other hooks, so that those see its real input and can change it."""
        enter, leave = for_this_thread(self._enter), for_this_thread(self._leave)
        with (
            layer.register_forward_pre_hook(enter, with_kwargs=True),  # type: ignore[arg-type]
            layer.register_forward_hook(leave, with_kwargs=True, prepend=True),
            self._inside,
        ):
            yield

    def _enter(self, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self.reached, hidden = True, (*args, *kwargs.values())[0]
        replacements = {"linear": functools.partial(self.linear, layer, hidden.dtype)}
        if getattr(layer.forward, "__func__", None) is nn.Linear.forward:  # whose function ZeRO-3 replaces
            replacements |= dict.fromkeys(("matmul", "addmm"), functools.partial(self._skip, layer))
        self._inside.enter_context(InPlaceOf(**replacements))

    def _skip(self, layer: nn.Module, operand: Tensor, *_: Tensor) -> Tensor:
        self._skipped = True
        return operand.new_empty(0, features_of(layer)[0] or 0)

    def _leave(self, layer: nn.Linear, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], _: Tensor) -> Tensor | None:
        self._inside.close()
        skipped, self._skipped, hidden = self._skipped, False, (*args, *kwargs.values())[0]
        return self.linear(layer, hidden.dtype, hidden, layer.weight, layer.bias) if skipped else None

    def _can_take(self, layer: nn.Module, hidden: Tensor, weight: Tensor) -> bool:
        if not all(type(x) in (Tensor, nn.Parameter) for x in (hidden, weight)):
            self.why_not = f"its output layer multiplies by a {type(weight).__name__}"
        elif hidden.ndim != 3 or len(hidden) != self.shape[0] or hidden.shape[1] < self.shape[1]:
            self.why_not = f"its output layer gets hidden states of shape {list(hidden.shape)}"
        elif weight.shape != layer.weight.shape or len(weight) < (features_of(layer)[0] or 0):  # type: ignore[operator]
            self.why_not = "its output layer multiplies by only a part of its weight"
        else:
            return True
        return False

    @torch.compiler.disable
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
