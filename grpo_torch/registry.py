"""PyTorch's `kernel_registry`."""

import torch

from grpo_jax.semantics.registry import KernelRegistry
from grpo_torch.distributed import ContractOp
from grpo_torch.kernels import triton_obstacle
from grpo_torch.logps import ratio_kl
from grpo_torch.loss import grpo_loss

kernel_registry = KernelRegistry(
    {"grpo_loss": grpo_loss, "ratio_kl": ratio_kl},
    ContractOp,
    {
        "triton": lambda contract: triton_obstacle(torch.device("cuda" if torch.cuda.is_available() else "cpu")),
        "native": lambda contract: None,
    },
    torch.cuda.is_available,
)
