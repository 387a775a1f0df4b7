"""Tunix's GRPO loss on this library's kernels. Choose it with `GRPOConfig(policy_loss_fn=POLICY_LOSS)`.

Importing this package registers the loss, and lets a learner that has it run its model on the tree (see `learner`).
Every other learner and caller gets Tunix's own code.
"""

from grpo_jax.integrations.versions import require_trainer

require_trainer("tunix")

from tunix.rl import function_registry  # noqa: E402

from grpo_jax.integrations.tunix import attention, learner, scoring  # noqa: E402
from grpo_jax.integrations.tunix.loss import POLICY_LOSS, grpo_loss_fn  # noqa: E402
from grpo_jax.integrations.tunix.scoring import compute_per_token_logps  # noqa: E402

__all__ = ["POLICY_LOSS", "compute_per_token_logps", "grpo_loss_fn"]

function_registry.register_policy_loss_fn(POLICY_LOSS)(grpo_loss_fn)
attention.install()
scoring.install()
learner.install()
