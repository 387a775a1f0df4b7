"""The policy loss: which objective a call gets."""

import warnings

from flax import nnx
from tunix.rl import algo_core, common
from tunix.rl.grpo.grpo_learner import GRPOConfig
from tunix.sft import utils

from grpo_jax.integrations.tunix import objective
from grpo_jax.integrations.tunix.computed import Computed
from grpo_jax.integrations.tunix.protocols import Config, Example
from grpo_jax.integrations.tunix.scoring import our_scoring
from grpo_jax.integrations.tunix.unknown import unknown_arguments, unknown_fields
from grpo_jax.integrations.versions import is_newer

POLICY_LOSS = "grpo_jax"

# Learners and users set these on configs that do not declare them.
_UNDECLARED_SETTINGS = ("temperature", "epsilon_high", "epsilon_c", "max_response_length")


def unknown_inputs(example: Example | None, config: Config, keywords: dict[str, object]) -> list[str]:
    return [
        *unknown_arguments(keywords, ["compute_logps_chunk_size"], defaults={}),
        *(f"algo_config.{name}" for name in unknown_fields(config, GRPOConfig, _UNDECLARED_SETTINGS)),
        *(f"train_example.{name}" for name in unknown_fields(example, common.TrainExample)),
    ]


def grpo_loss_fn(
    model: nnx.Module,
    train_example: Example | Computed,
    algo_config: Config,
    pad_id: int,
    eos_id: int,
    **keywords: object,
) -> utils.LossOutput:
    """Tunix's `"grpo"` policy loss, with the same arguments and results."""
    if isinstance(train_example, Computed):
        return train_example.loss_output(model)
    arguments = model, train_example, algo_config, pad_id, eos_id
    if not is_newer("tunix"):
        unknown = unknown_inputs(train_example, algo_config, keywords)
        if not unknown:
            return objective.loss_output(*arguments, keywords)
        warnings.warn(f"grpo-loss does not know {', '.join(unknown)}, so Tunix's own objective runs.", stacklevel=2)
    with our_scoring():
        return algo_core.grpo_loss_fn(*arguments, **keywords)
