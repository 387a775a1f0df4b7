"""verl replaces the `forward` of some of transformers' classes, for its packed rows and its fused heads.

The tree needs neither, and follows transformers' own code. So that is put back while our passes run.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator

from torch import nn

_ORIGINALS: dict[type, Callable[..., object]] = {}


def _is_verls(forward: object) -> bool:
    return getattr(forward, "__module__", "").startswith("verl.")


def remember_forwards(config: object) -> None:
    """Those of this config's models, before verl builds one."""
    with contextlib.suppress(ImportError):  # remote code has a layout of its own
        names = vars(importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_")))
        for kind in names.values():
            if isinstance(kind, type) and issubclass(kind, nn.Module) and not _is_verls(vars(kind).get("forward")):
                _ORIGINALS[kind] = kind.forward


@contextlib.contextmanager
def original_forwards() -> Iterator[None]:
    replaced = {kind: vars(kind)["forward"] for kind in _ORIGINALS if _is_verls(vars(kind).get("forward"))}
    for kind in replaced:
        kind.forward = _ORIGINALS[kind]  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for kind, forward in replaced.items():
            kind.forward = forward  # type: ignore[attr-defined]


def always_runs_its_tower(modules: Iterable[nn.Module]) -> bool:
    """verl's forward for a vision model gives the tower a gradient of zeros in a batch without images."""
    return any(_is_verls(type(module).forward) and hasattr(module, "visual") for module in modules)
