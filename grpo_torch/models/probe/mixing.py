"""Watching one forward pass for any step, outside attention, that cares where a token lies in its sequence.

Values cannot show all such steps: a weight may still be 0, or the step may begin past the length of a probe. So this
follows the operations. The pass has a prime number of tokens, which tells the token axis from all others.
"""

import contextlib
import enum
import inspect
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from grpo_torch.models.mixers.steering import is_in_a_mixer

_FILLS = ("zeros", "ones", "empty", "full", "rand", "new_", "expand", "repeat", "broadcast", "tile")
_CASTS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}  # whose other operand gives only a type or a shape
_ALONG_AN_AXIS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "roll", "flip", "softmax", "log_softmax"}
_WINDOWS = ("conv", "pool", "unfold", "fft", "tril", "triu")
_LOOKUPS = ("getitem", "setitem", "index", "gather", "scatter", "take")
_COUNTS = {"histc", "bincount"}  # of each expert's tokens
_HOST_READS = {"item", "tolist", "numpy", "bool", "int", "float", "index", "contains"}
_SEARCHES = {"nonzero", "argwhere", "equal", "unique"}


class Origin(enum.IntEnum):
    """The most that a tensor depends on."""

    NOTHING = 0
    IDS = 1  # or positions
    STATES = 2


class Mark(NamedTuple):
    source: Origin = Origin.NOTHING
    objection: str | None = None  # which counts only if it reaches the logits


class _Length(int):
    """The number of tokens, which tells when it is compared with a larger one."""

    answer: Callable[[int], int]  # the number to compare in its place

    def _compared(self, other: int, compare: Callable[[int, int], bool]) -> bool:
        is_larger = isinstance(other, int) and int(other) > int(self)
        return compare(self.answer(other) if is_larger else int(self), other)

    def __lt__(self, other: int) -> bool:
        return self._compared(other, operator.lt)

    def __le__(self, other: int) -> bool:
        return self._compared(other, operator.le)

    def __gt__(self, other: int) -> bool:
        return self._compared(other, operator.gt)

    def __ge__(self, other: int) -> bool:
        return self._compared(other, operator.ge)


def _tensors(*values: object) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _is_in_a_launcher() -> bool:
    """Whether the running code belongs to an autograd function, and not to a module inside one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == nn.Module.__module__:
            break
        if any(isinstance(x, FunctionCtx) for x in frame.f_locals.values()):
            return True
    return False


class MixingWatch(TorchFunctionMode):
    """`in_hook` says whether a hook is running, which may read what it likes.

    A launcher may choose its kernel by the number of tokens. It is told that there are `pretended` of them.
    """

    def __init__(
        self, tokens: int, inputs: Mapping[str, object], in_hook: Callable[[], bool], pretended: int | None = None
    ) -> None:
        super().__init__()
        self.tokens, self.in_hook, self.pretended = tokens, in_hook, pretended or tokens
        self.marks = WeakTensorKeyDictionary(dict.fromkeys(_tensors(inputs), Mark()))
        self.marks.update({inputs[name]: Mark(Origin.IDS) for name in ("input_ids", "position_ids")})
        self.attentions, self.kernel_limits, self.is_paused = 0, set[int](), False
        self.objection: str | None = None
        self._length = _Length(tokens)
        self._length.answer = self._answer

    def _answer(self, limit: int) -> int:
        if _is_in_a_launcher():
            self.kernel_limits.add(int(limit))
            return self.pretended
        self._object(f"it compares the number of tokens with {limit}")
        return self.tokens

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    @property
    def objection_to_the_whole(self) -> str | None:
        return self.objection if self.attentions else "it does not attend through transformers' attention interface"

    def objection_to(self, x: Tensor) -> str | None:
        return self._mark(x).objection

    def _object(self, reason: str) -> None:
        if not self.in_hook():
            self.objection = self.objection or reason

    def _has_axis(self, x: Tensor) -> bool:
        return self.tokens in x.shape

    def _holds_tokens(self, x: Tensor) -> bool:
        """Also with the token axis merged into another."""
        return any(size and size % self.tokens == 0 for size in x.shape)

    def _mark(self, x: Tensor) -> Mark:
        """What a compiled kernel returns was never seen."""
        return self.marks.get(x) or Mark(Origin.STATES if self._holds_tokens(x) else Origin.NOTHING)

    def _acts_along_tokens(self, x: Tensor, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> bool:
        given = kwargs.get("dim", kwargs.get("dims", args[2 if name == "roll" else 1 :] or range(x.ndim)))
        axes = tree_leaves(list(given) if isinstance(given, range) else given)
        return any(type(axis) is int and x.shape[axis] == self.tokens for axis in axes)

    def _objection_to(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, object], operands: list[Tensor], result: Tensor
    ) -> str | None:
        mixes, with_axis = f"it applies `{name}` across tokens", [x for x in operands if self._has_axis(x)]
        if name == "attend":
            given = [option for option, x in kwargs.items() if isinstance(x, Tensor) and self._holds_tokens(x)]
            return next((f"its attention takes `{option}`" for option in given if option != "position_ids"), None)
        if not any(map(self._holds_tokens, operands)):
            counted = self._has_axis(result) and all(self._mark(x).source is Origin.NOTHING for x in operands)
            return f"it numbers its tokens with `{name}`" if counted and not name.startswith(_FILLS) else None
        if not with_axis or name.startswith(_FILLS) or name in _COUNTS:
            return None
        if name in _ALONG_AN_AXIS:
            return mixes if self._acts_along_tokens(operands[0], args, kwargs, name) else None
        if any(window in name for window in _WINDOWS):
            return mixes
        if any(lookup in name for lookup in _LOOKUPS) and (not name.endswith("item") or _tensors(args[1:2])):
            return None  # as experts pick their tokens; a wrong pick shows in the values
        part = args[0][args[1]] if name == "setitem" else result
        is_routing = not part.is_floating_point() and self._mark(with_axis[0]).source is Origin.STATES
        return None if self._holds_tokens(part) or is_routing else mixes

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        result, full_name = func(*args, **kwargs), getattr(func, "__name__", "")
        if self.is_paused:
            return result
        name = func.__self__.__name__ if full_name == "__get__" else full_name.strip("_")  # type: ignore[attr-defined]
        if name in ("shape", "size") and isinstance(result, torch.Size):
            return torch.Size([self._length if size == self.tokens else size for size in result])
        if name == "size":
            return self._length if result == self.tokens else result
        self.attentions += name == "attend"
        operands = _tensors(args[0]) if name in _CASTS else [] if name.startswith("new_") else _tensors(args, kwargs)
        marks = [self._mark(x) for x in operands]
        source = max((mark.source for mark in marks), default=Origin.NOTHING)
        if source is Origin.IDS and (name in _SEARCHES or (name in _HOST_READS and not isinstance(result, Tensor))):
            self._object(f"it reads its ids or positions as a whole, with `{name}`")
        if source is Origin.STATES and any(lookup in name for lookup in _LOOKUPS):  # experts number their tokens too
            marks = [mark for mark, x in zip(marks, operands, strict=True) if x.is_floating_point()]
        inherited = next((mark.objection for mark in marks if mark.objection), None)
        for output in _tensors(args[0] if name == "setitem" else result):
            own = Origin.STATES if name == "embedding" and source is Origin.IDS else source
            new = None if inherited else self._objection_to(name, args, kwargs, operands, output)
            self.marks[output] = Mark(own, None if new and is_in_a_mixer() else inherited or new)
        return result
