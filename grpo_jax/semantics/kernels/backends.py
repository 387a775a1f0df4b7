"""A twin's backends as an ordered table, and the rule that picks one."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

from grpo_jax.semantics.arguments.validators import choice
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.namespace import A

Device = TypeVar("Device")
"""Where a call runs: a `torch.device`, or the name of a JAX platform."""


@dataclasses.dataclass(frozen=True)
class Backend(Generic[Device, A]):
    """One row of the table.

    Attributes:
        name: What `backend=` and the provenance call it.
        load: Gives its kernels. It runs once for each device, and only if the backend is used.
        obstacle: Says why it cannot run on a device, or gives None if it can.
        needs_gpu: Without a GPU it runs only when it is named, as in an interpreter.
    """

    name: str
    load: Callable[[Device], Kernels[A]]
    obstacle: Callable[[Device], str | None] = lambda device: None
    needs_gpu: bool = False


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def leaves_the_kernels(obstacle: str | None, portable: str) -> bool:
    """Whether there is an obstacle to attention's kernels, of which the caller then hears once."""
    if obstacle is not None:
        _warn_once(f"Attention on the tree takes the slower {portable!r} backend and not our kernels: {obstacle}.")
    return obstacle is not None


class BackendTable(Generic[Device, A]):
    """`rows` run from the fastest to the portable backend, which is last and runs anywhere."""

    def __init__(
        self, rows: list[Backend[Device, A]], is_gpu: Callable[[Device], bool], default_device: Callable[[], Device]
    ) -> None:
        self.rows, self.is_gpu, self.default_device = rows, is_gpu, default_device
        self.load = functools.cache(self._load)

    def _row(self, name: object) -> Backend[Device, A]:
        by_name = {row.name: row for row in self.rows}
        return by_name[choice("backend", name, by_name)]

    def _load(self, name: str, device: Device) -> Kernels[A]:
        return self._row(name).load(device)

    def choose(self, name: object, device: Device) -> str:
        """The named backend, which must be able to run, or with None the first that can."""
        portable = self.rows[-1].name
        if name is not None:
            row = self._row(name)
            if (reason := row.obstacle(device)) is not None:
                raise ValueError(f"backend={name!r} cannot run: {reason}. Or pass backend={portable!r}.")
            return row.name
        on_gpu, reasons = self.is_gpu(device), []
        for row in self.rows[:-1]:
            if on_gpu or not row.needs_gpu:
                if (reason := row.obstacle(device)) is None:
                    return row.name
                reasons.append(f"{row.name!r} cannot run: {reason}")
        if on_gpu and reasons:
            _warn_once(f"Using the slower {portable!r} backend on a GPU, because {'; and '.join(reasons)}.")
        return portable
