"""JAX's sources of log-probabilities, and the pipeline around each on every shard of a mesh."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from grpo_jax import arrays, spmd
from grpo_jax.arrays import xp
from grpo_jax.axes import MeshAxes
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import Plan, plan_on
from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import (
    Batch,
    Coefficients,
    Evaluation,
    Gradients,
    Inputs,
    RowStats,
    Slopes,
    Softmax,
    SourceName,
)
from grpo_jax.semantics.sources import GivenLogps, Logits
from grpo_jax.sources.head import SHARDED_HEAD, Head

R = TypeVar("R")

# Each array's axes, in the letters of `grpo_jax.axes`. Per-token arrays hold whole sequences.
_INPUT_DIMS = {"logits": Inputs("btv"), "head": Inputs("bt_", "v_", "v"), "logps": Inputs("b_", entropy="b_")}
_GRADIENT_DIMS = {**_INPUT_DIMS, "head": Inputs("bt_", "__", "_")}
_TOKENS = "b_"
_BATCH_DIMS = Batch(*[_TOKENS] * len(Batch._fields))._replace(cu_seqlens="_", boundaries="_")

EVERY_INPUT = Inputs(True, True, True, True)


def visible_axes(source: SourceName, inputs: Inputs[Array]) -> MeshAxes | None:
    """How the inputs are split, or None if only the compiler knows."""
    axes = MeshAxes.visible_in(inputs.scores, _INPUT_DIMS[source].scores.rstrip("_"))
    if inputs.weight is not None and (of_weight := MeshAxes.visible_in(inputs.weight, "v")) is not None:
        if of_weight.degree("vocabulary") > 1:
            raise ValueError(SHARDED_HEAD)
        if axes is None and of_weight.mesh is not None and of_weight.mesh.explicit_axes:
            return MeshAxes(of_weight.mesh)
    return axes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ShardedPipeline:
    """The pipeline on global arrays. Without `axes`, it follows the compiler's choice."""

    source: SourceName
    kernels: Kernels[Array]
    axes: MeshAxes | None
    wanted: Inputs[bool] = EVERY_INPUT  # which inputs get a gradient

    def _on(self, axes: MeshAxes) -> Pipeline[Array]:
        if self.source == "logits":
            return Pipeline(Logits(self.kernels), axes, self.kernels)
        source = Head(self.kernels, self.wanted) if self.source == "head" else GivenLogps[Array](xp)
        return Pipeline(source, axes, self.kernels)

    def _run(
        self, step: Callable[..., R], out_dims: object, inputs: Inputs[Array], *others: tuple[object, object]
    ) -> R:
        """`step(pipeline, inputs, *values)` on each shard. `others` pairs each value with its axes."""
        dims, values = zip((_INPUT_DIMS[self.source], inputs), *others, strict=True)

        @arrays.with_standard_promotion
        def local(axes: MeshAxes, *shards: object) -> R:
            return step(self._on(axes), *shards)

        return spmd.run(local, self.axes, self.kernels.interpreted, dims, out_dims, *values)

    def stats(self, inputs: Inputs[Array], batch: Batch[Array], softmax: Softmax) -> RowStats[Array]:
        return self._run(
            lambda pipeline, *shards: pipeline.stats(*shards, softmax), _TOKENS, inputs, (_BATCH_DIMS, batch)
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
            done = pipeline.evaluate(inputs, ref_logits, batch, c, plan_on(pipeline.axes, plan))
            if plan.single_pass and done.unit_gradients is None:  # a second pass makes what the plan promised
                rows = Batch(batch.actions), done.stats, done.slopes._replace(upstream=jnp.float32(1))
                return done._replace(unit_gradients=pipeline.gradient(inputs, *rows, plan.softmax, None))
            return done

        out_dims = {
            "summary": "__",
            **dict.fromkeys(("advantages", "stats", "slopes"), _TOKENS),
            "unit_gradients": _GRADIENT_DIMS[self.source] if plan.single_pass else "",
        }
        others = ("btv", ref_logits), (_BATCH_DIMS, batch), ("", c)
        return self._run(step, Evaluation(**out_dims), inputs, *others)  # type: ignore[arg-type]

    def gradient(
        self,
        inputs: Inputs[Array],
        batch: Batch[Array],
        stats: RowStats[Array],
        slopes: Slopes[Array],
        softmax: Softmax,
        unit_gradients: Gradients[Array] | None,
    ) -> Gradients[Array]:
        def step(
            pipeline: Pipeline[Array],
            inputs: Inputs[Array],
            rows: tuple[Batch[Array], RowStats[Array], Slopes[Array]],
            unit_gradients: Gradients[Array] | None,
        ) -> Gradients[Array]:
            return pipeline.gradient(inputs, *rows, softmax, unit_gradients)

        dims = _GRADIENT_DIMS[self.source]
        unit = ("" if unit_gradients is None else dims, unit_gradients)
        return self._run(step, dims, inputs, (_TOKENS, (batch, stats, slopes)), unit)
