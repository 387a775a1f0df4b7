"""Running a causal language model on a batch of rows. Adapters use what this module exports, and nothing else."""

from grpo_jax.integrations.versions import require_transformers
from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import Budget, Schedule
from grpo_torch.models.batch import ModelBatch, read_batch
from grpo_torch.models.forward import Scored, probe_model, schedule_rows, score_model
from grpo_torch.models.layouts import Pass
from grpo_torch.models.model import Model
from grpo_torch.models.packing import Keywords, moved
from grpo_torch.models.passes import LayoutName
from grpo_torch.models.randomness import RandomState, active_rates
from grpo_torch.models.scorers import HeadScorer, Scorer
from grpo_torch.models.snapshot import restoring
from grpo_torch.models.turns import turn
from grpo_torch.models.wrappers import Wrapping, is_sharded

require_transformers()

__all__ = [
    "Budget",
    "Flags",
    "HeadScorer",
    "Ints",
    "Keywords",
    "LayoutName",
    "Model",
    "ModelBatch",
    "Pass",
    "RandomState",
    "Schedule",
    "Scored",
    "Scorer",
    "TextRows",
    "Wrapping",
    "active_rates",
    "is_sharded",
    "moved",
    "probe_model",
    "read_batch",
    "restoring",
    "schedule_rows",
    "score_model",
    "turn",
]
