"""Contracts, their fingerprint, and the registry."""

from dataclasses import replace

import numpy as np
import pytest
from batches import assert_matches, batch, expected
from twins import fields, numpy

from grpo_jax import GRPOLossContract, LogprobContract, LossContractError, Objective, ShardingSpec
from grpo_jax.semantics.distributed.registry import KernelRegistry
from grpo_jax.semantics.kernels.backends import Backend, BackendTable

SHARDING = ShardingSpec(vocab_size=151665, vocab_shard_bounds=((0, 75968), (75968, 151936)), tp_rank=0)
CONTRACT = GRPOLossContract(
    logprob=LogprobContract(SHARDING, num_tokens=4 * 256),
    sequence_shard_bounds=((0, 4), (4, 8)),
    padded_seq_len=256,
    group_boundaries=(0, 8),
    objective=Objective(beta=0.04),
)


@pytest.mark.parametrize(
    ("record", "words", "change"),
    [
        (CONTRACT, "cp_world_size must be 1", {"cp_world_size": 2}),
        (CONTRACT, "no gap", {"sequence_shard_bounds": ((0, 4), (5, 8))}),
        (CONTRACT, "no gap", {"sequence_shard_bounds": ((4, 8), (0, 4))}),
        (CONTRACT, "dp_rank", {"dp_rank": 2}),
        (CONTRACT, "num_tokens must be 512", {"padded_seq_len": 128}),
        (CONTRACT, "same scope", {"determinism": "run_to_run"}),
        (CONTRACT, "same scope", {"logprob": LogprobContract(SHARDING, 1024, "run_to_run")}),
        (CONTRACT, "singleton", {"group_boundaries": (0, 7, 8)}),
        (CONTRACT, "group_boundaries must rise", {"group_boundaries": (0, 4)}),
        (CONTRACT, "objective.vocab_size", {"objective": Objective(vocab_size=5)}),
        (SHARDING, "whole tiles", {"vocab_shard_bounds": ((0, 75000), (75000, 151936))}),
        (SHARDING, "padded to 151680", {"vocab_shard_bounds": ((0, 151665),)}),
        (SHARDING, "exceeds", {"vocab_size": 151937}),
        (SHARDING, "tp_rank", {"tp_rank": 2}),
    ],
)
def test_loud_failures(record, words, change):
    with pytest.raises(LossContractError, match=words):
        replace(record, **change)


def test_the_fingerprint_covers_the_numbers_and_not_the_rank():
    def with_objective(**options):
        return replace(CONTRACT, objective=Objective(**{"beta": 0.04, **options})).fingerprint

    sibling = replace(CONTRACT, dp_rank=1, logprob=LogprobContract(replace(SHARDING, tp_rank=1), 1024))
    assert sibling.fingerprint == CONTRACT.fingerprint == with_objective(clip_eps=[0.2, 0.2], temperature=1)
    changed = [
        with_objective(beta=0.05),
        with_objective(normalizer="per_sequence_then_mean"),
        with_objective(softcap=9),
    ]
    assert len({CONTRACT.fingerprint, replace(CONTRACT, group_boundaries=(0, 4, 8)).fingerprint, *changed}) == 5


def one_rank(**options):
    return GRPOLossContract(
        logprob=LogprobContract(ShardingSpec(45, ((0, 48),), num_vocab_tiles=2), 12),
        sequence_shard_bounds=((0, 4),),
        padded_seq_len=3,
        group_boundaries=(0, 2, 4),
        objective=Objective(**options),
    )


def test_the_contract_route_at_degree_one(twin):
    case, contract = batch((4, 3, 48), vocab_size=45), one_rank(beta=0.1)
    flat = twin.convert({k: v.reshape(12, *v.shape[2:]) for k, v in case.items() if np.ndim(v) > 1})
    dispatched = twin.package.kernel_registry.get_loss_op(contract, twin.backend)
    arguments = (flat["policy_logits"], flat["action_ids"], flat["old_logps"], twin.array(case["rewards"]))
    keywords = {
        "contract": contract,
        "ref_local_logits": flat["ref_logits"],
        "completion_mask": flat["completion_mask"],
    }
    result, wanted = dispatched.op.apply(*arguments, **keywords), expected(case)
    actual = fields(result, grad=wanted.grad)
    actual.logps = numpy(result.logps).reshape(4, 3)
    assert_matches(actual, wanted)
    assert result.logps.shape == (12,) and result.provenance["fingerprint"] == contract.fingerprint
    assert dispatched.backend == result.provenance["backend"] == twin.backend
    with pytest.raises(LossContractError, match="ref_local_logits"):
        dispatched.op.apply(*arguments, contract=contract)
    with pytest.raises(LossContractError, match=r"policy_local_logits the shape \[12, 48\]"):
        dispatched.op.apply(arguments[0][:, :40], *arguments[1:], **keywords)


def test_ops_by_name(portable):
    registry = portable.package.kernel_registry
    assert registry.get_op("grpo_loss") is portable.package.grpo_loss
    assert registry.get_op("ratio_kl") is portable.package.ratio_kl
    with pytest.raises(ValueError, match="Did you mean 'grpo_loss'"):
        registry.get_op("grpo")
    with pytest.raises(ValueError, match="Unknown backend"):
        registry.get_loss_op(CONTRACT, "cuda")


def test_registered_backends_go_by_priority_and_support():
    class Op:
        def apply(self):
            pass

    rows = [Backend("fast", None, needs_gpu=True), Backend("plain", None)]
    registry = KernelRegistry({}, lambda name: name, BackendTable(rows, lambda device: False, lambda: "cpu"))
    assert registry.get_loss_op(CONTRACT).backend == "plain"
    picky = Op()
    registry.register_loss_backend("any", Op(), supports=lambda contract: None)
    registry.register_loss_backend(
        "picky", picky, supports=lambda c: "no DP" if c.dp_world_size > 1 else None, priority=5
    )
    assert registry.get_loss_op(one_rank()).op is picky and registry.get_loss_op(CONTRACT).backend == "any"
    with pytest.raises(LossContractError, match="no DP"):
        registry.get_loss_op(CONTRACT, "picky")
    with pytest.raises(ValueError, match="new"):
        registry.register_loss_backend("any", Op(), supports=lambda contract: None)
