"""A sequence length for each timed step that the process has not run before, as a rollout's rarely repeats."""

from collections import Counter
from collections.abc import Iterable

from workloads.cases import Case, Shape


def longest(shape: Shape) -> int:
    """Above every timed length, and so free for warming the allocator."""
    return shape.tokens + shape.tokens // 2 + 1


class NewLengths:
    """Deals the lengths within half of a shape's own to the rows that one process times at that shape."""

    def __init__(self, cases: Iterable[Case]) -> None:
        self.rows = Counter(case.shape for case in cases for entry in case.entries if entry.call.takes_new_lengths)
        self.dealt = Counter[Shape]()

    def are_enough(self, shape: Shape) -> bool:
        """If not, as with very short sequences, some rows share their lengths."""
        return self.rows[shape] <= shape.tokens // 2

    def deal(self, shape: Shape, pairs: int) -> list[tuple[int, int]]:
        """Up to this many pairs of lengths. Each pair's mean is the shape's own length."""
        reach = shape.tokens // 2
        offsets = range(1 + self.dealt[shape] % reach, reach + 1, self.rows[shape])
        self.dealt[shape] += 1
        return [(shape.tokens + offset, shape.tokens - offset) for offset in offsets[:pairs]]
