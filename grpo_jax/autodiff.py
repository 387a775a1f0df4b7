"""The analytic backward pass. `custom_vjp` stays outside the sharding, with one SPMD call in each direction."""

import dataclasses
import functools
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from grpo_jax import arrays, kernels, surrogate
from grpo_jax.arrays import xp
from grpo_jax.distributed.axes import MeshAxes
from grpo_jax.semantics.arguments.requests import Request, Scoring
from grpo_jax.semantics.carried import Carried
from grpo_jax.semantics.formulas.terms import chained
from grpo_jax.semantics.kernels.objective import ObjectiveKernels
from grpo_jax.semantics.objective import Plan, Summary
from grpo_jax.semantics.pipeline import logps_of, slopes_from
from grpo_jax.semantics.plan import Conditions, plan_loss
from grpo_jax.semantics.records import Backward, Batch, Gradients, Inputs, RowStats, Slopes, Softmax
from grpo_jax.semantics.result import Context, GRPOLossResult, flatten, make_result, unflatten
from grpo_jax.semantics.sources.interface import map_gradients
from grpo_jax.sources import Constants, ShardedPipeline, visible_axes
from grpo_jax.sources.head import plan_for

Tree = TypeVar("Tree")
EVERY_INPUT, NO_INPUT = Inputs(True, True, True, True), Inputs(False, False, False, False)
Outputs: TypeAlias = tuple[Summary[Array], Array, Array]
"""The summary, the advantages and the log-probabilities."""


def _flatten_with_keys(result: GRPOLossResult[Array]) -> tuple[list[tuple[object, Array]], Context]:
    values, context = flatten(result)
    return list(zip(map(jax.tree_util.GetAttrKey, context[0]), values, strict=True)), context


jax.tree_util.register_pytree_with_keys(GRPOLossResult, _flatten_with_keys, unflatten)


def _typed_like(gradient: Array, x: Array) -> Array:
    """A gradient with its input's sharding and, inside a caller's shard_map, its input's varying axes."""
    if (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
        gradient = jax.sharding.reshard(gradient, sharding)
    shared = arrays.varying_axes(gradient) - arrays.varying_axes(x)
    return arrays.varying_like(lax.psum(gradient, tuple(shared)) if shared else gradient, x)


@jax.custom_jvp
def _first_order(inputs: Tree) -> Tree:
    return inputs


@_first_order.defjvp
def _(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError("The GRPO loss has an analytic first derivative and no second one.")


def _unwrapped(
    pipeline: ShardedPipeline, inputs: Inputs[Array], constants: Tree
) -> tuple[ShardedPipeline, Inputs[Array], Tree]:
    """A forward rule's arguments as arrays, and a pipeline that knows which inputs are differentiated."""
    wanted = Inputs(*[getattr(x, "perturbed", False) for x in inputs])
    inputs, constants = custom_vjp_primal_tree_values((inputs, constants))
    conditions = pipeline.conditions._replace(wanted=wanted)
    return dataclasses.replace(pipeline, conditions=conditions), _first_order(inputs), constants


class _Saved(NamedTuple):
    """What both backward rules need."""

    pipeline: ShardedPipeline
    inputs: Inputs[Array]
    batch: Batch[Array]
    stats: RowStats[Array]
    carried: Carried[Array]
    reference: Inputs[Array] | None = None  # for an exact KL

    def gradients(self, slopes: Slopes[Array], softmax: Softmax) -> Gradients[Array]:
        done = Backward(self.batch, self.stats, slopes)
        found = self.pipeline.gradient(self.inputs, done, softmax, self.carried, self.reference)
        found = Inputs(*[g if keep else None for g, keep in zip(found, self.pipeline.conditions.wanted, strict=True)])
        return map_gradients(_typed_like, found, self.inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(pipeline: ShardedPipeline, plan: Plan, inputs: Inputs[Array], constants: Constants) -> Outputs:
    done = pipeline.evaluate(inputs, constants, plan._replace(single_pass=False))  # nothing is differentiated
    return done.summary, done.advantages, done.stats.logps


def _loss_forward(
    pipeline: ShardedPipeline, plan: Plan, inputs: Inputs[Array], constants: Constants
) -> tuple[Outputs, tuple[_Saved, Slopes[Array]]]:
    pipeline, inputs, constants = _unwrapped(pipeline, inputs, constants)
    done = pipeline.evaluate(inputs, constants, plan)
    reference = None if plan.softmax.reference is None else constants[0]
    saved = _Saved(pipeline, inputs, constants[1].for_scoring(), done.stats, done.carried, reference)
    return (done.summary, done.advantages, done.stats.logps), (saved, done.slopes)


def _loss_backward(
    _: ShardedPipeline, plan: Plan, residuals: tuple[_Saved, Slopes[Array]], cotangents: Outputs
) -> tuple[Gradients[Array] | None, None]:
    (saved, slopes), upstream = residuals, cotangents[0].loss
    if isinstance(upstream, SymbolicZero):
        return None, None
    return saved.gradients(slopes._replace(upstream=upstream), plan.softmax), None


_loss.defvjp(_loss_forward, _loss_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logps(
    pipeline: ShardedPipeline, softmax: Softmax, inputs: Inputs[Array], batch: Batch[Array]
) -> tuple[Array, Array]:
    stats, _ = pipeline.stats(inputs, batch, softmax)
    return logps_of(stats), stats.entropy


def _logps_forward(
    pipeline: ShardedPipeline, softmax: Softmax, inputs: Inputs[Array], batch: Batch[Array]
) -> tuple[tuple[Array, Array], _Saved]:
    pipeline, inputs, batch = _unwrapped(pipeline, inputs, batch)
    stats, carried = pipeline.stats(inputs, batch, softmax)
    return (logps_of(stats), stats.entropy), _Saved(pipeline, inputs, batch.for_scoring(), stats, carried)


def _logps_backward(
    _: ShardedPipeline, softmax: Softmax, saved: _Saved, cotangents: tuple[Array, Array]
) -> tuple[Gradients[Array], None]:
    upstream = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    return saved.gradients(slopes_from(xp, saved.stats, saved.batch, *upstream), softmax), None


_logps.defvjp(_logps_forward, _logps_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ratio_kl(objective: ObjectiveKernels[Array], logps: Array, batch: Batch[Array]) -> tuple[Array, Array]:
    return objective.ratio_kl(logps, batch)[:2]


def _ratio_kl_forward(
    objective: ObjectiveKernels[Array], logps: Array, batch: Batch[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
    ratio, kl, kl_slope = objective.ratio_kl(logps, batch)
    return (ratio, kl), (logps, ratio, kl_slope)


def _ratio_kl_backward(
    _: ObjectiveKernels[Array], residuals: tuple[Array, Array, Array], cotangents: tuple[Array, Array]
) -> tuple[Array, None]:
    logps, *slopes = residuals
    # Each output varies along its own axes in a caller's shard_map, so each is summed over its own.
    parts = [_typed_like(chained(xp, seed, slope), logps) for slope, seed in zip(slopes, cotangents, strict=True)]
    return parts[0] + parts[1], None


_ratio_kl.defvjp(_ratio_kl_forward, _ratio_kl_backward)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_loss(pipeline: ShardedPipeline, plan: Plan, inputs: Inputs[Array], constants: Constants) -> Outputs:
    outputs = _loss(pipeline, plan, inputs, constants)
    summary, advantages, logps = lax.stop_gradient(outputs)
    return summary._replace(loss=outputs[0].loss), advantages, logps


_compiled_logps = jax.jit(_logps, static_argnums=(0, 1))


def _prepare(scoring: Scoring[Array], axes: MeshAxes | None) -> ShardedPipeline:
    """Without `axes`, it follows the inputs."""
    platform = arrays.platform(scoring.inputs.scores, None if axes is None else axes.mesh)
    backend = kernels.BACKENDS.choose(scoring.backend, platform)
    loaded, axes = kernels.BACKENDS.load(backend, platform), axes or visible_axes(scoring.source, scoring.inputs)
    head = None if scoring.head is None else plan_for(scoring, axes or MeshAxes(), loaded.fused_matmul is not None)
    tiles = None if scoring.head is None else scoring.head.num_vocab_tiles
    conditions = Conditions(
        scoring.source, backend, NO_INPUT, head=head, has_supports=scoring.batch.support is not None
    )
    return ShardedPipeline(conditions, loaded, axes, tiles)


def differentiable_loss(
    request: Request[Array], axes: MeshAxes | None = None, **notes: object
) -> GRPOLossResult[Array]:
    """`notes` are added to the provenance, which is made before anyone knows what will be differentiated."""
    scoring = request.scoring
    pipeline = _prepare(scoring, axes)
    if request.ref_scoring is not None:
        ref_logps, _ = differentiable_logps(request.ref_scoring, axes)
        scoring = scoring._replace(batch=scoring.batch._replace(ref_logps=ref_logps))
    if request.custom is not None:
        function, extras = surrogate.trace(request.custom, scoring.batch)
        pipeline = dataclasses.replace(pipeline, surrogate=function)
        scoring = scoring._replace(batch=scoring.batch._replace(extras=extras or None))
    conditions, known_axes = pipeline.conditions._replace(wanted=EVERY_INPUT), pipeline.axes or MeshAxes()
    plan, provenance = plan_loss(xp, request, conditions, known_axes, pipeline.kernels.fits_on_chip)
    constants = scoring.reference, scoring.batch, jax.tree.map(arrays.float32, request.coefficients)
    summary, advantages, logps = _compiled_loss(pipeline, plan, scoring.inputs, constants)
    return make_result(request, summary, advantages, logps, {**provenance, **notes})


def differentiable_logps(scoring: Scoring[Array], axes: MeshAxes | None = None) -> tuple[Array, Array]:
    """Log-probabilities and entropy in the caller's layout."""
    logps, entropy = _compiled_logps(_prepare(scoring, axes), scoring.softmax, scoring.inputs, scoring.batch)
    return logps.reshape(scoring.logps_shape), entropy.reshape(scoring.token_shape)


def differentiable_ratio_kl(scoring: Scoring[Array]) -> tuple[Array, Array]:
    pipeline, tokens = _prepare(scoring, None), scoring.batch.for_scoring()
    ref_logps = logps = _compiled_logps(pipeline, scoring.softmax, scoring.inputs, tokens)[0]
    if scoring.reference is not None:
        ref_logps = _compiled_logps(pipeline, scoring.softmax, scoring.reference, tokens)[0]
    ratio, kl = _ratio_kl(pipeline.kernels, logps, scoring.batch._replace(ref_logps=lax.stop_gradient(ref_logps)))
    return ratio.reshape(scoring.token_shape), kl.reshape(scoring.token_shape)
