"""JAX's `kernel_registry`, and the op that it gives for a contract."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from grpo_jax.arrays import xp
from grpo_jax.distributed.functions import ParsedLoss, Placement, declared_axes
from grpo_jax.distributed.preflight import agreed
from grpo_jax.kernels import BACKENDS
from grpo_jax.keywords import ArrayLike
from grpo_jax.logps import ratio_kl
from grpo_jax.loss import grpo_loss
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.axes import Axis
from grpo_jax.semantics.distributed.contract_calls import contract_call, contract_result, require_contract
from grpo_jax.semantics.distributed.contracts import Bounds, GRPOLossContract, bounds_of
from grpo_jax.semantics.distributed.preflight import Report
from grpo_jax.semantics.distributed.registry import KernelRegistry
from grpo_jax.semantics.result import GRPOLossResult


class ContractOp:
    """What `kernel_registry.get_loss_op` gives for a built-in backend."""

    def __init__(self, backend: str | None) -> None:
        self.backend = backend

    def apply(
        self,
        policy_local_logits: ArrayLike,
        action_ids: ArrayLike,
        old_logps: ArrayLike | None,
        rewards: ArrayLike,
        *,
        contract: GRPOLossContract,
        ref_local_logits: ArrayLike | None = None,
        completion_mask: ArrayLike | None = None,
        mesh: Mesh | AbstractMesh | None = None,
        logits_spec: PartitionSpec | None = None,
        preflight: bool = True,
    ) -> GRPOLossResult[Array]:
        """`distributed_grpo_loss` with the layout declared: global `[n, V]` logits and `[n]` per-token values.

        Without a mesh the degree is 1.
        """
        arrays = policy_local_logits, ref_local_logits, action_ids, old_logps, rewards, completion_mask
        if mesh is None and logits_spec is None:
            mesh, logits_spec = Mesh(np.array(jax.local_devices()[:1]), ("device",)), PartitionSpec()

        def parse() -> tuple[ParsedLoss, Callable[[], Report]]:
            sharding = require_contract(contract).logprob.sharding
            call = contract_call(xp, contract, contract.num_sequences, sharding.padded_vocab_size, arrays)
            axes = declared_axes(mesh, logits_spec, "btv" if policy_local_logits.ndim == 3 else "bv")
            declared: list[tuple[str, Bounds, Axis]] = [
                ("sequence_shard_bounds", contract.sequence_shard_bounds, "batch"),
                ("vocab_shard_bounds", sharding.vocab_shard_bounds, "vocabulary"),
            ]
            for name, bounds, axis in declared:
                if bounds != bounds_of([bounds[-1][1] // axes.degree(axis)] * axes.degree(axis)):
                    raise LossContractError(
                        f"The contract's {name} are {bounds}, but mesh and logits_spec make "
                        f"{axes.degree(axis)} equal shards. Make them agree."
                    )
            placement = Placement(mesh, axes.spec("btv"), sharding.num_vocab_tiles)
            parsed, report = placement.parse_loss(call.logits, call.ref_logits, {**call.given, "backend": self.backend})
            return parsed, lambda: {**contract.identity(), **report()}

        return contract_result(agreed(parse, preflight).loss(), contract, action_ids)


kernel_registry = KernelRegistry({"grpo_loss": grpo_loss, "ratio_kl": ratio_kl}, ContractOp, BACKENDS)
