"""PyTorch's `kernel_registry`, and the op that it gives for a contract."""

from torch import Tensor

from grpo_jax.semantics.arguments.operands import from_logits
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.distributed.contract_calls import ContractCall, contract_call, contract_result, require_contract
from grpo_jax.semantics.distributed.contracts import GRPOLossContract
from grpo_jax.semantics.distributed.registry import KernelRegistry
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.arrays import xp
from grpo_torch.autodiff import breaks_the_graph
from grpo_torch.distributed.preflight import Claims, Layout, Preflight
from grpo_torch.distributed.ranks import ProcessGroup, RankCall
from grpo_torch.kernels import BACKENDS
from grpo_torch.logps import ratio_kl
from grpo_torch.loss import grpo_loss


class ContractOp:
    """What `kernel_registry.get_loss_op` gives for a built-in backend."""

    def __init__(self, backend: str | None) -> None:
        self.backend = backend

    @breaks_the_graph
    def apply(
        self,
        policy_local_logits: Tensor,
        action_ids: Tensor,
        old_logps: Tensor | None,
        rewards: Tensor,
        *,
        contract: GRPOLossContract,
        ref_local_logits: Tensor | None = None,
        completion_mask: Tensor | None = None,
        tp_group: ProcessGroup = None,
        dp_group: ProcessGroup = None,
        preflight: bool = True,
    ) -> GRPOLossResult[Tensor]:
        """`distributed_grpo_loss` with the layout declared: `[n, local V]` logits and `[n]` per-token values."""
        ranks = Preflight(tp_group, dp_group, preflight, policy_local_logits, action_ids)
        arrays = policy_local_logits, ref_local_logits, action_ids, old_logps, rewards, completion_mask

        def conform() -> Claims[ContractCall[Tensor]]:
            sharding, sizes = require_contract(contract).logprob.sharding, []
            for name, group, rank, bounds in (
                ("dp", ranks.dp, contract.dp_rank, contract.sequence_shard_bounds),
                ("tp", ranks.tp, sharding.tp_rank, sharding.vocab_shard_bounds),
            ):
                if (group.rank, group.size) != (rank, len(bounds)):
                    raise LossContractError(
                        f"The contract has {name}_rank {rank} of {len(bounds)}, but {name}_group makes this rank "
                        f"{group.rank} of {group.size}. Pass the matching group."
                    )
                sizes.append(bounds[rank][1] - bounds[rank][0])
            return Claims(contract_call(xp, contract, sizes[0], sizes[1], arrays), contract.identity)

        logits, ref_logits, given = ranks.agree(conform)
        sharding = contract.logprob.sharding
        layout = sharding.vocab_shard_bounds, contract.sequence_shard_bounds
        call = RankCall(
            ranks, Layout(from_logits(xp, "policy_local_logits", logits), *layout), sharding.num_vocab_tiles
        )
        result = call.loss(ref_logits, {**given, "backend": self.backend})
        return contract_result(result, contract, action_ids)


kernel_registry = KernelRegistry({"grpo_loss": grpo_loss, "ratio_kl": ratio_kl}, ContractOp, BACKENDS)
