"""The loss and log-probabilities of any Hugging Face causal language model, without the work that GRPO can spare."""

from grpo_jax.integrations.versions import require_transformers
from grpo_torch.models import model_grpo_loss, model_token_logps

__all__ = ["model_grpo_loss", "model_token_logps"]

require_transformers()
