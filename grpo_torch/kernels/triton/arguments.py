"""On the host: tensors and records in the form in which the kernels take them."""

import functools
import math

import torch
from torch import Tensor

from grpo_jax.semantics.records import Batch, RefSoftmax, Softmax

NO_REFERENCE = RefSoftmax(False, None, None)


def for_objective(batch: Batch[Tensor]) -> Batch[Tensor]:
    """Without what the objective never reads, which would be copied, and would select a kernel of its own."""
    return batch._replace(temperature=None, inverse_temperature=None, support=None, extras=None, score_ids=None)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type == "cpu":  # the interpreter
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def are_per_token(*values: Tensor | None) -> list[int]:
    """The flags that `load_either` takes."""
    return [0 if x is None else x.ndim - 1 for x in values]


def unit_stride(logits: Tensor) -> Tensor:
    return logits if logits.stride()[2] == 1 or logits.shape[2] == 1 else logits.contiguous()


def strided(logits: Tensor) -> tuple[Tensor, int, int]:
    """`[B, L, V]` as a kernel takes it, with the strides of a sequence and of a row."""
    stride_b, stride_t, _ = logits.stride()
    return logits, stride_b, stride_t


def softmax_arguments(batch: Batch[Tensor], softmax: Softmax) -> tuple[Tensor | float | None, float | None, int]:
    """The last run-time arguments of a kernel that finds statistics."""
    return batch.inverse_temperature, softmax.softcap, int(softmax.entropy)


def row_alignment(logits: Tensor, width: int) -> int:
    """The bytes that every run of `width` columns starts on a multiple of."""
    stride_b, stride_t, _ = logits.stride()
    return math.gcd(16, logits.data_ptr(), math.gcd(width, stride_b, stride_t) * logits.itemsize)
