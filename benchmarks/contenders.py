"""The contenders that read the same in both frameworks."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from benchmarks.cases import Call, Shape
from benchmarks.framework import Array, Arrays, Contender
from benchmarks.workload import BETA, CLIP_EPS, TILES


def ours(package: str, shape: Shape, call: Call, notes: dict[str, Any]) -> Contender:
    """The public function of `grpo_jax` or `grpo_torch`. Its provenance goes into `notes`."""
    twin = import_module(package)
    options: dict[str, Any] = {
        "samples_per_prompt": shape.samples,
        "beta": BETA,
        "clip_eps": CLIP_EPS,
        "temperature": call.temperature,
        "entropy_coef": call.entropy_coef,
    }
    if call.single_pass:
        options["single_pass"] = True
    if call.inplace:
        options["inplace_backward"] = True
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
            **{name: a[name] for name in ("ref_logits", "ref_logps", "cu_seqlens") if name in a},
            **options,
        )
        notes.update(result.provenance)
        return (result.loss,)

    return ratio_kl if call.ratio_kl else loss


def shard_step(package: str, shape: Shape, call: Call, notes: dict[str, Any]) -> Contender:
    """The kernels that one tensor-parallel rank runs in a step. Returns outputs and gradients."""
    from grpo_jax.semantics.advantages import DEFAULT_SCALING
    from grpo_jax.semantics.options import Objective
    from grpo_jax.semantics.records import Batch, Coefficients, Plan, RowStats, Softmax

    select = import_module(f"{package}.kernels").select
    objective = Objective(beta=BETA, clip_eps=CLIP_EPS)
    softmax = Softmax(1.0, None, shape.vocab * call.tp)
    plan = Plan(softmax, objective.variant(), shape.samples)

    def step(inputs: Arrays, a: dict[str, Array]) -> tuple[Arrays, Arrays]:
        logits, mask = inputs[0], a["mask"]
        kernels = select(None, logits)
        xp, notes["backend"] = kernels.xp, kernels.name
        ids = xp.index(a["ids"])
        c = Coefficients(*(xp.coefficient(value, logits) for value in objective.coefficients()))

        def row_stats(shard: Array) -> RowStats:
            tiles = kernels.tile_stats(shard, ids, mask, softmax, 0, TILES // call.tp)
            if call.tp > 1:  # in place of the all-gather
                tiles = xp.concatenate([tiles, a["other_tiles"]])
            return kernels.merge_tiles(tiles, ids, mask, softmax)

        ref_logps, stats = row_stats(a["ref_logits"]).logps, row_stats(logits)
        advantages = kernels.advantages(a["rewards"], shape.samples, None, DEFAULT_SCALING)
        batch = Batch(ids, mask, a["old_logps"], ref_logps, advantages)
        totals, slopes = kernels.sequence_terms(stats.logps, stats.entropy, batch, c, plan)
        summary = kernels.summarize(totals, c, plan)
        slopes = slopes._replace(upstream=a["upstream"], denominator=summary.denominator)
        return (summary.loss,), (kernels.row_gradient(logits, ids, stats, slopes, softmax, 0),)

    return step


def plain(xp: ModuleType, call: Call, logps_of: Callable[..., Array]) -> Contender:
    """The objective as trainers write it, on `logps_of(*inputs, ids)`. It is given its advantages."""

    def loss(inputs: Arrays, a: dict[str, Array]) -> Arrays:
        ref_logps = logps_of(a["ref_logits"], a["ids"]) if call.ref_logits else a["ref_logps"]
        logps = logps_of(*inputs, a["ids"])
        ratio, d = xp.exp(logps - a["old_logps"]), ref_logps - logps
        kl = xp.exp(d) - d - 1
        if call.ratio_kl:
            return xp.where(a["mask"], ratio, 1.0), xp.where(a["mask"], kl, 0.0)
        advantages = a["advantages"][:, None]
        policy = -xp.minimum(ratio * advantages, xp.clip(ratio, 1 - CLIP_EPS, 1 + CLIP_EPS) * advantages)
        return (((policy + BETA * kl) * a["mask"]).sum() / a["mask"].sum(),)

    return loss
