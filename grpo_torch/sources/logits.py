"""Logits whose gradient may be written over them."""

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.validators import flag


def may_overwrite(name: str, logits: Tensor, inplace_backward: bool) -> bool:
    """Whether the gradient goes over `logits`. A compiled backward pass may not change its inputs."""
    if not flag("inplace_backward", inplace_backward) or torch.compiler.is_compiling():
        return False
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach and logits.numel():
            raise ValueError(
                f"inplace_backward=True needs {name} whose elements do not overlap, got shape {list(logits.shape)} "
                f"with strides {list(logits.stride())}. Pass {name}.contiguous(), or drop inplace_backward."
            )
        reach += (size - 1) * stride
    return True
