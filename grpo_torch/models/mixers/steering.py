"""Hooks that put a pass's mixers on their routes, also when a checkpoint runs them again in the backward pass.

They act only in calls that have the pass's **ticket**. That is one more of the model's keywords, so a checkpoint keeps
it among its layer's arguments. The hooks are removed when the last checkpoint lets go of it.
"""

import contextlib
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from grpo_torch.models.attention import UnfitForTreeError
from grpo_torch.models.interfaces import checkpoint_depth
from grpo_torch.models.mixers.routes import Arguments, Layout, Layouts, Route
from grpo_torch.models.model import Model
from grpo_torch.models.turns import our_hook

TICKET = "grpo_ticket"


class Mixer(NamedTuple):
    """Modules are given by their place in `Model.modules`."""

    module: int
    holders: frozenset[int]  # the innermost modules around it that get the model's keywords
    route: Route


class _Running(threading.local):
    """A GPU's backward pass has a thread of its own."""

    def __init__(self) -> None:
        self.depths: list[int | None] = []  # of the checkpoints around each holder, or None if it lacks the ticket
        self.layout: Layout | None = None  # of the mixer


class _Ticket:
    def __init__(self, routes: dict[nn.Module, Route], layouts: Layouts) -> None:
        self.routes, self.layouts, self.running, self.reached = routes, layouts, _Running(), set[nn.Module]()

    def enter_holder(self, _: nn.Module, __: object, kwargs: dict[str, object]) -> None:
        self.running.depths.append(checkpoint_depth() if kwargs.get(TICKET) is self else None)

    def leave_holder(self, *_: object) -> None:
        del self.running.depths[-1:]

    def enter_mixer(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments | None:
        if (depth := (self.running.depths or [None])[-1]) is None:
            return None
        if TICKET not in kwargs and depth != checkpoint_depth():
            raise UnfitForTreeError(f"a checkpoint hides the model's keywords from its {type(module).__name__}")
        states = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point())
        layout = self.running.layout = self.layouts(self.routes[module], states.device)
        self.reached.add(module)
        return layout.enter(module, args, {name: x for name, x in kwargs.items() if name != TICKET})

    def leave_mixer(self, _: nn.Module, __: object, kwargs: dict[str, object], output: object) -> object:
        layout, self.running.layout = self.running.layout, None
        return None if layout is None or output is None else layout.leave(kwargs, output)


_TICKETS = weakref.WeakValueDictionary[uuid.UUID, _Ticket]()


def _on_behalf_of(number: uuid.UUID, method: str, *values: object) -> object:
    """A hook must not keep its ticket alive, or keep the model from being copied or saved."""
    return None if (ticket := _TICKETS.get(number)) is None else getattr(ticket, method)(*values)


def is_in_a_mixer() -> bool:
    return any(ticket.running.layout is not None for ticket in list(_TICKETS.values()))


@contextlib.contextmanager
def steering(model: Model, mixers: Sequence[Mixer], layouts: Layouts) -> Iterator[dict[str, object]]:
    """Gives the further keywords of one forward pass. The caller's own hooks on a mixer see the tree."""
    routes, hooks = {model.modules[mixer.module]: mixer.route for mixer in mixers}, contextlib.ExitStack()
    ticket = _TICKETS[number := uuid.uuid4()] = _Ticket(routes, layouts)
    unhook = weakref.finalize(ticket, hooks.close)
    holders = [model.modules[index] for index in {index for mixer in mixers for index in mixer.holders}]
    for kind, modules in (("holder", holders), ("mixer", routes)):
        enter, leave = (our_hook(_on_behalf_of, number, f"{step}_{kind}") for step in ("enter", "leave"))
        for module in modules:
            hooks.push(module.register_forward_pre_hook(enter, with_kwargs=True))  # type: ignore[arg-type]
            hooks.push(module.register_forward_hook(leave, prepend=True, with_kwargs=True, always_call=True))
    try:
        yield {TICKET: ticket}
        if missed := routes.keys() - ticket.reached:
            raise UnfitForTreeError(f"its {type(missed.pop()).__name__} does not run in every pass, or skips its hooks")
    except BaseException:
        unhook()
        raise
