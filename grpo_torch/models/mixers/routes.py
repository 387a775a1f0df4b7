"""The ways to run a mixer on a tree. Each gives the whole module its input in another order, and picks its output."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from grpo_jax.semantics.tree.segments import BLANK, Leaves, Unrolled
from grpo_torch.arrays import from_host
from grpo_torch.models.attention import TreeMask, UnfitForTreeError
from grpo_torch.models.mixers import delta_rule
from grpo_torch.tree.gather import gather
from grpo_torch.tree.recurrent import Recurrence

Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]

CHUNK = 64  # of the delta rule, in fla and in transformers


class Way(enum.Enum):
    ROWS = enum.auto()  # which is right for any causal module
    PREDECESSORS = enum.auto()
    PACKED_STATES = enum.auto()
    PADDED_STATES = enum.auto()  # for a rule that ignores or refuses `cu_seqlens`


class Route(NamedTuple):
    way: Way = Way.ROWS
    lead: int = 0  # how far its convolutions look back


_KNOWN = {"GatedDeltaNet": (Way.PACKED_STATES, Way.PADDED_STATES), "ShortConv": (Way.PREDECESSORS,)}


def ways_known_for(module: nn.Module) -> list[Way]:
    return [way for name, ways in _KNOWN.items() if type(module).__name__.endswith(name) for way in ways]


def faster_routes(module: nn.Module) -> list[Route]:
    """Those worth trying. The lead of a row's first token is zeros, which a projection's bias would change."""
    convolutions = [x for x in module.modules() if isinstance(x, nn.Conv1d)]
    inputs = (name for name, _ in module.named_parameters() if "proj" in name and not name.startswith("o"))
    if not type(module).forward.__module__.startswith("transformers.") or any(x.endswith("bias") for x in inputs):
        return []
    lead = max([1, *((x.kernel_size[0] - 1) * x.dilation[0] for x in convolutions)])
    return [Route(way, lead) for way in ways_known_for(module)]


@functools.cache
def _argument_names(forward: Callable[..., object]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class Layout:
    """A tree's tokens in the order of one route, on a device."""

    def __init__(self, unrolled: Unrolled, device: torch.device, recurrence: Recurrence | None = None) -> None:
        sources, self.shape, self.size = unrolled.sources.ravel(), unrolled.sources.shape, len(unrolled.homes)
        indices = np.maximum(sources, 0), np.flatnonzero(sources == BLANK), unrolled.homes
        self._sources, self._blanks, self._homes = (from_host(x, device) for x in indices)
        self._recurrence = recurrence

    @classmethod
    def of(cls, route: Route, leaves: Leaves, device: torch.device, call_tokens: float, chunk: int = CHUNK) -> "Layout":
        packed = route.way is Way.PACKED_STATES
        if route.way in (Way.ROWS, Way.PREDECESSORS):
            return cls(leaves.as_rows() if route.way is Way.ROWS else leaves.after_leads(route.lead), device)
        unrolled, calls = leaves.with_states(route.lead, chunk, packed, call_tokens)
        return cls(unrolled, device, Recurrence(calls, route.lead, packed, device))

    def _unroll(self, x: object) -> object:
        if not isinstance(x, Tensor) or x.shape[:2] != (1, self.size):
            return None if isinstance(x, TreeMask) else x
        (copies,) = gather(self._sources, x.squeeze(0))
        return (copies.index_fill_(0, self._blanks, 0) if len(self._blanks) else copies).unflatten(0, self.shape)

    def enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        """A causal module needs no mask for padding on the right."""
        masks = [number for number, name in enumerate(_argument_names(type(module).forward)) if "mask" in name]
        args = tuple(None if number in masks else x for number, x in enumerate(args))
        args, kwargs = tree_map(self._unroll, (args, {k: None if "mask" in k else x for k, x in kwargs.items()}))
        if self._recurrence is not None:
            delta_rule.switch_rule_of(module)
            kwargs[delta_rule.KEYWORD] = delta_rule.Request(self._recurrence)
        return args, kwargs

    def leave(self, kwargs: dict[str, object], output: object) -> object:
        """`kwargs` are those that `enter` returned."""
        if isinstance(request := kwargs.get(delta_rule.KEYWORD), delta_rule.Request) and not request.is_served:
            raise UnfitForTreeError("its delta rule is not the function that transformers names")

        def pick(x: object) -> object:
            is_per_token = isinstance(x, Tensor) and x.shape[:2] == self.shape
            return x.flatten(0, 1).index_select(0, self._homes)[None] if is_per_token else x  # type: ignore[attr-defined]

        return tree_map(pick, output)


Layouts: TypeAlias = Callable[[Route, torch.device], Layout]


def layouts_of(leaves: Leaves, call_tokens: float) -> Layouts:
    """A model's layers may lie on several devices."""
    return functools.cache(lambda route, device: Layout.of(route, leaves, device, call_tokens))
