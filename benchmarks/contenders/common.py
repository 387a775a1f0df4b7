"""The contenders that read the same in both frameworks."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from harness.framework import Array, Arrays, Contender
from workloads.cases import Call, Shape
from workloads.problems import BETA, CLIP_EPS, TILES, beta_of

_SUPPORT = ("support_ids", "support_offsets")


def _clipped(xp: ModuleType, logp: Array, old_logp: Array, advantage: Array) -> Array:
    ratio = xp.exp(logp - old_logp)
    return -xp.minimum(ratio * advantage, xp.clip(ratio, 1 - CLIP_EPS, 1 + CLIP_EPS) * advantage)


def _given(a: dict[str, Array], *names: str) -> dict[str, Array]:
    return {name: a[name] for name in names if name in a}


def ours(package: str, shape: Shape, call: Call, notes: dict[str, Any]) -> Contender:
    """The public function of `grpo_jax` or `grpo_torch`. Its provenance goes into `notes`."""
    twin, xp = import_module(package), import_module("torch" if package == "grpo_torch" else "jax.numpy")
    options: dict[str, Any] = {
        "samples_per_prompt": shape.samples,
        "clip_eps": CLIP_EPS,
        "entropy_coef": call.entropy_coef,
    }
    if not call.token_temperatures:
        options["temperature"] = call.temperature
    if call.logit_scale != 1:
        options["logit_scale"] = call.logit_scale
    if call.function_surrogate:
        options["surrogate"] = lambda logp, old_logp, advantage: _clipped(xp, logp, old_logp, advantage)
    if call.single_pass:
        options["single_pass"] = True
    if call.inplace:
        options["inplace_backward"] = True
    if call.float32_logits:
        options["logits_dtype"] = xp.float32
    if call.chunk_tokens:
        options["chunk_tokens"] = call.chunk_tokens
    if call.spare_row and call.method != "sliced":
        options["logits_offset"] = 0

    def ratio_kl(inputs: Arrays, a: dict[str, Array]) -> Arrays:
        return tuple(twin.ratio_kl(inputs[0], a["ref_logits"], a["ids"], a["mask"], a["old_logps"]))

    def loss(inputs: Arrays, a: dict[str, Array]) -> Arrays:
        function = twin.grpo_loss
        if call.method == "full_logits":
            inputs = (inputs[0] @ inputs[1].T,)
        elif call.method == "sliced":
            inputs = (inputs[0][:, :-1],)
        elif call.packed:
            inputs = (inputs[0].reshape(-1, shape.vocab),)
        elif shape.hidden:
            function = twin.linear_grpo_loss
        result = function(
            *inputs,
            action_ids=a["ids"],
            old_logps=a["old_logps"],
            rewards=a["rewards"],
            completion_mask=a["mask"],
            beta=a.get("beta", beta_of(call)),
            **_given(a, "ref_logits", "ref_logps", "cu_seqlens", "temperature", *_SUPPORT),
            **options,
        )
        notes.update(result.provenance)
        return (result.loss,)

    return ratio_kl if call.ratio_kl else loss


def through_logps(package: str, xp: ModuleType, shape: Shape, call: Call) -> Contender:
    """Our log-probabilities, as a trainer that keeps its own objective would call them."""
    twin = import_module(package)

    def loss(inputs: Arrays, a: dict[str, Array]) -> Arrays:
        logps_of = partial(twin.linear_token_logps, mask=a["mask"]) if shape.hidden else twin.token_logps
        return plain(xp, call, logps_of)(inputs, a)

    return loss


def shard_step(package: str, shape: Shape, call: Call, notes: dict[str, Any]) -> Contender:
    """The kernels that one tensor-parallel rank runs in a step. Returns outputs and gradients."""
    from grpo_jax.semantics.arguments.options import Objective
    from grpo_jax.semantics.axes import Axes, Axis
    from grpo_jax.semantics.objective import Plan
    from grpo_jax.semantics.pipeline import Pipeline
    from grpo_jax.semantics.records import Backward, Batch, Inputs, Softmax
    from grpo_jax.semantics.sources.logits import Logits

    backends, xp = import_module(f"{package}.kernels").BACKENDS, import_module(f"{package}.arrays")
    objective = Objective(beta=BETA, clip_eps=CLIP_EPS)
    plan = Plan(Softmax(None, shape.vocab * call.tp), objective.variant(), shape.samples)

    class FirstRank(Axes[Array]):
        """Has the other ranks' tiles at hand, in place of the all-gather."""

        tiles = TILES // call.tp

        def __init__(self, other_tiles: Array) -> None:
            self.other_tiles = other_tiles

        def gather(self, arrays: Sequence[Array], axis: Axis, dim: int) -> Sequence[Array]:
            return [xp.concatenate([arrays[0], self.other_tiles])] if axis == "vocabulary" and call.tp > 1 else arrays

    def step(inputs: Arrays, a: dict[str, Array]) -> tuple[Arrays, Arrays]:
        notes["backend"] = backends.choose(None, backends.default_device())
        kernels, logits = backends.load(notes["backend"], backends.default_device()), Inputs(inputs[0])
        pipeline = Pipeline(Logits(kernels), FirstRank(a["other_tiles"]), kernels)
        # As the public functions pass it on: JAX traces a number, and PyTorch gives it to the kernels.
        temperature = import_module("jax.numpy").ones(()) if package == "grpo_jax" else 1.0
        batch = Batch(xp.index(a["ids"]), a["mask"], a["old_logps"], rewards=a["rewards"], temperature=temperature)
        done = pipeline.evaluate(logits, Inputs(a["ref_logits"]), batch, objective.coefficients(), plan)
        slopes = done.slopes._replace(upstream=a["upstream"])
        gradients = pipeline.gradient(logits, Backward(batch, done.stats, slopes), plan.softmax, None)
        return (done.summary.loss,), (gradients.scores,)

    return step


def plain(xp: ModuleType, call: Call, logps_of: Callable[..., Array]) -> Contender:
    """The objective as trainers write it, on `logps_of(*inputs, ids, **support)`. It is given its advantages."""

    def loss(inputs: Arrays, a: dict[str, Array]) -> Arrays:
        ref_logps = logps_of(a["ref_logits"], a["ids"]) if call.ref_logits else a["ref_logps"]
        logps = logps_of(*inputs, a["ids"], **_given(a, *_SUPPORT))
        d = ref_logps - logps
        kl = xp.exp(d) - d - 1
        if call.ratio_kl:
            return xp.where(a["mask"], xp.exp(logps - a["old_logps"]), 1.0), xp.where(a["mask"], kl, 0.0)
        policy = _clipped(xp, logps, a["old_logps"], a["advantages"][:, None])
        return (((policy + a.get("beta", BETA) * kl) * a["mask"]).sum() / a["mask"].sum(),)

    return loss
