"""A batch whose scores and gradient are known, and the policy loss of such a batch."""

import dataclasses

import jax
from flax import nnx
from jax import Array
from tunix.sft import utils

from grpo_jax.integrations.tunix.objective import loss_output
from grpo_jax.integrations.tunix.protocols import Config, Example
from grpo_jax.integrations.tunix.tree import Scores


def trained_type(model: nnx.Module) -> type:
    return nnx.LoRAParam if utils.is_lora_enabled(model) else nnx.Param


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """Tunix's, as a function of the scores. It is equal only to itself."""

    config: Config
    pad_id: int
    eos_id: int

    def output(self, scores: Scores, example: Example) -> utils.LossOutput:
        return loss_output(nnx.Module(), example, self.config, self.pad_id, self.eos_id, {}, scores)

    def __call__(self, scores: Scores, example: Example) -> Array:
        """What the trainer differentiates."""
        return self.output(scores, example).primary_loss.unreduced_sum


@jax.custom_vjp
def _with_gradient(value: Array, weights: list[Array], gradients: list[Array]) -> Array:
    return value


_with_gradient.defvjp(
    lambda value, weights, gradients: (value, gradients),
    lambda gradients, upstream: (None, [x * upstream.astype(x.dtype) for x in gradients], None),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Computed:
    example: Example
    scores: Scores
    gradients: list[Array] | None  # for the leaves of the model's trained state
    objective: Objective = dataclasses.field(metadata={"static": True})

    def loss_output(self, model: nnx.Module) -> utils.LossOutput:
        output = self.objective.output(self.scores, self.example)
        if self.gradients is None:
            return output
        weights = jax.tree.leaves(nnx.state(model, trained_type(model)))
        total = _with_gradient(output.primary_loss.unreduced_sum, weights, self.gradients)
        return dataclasses.replace(output, primary_loss=dataclasses.replace(output.primary_loss, unreduced_sum=total))
