"""What PyTorch adds to the checks on logits and on a head."""

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.operands import Operands, from_head
from grpo_jax.semantics.arguments.validators import flag
from grpo_torch.arrays import xp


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


def autocast_states(hidden: Tensor) -> Tensor:
    """Under autocast, hidden states get its dtype, which the matmuls then run in."""
    if not isinstance(hidden, Tensor) or not torch.is_autocast_enabled(device := hidden.device.type):
        return hidden
    return hidden.to(torch.get_autocast_dtype(device)) if hidden.is_floating_point() else hidden


def head_operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Operands[Tensor]:
    head = from_head(xp, hidden, weight, bias)
    states = autocast_states(hidden)
    return head if states is hidden else head._replace(inputs=head.inputs._replace(scores=states))
