"""JAX's sources of log-probabilities, and the pipeline around each on every shard of a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax import arrays
from grpo_jax.arrays import xp as xp
from grpo_jax.distributed import spmd
from grpo_jax.distributed.axes import MeshAxes
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.carried import Carried, ChunkLogits, Exponentials, HeldChunk, Jacobian, Scored, UnitGradients
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.objective import Coefficients, Plan
from grpo_jax.semantics.pipeline import Evaluation, Pipeline
from grpo_jax.semantics.plan import Conditions, plan_on, source_for
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, Softmax, SourceName, Support, present
from grpo_jax.semantics.sources.head.plan import HeadPlan as HeadPlan
from grpo_jax.semantics.sources.head.source import Head as Head
from grpo_jax.semantics.sources.interface import Source as Source
from grpo_jax.semantics.sources.logits import GivenLogps as GivenLogps
from grpo_jax.semantics.sources.logits import Logits as Logits
from grpo_jax.semantics.sources.supports import SupportHead as SupportHead
from grpo_jax.semantics.sources.supports import SupportLogits as SupportLogits
from grpo_jax.sources import head as loops
from grpo_jax.surrogate import TracedSurrogate

R = TypeVar("R")
Constants: TypeAlias = tuple[Inputs[Array] | None, Batch[Array], Coefficients[Array | float]]
"""The reference, the batch and the coefficients."""

# Each array's axes, in the letters of `distributed.axes`. Per-token arrays hold whole sequences.
_INPUT_DIMS = {"logits": Inputs("btv"), "head": Inputs("bt_", "v_", "v"), "logps": Inputs("b_", entropy="b_")}
_TOKENS = "b__"  # the last only where a token has several values
_BATCH_DIMS = Batch[str]._make([_TOKENS] * len(Batch._fields))._replace(cu_seqlens="_", boundaries="_")


def _batch_dims(batch: Batch[Array]) -> Batch[str]:
    is_flat = batch.support is not None and batch.support.starts is not None
    return _BATCH_DIMS._replace(support=Support("_" if is_flat else "b__", _TOKENS, _TOKENS))


def visible_axes(source: SourceName, inputs: Inputs[Array]) -> MeshAxes | None:
    """How the inputs are split, or None if only the compiler knows."""
    axes = MeshAxes.visible_in(inputs.scores, _INPUT_DIMS[source].scores.rstrip("_"))
    if inputs.weight is None:
        return axes
    of_weight = MeshAxes.visible_in(inputs.weight, "v")
    if of_weight is None:
        return None if _only_the_compiler_knows(inputs.weight, axes) else axes
    if axes is None and _only_the_compiler_knows(inputs.scores, of_weight):
        return None
    both = MeshAxes((axes or of_weight).mesh, (*(axes.split if axes else ()), *of_weight.split))
    return both.for_head(inputs.scores.shape[0] * inputs.scores.shape[1], len(inputs.weight))


def _only_the_compiler_knows(x: Array, others: MeshAxes | None) -> bool:
    """Of an operand that shows no split, beside one that does."""
    return not arrays.is_concrete(x) and not (others and present(others.mesh).explicit_axes)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ShardedPipeline:
    """The pipeline on global arrays. Without `axes`, it follows the compiler's choice."""

    conditions: Conditions
    kernels: Kernels[Array]
    axes: MeshAxes | None
    num_vocab_tiles: int | None  # a head's
    surrogate: TracedSurrogate | None = None

    def _on(self, axes: MeshAxes) -> Pipeline[Array]:
        if self.num_vocab_tiles is not None:
            if self.num_vocab_tiles % (degree := axes.degree("vocabulary")):
                raise LossContractError(
                    f"weight is split {degree} ways along the vocabulary, and each shard must hold whole tiles. Make "
                    f"num_vocab_tiles={self.num_vocab_tiles} a multiple of {degree}."
                )
            axes = dataclasses.replace(axes, num_vocab_tiles=self.num_vocab_tiles)
        # A shard's entries have no global shape to be carried in. Where it can, XLA finds them once for both passes.
        source = source_for(self.conditions, self.kernels, loops, self.surrogate, carries=False)
        return Pipeline(source, axes, self.kernels, self.surrogate)

    def _carried_dims(self) -> dict[type, object]:
        held = {ChunkLogits: "btv", Exponentials: "btv"}
        return {UnitGradients: (_INPUT_DIMS[self.conditions.source],), Jacobian: "bt_", HeldChunk: (held, "bt")}

    def _run(
        self, step: Callable[..., R], out_dims: object, inputs: Inputs[Array], *others: tuple[object, object]
    ) -> R:
        """`step(pipeline, inputs, *values)` on each shard. `others` pairs each value with its axes."""
        dims, values = zip((_INPUT_DIMS[self.conditions.source], inputs), *others, strict=True)

        @arrays.with_standard_promotion
        def local(axes: MeshAxes, *shards: object) -> R:
            return step(self._on(axes), *shards)

        return spmd.run(local, self.axes, self.kernels.interpreted, dims, out_dims, *values)

    def stats(self, inputs: Inputs[Array], batch: Batch[Array], softmax: Softmax) -> Scored[Array]:
        step = functools.partial(Pipeline.stats, softmax=softmax)
        return self._run(step, (_TOKENS, self._carried_dims()), inputs, (_batch_dims(batch), batch))

    def evaluate(self, inputs: Inputs[Array], constants: Constants, plan: Plan) -> Evaluation[Array]:
        def step(pipeline: Pipeline[Array], inputs: Inputs[Array], constants: Constants) -> Evaluation[Array]:
            done = pipeline.evaluate(inputs, *constants, plan if self.conditions.head else plan_on(pipeline.axes, plan))
            if plan.single_pass and done.carried is None:  # a second pass makes what the plan promised
                slopes = done.slopes._replace(upstream=jnp.float32(1))
                rows = Backward(constants[1].for_scoring(), done.stats, slopes)
                return done._replace(carried=UnitGradients(pipeline.gradient(inputs, rows, plan.softmax, None)))
            return done

        out_dims = "__", _TOKENS, _TOKENS, _TOKENS, self._carried_dims()  # those of an `Evaluation`
        dims = _INPUT_DIMS[self.conditions.source], _batch_dims(constants[1]), ""
        return self._run(step, out_dims, inputs, (dims, constants))

    def gradient(
        self,
        inputs: Inputs[Array],
        done: Backward[Array],
        softmax: Softmax,
        carried: Carried[Array],
        reference: Inputs[Array] | None,
    ) -> Gradients[Array]:
        return self._run(
            lambda pipeline, inputs, done, *others: pipeline.gradient(inputs, done, softmax, *others),
            _INPUT_DIMS[self.conditions.source],
            inputs,
            ((_batch_dims(done.batch), _TOKENS, _TOKENS), done),
            (self._carried_dims(), carried),
            (_INPUT_DIMS[self.conditions.source], reference),
        )
