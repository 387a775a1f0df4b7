"""Running a causal language model on a batch of rows. Adapters use what this module exports, and nothing inside it."""

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_jax.semantics.tree.scheduler import Budget
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch, read_batch
from grpo_torch.models.forward import Scored, probe_model, schedule_rows, score_model
from grpo_torch.models.loss.functions import model_grpo_loss, model_token_logps
from grpo_torch.models.model import Model
from grpo_torch.models.packing import Keywords
from grpo_torch.models.pictures.placing import take_rows
from grpo_torch.models.randomness import RandomState
from grpo_torch.models.scorers import Scorer
from grpo_torch.models.wrappers import Wrapping

__all__ = [
    "Budget",
    "Flags",
    "Ints",
    "Keywords",
    "Model",
    "ModelBatch",
    "RandomState",
    "Scored",
    "Scorer",
    "Wrapping",
    "from_host",
    "model_grpo_loss",
    "model_token_logps",
    "probe_model",
    "read_batch",
    "schedule_rows",
    "score_model",
    "take_rows",
]
