"""What the benchmark needs from a framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from workloads.cases import Call, Shape

Array: TypeAlias = Any
Arrays: TypeAlias = tuple[Array, ...]
Contender: TypeAlias = Callable[[Arrays, dict[str, Array]], Any]
"""From the differentiable inputs and the other arrays to a tuple of outputs: usually just the loss."""


class Sampling(NamedTuple):
    """What the plain formula needs besides the logits. Each array has a row for each sequence."""

    ids: Array
    divisors: Array  # of each token's logits
    places: Array | None  # in a sequence's flattened logits, those that are not set to -inf; None is all


class Unavailable(Exception):
    """A peer that cannot run here."""


class Program(Protocol):
    """A contender bound to its arguments."""

    notes: dict[str, Any]

    def run(self) -> tuple[Arrays, Arrays]:
        """The outputs, and the inputs' gradients if there is a backward pass."""

    def extra_bytes(self) -> int | None:
        """Peak memory beyond the arguments, outputs and gradients included."""

    def seconds_per_call(self, calls: int) -> float:
        """Queues calls back to back, as a training loop does, and waits for the last."""

    def seconds_after_lead_in(self, calls: int) -> float:
        """The same after untimed calls, so that the device is already busy with this program."""


@runtime_checkable
class EagerProgram(Program, Protocol):
    """One that can take any length without compiling."""

    def prepare(self, laps: Sequence[Sequence[int]]) -> Callable[[slice], list[float]]:
        """Makes the arguments of one call for each length, each with a new `beta`.

        The result queues a lead-in and then the chosen laps, and gives each lap's time for a call.
        """


class Framework(Protocol):
    device: str
    on_gpu: bool
    versions: dict[str, str]

    def rehearsal_shape(self, shape: Shape, call: Call) -> Shape:
        """The cheapest shape that compiles the same code."""

    def end_rehearsal(self) -> None:
        """Until this call, other processes use the device too, and results mean nothing."""

    def release(self) -> None: ...

    def upload(self, value: np.ndarray) -> Array: ...

    def download(self, value: Array) -> np.ndarray: ...

    def random(self, shape: tuple[int, ...], dtype: str, std: float, seed: int, around: Array = None) -> Array: ...

    def add_spare_row(self, logits: Array) -> Array: ...

    def score(self, inputs: Arrays, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities and entropy by the plain float32 formula, a sequence at a time."""

    def gradient_error(self, inputs: Arrays, gradients: Arrays, sampling: Sampling, slopes: Arrays) -> float:
        """The largest relative distance from autodiff through `score`, whose outputs have these slopes."""

    def program(self, shape: Shape, call: Call, inputs: Arrays, arrays: dict[str, Array]) -> Program: ...
