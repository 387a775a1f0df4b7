"""JAX's `kernel_registry`."""

import jax

from grpo_jax.distributed import ContractOp
from grpo_jax.kernels import pallas_obstacle
from grpo_jax.logps import ratio_kl
from grpo_jax.loss import grpo_loss
from grpo_jax.semantics.registry import KernelRegistry

kernel_registry = KernelRegistry(
    {"grpo_loss": grpo_loss, "ratio_kl": ratio_kl},
    ContractOp,
    {"pallas": lambda contract: pallas_obstacle(jax.default_backend()), "xla": lambda contract: None},
    lambda: jax.default_backend() == "gpu",
)
