"""The loss over a device mesh, with the same bits at every degree."""

import dataclasses
from collections.abc import Callable, Mapping
from math import lcm
from typing import NamedTuple, Unpack

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from grpo_jax import arrays
from grpo_jax.arrays import xp
from grpo_jax.autodiff import differentiable_logps, differentiable_loss
from grpo_jax.distributed.axes import LETTERS, MeshAxes, names_of
from grpo_jax.distributed.preflight import agreed, own_values
from grpo_jax.kernels import BACKENDS
from grpo_jax.keywords import ArrayLike, LossKeywords, ScoringKeywords
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.requests import Request, Scoring, parse_loss, parse_scoring
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.distributed.contracts import ShardingSpec, bounds_of, digest
from grpo_jax.semantics.distributed.preflight import Report, loss_identity, scoring_identity
from grpo_jax.semantics.records import present
from grpo_jax.semantics.result import GRPOLossResult


def declared_axes(mesh: object, logits_spec: object, letters: str) -> MeshAxes:
    if not isinstance(mesh, (Mesh, AbstractMesh)):
        raise LossContractError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
    if not isinstance(logits_spec, PartitionSpec) or len(logits_spec) > len(letters):
        raise LossContractError(
            f"logits_spec must be a PartitionSpec of the logits' {len(letters)} axes, such as "
            f"P('dp', {'None, ' * (len(letters) - 2)}'tp'); got {logits_spec!r}."
        )
    used = [name for entry in logits_spec for name in names_of(entry)]
    if len(set(used)) < len(used) or not set(used) <= set(mesh.axis_names):
        raise LossContractError(
            f"logits_spec must use each of the mesh's axes {mesh.axis_names} at most once, got {logits_spec}."
        )
    context = jax.sharding.get_abstract_mesh()
    if not context.manual_axes:
        return MeshAxes.of(mesh, letters, logits_spec)
    if taken := [name for name in used if name in context.manual_axes]:
        raise LossContractError(
            f"logits_spec splits the logits over {taken}, which your shard_map has already made manual, so these "
            "logits are not global there. Leave those axes out of its axis_names, or out of logits_spec."
        )
    if any(context.shape.get(name) != mesh.shape[name] for name in used):
        raise LossContractError(f"mesh must be that of your shard_map, {dict(context.shape)}; got {dict(mesh.shape)}.")
    return MeshAxes.of(context, letters, logits_spec)


class ParsedLoss(NamedTuple):
    request: Request[Array]
    axes: MeshAxes
    identity: Report

    def loss(self) -> GRPOLossResult[Array]:
        return differentiable_loss(
            self.request,
            self.axes,
            fingerprint=digest(self.identity),
            num_vocab_tiles=self.axes.num_vocab_tiles,
            tp_world_size=self.axes.degree("vocabulary"),
            dp_world_size=self.axes.degree("batch"),
        )


class Placement(NamedTuple):
    """The keywords that the distributed functions add, as they were given."""

    mesh: object
    logits_spec: object
    num_vocab_tiles: int

    def axes(self, logits: ArrayLike, scoring: Scoring[Array]) -> tuple[MeshAxes, Report]:
        """The axes, and what all processes must agree on."""
        axes, scores = declared_axes(self.mesh, self.logits_spec, "btv"[-logits.ndim :]), scoring.inputs.scores
        for axis, size, what in zip(LETTERS, scores.shape, ("sequences", "rows", "columns"), strict=True):
            if size % axes.degree(axis):
                multiple = lcm(axes.degree(axis), self.num_vocab_tiles if axis == "vocabulary" else 1)
                raise LossContractError(
                    f"logits_spec {self.logits_spec} splits the logits' {size} {what} {axes.degree(axis)} ways, "
                    f"which is uneven. Pad them to {-(-size // multiple) * multiple}."
                )
        shards = bounds_of([scores.shape[2] // axes.degree("vocabulary")] * axes.degree("vocabulary"))
        sharding = ShardingSpec(scoring.softmax.vocab_size, shards, 0, self.num_vocab_tiles)
        return dataclasses.replace(axes, num_vocab_tiles=sharding.num_vocab_tiles), {
            **sharding.identity(),
            "backend": BACKENDS.choose(scoring.backend, arrays.platform(scores, axes.mesh)),
            "the logits' type": f"{logits.dtype}{list(logits.shape)}",
            "mesh": str(dict(present(axes.mesh).shape)),
            "logits_spec": str(self.logits_spec),
        }

    def parse_loss(
        self, logits: ArrayLike, ref_logits: ArrayLike | None, given: Mapping[str, object]
    ) -> tuple[ParsedLoss, Callable[[], Report]]:
        request = parse_loss(xp, operands.from_logits(xp, "policy_logits", logits), given, ref_logits)
        axes, identity = self.axes(logits, request.scoring)
        identity.update(loss_identity(request), logits_offset=request.scoring.softmax.offset)

        def report() -> Report:
            leaves = jax.tree.leaves_with_path(request.scoring.batch)
            shapes = {f"the shape of {jax.tree_util.keystr(path)[1:]}": x.shape for path, x in leaves}
            return {**identity, **shapes, **own_values(present(axes.mesh), given, "completion_mask")}

        return ParsedLoss(request, axes, identity), report

    def scores(
        self,
        logits: ArrayLike,
        action_ids: ArrayLike,
        mask: ArrayLike | None,
        keywords: Mapping[str, object],
        entropy: bool,
        preflight: bool,
    ) -> tuple[Array, Array]:
        def parse() -> tuple[tuple[Scoring[Array], MeshAxes], Callable[[], Report]]:
            given = operands.from_logits(xp, "logits", logits)
            scoring = parse_scoring(xp, given, action_ids, mask, keywords, entropy=entropy)
            axes, identity = self.axes(logits, scoring)
            identity.update(scoring_identity(scoring), logits_offset=scoring.softmax.offset, mask=mask is not None)
            tokens = {"mask": mask, "action_ids": action_ids, **keywords}
            return (scoring, axes), lambda: {**identity, **own_values(present(axes.mesh), tokens, "mask")}

        return differentiable_logps(*agreed(parse, preflight))


def distributed_grpo_loss(
    policy_logits: ArrayLike,
    ref_logits: ArrayLike | None = None,
    action_ids: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    completion_mask: ArrayLike | None = None,
    *,
    mesh: Mesh | AbstractMesh,
    logits_spec: PartitionSpec,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    **keywords: Unpack[LossKeywords],
) -> GRPOLossResult[Array]:
    """`grpo_loss` of global arrays, with the same bits on every mesh.

    Args:
        mesh: Its axes may be Auto or Explicit.
        logits_spec: How the logits are split, such as `P("dp", None, "tp")`. Any axis may be.
        num_vocab_tiles: Equal tiles that the padded vocabulary is cut into; a shard holds whole tiles.
        preflight: Compare settings and checksums across processes first (under jit, while tracing), so that all of them
            raise if one would.
    """
    placement = Placement(mesh, logits_spec, num_vocab_tiles)
    given = dict(keywords, action_ids=action_ids, old_logps=old_logps, rewards=rewards, completion_mask=completion_mask)
    return agreed(lambda: placement.parse_loss(policy_logits, ref_logits, given), preflight).loss()


def distributed_token_logps(
    logits: ArrayLike,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    mesh: Mesh | AbstractMesh,
    logits_spec: PartitionSpec,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    **keywords: Unpack[ScoringKeywords],
) -> Array:
    """`token_logps` of global arrays, with the bits of `distributed_grpo_loss` on any mesh."""
    return Placement(mesh, logits_spec, num_vocab_tiles).scores(logits, action_ids, mask, keywords, False, preflight)[0]


def distributed_token_logps_and_entropy(
    logits: ArrayLike,
    action_ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    mesh: Mesh | AbstractMesh,
    logits_spec: PartitionSpec,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Array, Array]:
    """`distributed_token_logps` and each row's entropy, both differentiable, from one read and one all-gather."""
    return Placement(mesh, logits_spec, num_vocab_tiles).scores(logits, action_ids, mask, keywords, True, preflight)
