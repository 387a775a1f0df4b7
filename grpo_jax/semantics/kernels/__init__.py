"""A backend's interfaces, implemented in plain array operations.

The XLA and native backends are these classes, run a block of rows at a time. The others override what they have a
kernel for.
"""

from grpo_jax.semantics.kernels.head import HeadKernels
from grpo_jax.semantics.kernels.objective import ObjectiveKernels
from grpo_jax.semantics.kernels.support import SupportKernels
from grpo_jax.semantics.namespace import A


class Kernels(HeadKernels[A], SupportKernels[A], ObjectiveKernels[A]):
    """A whole backend. A source sees only the kernels of its kind, and the pipeline only the objective's."""
