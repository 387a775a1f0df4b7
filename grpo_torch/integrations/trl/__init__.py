"""TRL's `GRPOTrainer` on this library's loss: `from grpo_torch.integrations.trl import GRPOTrainer`."""

from grpo_jax.integrations.versions import require_trainer, require_transformers

require_trainer("trl")
require_transformers()

from grpo_torch.integrations.trl.trainer import GRPOTrainer  # noqa: E402

__all__ = ["GRPOTrainer"]
