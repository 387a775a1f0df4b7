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
from grpo_torch.models.checkpoints import kept_keyword
from grpo_torch.models.mixers.routes import Arguments, Layout, Layouts, Route
from grpo_torch.models.model import Model
from grpo_torch.models.turns import our_hook

_TICKET = "grpo_ticket"


class Mixer(NamedTuple):
    module: int  # its place in `Model.modules`
    route: Route


class _Running(threading.local):
    """A GPU's backward pass has a thread of its own."""

    layout: Layout | None = None


class _Ticket:
    def __init__(self, routes: dict[nn.Module, Route], layouts: Layouts) -> None:
        self.routes, self.layouts, self.running, self.reached = routes, layouts, _Running(), set[nn.Module]()

    def enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments | None:
        if (kwargs.get(_TICKET) or kept_keyword(_TICKET)) is not self:
            return None
        states = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point())
        layout = self.running.layout = self.layouts(self.routes[module], states.device)
        self.reached.add(module)
        return layout.enter(module, args, {name: x for name, x in kwargs.items() if name != _TICKET})

    def leave(self, _: nn.Module, __: object, kwargs: dict[str, object], output: object) -> object:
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
    enter, leave = (our_hook(_on_behalf_of, number, method) for method in ("enter", "leave"))
    for module in routes:
        hooks.push(module.register_forward_pre_hook(enter, with_kwargs=True))  # type: ignore[arg-type]
        hooks.push(module.register_forward_hook(leave, prepend=True, with_kwargs=True, always_call=True))
    try:
        yield {_TICKET: ticket} if model.takes_any else {}
        if missed := routes.keys() - ticket.reached:
            name = type(missed.pop()).__name__
            raise UnfitForTreeError(f"its {name} mixes tokens, and the model's keywords do not reach its checkpoint")
    except BaseException:
        unhook()
        raise
