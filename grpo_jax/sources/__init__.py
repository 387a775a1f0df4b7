"""JAX's sources of log-probabilities, and the pipeline around each on every shard of a mesh."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax import arrays
from grpo_jax.arrays import xp
from grpo_jax.distributed import spmd
from grpo_jax.distributed.axes import MeshAxes
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import plan_on
from grpo_jax.semantics.records import (
    Backward,
    Batch,
    Carried,
    ChunkLogits,
    Coefficients,
    Evaluation,
    Exponentials,
    Gradients,
    HeldChunk,
    Inputs,
    Jacobian,
    Plan,
    Softmax,
    SourceName,
    Support,
    UnitGradients,
    present,
)
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.source import Head
from grpo_jax.semantics.sources.interface import Scored, Source
from grpo_jax.semantics.sources.logits import GivenLogps, Logits
from grpo_jax.semantics.sources.supports import SupportHead, SupportLogits
from grpo_jax.sources import head as loops
from grpo_jax.surrogate import TracedSurrogate

R = TypeVar("R")

# Each array's axes, in the letters of `distributed.axes`. Per-token arrays hold whole sequences.
_INPUT_DIMS = {"logits": Inputs("btv"), "head": Inputs("bt_", "v_", "v"), "logps": Inputs("b_", entropy="b_")}
_TOKENS = "b_"
_BATCH_DIMS = Batch[str]._make([_TOKENS] * len(Batch._fields))._replace(cu_seqlens="_", boundaries="_")

EVERY_INPUT, NO_INPUT = Inputs(True, True, True, True), Inputs(False, False, False, False)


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

    source: SourceName
    kernels: Kernels[Array]
    axes: MeshAxes | None
    head: HeadPlan | None
    has_supports: bool
    num_vocab_tiles: int | None  # a head's
    surrogate: TracedSurrogate | None = None
    wanted: Inputs[bool] = NO_INPUT  # which inputs get a gradient

    def _on(self, axes: MeshAxes) -> Pipeline[Array]:
        if self.num_vocab_tiles is not None:
            if self.num_vocab_tiles % (degree := axes.degree("vocabulary")):
                raise LossContractError(
                    f"weight is split {degree} ways along the vocabulary, and each shard must hold whole tiles. Make "
                    f"num_vocab_tiles={self.num_vocab_tiles} a multiple of {degree}."
                )
            axes = dataclasses.replace(axes, num_vocab_tiles=self.num_vocab_tiles)
        source: Source[Array]
        # A shard's entries have no global shape to be carried in. Where it can, XLA finds them once for both passes.
        if self.source == "logps":
            source = GivenLogps(xp)
        elif self.head is not None and self.has_supports:
            source = SupportHead(self.kernels, self.wanted, False, self.head.float32_logits)
        elif self.head is not None:
            source = Head(self.kernels, loops, self.head, self.wanted, self.surrogate)
        else:
            source = SupportLogits(self.kernels, self.wanted, False) if self.has_supports else Logits(self.kernels)
        return Pipeline(source, axes, self.kernels, self.surrogate)

    def _carried_dims(self) -> dict[type, object]:
        held = {ChunkLogits: "btv", Exponentials: "btv"}
        return {UnitGradients: (_INPUT_DIMS[self.source],), Jacobian: "bt_", HeldChunk: (held, "bt")}

    def _run(
        self, step: Callable[..., R], out_dims: object, inputs: Inputs[Array], *others: tuple[object, object]
    ) -> R:
        """`step(pipeline, inputs, *values)` on each shard. `others` pairs each value with its axes."""
        dims, values = zip((_INPUT_DIMS[self.source], inputs), *others, strict=True)

        @arrays.with_standard_promotion
        def local(axes: MeshAxes, *shards: object) -> R:
            return step(self._on(axes), *shards)

        return spmd.run(local, self.axes, self.kernels.interpreted, dims, out_dims, *values)

    def stats(self, inputs: Inputs[Array], batch: Batch[Array], softmax: Softmax) -> Scored[Array]:
        return self._run(
            lambda pipeline, *shards: pipeline.stats(*shards, softmax),
            (_TOKENS, self._carried_dims()),
            inputs,
            (_batch_dims(batch), batch),
        )

    def evaluate(
        self,
        inputs: Inputs[Array],
        ref_logits: Array | None,
        batch: Batch[Array],
        c: Coefficients[Array | float],
        plan: Plan,
    ) -> Evaluation[Array]:
        def step(
            pipeline: Pipeline[Array],
            inputs: Inputs[Array],
            ref_logits: Array | None,
            batch: Batch[Array],
            c: Coefficients[Array | float],
        ) -> Evaluation[Array]:
            done = pipeline.evaluate(inputs, ref_logits, batch, c, plan if self.head else plan_on(pipeline.axes, plan))
            if plan.single_pass and done.carried is None:  # a second pass makes what the plan promised
                rows = Backward(batch.for_scoring(), done.stats, done.slopes._replace(upstream=jnp.float32(1)))
                return done._replace(carried=UnitGradients(pipeline.gradient(inputs, rows, plan.softmax, None)))
            return done

        out_dims = {
            "summary": "__",
            **dict.fromkeys(("advantages", "stats", "slopes"), _TOKENS),
            "carried": self._carried_dims(),
        }
        others = ("btv", ref_logits), (_batch_dims(batch), batch), ("", c)
        return self._run(step, Evaluation(**out_dims), inputs, *others)  # type: ignore[arg-type]

    def gradient(
        self, inputs: Inputs[Array], done: Backward[Array], softmax: Softmax, carried: Carried[Array]
    ) -> Gradients[Array]:
        return self._run(
            lambda pipeline, inputs, done, carried: pipeline.gradient(inputs, done, softmax, carried),
            _INPUT_DIMS[self.source],
            inputs,
            ((_batch_dims(done.batch), _TOKENS, _TOKENS), done),
            (self._carried_dims(), carried),
        )
