"""Running a model in training mode without its randomness, so that two passes can be compared."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

_ARITHMETIC = {"tensor", "as_tensor", "add", "sub", "mul", "div", "truediv", "pow", "rsub", "rmul", "rdiv", "rtruediv"}
_ATTENTION_RATES = {"attend": "dropout", "scaled_dot_product_attention": "dropout_p"}
# What a draw from [low, high), or with a mean and a deviation, becomes. It is not the mean, so that its scale shows.
_DRAWS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda *_: 0.75),
    **dict.fromkeys(("randn", "randn_like", "bernoulli", "exponential"), lambda *_: 1.0),
    "uniform": lambda low, high: 0.25 * low + 0.75 * high,
    "normal": lambda mean, deviation: mean + deviation,
}


def _constant(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor:
    """`args` are those after the tensor that is filled."""
    first, second = [*args, *(0.0, 1.0)[len(args) :]][:2]
    first = next((kwargs[key] for key in ("a", "from", "mean") if key in kwargs), first)
    second = next((kwargs[key] for key in ("b", "to", "std") if key in kwargs), second)
    return torch.as_tensor(_DRAWS[name](first, second))


class NoiseWatch(TorchFunctionMode):
    """Turns dropout off, and each random draw into a constant.

    It also notes the Python numbers that the pass computes with. Given those of a pass of another shape as `usual`, it
    follows any new one. That finds noise whose scale depends on the shape, however small it is.
    """

    def __init__(self, usual: frozenset[tuple[str, float]] | None = None) -> None:
        super().__init__()
        self.usual, self.numbers = usual, set[tuple[str, float]]()
        self.noise: str | None = None  # the first function that drew any
        self.rounds_to_16_bits = False
        self._with_new_numbers = WeakTensorKeyDictionary()

    def has_new_numbers(self, x: Tensor) -> bool:
        return x in self._with_new_numbers

    def _call(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if "dropout" in name:
            rate, training = kwargs.get("p", args[1:2] and args[1]), kwargs.get("training", args[2:3] != (False,))
            self.noise = self.noise or (name if rate and training and kwargs.get("train", True) else None)
            return args[0]
        if name == "scaled_dot_product_attention" and len(args) > 4:
            kwargs |= dict(zip(("dropout_p", "is_causal"), args[4:], strict=False))
            args = args[:4]
        if name in _ATTENTION_RATES and kwargs.get(_ATTENTION_RATES[name]):
            self.noise, kwargs[_ATTENTION_RATES[name]] = self.noise or "attention dropout", 0.0
        result = func(*args, **kwargs)
        if name in _DRAWS:
            # Layer drop draws one number even at a rate of 0.
            self.noise = self.noise or (name if result.ndim else None)
            result.data.copy_(_constant(name, args[func.__name__.endswith("_") :], kwargs))
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        name = getattr(func, "__name__", "").strip("_")
        result = self._call(name, func, args, dict(kwargs or {}))
        outputs = [x for x in tree_leaves(args[0] if name == "setitem" else result) if isinstance(x, Tensor)]
        operands, counts = tree_leaves((args, kwargs)) if outputs else [], name in _ARITHMETIC
        numbers = {(name, x) for x in operands if (isinstance(x, float) and x == x) or (counts and isinstance(x, int))}
        self.numbers |= numbers
        inherits = any(isinstance(x, Tensor) and x in self._with_new_numbers for x in operands)
        for output in outputs:
            if inherits or (self.usual is not None and numbers - self.usual):
                self._with_new_numbers[output] = True
            self.rounds_to_16_bits |= output.ndim > 1 and output.is_floating_point() and output.itemsize < 4
        return result
