"""verl scores every position and masks afterwards, so a label outside the vocabulary must do no harm."""

from typing import NamedTuple

from torch import Tensor


class Labels(NamedTuple):
    """Such a label, like -100, gets a log-probability of 0 without a gradient. Its token keeps its entropy."""

    ids: Tensor  # all in the vocabulary
    outside: Tensor

    @classmethod
    def within(cls, vocab_size: int, labels: Tensor) -> "Labels":
        ids = labels.clamp(0, vocab_size - 1)
        return cls(ids, ids != labels)

    def zero_outside(self, logps: Tensor) -> Tensor:
        return logps.masked_fill(self.outside, 0.0)
