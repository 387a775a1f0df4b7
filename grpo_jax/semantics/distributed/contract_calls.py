"""A call made by contract, translated to and from the arguments and result of a distributed loss."""

import dataclasses
from collections.abc import Sequence
from typing import Generic, NamedTuple

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.distributed.contracts import GRPOLossContract
from grpo_jax.semantics.namespace import A, Framework, Shaped
from grpo_jax.semantics.result import GRPOLossResult

_ARRAYS = "policy_local_logits", "ref_local_logits", "action_ids", "old_logps", "rewards", "completion_mask"


class ContractCall(NamedTuple, Generic[A]):
    logits: A
    ref_logits: A | None
    given: dict[str, object]  # the other arguments, by name


def require_contract(contract: object) -> GRPOLossContract:
    if not isinstance(contract, GRPOLossContract):
        raise LossContractError(f"contract must be a GRPOLossContract, got {type(contract).__name__}.")
    return contract


def contract_call(
    xp: Framework[A], contract: GRPOLossContract, sequences: int, columns: int, arrays: Sequence[object]
) -> ContractCall[A]:
    """`arrays` are those of `_ARRAYS`, flat or `[B, T]`."""
    length, shaped = contract.padded_seq_len, {}
    for name, given in zip(_ARRAYS, arrays, strict=True):
        if given is not None or name == "policy_local_logits":
            value, tail = checks.array(xp, name, given, "real"), (columns,) if name.endswith("logits") else ()
            shapes = [(sequences,)] if name == "rewards" else [(sequences * length, *tail), (sequences, length, *tail)]
            if tuple(value.shape) not in shapes:
                raise LossContractError(
                    f"The contract gives {name} the shape {list(shapes[0])}, got {list(value.shape)}."
                )
            shaped[name] = value if tuple(value.shape) == shapes[-1] else value.reshape(shapes[-1])
    if "ref_local_logits" not in shaped and contract.objective.needs_reference:
        raise LossContractError("The contract's beta needs a reference policy. Pass ref_local_logits.")
    logits, ref_logits = shaped.pop("policy_local_logits"), shaped.pop("ref_local_logits", None)
    declared = {"group_boundaries": contract.group_boundaries, "vocab_size": contract.logprob.sharding.vocab_size}
    return ContractCall(logits, ref_logits, {**shaped, **contract.objective.keywords(), **declared})


def contract_result(result: GRPOLossResult[A], contract: GRPOLossContract, action_ids: Shaped) -> GRPOLossResult[A]:
    promised = {name: getattr(contract, name) for name in ("fingerprint", "determinism", "cp_rank", "cp_world_size")}
    return dataclasses.replace(
        result, logps=result.logps.reshape(action_ids.shape), provenance={**result.provenance, **promised}
    )
