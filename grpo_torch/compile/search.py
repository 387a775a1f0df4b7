"""The one operator that `arrays` needs."""

from typing import Literal

import torch
from torch import Tensor

from grpo_torch.compile.operators import operator


@operator(lambda ascending, values, side: values.new_empty(values.shape, dtype=torch.int64))
def searchsorted(ascending: Tensor, values: Tensor, side: Literal["left", "right"]) -> Tensor:
    """On a GPU, Inductor's own searches a slice from the start of its storage."""
    return torch.searchsorted(ascending.contiguous(), values.contiguous(), side=side)
