"""What passes between the linear head and the loop over chunks of tokens, which each twin writes for itself."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels import VocabularyKernels
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Batch, Factors, Gradients, Held, Hold, Inputs, RowStats, Slopes
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard


class Chunk(NamedTuple, Generic[A]):
    """Some tokens, as one sequence whose arrays all have a value for each token."""

    head: Inputs[A]  # their hidden states as `[n, H]`, and the weight and bias, ready to multiply
    batch: Batch[A]
    stats: RowStats[A] | None = None  # this and the rest come from the forward pass
    slopes: Slopes[A] | None = None
    held: Held[A] | None = None
    slots: int | None = None  # if given, it exchanges as much with other devices as this many tokens would


class Visited(NamedTuple, Generic[A]):
    """What came of a chunk."""

    stats: RowStats[A] | None = None
    held: Held[A] | None = None
    gradient: A | None = None  # of its logits, as `[n, V]`
    scales: A | None = None  # `[n]`, by which the gradient's rows are still to be multiplied


Visit: TypeAlias = Callable[[Chunk[A]], Visited[A]]


class Tour(NamedTuple, Generic[A]):
    """Visits some of the tokens, at most `chunk_tokens` at a time."""

    tokens: A | None  # a mask; None is all
    chunk_tokens: int
    visit: Visit[A]
    sit_out: Callable[[int], None] | None = None  # makes a visit's exchanges, of so many slots, without a token


class Swept(NamedTuple, Generic[A]):
    """The chunks' results together. A token that no tour visited has zeros."""

    stats: RowStats[A] | None
    gradients: Gradients[A]
    held: Held[A] | None
    factors: Factors[A] | None = None  # in place of the weight's gradient


class Wishes(NamedTuple):
    """Which results the first tour's visits lead to."""

    gradients: Inputs[bool] = Inputs(False)
    final: bool = False  # the gradients have their inputs' dtypes; otherwise the weight's and bias's are float32
    float32_hidden: bool = False  # and so is the hidden states'
    hold: Hold = "nothing"  # the tour is one chunk, and this is kept of it
    factors: bool = False  # if the tour turns out to be one chunk, they will do for the weight's gradient


class Chunks(Protocol[A]):
    def logits(self, head: Inputs[A], plan: HeadPlan) -> A:
        """A chunk's, from the framework's own matmul."""

    def multiplied(self, kernels: VocabularyKernels[A], factors: Factors[A], like: A) -> A:
        """The weight's gradient, in the dtype of `like`."""

    def sweep(
        self,
        kernels: VocabularyKernels[A],
        axes: Axes[A],
        whole: Chunk[A],
        shard: Shard[A],
        offset: int,
        plan: HeadPlan,
        tours: Sequence[Tour[A]],
        wishes: Wishes,
    ) -> Swept[A]:
        """Cuts the whole call into chunks, and multiplies their gradients out. No token is on two tours.

        `whole` has the caller's weight, and the chunks have the shard's.
        """
