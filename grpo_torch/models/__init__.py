"""Running a causal language model on a batch of rows. Adapters use what this module exports, and nothing inside it."""

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_jax.semantics.tree.ranks import Sketches
from grpo_jax.semantics.tree.scheduler import FORWARD_SHARE, Budget
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch, read_batch
from grpo_torch.models.forward import Scored, layout_of, probe_model, schedule_rows, score_model
from grpo_torch.models.loss.functions import model_grpo_loss, model_token_logps
from grpo_torch.models.model import Model
from grpo_torch.models.packing import Keywords
from grpo_torch.models.pictures.placing import take_rows
from grpo_torch.models.randomness import RandomState
from grpo_torch.models.regrouping import Regrouping
from grpo_torch.models.scorers import Scorer
from grpo_torch.models.wrappers import Wrapping

__all__ = [
    "FORWARD_SHARE",
    "Budget",
    "Flags",
    "Ints",
    "Keywords",
    "Model",
    "ModelBatch",
    "RandomState",
    "Regrouping",
    "Scored",
    "Scorer",
    "Sketches",
    "Wrapping",
    "from_host",
    "layout_of",
    "model_grpo_loss",
    "model_token_logps",
    "probe_model",
    "read_batch",
    "schedule_rows",
    "score_model",
    "take_rows",
]
