"""One tensor-parallel rank's share of a `linear_grpo_loss` step, without its communication."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from grpo_jax.semantics.arguments.operands import from_head
from grpo_jax.semantics.arguments.requests import parse_loss
from grpo_jax.semantics.axes import Axes, Axis
from grpo_jax.semantics.namespace import Framework
from grpo_jax.semantics.pipeline import Pipeline
from grpo_jax.semantics.plan import Conditions, plan_loss
from grpo_jax.semantics.records import Backward, Inputs
from grpo_jax.semantics.sources.head.plan import plan_head
from grpo_jax.semantics.sources.head.source import Head
from harness.framework import Array, Arrays, Contender
from workloads.cases import Call, Shape
from workloads.problems import BETA, CLIP_EPS


class FirstRank(Axes[Array]):
    """The other ranks hold no action and no probability, so the answer is that of this shard alone."""

    def __init__(self, xp: Framework[Array], call: Call, empty_tile: Array) -> None:
        self.xp, self.call, self.empty_tile = xp, call, empty_tile

    @property
    def tiles(self) -> int:
        return (self.call.num_vocab_tiles or self.call.tp) // self.call.tp

    @property
    def fixed_tiles(self) -> bool:
        return self.call.num_vocab_tiles is not None

    @property
    def sums_hidden(self) -> bool:
        """The sum is left out, but not the float32 gradient that it needs, nor the cast after it."""
        return True

    def degree(self, axis: Axis) -> int:
        return self.call.tp if axis == "vocabulary" else 1

    def gather(self, arrays: Sequence[Array], axis: Axis, dim: int) -> Sequence[Array]:
        if axis != "vocabulary":
            return arrays
        xp, (own,) = self.xp, arrays
        other = xp.scalar(float("-inf"), own) if own.ndim == 2 else self.empty_tile  # guesses, or statistics
        return [xp.concatenate([own, xp.broadcast_to(other, (self.tiles * (self.call.tp - 1), *own.shape[1:]))])]


def step_of(package: str, shape: Shape, call: Call, notes: dict[str, Any]) -> Contender:
    """Parsed and planned as the public function does it. Returns outputs and gradients."""
    backends, xp = import_module(f"{package}.kernels").BACKENDS, import_module(f"{package}.arrays").xp
    loops, wanted = import_module(f"{package}.sources.head"), Inputs(True, True, False, False)

    def step(inputs: Arrays, a: dict[str, Array]) -> tuple[Arrays, Arrays]:
        given = {
            "action_ids": a["ids"],
            "completion_mask": a["mask"],
            **{name: a[name] for name in ("old_logps", "ref_logps", "rewards")},
            "samples_per_prompt": shape.samples,
            "beta": a.get("beta", BETA),
            "clip_eps": CLIP_EPS,
            "num_vocab_tiles": call.num_vocab_tiles,
            "single_pass": True,
        }
        operands = from_head(xp, inputs[0], inputs[1], None)._replace(columns=shape.vocab * call.tp)
        request, axes = parse_loss(xp, operands, given), FirstRank(xp, call, a["empty_tile"])
        scoring, backend = request.scoring, backends.choose(None, backends.default_device())
        kernels = backends.load(backend, backends.default_device())
        tokens = a["ids"].shape[0] * a["ids"].shape[1]
        head = plan_head(xp, scoring, axes, tokens, loops.LEAST_CHUNK_TOKENS, kernels.fused_matmul is not None)
        c = request.coefficients
        if package == "grpo_torch":
            head = head._replace(prefers_hold=head.fused)
        else:
            c = import_module("jax").tree.map(xp.float32, c)
        plan, provenance = plan_loss(
            xp, request, Conditions("head", backend, wanted, head=head), axes, kernels.fits_on_chip
        )
        notes.update(provenance)

        pipeline = Pipeline(Head(kernels, loops, head, wanted), axes, kernels)
        done = pipeline.evaluate(scoring.inputs, None, scoring.batch, c, plan)
        batch, slopes = scoring.batch.for_scoring(), done.slopes._replace(upstream=xp.scalar(1.0, done.summary.loss))
        gradients = pipeline.gradient(scoring.inputs, Backward(batch, done.stats, slopes), plan.softmax, done.carried)
        return (done.summary.loss,), (gradients.scores, gradients.weight)

    return step
