"""Finding a hybrid's mixers, and the fastest route that is right for each.

In one pass of the tree, every other branch is NaN. The innermost module in which that spreads, or in which a watched
step crosses tokens, is a mixer. It is tried alone there and then, while a wrapper has its weights gathered.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from grpo_jax.semantics.tree.builder import build_tree
from grpo_jax.semantics.tree.segments import Leaves, Unrolled
from grpo_torch.arrays import from_host
from grpo_torch.models.layouts import Pass
from grpo_torch.models.mixers.routes import Arguments, Layout, Route, faster_routes
from grpo_torch.models.mixers.steering import TICKET, Mixer
from grpo_torch.models.probe.mixing import MixingWatch
from grpo_torch.models.probe.passes import Prober
from grpo_torch.models.turns import for_this_thread

_ROW, _MIDDLE = 251, 211  # a prime is no block's first token
_SMALL_CHUNK = 2  # so that a short tree has states to hand on
_TOLERANCE, _COARSE_TOLERANCE = 2e-4, 0.03
_NEGLIGIBLE = 1e-3  # of what earlier tokens do to later ones


def _states(values: object, shape: tuple[int, ...]) -> list[Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point())
    return [x for x in tensors if x.ndim > 2 and x.shape[:2] == shape]


def _nested_tree(size: int) -> Leaves:
    """Of `size` tokens, with two roots, and forks at odd and even positions of several levels."""
    rows = [[0] * 7, [0] * 4 + [1] * 5, [0] * 4 + [1] * 3 + [2], [0] * 3 + [3] * 2, [4] * 3]
    tree = build_tree([np.array(row) for row in (*rows, [4] * 2 + [5] * (size - 18))])
    return Leaves(tree.branches, tree.paths)


@dataclasses.dataclass
class _Trial:
    """Calls of one module, on made-up states."""

    module: nn.Module
    arguments: Arguments
    size: int
    coarse: bool

    def _drawn(self, like: Tensor) -> Tensor:
        return from_host(np.random.default_rng(0).standard_normal(like.shape, np.float32), like.device).to(like.dtype)

    def _run(
        self, layout: Layout, before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]
    ) -> tuple[object, dict[str, object]]:
        """The two functions change the states in the tree's order, and in the layout's."""

        def changed(change: Callable[[Tensor], Tensor], values: Arguments, shape: tuple[int, ...]) -> Arguments:
            return tree_map(lambda x: change(x) if _states(x, shape) else x, values)

        entered = layout.enter(self.module, *changed(before, self.arguments, (1, self.size)))
        args, kwargs = changed(after, entered, layout.shape)
        return self.module.forward(*args, **kwargs), kwargs

    def is_causal(self, device: torch.device) -> bool:
        """A NaN shows even a weight of 0, but it also passes through a causal product's zeros. Then values decide."""
        row = Layout(Unrolled(np.arange(_ROW)[None] % self.size, np.arange(self.size)), device)
        is_late = (torch.arange(_ROW, device=device) >= _MIDDLE)[:, None]

        def output(changed: Tensor, factor: float) -> Tensor:
            def states(x: Tensor) -> Tensor:
                return (self._drawn(x).flatten(2) * torch.where(changed, factor, 1.0)).to(x.dtype).view(x.shape)

            return _states(self._run(row, lambda x: x, states)[0], row.shape)[0][0].float()

        usual = output(is_late, 1)
        backward, forward = output(is_late, -2) - usual, output(~is_late, -2) - usual
        reach = forward[_MIDDLE:].abs().max()
        if not reach > 0 and output(is_late, torch.nan)[:_MIDDLE].isnan().any():
            return False
        return bool(backward[:_MIDDLE].abs().max() <= _NEGLIGIBLE * reach)

    def _on(self, route: Route, device: torch.device) -> Tensor:
        layout = Layout.of(route, _nested_tree(self.size), device, 0, _SMALL_CHUNK)
        output, kwargs = self._run(layout, self._drawn, lambda x: x)
        return _states(layout.leave(kwargs, output), (1, self.size))[0].float()

    def route(self, device: torch.device) -> Route:
        wanted, tolerance = self._on(Route(), device), _COARSE_TOLERANCE if self.coarse else _TOLERANCE
        for route in faster_routes(self.module):
            with contextlib.suppress(Exception):  # as a rule that refuses `cu_seqlens` raises
                if ((self._on(route, device) - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all():
                    return route
        return Route()


@dataclasses.dataclass
class _Call:
    module: int
    holder: int | None
    attentions: int  # before it
    found: int  # mixers before it
    objection: str | None  # to the whole model, before it


class _Search:
    def __init__(self, prober: Prober, size: int, watch: MixingWatch) -> None:
        self.prober, self.size, self.watch = prober, size, watch
        self.places = {module: place for place, module in enumerate(prober.model.modules)}
        self.found: list[Mixer] = []
        self.obstacle: str | None = None  # not raised, as FSDP is left halfway by a pass that does not finish
        self._calls: list[_Call] = []

    def enter(self, module: nn.Module, _: object, kwargs: dict[str, object]) -> None:
        if not self.watch.is_paused:
            outer = self._calls[-1].holder if self._calls else None
            place = self.places[module]
            self._calls.append(
                _Call(
                    place,
                    place if TICKET in kwargs else outer,
                    self.watch.attentions,
                    len(self.found),
                    self.watch.objection,
                )
            )

    def leave(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> object:
        if self.watch.is_paused:
            return None
        with self.watch.paused(), torch.no_grad():
            call, (given, made) = self._calls.pop(), (_states(x, (1, self.size)) for x in ((args, kwargs), output))
            if not given or not made or self.watch.attentions > call.attentions:
                return None
            before, after = (torch.stack([x[0].flatten(1).isnan().any(1) for x in xs]).any(0) for xs in (given, made))
            crosses = any(map(self.watch.objection_to, made)) and not any(map(self.watch.objection_to, given))
            if not crosses and not (after & ~before).any():
                return None
            self._add(call, module, (args, {name: x for name, x in kwargs.items() if name != TICKET}), made[0].device)

            def cleaned(x: Tensor) -> Tensor:
                return x.nan_to_num().flatten(2).masked_fill(before[:, None], torch.nan).view(x.shape)

            return tree_map(lambda x: cleaned(x) if _states(x, (1, self.size)) else x, output)

    def _add(self, call: _Call, module: nn.Module, arguments: Arguments, device: torch.device) -> None:
        trial, name = _Trial(module, arguments, self.size, self.prober.coarse), type(module).__name__
        if call.holder is None:
            self.obstacle = f"its {name} mixes tokens, and no module around it gets the model's keywords"
        elif not trial.is_causal(device):
            self.obstacle = f"its {name} lets a token read later ones"
        else:
            route = Route() if len(self.found) > call.found else trial.route(device)
            self.found[call.found :] = [Mixer(call.module, frozenset([call.holder]), route)]
            if type(module).__module__.startswith("transformers."):  # which compares a row's length with its chunk's
                self.watch.objection = call.objection


def find_mixers(prober: Prober, tree: Pass, watch: MixingWatch) -> tuple[str | None, tuple[Mixer, ...]]:
    """An obstacle that no route removes, or the mixers. The caller has poisoned the tree's branches."""
    search, ticket = _Search(prober, tree.size, watch), {TICKET: object()} if prober.model.takes_any else {}
    enter, leave = for_this_thread(search.enter), for_this_thread(search.leave)
    with contextlib.ExitStack() as hooks:
        for module in prober.model.inner.modules():
            hooks.push(module.register_forward_pre_hook(enter, with_kwargs=True))  # type: ignore[arg-type]
            hooks.push(module.register_forward_hook(leave, prepend=True, with_kwargs=True))
        prober.run(tree._replace(inputs={**tree.inputs, **ticket}), watch=watch)
    if obstacle := watch.objection_to_the_whole or search.obstacle:
        return obstacle, ()
    holders = {
        x.module: frozenset().union(*(y.holders for y in search.found if y.module == x.module)) for x in search.found
    }
    return None, tuple({x.module: x._replace(holders=holders[x.module]) for x in search.found}.values())
