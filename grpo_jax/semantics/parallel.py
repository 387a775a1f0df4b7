"""What the distributed entry points of both twins check: ranks' agreement, and calls made by contract."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_jax.semantics import checks
from grpo_jax.semantics.arguments import Request
from grpo_jax.semantics.contracts import GRPOLossContract, LossContractError, digest, refuse_singletons
from grpo_jax.semantics.records import Array, Ops
from grpo_jax.semantics.result import GRPOLossResult

Report = dict[str, Any]
"""What a rank tells the others in a preflight. `{"error": message}` if its own input is bad."""


def error_report(error: Exception) -> Report:
    return {"error": f"{type(error).__name__}: {error}"}


def raise_reported(reports: Mapping[str, Report], own_error: Exception | None) -> None:
    """Every rank sees the same reports, so either all of them raise or none does."""
    if own_error is not None and len(reports) == 1:
        raise own_error
    for rank, report in reports.items():
        if "error" in report:
            raise LossContractError(f"Preflight: {rank} has bad input. {report['error']}") from own_error


def require_agreement(reports: Mapping[str, Report]) -> None:
    (first_rank, first), *others = reports.items()
    for rank, report in others:
        for name in {**first, **report}:
            if first.get(name) != report.get(name):
                raise LossContractError(
                    f"Preflight: ranks disagree on {name}. {first_rank} has {first.get(name)!r} and {rank} has "
                    f"{report.get(name)!r}. Pass the same on every rank."
                )


def loss_identity(request: Request) -> Report:
    """What must be equal on all ranks for them to compute one loss. Refuses groups of one."""
    batch, groups = request.batch, request.groups
    refuse_singletons(groups.known or ())
    return {
        **request.objective.identity(),
        "group_boundaries": groups.size or digest({"known": groups.known}),
        "rewards": batch.rewards is not None,
        "ref_logits": request.ref_logits is not None,
        "ref_logps": batch.ref_logps is not None,
        "old_logps": batch.old_logps is not None,
        "cu_seqlens": batch.cu_seqlens is not None,
        "padded_seq_len": request.token_shape[1:],
    }


def require_contract(contract: object) -> GRPOLossContract:
    if not isinstance(contract, GRPOLossContract):
        raise LossContractError(f"contract must be a GRPOLossContract, got {type(contract).__name__}.")
    return contract


def contract_call(
    xp: Ops, contract: GRPOLossContract, sequences: int, columns: int, arrays: Mapping[str, Array | None]
) -> tuple[Array, Array | None, dict[str, Any]]:
    """`apply`'s arrays, flat or `[B, T]`, as the logits, reference logits and other arguments of a loss."""
    length, given = contract.padded_seq_len, {}
    for name, value in arrays.items():
        if value is not None:
            checks.array(xp, name, value, "real")
            tail = (columns,) if name.endswith("logits") else ()
            shapes: Sequence[tuple[int, ...]] = [(sequences * length, *tail), (sequences, length, *tail)]
            shapes = [(sequences,)] if name == "rewards" else shapes
            if tuple(value.shape) not in shapes:
                raise LossContractError(
                    f"The contract gives {name} the shape {list(shapes[0])}, got {list(value.shape)}."
                )
            given[name] = value if tuple(value.shape) == shapes[-1] else xp.unflatten(value, sequences, length)
    if "ref_local_logits" not in given and (unused := contract.objective.reference_options()):
        raise LossContractError(f"The contract's {unused[0]} needs a reference policy. Pass ref_local_logits.")
    given.update(contract.objective.keywords(), group_boundaries=contract.group_boundaries)
    given["vocab_size"] = contract.logprob.sharding.vocab_size
    return given.pop("policy_local_logits", None), given.pop("ref_local_logits", None), given


def contract_result(result: GRPOLossResult[Any], contract: GRPOLossContract, action_ids: Array) -> GRPOLossResult[Any]:
    promised = {name: getattr(contract, name) for name in ("fingerprint", "determinism", "cp_rank", "cp_world_size")}
    return dataclasses.replace(
        result, logps=result.logps.reshape(action_ids.shape), provenance={**result.provenance, **promised}
    )
