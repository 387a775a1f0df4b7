"""Threads that share a model. Most passes only read it, and may overlap. The others wait for a turn alone."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import nn


class _Turns:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.taken: list[tuple[int, bool]] = []  # each thread, and whether it is alone


_BY_MODEL: WeakKeyDictionary[nn.Module, _Turns] = WeakKeyDictionary()


@contextlib.contextmanager
def turn(model: nn.Module, alone: bool) -> Iterator[None]:
    """A thread may take one inside another."""
    turns, own = _BY_MODEL.setdefault(model, _Turns()), threading.get_ident()
    with turns.changed:
        turns.changed.wait_for(lambda: not any(thread != own and (alone or theirs) for thread, theirs in turns.taken))
        turns.taken.append((own, alone))
    try:
        yield
    finally:
        with turns.changed:
            turns.taken.remove((own, alone))
            turns.changed.notify_all()


@torch.compiler.disable
def _call(function: Callable[..., object], *values: object) -> object:
    return function(*values)


def our_hook(function: Callable[..., object], *first: object) -> Callable[..., object]:
    return functools.partial(_call, function, *first)


def is_our_hook(hook: object) -> bool:
    return isinstance(hook, functools.partial) and hook.func is _call


def _in_thread(thread: int, hook: Callable[..., object], *values: object) -> object:
    return hook(*values) if threading.get_ident() == thread else None


def for_this_thread(hook: Callable[..., object]) -> Callable[..., object]:
    """A module's hook that another thread's pass does not notice."""
    return our_hook(_in_thread, threading.get_ident(), hook)
