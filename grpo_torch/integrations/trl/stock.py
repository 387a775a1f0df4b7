"""TRL's own trainer, and whether a subclass, a class that is mixed in, or a patch has replaced one of its methods."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import trl
from torch import nn

_PACKAGE, _TRAINER = Path(inspect.getfile(trl)).parent, inspect.getfile(trl.GRPOTrainer)


class Trainer(trl.GRPOTrainer):
    """For annotations. Its bases declare these more loosely than it sets them."""

    args: trl.GRPOConfig
    model: nn.Module
    pad_to_multiple_of: int | None


def _files_of(function: object) -> Iterator[str]:
    """Through its decorators. Unlike a name, a function's code does not lie about where it comes from."""
    while function is not None:
        yield getattr(getattr(function, "__code__", None), "co_filename", "")
        function = getattr(function, "__wrapped__", None)


def is_trls_own(method: object) -> bool:
    *decorators, own = _files_of(getattr(method, "__func__", method))
    return own == _TRAINER and all(Path(file).is_relative_to(_PACKAGE) for file in decorators)


def replaced(trainer: object, adapter: type, *names: str) -> str:
    """Names those of the methods that are not just the adapter's on top of TRL's. It is empty if all are."""

    def is_plain(name: str) -> bool:
        method, ours = getattr(trainer, name), vars(adapter).get(name)
        if ours is None:
            return is_trls_own(method)
        return getattr(method, "__func__", None) is ours and is_trls_own(getattr(super(adapter, trainer), name))  # type: ignore[arg-type]

    return ", ".join(f"your own {name}" for name in names if not is_plain(name))
