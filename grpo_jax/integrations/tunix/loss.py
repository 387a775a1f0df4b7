"""The policy loss: which objective a call gets."""

import warnings

from flax import nnx
from jax import Array
from tunix.rl import algo_core, common
from tunix.rl.grpo.grpo_learner import GRPOConfig
from tunix.sft import utils

from grpo_jax.integrations.tunix import objective_0_1_7, objective_0_1_8
from grpo_jax.integrations.tunix.protocols import Config, Example
from grpo_jax.integrations.tunix.release import RELEASE
from grpo_jax.integrations.tunix.scoring import our_scoring
from grpo_jax.integrations.tunix.unknown import unknown_arguments, unknown_fields

POLICY_LOSS = "grpo_jax"

# Learners and users set these on configs that do not declare them.
_UNDECLARED_SETTINGS = ("temperature", "epsilon_high", "epsilon_c", "max_response_length")


def _unknown(example: Example, config: Config, keywords: dict[str, object]) -> list[str]:
    return [
        *unknown_arguments(keywords, ["compute_logps_chunk_size"] if RELEASE == "0.1.8" else [], defaults={}),
        *(f"algo_config.{name}" for name in unknown_fields(config, GRPOConfig, _UNDECLARED_SETTINGS)),
        *(f"train_example.{name}" for name in unknown_fields(example, common.TrainExample)),
    ]


def grpo_loss_fn(
    model: nnx.Module, train_example: Example, algo_config: Config, pad_id: int, eos_id: int, **keywords: object
) -> "tuple[Array, dict[str, Array]] | utils.LossOutput":
    """Tunix's `"grpo"` policy loss, with the same arguments and results.

    Returns:
        The loss and a dict of metrics in Tunix 0.1.7, and a `LossOutput` from 0.1.8 on.
    """
    arguments = model, train_example, algo_config, pad_id, eos_id
    if RELEASE != "newer":
        unknown = _unknown(train_example, algo_config, keywords)
        if not unknown and RELEASE == "0.1.7":
            return objective_0_1_7.loss_and_aux(*arguments)
        if not unknown:
            return objective_0_1_8.loss_output(*arguments, keywords)
        warnings.warn(f"grpo-loss does not know {', '.join(unknown)}, so Tunix's own objective runs.", stacklevel=2)
    with our_scoring():
        return algo_core.grpo_loss_fn(*arguments, **keywords)
