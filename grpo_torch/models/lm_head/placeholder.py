"""What the output layer returns in place of logits: a tensor of their shape that takes no memory.

It applies the model's scales and caps to a few known values, and objects to any operation that could make the logits,
or their gradient, anything else. In the autograd graph it stands where the logits would, so that DDP's and FSDP's
hooks on it run before the loss's backward pass.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from grpo_torch.models.lm_head.transform import LogitTransform, fit, known_values

R = TypeVar("R")

_ARITHMETIC = {"mul", "rmul", "imul", "multiply", "div", "idiv", "truediv", "itruediv", "divide", "true_divide", "tanh"}
_COPIES = {"to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone", "detach"}
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow"))}
_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real"}
# The autograd nodes that pass each gradient on as it is: ours, DDP's, FSDP's and DeepSpeed's.
_PASSING_NODES = ("_Blank", "Alias", "_DDPSink", "RegisterPreBackward", "RegisterPostBackward", "BackwardFunction")


class _Blank(torch.autograd.Function):
    """Zeros that follow `source` in the graph, and pass it a gradient of zeros. Neither is stored."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
        ctx.gradient = source.new_zeros(()).expand(source.shape)
        return like.new_zeros(()).expand(shape).detach()  # FSDP warns of an output that is a view

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient, None, None


@dataclasses.dataclass
class Watch:
    """What one forward pass does to its placeholder."""

    columns: int
    source: Node | None = None
    objection: str | None = None
    over: bool = False
    scaling_hooks: list[Callable[[Tensor], Tensor | None]] = dataclasses.field(default_factory=list)

    def object_to(self, operation: str) -> None:
        if self.over:
            raise RuntimeError(
                f"{operation} cannot read these logits, as grpo_torch scored the tokens without computing them. "
                "Read them inside your hook, and they will be computed."
            )
        self.objection = self.objection or f"it applies {operation} to its logits"

    def _passes_gradient(self, logits: Tensor) -> bool:
        node, index = logits.grad_fn, logits.output_nr
        while node is not None and node is not self.source and any(name in node.name() for name in _PASSING_NODES):
            node, index = node.next_functions[index]
        return node is self.source

    def transform(self, logits: Tensor) -> LogitTransform | str:
        """From the logits that the model returned. A string says why the kernels cannot stand in for it."""
        self.over = True
        if self.objection or not isinstance(logits, Placeholder):
            return self.objection or "it does not return the logits of its output layer"
        if not self._passes_gradient(logits):
            return "it changes the gradient of its logits"
        if (transform := fit(logits.response)) is None:
            return "it does more to its logits than scale them and cap them once"
        return transform._replace(vocab_size=None if logits.shape[-1] == self.columns else logits.shape[-1])


def _leading_columns(index: object, columns: int) -> int | None:
    """n, if `index` is that of `logits[..., :n]`."""
    if not (isinstance(index, tuple) and all(part is ... or isinstance(part, slice) for part in index)):
        return None
    if index[:-1] not in ((...,), (slice(None), slice(None))) or not isinstance(last := index[-1], slice):
        return None
    kept = range(columns)[last]
    return len(kept) if kept == range(len(kept)) else None


class Placeholder(Tensor):
    watch: Watch
    response: Tensor  # what the model has made of the known values so far

    @classmethod
    def following(cls, source: Tensor, shape: Sequence[int], like: Tensor, watch: Watch, response: Tensor) -> Tensor:
        made = _Blank.apply(source.as_subclass(Tensor), shape, like.as_subclass(Tensor).detach())
        made.__class__, made.watch, made.response = cls, watch, response  # `as_subclass` would make a view
        return made

    @classmethod
    def after(cls, scores: object, shape: Sequence[int], like: Tensor) -> tuple[Tensor, Watch]:
        """In place of the logits that `scores` came from."""
        live = [x for x in tree_leaves(scores) if isinstance(x, Tensor) and x.requires_grad]
        watch = Watch(shape[-1])
        made = cls.following(live[0] if live else like, shape, like, watch, known_values())
        watch.source = made.grad_fn
        return made, watch

    def _followed(
        self, name: str, func: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Tensor | None:
        """The result of an operation that can be part of a transform."""
        others = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x is not self]
        if name.strip("_") in _ARITHMETIC and not kwargs and sum(x is self for x in args) == 1:
            if any(x.numel() != 1 or x.requires_grad for x in others):
                return None
            operands = tree_map_only(Tensor, lambda x: self.response if x is self else x.cpu().double().sum(), args)
            response = func(*operands)
            return self if response is self.response else self.following(self, self.shape, self, self.watch, response)
        if args[0] is not self:
            return None
        if name in _COPIES or (name == "view_as" and not others):
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            like = func(*(empty if x is self else x for x in args), **kwargs)
            response = self.response.clone() if name == "clone" else self.response
            source = like if name == "detach" else self
            return self.following(source, self.shape, like, self.watch, response) if like.is_floating_point() else None
        if name == "__getitem__" and (columns := _leading_columns(args[1], self.shape[-1])):
            return self.following(self, (*self.shape[:-1], columns), self, self.watch, self.response)
        return None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", str(func))
        if name == "__get__" and (name := func.__self__.__name__) not in _VIEW_ATTRIBUTES:  # type: ignore[attr-defined]
            return super().__torch_function__(func, (), args, kwargs)
        own = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        if args and (followed := own._followed(name, func, args, kwargs)) is not None:
            return followed
        if name == "register_hook":
            home = getattr(getattr(args[1], "func", args[1]), "__module__", None) or ""
            if home.startswith("deepspeed."):  # it scales the gradient, so it belongs on the real one
                own.watch.scaling_hooks.append(args[1])
                return super().__torch_function__(func, (), (own, lambda _: None), kwargs)
            if not home.startswith("torch.distributed"):
                own.watch.object_to("a backward hook")
        # After an objection this pass is discarded. It only has to finish, so that FSDP is not left halfway.
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if (writes and args[0] is own) or kwargs.get("out") is own:
            own.watch.object_to(f"`{name}`")
            return own
        result = super().__torch_function__(func, (), args, kwargs)
        if not writes and not any(isinstance(x, Tensor) for x in tree_leaves(result)):
            return result
        own.watch.object_to(f"`{name}`")
        return tree_map_only(Tensor, lambda x: x.as_subclass(Tensor).clone(), result)


def tied_to(logits: Tensor, scores: R, device: torch.device | None) -> R:
    """The same values, whose backward pass first runs the hooks that wrappers have put on `logits`.

    A call's results are moved to `device`. None is for the states of an earlier pass, whose gradient comes scaled.
    """
    zero = _Blank.apply(
        logits.as_subclass(Tensor), (), torch.empty(0, dtype=torch.float32, device=device or logits.device)
    )
    hooks = logits.watch.scaling_hooks if device is not None and isinstance(logits, Placeholder) else []

    def tied(x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x.to(device)
        x = x.to(zero.device) + zero
        for hook in hooks:
            x.register_hook(hook)
        return x

    return tree_map_only(Tensor, tied, scores)
