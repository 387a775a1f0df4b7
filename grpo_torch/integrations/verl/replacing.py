"""Puts one of our functions in the place of one of verl's, which keeps the calls that ours does not understand."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
VerlFunction: TypeAlias = Callable[..., Any]  # its signature depends on the version that is installed

_ORIGINALS: dict[Callable[..., object], VerlFunction] = {}


def original(ours: Callable[P, R]) -> Callable[P, R]:
    """The function of verl's that `ours` replaced."""
    return _ORIGINALS[ours]


def warn_left_to_verl(reasons: Iterable[str]) -> None:
    warnings.warn(f"With {', '.join(reasons)}, verl's own code scores tokens, not grpo_torch.", stacklevel=2)


def _look_up(module: str, path: str) -> tuple[object, VerlFunction]:
    """The module or class that has this function, and the function as verl wrote it."""
    *classes, name = path.split(".")
    owner = functools.reduce(getattr, classes, importlib.import_module(module))
    function = getattr(owner, name)
    return owner, getattr(function, "verl_function", function)


def find(module: str, path: str) -> VerlFunction | None:
    try:
        return _look_up(module, path)[1]
    except (ImportError, AttributeError):
        return None


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Without annotations. An autograd function's `apply` has those of its `forward`, less the context."""
    if forward := getattr(getattr(function, "__self__", None), "forward", None):
        return _parameters(forward)[1:]
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]


def _guarded(ours: Callable[P, R], theirs: VerlFunction) -> Callable[P, R]:
    known, their_names = [each.name for each in _parameters(ours)], [each.name for each in _parameters(theirs)]

    @functools.wraps(ours)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        unknown = [name for name in keywords if name not in known]
        for place in range(len(known), len(arguments)):
            unknown.append(their_names[place] if place < len(their_names) else f"at position {place + 1}")
        if not unknown:
            return ours(*arguments, **keywords)
        warn_left_to_verl(f"the argument {name}" for name in unknown)
        return theirs(*arguments, **keywords)

    call.__module__ = __name__.rpartition(".")[0]
    vars(call)["verl_function"] = theirs  # so that a reload wraps verl's function again, and not this one
    return call


def replace(module: str, path: str, ours: Callable[P, R], *, in_importers: bool = True) -> Callable[P, R]:
    """Installs `ours` as `path` of `module`, and returns it as it was installed.

    If verl's function has moved, or its parameters do not begin with those of `ours`, this only warns.
    `in_importers` also reaches the modules of verl that have already imported the function by name.
    """
    stays = f"grpo_torch leaves {module}.{path} to verl"
    try:
        owner, theirs = _look_up(module, path)
    except (ImportError, AttributeError) as error:
        lacks_megatron = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] == "megatron"
        if not lacks_megatron:  # without which nothing can call this function
            warnings.warn(f"{stays}, as it cannot be imported: {error}", stacklevel=2)
        return ours
    known, found = _parameters(ours), _parameters(theirs)
    if found[: len(known)] != known:
        warnings.warn(f"{stays}, as its parameters are now ({', '.join(map(str, found))}).", stacklevel=2)
        return ours

    name = path.rpartition(".")[2]
    before, installed = getattr(owner, name), _guarded(ours, theirs)
    _ORIGINALS[ours] = theirs
    setattr(owner, name, installed)
    if in_importers:
        for importer_name, importer in list(sys.modules.items()):
            if importer_name.startswith("verl.") and getattr(importer, "__dict__", {}).get(name) is before:
                setattr(importer, name, installed)
    return installed
