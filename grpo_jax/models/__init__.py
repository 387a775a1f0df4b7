"""Running a whole model on the tree: what an adapter needs, and nothing else."""

from grpo_jax.models.forward import Model, Run
from grpo_jax.models.layouts import Attend, Head, Slots, Trees, rows_of
from grpo_jax.models.lm_head import OtherHead, find_head
from grpo_jax.models.placement import placement_of
from grpo_jax.models.probe.tree import UnfitForTreeError
from grpo_jax.models.program import Program
from grpo_jax.semantics.tree.rows import TextRows

__all__ = [
    "Attend",
    "Head",
    "Model",
    "OtherHead",
    "Program",
    "Run",
    "Slots",
    "TextRows",
    "Trees",
    "UnfitForTreeError",
    "find_head",
    "placement_of",
    "rows_of",
]
