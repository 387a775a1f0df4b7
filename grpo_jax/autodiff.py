"""The analytic backward pass. `custom_vjp` stays outside the sharding, with one SPMD call in each direction."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from grpo_jax import arrays, kernels, spmd
from grpo_jax.scorers import SHARDED_HEAD, ByRow, GlobalBatch, Head, Logits
from grpo_jax.semantics import pipeline
from grpo_jax.semantics.arguments import Request, Scoring
from grpo_jax.semantics.pipeline import Evaluation, GivenLogps, Inputs
from grpo_jax.semantics.records import Batch, Coefficients, Plan, RowStats, Slopes, Softmax, Summary
from grpo_jax.semantics.result import GRPOLossResult, flatten, make_result, unflatten
from grpo_jax.spmd import Layout

jax.tree_util.register_pytree_with_keys(
    GRPOLossResult,
    lambda result: (
        [(jax.tree_util.GetAttrKey(k), x) for k, x in flatten(result)[0].items()],
        flatten(result)[1],
    ),
    unflatten,
)

# Each source's axes, in `spmd`'s letters, and those of its gradients. Per-token arrays hold whole sequences.
_INPUT_DIMS = {"logits": ("btv",), "head": ("bt_", "v_", "v"), "logps": ("b_", "b_")}
_GRADIENT_DIMS = {**_INPUT_DIMS, "head": ("bt_", "__", "_")}
_TOKENS = "b_"
_BATCH = Batch(*[_TOKENS] * len(Batch._fields))._replace(cu_seqlens="_", rewards="_", boundaries="_")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Engine:
    """A backend, a source ("logits", "head" or "logps") and, if it is known, their layout on a mesh."""

    kernels: Any
    source: str
    layout: Layout | None
    tiles: int | None = None
    wanted: tuple[bool, ...] = ()  # which inputs need a gradient

    def _scorer(self, layout: Layout) -> Any:
        if self.source == "logps":
            return GivenLogps(arrays)
        if self.source == "head":
            return ByRow(Head(self.kernels, layout, self.wanted), layout)
        return ByRow(Logits(self.kernels, layout, self.tiles), layout)

    def _run(self, local: Any, inputs: Inputs, others: dict[str, tuple[Any, Any]], out_dims: Any) -> Any:
        dims, operands = zip(*others.values(), strict=True)
        in_dims = (_INPUT_DIMS[self.source], *dims)
        return spmd.run(local, self.layout, self.kernels.interpreted, in_dims, out_dims, inputs, *operands)

    def stats(self, inputs: Inputs, actions: Array, mask: Array | None, softmax: Softmax) -> RowStats:
        def local(layout: Layout, *shards: Any) -> RowStats:
            return self._scorer(layout).stats(*shards, softmax)

        return self._run(local, inputs, {"actions": (_TOKENS, actions), "mask": (_TOKENS, mask)}, _TOKENS)

    def evaluate(
        self, inputs: Inputs, ref_logits: Array | None, batch: Batch, c: Coefficients, plan: Plan
    ) -> Evaluation:
        def local(layout: Layout, inputs: Inputs, ref_logits: Any, batch: Batch, c: Coefficients) -> Evaluation:
            return pipeline.evaluate(GlobalBatch(layout), self._scorer(layout), inputs, ref_logits, batch, c, plan)

        early = _GRADIENT_DIMS[self.source] if plan.single_pass else ""
        others = {"ref_logits": ("btv", ref_logits), "batch": (_BATCH, batch), "c": ("", c)}
        return self._run(local, inputs, others, Evaluation("__", _TOKENS, _TOKENS, _TOKENS, early))  # type: ignore[arg-type]

    def gradient(
        self, inputs: Inputs, actions: Array, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        def local(layout: Layout, inputs: Inputs, rows: Any, early: Any) -> Inputs:
            return self._scorer(layout).gradient(inputs, *rows, softmax, early)

        dims = _GRADIENT_DIMS[self.source]
        others = {
            "rows": (_TOKENS, (actions, stats, slopes)),
            "early": ("" if early is None else dims, early),
        }
        gradients = self._run(local, inputs, others, dims)
        return tuple(
            _typed_like(g, x) if keep else None for g, x, keep in zip(gradients, inputs, self.wanted, strict=True)
        )


def _typed_like(gradient: Any, x: Any) -> Array:
    """A gradient with its input's sharding and, inside a caller's shard_map, its input's varying axes."""
    if (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
        gradient = jax.sharding.reshard(gradient, sharding)
    shared = arrays.varying_axes(gradient) - arrays.varying_axes(x)
    return arrays.varying_like(lax.psum(gradient, tuple(shared)) if shared else gradient, x)


def engine_for(backend: str | None, source: str, inputs: Any) -> Engine:
    layout = spmd.visible_layout(inputs[0], _INPUT_DIMS[source][0].rstrip("_"))
    if source == "head" and (head := spmd.visible_layout(inputs[1], "v")) is not None:
        if head.degree("v") > 1:
            raise ValueError(SHARDED_HEAD)
        layout = layout or (Layout(head.mesh) if head.mesh.explicit_axes else None)
    return Engine(kernels.select(backend, inputs[0]), source, layout)


@jax.custom_jvp
def _first_order(inputs: Any) -> Any:
    return inputs


@_first_order.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("The GRPO loss has an analytic first derivative and no second one.")


def _unwrapped(engine: Engine, inputs: Any, *constants: Any) -> tuple[Any, ...]:
    """A forward rule's arguments as arrays, and an engine that knows which inputs are differentiated."""
    wanted = tuple(x is not None and x.perturbed for x in inputs)
    inputs, *values = custom_vjp_primal_tree_values((inputs, *constants))
    return dataclasses.replace(engine, wanted=wanted), _first_order(inputs), *values


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(engine: Engine, plan: Plan, inputs: Inputs, constants: Any) -> tuple[Summary, Array, Array]:
    ref_logits, batch, c = constants
    evaluation = engine.evaluate(inputs, ref_logits, batch, c, plan._replace(single_pass=False))
    return evaluation.summary, evaluation.advantages, evaluation.stats.logps


def _loss_forward(engine: Engine, plan: Plan, inputs: Any, constants: Any) -> Any:
    engine, inputs, (ref_logits, batch, c) = _unwrapped(engine, inputs, constants)
    summary, advantages, stats, slopes, early = engine.evaluate(inputs, ref_logits, batch, c, plan)
    return (summary, advantages, stats.logps), (
        engine,
        inputs,
        batch.actions,
        stats._replace(logps=stats.entropy),
        slopes,
        early,
    )


def _loss_backward(_: Engine, plan: Plan, saved: Any, cotangents: Any) -> Any:
    (engine, inputs, actions, stats, slopes, early), upstream = saved, cotangents[0].loss
    if isinstance(upstream, SymbolicZero):
        return None, None
    return engine.gradient(inputs, actions, stats, slopes._replace(upstream=upstream), plan.softmax, early), None


_loss.defvjp(_loss_forward, _loss_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logps(engine: Engine, softmax: Softmax, inputs: Inputs, tokens: Any) -> tuple[Array, Array]:
    actions, mask = tokens
    return engine.stats(inputs, actions, mask, softmax)[:2]


def _logps_forward(engine: Engine, softmax: Softmax, inputs: Any, tokens: Any) -> Any:
    engine, inputs, tokens = _unwrapped(engine, inputs, tokens)
    stats = engine.stats(inputs, *tokens, softmax)
    return stats[:2], (engine, inputs, tokens, stats)


def _logps_backward(_: Engine, softmax: Softmax, saved: Any, cotangents: Any) -> Any:
    engine, inputs, (actions, mask), stats = saved
    active = True if mask is None else mask
    by_logp, by_entropy = (None if isinstance(x, SymbolicZero) else jnp.where(active, x, 0.0) for x in cotangents)
    by_logp = jnp.where(stats.logps == -jnp.inf, 0.0, jnp.zeros_like(stats.logps) if by_logp is None else by_logp)
    return engine.gradient(inputs, actions, stats, Slopes(by_logp, by_entropy), softmax, None), None


_logps.defvjp(_logps_forward, _logps_backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_loss(engine: Engine, plan: Plan, inputs: Inputs, constants: Any) -> tuple[Summary, Array, Array]:
    outputs = _loss(engine, plan, inputs, constants)
    summary, advantages, logps = lax.stop_gradient(outputs)
    return summary._replace(loss=outputs[0].loss), advantages, logps


_compiled_logps = jax.jit(_logps, static_argnums=(0, 1))


def differentiable_loss(
    engine: Engine, inputs: Inputs, request: Request, single_pass: bool, **provenance: Any
) -> GRPOLossResult[Array]:
    c = jax.tree.map(arrays.float32, request.coefficients)
    summary, advantages, logps = _compiled_loss(
        engine, request.plan._replace(single_pass=single_pass), inputs, (request.ref_logits, request.batch, c)
    )
    return make_result(
        request,
        summary,
        advantages,
        logps,
        {"backend": engine.kernels.name, "passes": 1 if single_pass else 2, **provenance},
    )


def differentiable_logps(engine: Engine, inputs: Inputs, scoring: Scoring) -> tuple[Array, Array]:
    """Log-probabilities and entropy in the caller's layout."""
    logps, entropy = _compiled_logps(engine, scoring.softmax, inputs, (scoring.actions, scoring.mask))
    return logps.reshape(scoring.token_shape), entropy.reshape(scoring.token_shape)


@jax.custom_vjp
def ratio_and_kl(logps: Array, batch: Batch) -> tuple[Array, Array]:
    return kernels.load("xla").ratio_kl(logps, batch)[:2]


def _ratio_and_kl_forward(logps: Array, batch: Batch) -> Any:
    ratio, kl, kl_slope = kernels.load("xla").ratio_kl(logps, batch)
    return (ratio, kl), (ratio, kl_slope)


def _ratio_and_kl_backward(slopes: Any, cotangents: Any) -> Any:
    return pipeline.chain(arrays, slopes, cotangents), None


ratio_and_kl.defvjp(_ratio_and_kl_forward, _ratio_and_kl_backward)
