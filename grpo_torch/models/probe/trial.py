"""Calls of one mixer on made-up states: whether it is causal, and which route is the fastest that is right for it."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from grpo_jax.semantics.tree.builder import build_tree
from grpo_jax.semantics.tree.segments import Leaves, Unrolled
from grpo_torch.arrays import from_host
from grpo_torch.models.mixers.routes import Arguments, Layout, Route, faster_routes

_ROW, _EARLY = 523, 293  # they end in different chunks of up to 256, and a prime is no block's first token
_SMALL_CHUNK = 2  # so that a short tree has states to hand on
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.05
_NEGLIGIBLE = 1e-3  # of what earlier tokens do to later ones


class Causality(enum.Enum):
    HOLDS = enum.auto()
    FAILS = enum.auto()  # so padding on the right changes a row too
    UNKNOWN = enum.auto()


def states_among(values: object, shape: tuple[int, ...]) -> list[Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point())
    return [x for x in tensors if x.ndim > 2 and x.shape[:2] == shape]


def with_states(change: Callable[[Tensor], Tensor], values: object, shape: tuple[int, ...]) -> Arguments:
    return tree_map(lambda x: change(x) if states_among(x, shape) else x, values)


def _drawn(like: Tensor) -> Tensor:
    """A longer draw begins with a shorter one."""
    return from_host(np.random.default_rng(0).standard_normal(like.shape, np.float32), like.device).to(like.dtype)


def _nested_tree(size: int) -> Leaves:
    """Of `size` tokens, with two roots, and forks at odd and even positions of several levels."""
    rows = [[0] * 7, [0] * 4 + [1] * 5, [0] * 4 + [1] * 3 + [2], [0] * 3 + [3] * 2, [4] * 3]
    tree = build_tree([np.array(row) for row in (*rows, [4] * 2 + [5] * (size - 18))])
    return Leaves(tree.branches, tree.paths)


@dataclasses.dataclass
class Trial:
    """The module was called with these `arguments` on a tree of `size` tokens."""

    module: nn.Module
    arguments: Arguments
    size: int
    device: torch.device
    coarse: bool

    def _errors(self, found: Tensor, wanted: Tensor) -> Tensor:
        """Of each token, where 1 is the most that rounding explains."""
        tolerance = _COARSE_TOLERANCE if self.coarse else _TOLERANCE
        return (found - wanted).norm(dim=1) / (tolerance * wanted.norm(dim=1)).clamp(min=1e-30)

    def _on_a_row(self, length: int, early: float = 1, late: float = 1) -> Tensor:
        """With its early and late states multiplied by these."""
        row = Layout(Unrolled(np.arange(length)[None] % self.size, np.arange(self.size)), self.device)
        factors = from_host(np.where(np.arange(length) < _EARLY, early, late)[:, None], self.device)

        def scaled(x: Tensor) -> Tensor:
            return (_drawn(x).flatten(2) * factors.to(x.dtype)).view(x.shape)

        args, kwargs = with_states(scaled, row.enter(self.module, *self.arguments), row.shape)
        return states_among(self.module.forward(*args, **kwargs), row.shape)[0][0].flatten(1).float()

    def causality(self) -> Causality:
        """A NaN shows even a weight of 0, but it also passes through a causal product's zeros. So values come first."""
        usual = self._on_a_row(_ROW)
        reach = (self._on_a_row(_ROW, early=-2) - usual)[_EARLY:].abs().max()
        reads_ahead = not (self._on_a_row(_ROW, late=-2) - usual)[:_EARLY].abs().max() <= _NEGLIGIBLE * reach
        if reads_ahead or self._errors(self._on_a_row(_EARLY), usual[:_EARLY])[-self.size :].median() > 1:
            return Causality.FAILS
        is_in_doubt = reach == 0 and self._on_a_row(_ROW, late=np.nan)[:_EARLY].isnan().any()
        return Causality.UNKNOWN if is_in_doubt else Causality.HOLDS

    def _on_a_tree(self, route: Route) -> Tensor:
        layout, shape = Layout.of(route, _nested_tree(self.size), self.device, 0, _SMALL_CHUNK), (1, self.size)
        args, kwargs = layout.enter(self.module, *with_states(_drawn, self.arguments, shape))
        return states_among(layout.leave(kwargs, self.module.forward(*args, **kwargs)), shape)[0][0].flatten(1).float()

    def route(self) -> Route:
        routes = faster_routes(self.module)
        wanted = self._on_a_tree(Route()) if routes else torch.empty(0)
        for route in routes:
            with contextlib.suppress(Exception):  # as a rule that refuses `cu_seqlens` raises
                if (self._errors(self._on_a_tree(route), wanted) <= 1).all():
                    return route
        return Route()
