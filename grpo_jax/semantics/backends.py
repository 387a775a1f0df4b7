"""The rule that picks a backend."""

import functools
import warnings
from collections.abc import Callable

from grpo_jax.semantics.options import choice


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def choose(backend: str | None, tuned: str, portable: str, on_gpu: bool, obstacle: Callable[[], str | None]) -> str:
    """`obstacle` says why the tuned backend cannot run here, if it cannot."""
    if backend is not None and choice("backend", backend, (tuned, portable)) == portable:
        return portable
    if backend is None and not on_gpu:
        return portable
    reason = obstacle()
    if reason is None:
        return tuned
    if backend is not None:
        raise ValueError(f"backend={tuned!r} cannot run: {reason}. Or pass backend={portable!r}.")
    _warn_once(f"Using the slower {portable!r} backend on a GPU, because {tuned!r} cannot run: {reason}.")
    return portable


def row_stays_on_chip(width: int, itemsize: int) -> bool:
    """Whether enough of a row survives in cache for a single pass to beat two, on an H100.

    Rows that do not start on 16 bytes load slowly, so more of them are in flight at once.
    """
    return width * itemsize <= (640 if width % 8 == 0 else 256) * 1024
