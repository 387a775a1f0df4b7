"""The loss over a device mesh, with the same bits at every degree."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, Unpack

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from grpo_jax import arrays, kernels
from grpo_jax.autodiff import Engine, differentiable_logps, differentiable_loss
from grpo_jax.semantics import parallel
from grpo_jax.semantics.arguments import (
    LossKeywords,
    Request,
    Scoring,
    ScoringKeywords,
    logits_source,
    parse_loss,
    parse_scoring,
)
from grpo_jax.semantics.contracts import GRPOLossContract, LossContractError, ShardingSpec, bounds_of, digest
from grpo_jax.semantics.options import flag
from grpo_jax.semantics.parallel import Report
from grpo_jax.semantics.result import GRPOLossResult
from grpo_jax.spmd import Layout, names_of

T = TypeVar("T")


def _from_all_processes(report: Report) -> list[Report]:
    message = np.frombuffer(json.dumps(report).encode(), np.uint8)
    # Now, even under jit, and outside the caller's mesh: a mismatch must be found before anything compiles.
    with jax.core.eval_context(), jax.set_mesh(None):
        sizes = multihost_utils.process_allgather(np.int32(len(message)))
        messages = multihost_utils.process_allgather(np.pad(message, (0, sizes.max() - len(message))))
    return [json.loads(padded[:size].tobytes()) for padded, size in zip(messages, sizes, strict=True)]


def _agreed(step: Callable[[], tuple[T, Report]], preflight: bool) -> T:
    """Runs `step`. If it raises in one process, or two give different reports, all of them raise."""
    if not flag("preflight", preflight) or jax.process_count() == 1:
        return step()[0]
    value: Any = None
    error = None
    try:
        value, report = step()
    except Exception as caught:
        error, report = caught, parallel.error_report(caught)
    reports = {f"process {index}": each for index, each in enumerate(_from_all_processes(report))}
    parallel.raise_reported(reports, error)
    parallel.require_agreement(reports)
    return value


def _layout(mesh: Any, logits_spec: Any, letters: str) -> Layout:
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
    return Layout.of(mesh, letters, logits_spec)


class _Placed(NamedTuple):
    """The keywords that the distributed functions add."""

    mesh: Any
    logits_spec: Any
    num_vocab_tiles: int

    def engine(self, logits: Array, scores: Array, vocab_size: int, backend: str | None) -> tuple[Engine, Report]:
        layout = _layout(self.mesh, self.logits_spec, "btv"[-logits.ndim :])
        for letter, size, what in zip("btv", scores.shape, ("sequences", "rows", "columns"), strict=True):
            if size % layout.degree(letter):
                multiple = np.lcm(layout.degree(letter), self.num_vocab_tiles if letter == "v" else 1)
                raise LossContractError(
                    f"logits_spec {self.logits_spec} splits the logits' {size} {what} {layout.degree(letter)} ways, "
                    f"which is uneven. Pad them to {-(-size // multiple) * multiple}."
                )
        shards = bounds_of([scores.shape[2] // layout.degree("v")] * layout.degree("v"))
        sharding = ShardingSpec(vocab_size, shards, 0, self.num_vocab_tiles)
        engine = Engine(kernels.select(backend, logits, self.mesh), "logits", layout, sharding.num_vocab_tiles)
        return engine, {
            **sharding.identity(),
            "backend": engine.kernels.name,
            "the logits' type": f"{logits.dtype}{list(logits.shape)}",
            "mesh": str(dict(self.mesh.shape)),
            "logits_spec": str(self.logits_spec),
        }


_Parsed = tuple[Engine, Request, Report]


def _parse_loss(
    placed: _Placed, logits: Array, ref_logits: Array | None, given: Mapping[str, Any]
) -> tuple[_Parsed, Report]:
    request = parse_loss(arrays, logits_source(arrays, "policy_logits", logits), given, ref_logits)
    engine, identity = placed.engine(logits, request.scores, request.plan.softmax.vocab_size, given.get("backend"))
    identity.update(parallel.loss_identity(request), logits_offset=request.plan.softmax.offset)
    shapes = {f"the shape of {name}": np.shape(x) for name, x in request.batch._asdict().items() if x is not None}
    return (engine, request, identity), {**identity, **shapes}


def _loss(engine: Engine, request: Request, identity: Report) -> GRPOLossResult[Array]:
    layout: Any = engine.layout
    degrees = {"tp_world_size": layout.degree("v"), "dp_world_size": layout.degree("b")}
    return differentiable_loss(
        engine,
        (request.scores,),
        request,
        False,
        fingerprint=digest(identity),
        num_vocab_tiles=engine.tiles,
        **degrees,
    )


def distributed_grpo_loss(
    policy_logits: Array,
    ref_logits: Array | None = None,
    action_ids: Array | None = None,
    old_logps: Array | None = None,
    rewards: Array | None = None,
    completion_mask: Array | None = None,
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
        preflight: Compare settings across processes first (under jit, while tracing), so that all of them
            raise if one would.
    """
    placed = _Placed(mesh, logits_spec, num_vocab_tiles)
    given = {
        "action_ids": action_ids,
        "old_logps": old_logps,
        "rewards": rewards,
        "completion_mask": completion_mask,
    }
    return _loss(*_agreed(lambda: _parse_loss(placed, policy_logits, ref_logits, {**given, **keywords}), preflight))


def distributed_token_logps(
    logits: Array,
    action_ids: Array,
    mask: Array | None = None,
    *,
    mesh: Mesh | AbstractMesh,
    logits_spec: PartitionSpec,
    num_vocab_tiles: int = 16,
    preflight: bool = True,
    **keywords: Unpack[ScoringKeywords],
) -> Array:
    """`token_logps` of global arrays, with the bits of `distributed_grpo_loss` on any mesh."""

    def parse() -> tuple[tuple[Engine, Scoring], Report]:
        scoring = parse_scoring(arrays, logits_source(arrays, "logits", logits), action_ids, mask, keywords)
        placed = _Placed(mesh, logits_spec, num_vocab_tiles)
        engine, identity = placed.engine(logits, scoring.scores, scoring.softmax.vocab_size, keywords.get("backend"))
        return (engine, scoring), {**identity, **scoring.softmax._asdict(), "mask": mask is not None}

    engine, scoring = _agreed(parse, preflight)
    return differentiable_logps(engine, (scoring.scores,), scoring)[0]


class ContractOp:
    """What `kernel_registry.get_loss_op` gives for a built-in backend."""

    def __init__(self, backend: str | None) -> None:
        self.backend = backend

    def apply(
        self,
        policy_local_logits: Array,
        action_ids: Array,
        old_logps: Array | None,
        rewards: Array,
        *,
        contract: GRPOLossContract,
        ref_local_logits: Array | None = None,
        completion_mask: Array | None = None,
        mesh: Mesh | AbstractMesh | None = None,
        logits_spec: PartitionSpec | None = None,
        preflight: bool = True,
    ) -> GRPOLossResult[Array]:
        """`distributed_grpo_loss` with the layout declared: global `[n, V]` logits and `[n]` per-token values.

        Without a mesh the degree is 1.
        """
        named = {
            "policy_local_logits": policy_local_logits,
            "ref_local_logits": ref_local_logits,
            "action_ids": action_ids,
            "old_logps": old_logps,
            "rewards": rewards,
            "completion_mask": completion_mask,
        }

        def parse() -> tuple[_Parsed, Report]:
            sharding = parallel.require_contract(contract).logprob.sharding
            sizes = contract.num_sequences, sharding.padded_vocab_size
            logits, ref_logits, given = parallel.contract_call(arrays, contract, *sizes, named)
            alone = mesh is None and logits_spec is None
            on = Mesh(np.array(jax.local_devices()[:1]), ("device",)) if alone else mesh
            layout = _layout(
                on,
                PartitionSpec() if alone else logits_spec,
                "btv" if policy_local_logits.ndim == 3 else "bv",
            )
            for name, bounds, letter, size in (
                ("sequence_shard_bounds", contract.sequence_shard_bounds, "b", sizes[0]),
                ("vocab_shard_bounds", sharding.vocab_shard_bounds, "v", sizes[1]),
            ):
                if bounds != bounds_of([size // layout.degree(letter)] * layout.degree(letter)):
                    raise LossContractError(
                        f"The contract's {name} are {bounds}, but mesh and logits_spec make "
                        f"{layout.degree(letter)} equal shards. Make them agree."
                    )
            placed = _Placed(on, layout.spec("btv"), sharding.num_vocab_tiles)
            parsed, report = _parse_loss(placed, logits, ref_logits, {**given, "backend": self.backend})
            return parsed, {**contract.identity(), **report}

        return parallel.contract_result(_loss(*_agreed(parse, preflight)), contract, action_ids)
