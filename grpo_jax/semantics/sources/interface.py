"""What the pipeline asks of a source."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import (
    Batch,
    Carried,
    Coefficients,
    Gradients,
    Inputs,
    Plan,
    RowStats,
    Slopes,
    Softmax,
    present,
)

Scored: TypeAlias = tuple[RowStats[A], Carried[A] | None]


class Source(Protocol[A]):
    @property
    def skips_tokens(self) -> bool:
        """Whether it saves work on tokens that are known to have no slope, and so wants `batch.live`."""

    def stats(self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], softmax: Softmax) -> Scored[A]: ...

    def single_pass(
        self, axes: Axes[A], inputs: Inputs[A], batch: Batch[A], c: Coefficients[A | float], plan: Plan
    ) -> Scored[A]:
        """`stats`, and the gradients for an upstream gradient of 1. Every token's slope can be had from `batch`."""

    def gradient(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        batch: Batch[A],
        stats: RowStats[A],
        slopes: Slopes[A],
        softmax: Softmax,
        carried: Carried[A] | None,
    ) -> Gradients[A]:
        """This may use up what the forward pass `carried`."""


def has_slope(slopes: Slopes[A]) -> A:
    """Which tokens have a gradient."""
    return slopes.logp != 0 if slopes.entropy is None else (slopes.logp != 0) | (slopes.entropy != 0)


def map_gradients(function: Callable[[A, A], A], gradients: Gradients[A], inputs: Inputs[A]) -> Gradients[A]:
    """`function(gradient, input)` for each gradient that is there."""
    return Inputs(*[None if g is None else function(g, present(x)) for g, x in zip(gradients, inputs, strict=True)])
