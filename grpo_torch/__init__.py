"""The GRPO loss for PyTorch, on Triton kernels."""

import importlib
from typing import TYPE_CHECKING

from grpo_jax import __version__ as __version__
from grpo_jax.semantics.arguments.options import Objective, TokenNormalizer
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.distributed.contracts import GRPOLossContract, LogprobContract, ShardingSpec
from grpo_jax.semantics.result import GRPOLossResult
from grpo_jax.semantics.tree.interface import TokenTree
from grpo_torch.advantages import group_advantages
from grpo_torch.distributed.functions import (
    distributed_grpo_loss,
    distributed_token_logps,
    distributed_token_logps_and_entropy,
)
from grpo_torch.distributed.registry import kernel_registry
from grpo_torch.linear import linear_grpo_loss, linear_token_logps, linear_token_logps_and_entropy
from grpo_torch.logps import ratio_kl, token_logps, token_logps_and_entropy
from grpo_torch.loss import grpo_loss
from grpo_torch.metrics import combine_metrics
from grpo_torch.objective import grpo_loss_from_logps
from grpo_torch.rollouts import rollout_metrics, rollout_weights
from grpo_torch.tree import token_tree, tree_attention

__all__ = [
    "GRPOLossContract",
    "GRPOLossResult",
    "LogprobContract",
    "LossContractError",
    "Objective",
    "ShardingSpec",
    "TokenNormalizer",
    "TokenTree",
    "combine_metrics",
    "distributed_grpo_loss",
    "distributed_token_logps",
    "distributed_token_logps_and_entropy",
    "group_advantages",
    "grpo_loss",
    "grpo_loss_from_logps",
    "kernel_registry",
    "linear_grpo_loss",
    "linear_token_logps",
    "linear_token_logps_and_entropy",
    "ratio_kl",
    "rollout_metrics",
    "rollout_weights",
    "token_logps",
    "token_logps_and_entropy",
    "token_tree",
    "tree_attention",
]


if TYPE_CHECKING:  # a checker that saw __getattr__ would accept any misspelt name
    from grpo_torch import bridge as bridge
else:

    def __getattr__(name: str) -> object:
        if name == "bridge":  # on demand, because it imports jax
            return importlib.import_module(f"{__name__}.bridge")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
