"""The portable backend in jax.numpy."""

from grpo_jax import arrays
from grpo_jax.semantics.portable import Kernels


class XlaKernels(Kernels):
    name = "xla"
    interpreted = False

    def __init__(self) -> None:
        super().__init__(arrays)
