"""The loops and library matmuls, which each twin writes for itself: in place in PyTorch, in static shapes in JAX."""

from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias, TypeVar

from grpo_jax.semantics.carried import ChunkMatrix, HeldChunk
from grpo_jax.semantics.kernels.head import Chunk, Linear
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Backward, Gradients, Inputs, RowStats
from grpo_jax.semantics.sources.head.first_matmul import FirstMatmul
from grpo_jax.semantics.sources.head.plan import HeadPlan

Total = TypeVar("Total")
Phase: TypeAlias = Literal["scoring", "forward", "backward"]
"""Scoring is a forward pass that holds nothing. Only a backward pass exchanges no statistics between devices."""
Produce: TypeAlias = Callable[[Chunk[A], RowStats[A]], tuple[RowStats[A], ChunkMatrix[A] | None]]
"""Gives the whole call's statistics with a chunk's among them, and that chunk's matrix."""
Consume: TypeAlias = Callable[[Chunk[A], RowStats[A], ChunkMatrix[A], Total], Total]


class Loops(Protocol[A]):
    def operands(self, head: Linear[A], plan: HeadPlan) -> Linear[A]:
        """In the dtypes and layout that are multiplied, and perhaps padded with zeros."""

    def logits(self, head: Linear[A], plan: HeadPlan) -> A: ...

    def product(self, a: A, b: A) -> A:
        """In float32."""

    def accumulator(self, shape: tuple[int, ...], like: A, rounds: bool) -> A:
        """For `add_product`, in float32. One that gets a single product and `rounds` may have the dtype of `like`."""

    def add_product(self, total: A, a: A, b: A, start: A | int) -> A:
        """`start` is the chunk's."""

    def select(
        self, first: FirstMatmul[A], mask: A | None, live: A | None, phase: Phase, read: object
    ) -> list[Chunk[A]]:
        """The tokens of `HeadKernels.partition`. `read` has the other arrays that the loops will read."""

    def over_chunks(
        self,
        tokens: Chunk[A],
        size: int,
        produce: Produce[A],
        stats: RowStats[A],
        consume: Consume[A, Total] | None,
        total: Total,
    ) -> tuple[RowStats[A], Total]:
        """Cuts the tokens into chunks of at most this size. `consume` gets at least one."""

    def hold(self, first: FirstMatmul[A], tokens: Chunk[A], stats: RowStats[A]) -> tuple[RowStats[A], HeldChunk[A]]:
        """Scores tokens that fit one chunk, and keeps its matrix."""

    def resume(self, first: FirstMatmul[A], carried: HeldChunk[A], read: object) -> tuple[Chunk[A], Produce[A]]:
        """Those tokens, and what gives their matrix back."""

    def walk_bytes(self, first: FirstMatmul[A], tokens: int) -> int:
        """The memory that `walk` takes beside the gradients."""

    def walk(self, first: FirstMatmul[A], tokens: Chunk[A], done: Backward[A], like: Inputs[A | None]) -> Gradients[A]:
        """A backward pass by runs of ids, for the inputs that are in `like`, and summed `over_tokens`.

        A run gives its rows of dW whole, so they are rounded at once. What is summed in float32 is dH, which comes
        back with the rows of `tokens`.
        """
