"""A backend's three interfaces, implemented in plain array operations.

The XLA and native backends are these classes, run a block of rows at a time. The others override what they have a
kernel for.
"""

from grpo_jax.semantics.kernels.objective import ObjectiveKernels
from grpo_jax.semantics.kernels.support import SupportKernels
from grpo_jax.semantics.kernels.vocabulary import VocabularyKernels
from grpo_jax.semantics.namespace import A

__all__ = ["Kernels", "ObjectiveKernels", "SupportKernels", "VocabularyKernels"]


class Kernels(SupportKernels[A], ObjectiveKernels[A]):
    """A whole backend. A source sees only its vocabulary or support kernels, and the pipeline only its objective's."""
