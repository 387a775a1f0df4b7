"""How a call is split over devices. The base class is one device; each twin's `axes` module has the real splits."""

from collections.abc import Sequence
from typing import Generic, Literal, TypeAlias

from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Batch, Record, RowStats, Softmax

Axis: TypeAlias = Literal["batch", "token", "vocabulary"]


class Axes(Generic[A]):
    """One device's view of the others. Arrays that concern tokens hold whole sequences on every device."""

    @property
    def tiles(self) -> int:
        """How many tiles of the vocabulary this device holds; 0 if a row is reduced whole."""
        return 0

    def degree(self, axis: Axis) -> int:
        """How many parts the axis is split into."""
        return 1

    def gather(self, arrays: Sequence[A], axis: Axis, dim: int) -> Sequence[A]:
        """Each array with every device's part joined along `dim`, in order. It only moves bytes."""
        return arrays

    def all_tiles(self, own: A) -> A:
        """Of the whole vocabulary, from an array with this device's on its first axis."""
        return self.gather([own], "vocabulary", 0)[0]

    def own(self, x: A, axis: Axis, dim: int) -> A:
        """This device's part of a whole array."""
        return x

    def total(self, count: A | float, axis: Axis) -> A | float:
        """The sum of each device's count, which is exact because it is an integer."""
        return count

    @property
    def sums_parameters(self) -> bool:
        """Whether `over_tokens` adds anything. Under DDP or FSDP, that sum is the caller's."""
        return False

    def over_tokens(self, gradient: A) -> A:
        """A parameter's float32 gradient, summed over the devices that hold other tokens."""
        return gradient

    @property
    def sums_hidden(self) -> bool:
        """Whether `over_columns` adds anything."""
        return False

    def over_columns(self, gradient: A) -> A:
        """The hidden states' float32 gradient, which it may use up, summed over the devices that hold other columns."""
        return gradient

    @property
    def fixed_tiles(self) -> bool:
        """Whether the caller chose the tiles, and so expects the same bits at every degree."""
        return False

    def first_column(self, columns: int) -> A | int:
        """Where this device's `columns` begin in the vocabulary."""
        return 0

    def to_rows(self, record: Record, rows: int, softmax: Softmax) -> tuple[Record, Softmax]:
        """A record of per-token arrays, and the softmax's offset, for a source that holds `rows` of each sequence."""
        return record, softmax

    def to_tokens(self, stats: RowStats[A], batch: Batch[A], softmax: Softmax) -> RowStats[A]:
        """Undoes `to_rows` for the tokens of `batch`."""
        return stats
