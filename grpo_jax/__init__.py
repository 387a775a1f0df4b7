"""The GRPO loss for JAX, on Pallas kernels.

Names load on first use, so that `grpo_jax.semantics`, which `grpo_torch` shares, imports without jax.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grpo_jax.advantages import group_advantages
    from grpo_jax.distributed.functions import (
        distributed_grpo_loss,
        distributed_token_logps,
        distributed_token_logps_and_entropy,
    )
    from grpo_jax.distributed.registry import kernel_registry
    from grpo_jax.linear import linear_grpo_loss, linear_token_logps, linear_token_logps_and_entropy
    from grpo_jax.logps import ratio_kl, token_logps, token_logps_and_entropy
    from grpo_jax.loss import grpo_loss
    from grpo_jax.metrics import combine_metrics
    from grpo_jax.models.loss.functions import model_grpo_loss_and_grad, model_token_logps
    from grpo_jax.objective import grpo_loss_from_logps
    from grpo_jax.rollouts import rollout_metrics, rollout_weights
    from grpo_jax.semantics.arguments.options import Objective, TokenNormalizer
    from grpo_jax.semantics.arguments.validators import LossContractError
    from grpo_jax.semantics.distributed.contracts import GRPOLossContract, LogprobContract, ShardingSpec
    from grpo_jax.semantics.result import GRPOLossResult
    from grpo_jax.semantics.tree.interface import TokenTree
    from grpo_jax.tree import token_tree, tree_attention

__version__ = "0.3.0"  # of both packages; the build reads it too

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
    "model_grpo_loss_and_grad",
    "model_token_logps",
    "ratio_kl",
    "rollout_metrics",
    "rollout_weights",
    "token_logps",
    "token_logps_and_entropy",
    "token_tree",
    "tree_attention",
]

_MODULES = (
    *("semantics.distributed.contracts", "semantics.arguments.options", "semantics.result"),
    *("advantages", "logps", "loss", "objective", "linear", "rollouts", "metrics"),
    *("distributed.functions", "distributed.registry"),
    *("tree", "semantics.tree.interface"),  # in this order, as both have a token_tree
    "models.loss.functions",
)


if not TYPE_CHECKING:  # a checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in _MODULES:
                if (value := getattr(importlib.import_module(f"{__name__}.{module}"), name, None)) is not None:
                    globals()[name] = value
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
