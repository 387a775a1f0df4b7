"""What the pipeline asks of a source."""

from collections.abc import Callable
from typing import Protocol

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import Carried, Scored
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, Softmax, present


class Source(Protocol[A]):
    @property
    def skips_tokens(self) -> bool:
        """Whether it saves work on tokens that are known to have no slope, and so wants `batch.live`."""

    def forward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        batch: Batch[A],
        softmax: Softmax,
        early: SinglePass[A] | None,
    ) -> Scored[A]:
        """There is a `reference` only under an exact KL. With `early`, it may also compute the gradients."""

    def backward(
        self,
        axes: Axes[A],
        inputs: Inputs[A],
        reference: Inputs[A] | None,
        done: Backward[A],
        softmax: Softmax,
        carried: Carried[A],
    ) -> Gradients[A]:
        """This may use up what the forward pass `carried`."""


def map_gradients(function: Callable[[A, A], A], gradients: Gradients[A], inputs: Inputs[A]) -> Gradients[A]:
    """`function(gradient, input)` for each gradient that is there."""
    return Inputs(*[None if g is None else function(g, present(x)) for g, x in zip(gradients, inputs, strict=True)])
