"""As a script: one of the ranks that `test_ranks` starts. Each compares its shard with degree 1."""

import argparse
import datetime
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import head_ranks
import numpy as np
import pytest
import torch
import torch.distributed as dist
import triton_interpreter
from batches import (
    assert_logps,
    batch,
    expected,
    matching_score_ids,
    random_supports,
    relative_error,
    with_advantages,
    with_ref_logps,
    without,
)
from grids import ARGS, NORMALIZERS, cuts, grid, on_device, own_sequences
from processes import LIMIT_SECONDS
from surrogates import quadratic
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import grpo_torch
from grpo_jax.semantics.reference import Distribution
from grpo_torch import GRPOLossContract, LogprobContract, LossContractError, Objective, ShardingSpec
from grpo_torch.distributed.axes import Group

GLOBAL = ("loss", "policy_loss", "kl", "entropy", "approx_kl", "per_sequence_policy", "per_sequence_kl")
GROUPS = {"samples_per_prompt": None, "group_boundaries": (0, 3, 8)}  # the second straddles every DP split


def shard(case, rows, columns):
    local = own_sequences(case, rows)
    return {k: v[..., columns].contiguous() if k.endswith("logits") else v for k, v in local.items()}


def step(case, **keywords):
    logits = case["policy_logits"].detach().requires_grad_()
    result = grpo_torch.distributed_grpo_loss(**{**case, "policy_logits": logits}, backend=ARGS.backend, **keywords)
    return result, torch.autograd.grad(result.loss, logits)[0]


def assert_identical(actual, whole, rows, columns):
    for name in GLOBAL:
        assert torch.equal(getattr(actual[0], name), getattr(whole[0], name)), name
    for name in ("logps", "advantages"):
        assert torch.equal(getattr(actual[0], name), getattr(whole[0], name)[rows]), name
    assert torch.equal(actual[1], whole[1][rows, :, columns])


def same_bits(grids, length, vocab, normalizers):
    options = {"vocab_size": vocab - vocab // 16 - 1, "entropy_coef": 0.01, **GROUPS}  # the last tile is all padding
    if length * vocab < 1 << 20:
        arrays = batch((8, length, vocab), **options)
    else:  # too large for the float64 reference, and for NumPy's patience
        arrays, seeded = (
            batch((8, length, 16), **without(options, "vocab_size")),
            torch.Generator(ARGS.device).manual_seed(0),
        )
        for name in ("policy_logits", "ref_logits"):
            arrays[name] = torch.randn(8, length, vocab, generator=seeded, device=ARGS.device, dtype=torch.bfloat16)
        arrays.update(options, old_logps=np.full((8, length), -12.0, np.float32))
    arrays["completion_mask"][:2] = False  # the first DP rank has nothing active
    for index, normalizer in enumerate(normalizers):
        case = on_device({**arrays, **normalizer})
        whole = step(case)
        assert whole[1].any()
        if isinstance(arrays["policy_logits"], np.ndarray):
            wanted = expected({**arrays, **normalizer})
            assert whole[0].loss.item() == pytest.approx(wanted.loss, abs=1e-6)
            assert_logps(whole[0].logps.cpu().numpy(), wanted.logps)
            assert relative_error(whole[1].cpu().numpy(), wanted.grad) < 2e-5
        for place in grids:
            uneven = index == 1
            rows = cuts(8, place.dp, place.dp_rank, 1 if uneven else None)
            columns = cuts(vocab, place.tp, place.tp_rank, vocab // 16 if uneven else None)
            assert_identical(
                step(shard(case, rows, columns), **place.groups, preflight=index != 2), whole, rows, columns
            )


def small(place, **options):
    case = on_device(batch((8, 2, 64), **{**GROUPS, "return_entropy": True, **options}))
    rows, columns = cuts(8, place.dp, place.dp_rank), cuts(64, place.tp, place.tp_rank)
    return case, shard(case, rows, columns), rows, columns


def identity_and_controls(place):
    case, local, rows, columns = small(place)
    assert_identical(step(local, **place.groups), step(case), rows, columns)
    for changed in ({"num_vocab_tiles": 2}, {"beta": 0.1 + 1e-7}):  # the comparison can fail
        with pytest.raises(AssertionError):
            other = step({**local, **changed}, **place.groups)
            assert_identical(other, step(case), rows, columns)
    old = grpo_torch.distributed_token_logps(
        local["policy_logits"], local["action_ids"], backend=ARGS.backend, **place.groups
    )
    result, grad = step(
        {**local, "ref_logits": local["policy_logits"], "old_logps": old, "clip_eps": 0.0}, **place.groups
    )
    assert result.kl == result.approx_kl == result.clip_fraction_low == result.clip_fraction_high == 0
    assert torch.equal(grad, step(without(local, "ref_logits", "old_logps", "beta"), **place.groups)[1])


def sampling_options(place):
    """Supports, a temperature for each token, and the caller's surrogate."""
    each = np.linspace(0.5, 2, 16, dtype=np.float32).reshape(8, 2)
    options = {"temperature": each, "surrogate": quadratic, "extras": {"pull": each}}
    for more in ({}, {"support_ids": random_supports((8, 2), 64, 9)}):
        case, local, rows, columns = small(place, **options, **more)
        whole = step(case)
        assert (
            relative_error(whole[1].cpu().numpy(), expected(batch((8, 2, 64), **GROUPS, **options, **more)).grad) < 2e-5
        )
        assert_identical(step(local, **place.groups), whole, rows, columns)
    last = dist.get_rank() == dist.get_world_size() - 1
    for name, other in (
        ("support_ids", local["support_ids"].clamp(max=0)),
        ("temperature", 2 * local["temperature"]),
        ("extras", {"pull": 2 * local["temperature"]}),
    ):
        with pytest.raises(LossContractError, match=f"disagree on the checksum of {name}"):
            step({**local, name: other} if last else local, **place.groups)


def beyond_the_sampled_token(place):
    """An exact KL, and score ids in a loss and in scoring."""
    options = {"kl_estimator": "exact", "beta": 2.0, "vocab_size": 57, **matching_score_ids((8, 2), 57)}
    case, local, rows, columns = small(place, **options)
    whole, wanted = step(case), expected(batch((8, 2, 64), **GROUPS, **options))
    assert whole[0].kl.item() == pytest.approx(wanted.kl, rel=1e-5)
    assert relative_error(whole[1].cpu().numpy(), wanted.grad) < 2e-5
    assert_identical(step(local, **place.groups), whole, rows, columns)
    given = {"backend": ARGS.backend, **place.groups}
    logps = grpo_torch.distributed_token_logps(local["policy_logits"], local["score_ids"], **given)
    assert_logps(logps.cpu().numpy(), Distribution(case["policy_logits"].cpu()).score_logps(options["score_ids"])[rows])
    if dist.get_rank() == dist.get_world_size() - 1:
        local["score_ids"] = local["score_ids"].clamp(max=0)
    with pytest.raises(LossContractError, match="disagree on the checksum of the score ids"):
        step(local, **place.groups)


def entropy_of_shards(place):
    case, local, rows, columns = small(place)

    def scored(given, **groups):
        logits = given["policy_logits"].requires_grad_()
        outputs = grpo_torch.distributed_token_logps_and_entropy(
            logits, given["action_ids"], backend=ARGS.backend, **groups
        )
        return *outputs, *torch.autograd.grad((outputs[0] + 2 * outputs[1]).sum(), logits)

    (logps, entropy, grad), whole = scored(local, **place.groups), scored(case)
    assert torch.equal(logps, whole[0][rows]) and torch.equal(entropy, whole[1][rows])
    policy = Distribution(case["policy_logits"].detach().cpu().numpy())
    assert_logps(whole[1].detach().cpu().numpy(), policy.entropy)
    wanted = policy.pullback(case["action_ids"].cpu().numpy(), 1.0, 2.0)[rows, :, columns]
    assert relative_error(grad.cpu().numpy(), wanted) < 2e-5


def every_collective_in_groups_of_one():
    """Such groups are usually skipped. NCCL refuses two ranks on one GPU, and this still runs its code."""
    (group, _), case = dist.new_subgroups(1), on_device(batch((8, 2, 64), **GROUPS, return_entropy=True))
    groups = {"tp_group": group, "dp_group": group}
    never_skipped = mock.patch.object(Group, "alone", property(lambda self: self.handle is None))
    with never_skipped, head_ranks.recorded() as calls:
        assert_identical(step(case, **groups), step(case), slice(None), slice(None))
        head_ranks.every_route(SimpleNamespace(tp=1, dp=1, tp_rank=0, dp_rank=0, groups=groups), "single pass")
    assert {name for name, *_ in calls} == {"all_gather", "all_reduce", "all_gather_object"}


def packed_ranks(place):
    case, local, _, _ = small(place, ratio_level="sequence")

    def pack(x):
        mask = x["completion_mask"]
        flat = {k: v[mask] if isinstance(v, torch.Tensor) and v.ndim > 1 else v for k, v in x.items()}
        return {**flat, "cu_seqlens": [0, *mask.sum(1).cumsum(0).tolist()]}

    actual, whole = step(pack(local), **place.groups)[0], step(pack(case))[0]
    assert torch.equal(actual.per_sequence_policy, whole.per_sequence_policy) and actual.loss == whole.loss


def by_contract(place):
    case, _, _, _ = small(place)
    sequences, vocabulary = ((0, 3), (3, 8))[: place.dp] if place.dp > 1 else ((0, 8),), ((0, 12), (12, 64))
    rows, columns = slice(*sequences[place.dp_rank]), slice(*vocabulary[place.tp_rank])
    local = shard(case, rows, columns)
    contract = GRPOLossContract(
        logprob=LogprobContract(ShardingSpec(64, vocabulary, place.tp_rank), local["action_ids"].numel()),
        sequence_shard_bounds=sequences,
        dp_rank=place.dp_rank,
        padded_seq_len=2,
        group_boundaries=(0, 3, 8),
        objective=Objective(beta=0.1, return_entropy=True),
    )

    def apply(contract, **keywords):
        logits = local["policy_logits"].requires_grad_()
        result = grpo_torch.kernel_registry.get_loss_op(contract, ARGS.backend).op.apply(
            logits.flatten(0, 1),
            *(local[name] for name in ("action_ids", "old_logps", "rewards")),
            contract=contract,
            ref_local_logits=local["ref_logits"].flatten(0, 1),
            completion_mask=local["completion_mask"].flatten(),
            **place.groups,
            **keywords,
        )
        return result, torch.autograd.grad(result.loss, logits)[0]

    for preflight in (True, False):
        assert_identical(apply(contract, preflight=preflight), step(case), rows, columns)
    with pytest.raises(LossContractError, match="disagree on beta"):
        apply(
            replace(contract, objective=Objective(beta=0.2, return_entropy=True)) if dist.get_rank() == 1 else contract
        )


def preflights(place):
    _, local, _, _ = small(place)
    last = dist.get_rank() == dist.get_world_size() - 1
    ids = local["action_ids"]
    faults = [
        ("disagree on beta", {"beta": 0.2}, place.tp_rank == 1),
        (
            "disagree on normalizer",
            {"normalizer": "per_sequence_then_mean"},
            place.dp_rank == 1 or (place.dp == 1 and last),
        ),
        ("disagree on the checksum", {"action_ids": (ids + 1) % 64}, last),
        ("bad input.*old_logps must have shape", {"old_logps": local["old_logps"][:, :1]}, last),
        ("bad input.*policy_logits is required", {"policy_logits": None}, last),
        ("bad input.*outside the vocabulary", {"action_ids": ids + 64, "check": True}, last),
        ("whole tiles", {"num_vocab_tiles": 1}, True),
        ("singleton", {"group_boundaries": (0, 1, 8)}, True),
        ("checksum of rewards", {"rewards": local["rewards"].flip(0)}, last),
        ("checksum of old_logps", {"old_logps": local["old_logps"] + 1e-6}, last),
        ("bad input.*preflight must be True or False", {"preflight": 1}, last),
        ("bad input.*preflight must be True or False", {"preflight": 0}, last),
    ]
    for words, change, here in faults:
        with pytest.raises(LossContractError, match=words):
            grpo_torch.distributed_grpo_loss(**({**local, **change} if here else local), **place.groups)


def preflights_of_values(place):
    """Values that come in tensors: a batch's must agree within a TP group, and a coefficient everywhere."""
    local, last = small(place)[1], dist.get_rank() == dist.get_world_size() - 1
    second_replica, ones = place.dp_rank == 1 or (place.dp == 1 and last), torch.ones_like(local["old_logps"])
    unrewarded = {**without(local, "rewards", "group_boundaries", "ref_logits"), "advantages": ones, "ref_logps": -ones}
    flat = {k: v.flatten(0, 1) if isinstance(v, torch.Tensor) and v.ndim > 1 else v for k, v in local.items()}
    offsets = 2 * torch.arange(len(ones) + 1, device=ARGS.device)
    for name, given in (
        ("advantages", {**unrewarded, "advantages": ones + last}),
        ("ref_logps", {**unrewarded, "ref_logps": -(ones + last)}),
        ("token_weights", {**local, "token_weights": ones[:, 0] + last}),
        ("cu_seqlens", {**flat, "cu_seqlens": offsets - (offsets == 2) * int(last)}),
        ("denominator", {**local, "denominator": ones.sum() + second_replica}),
        ("beta", {**local, "beta": ones[0, 0] + second_replica}),
    ):
        with pytest.raises(LossContractError, match=f"disagree on the (checksum|value) of {name}"):
            grpo_torch.distributed_grpo_loss(**given, **place.groups)
    # None of these is a disagreement: junk where masked, and a dtype of rewards for each replica.
    junk = torch.where(local["completion_mask"], local["old_logps"], dist.get_rank() * torch.inf)
    rewards = local["rewards"].double() if second_replica else local["rewards"]
    actual = step({**local, "old_logps": junk, "rewards": rewards}, **place.groups)
    assert torch.equal(actual[1], step(local, **place.groups)[1])


def a_bad_group(place):
    """The rank can still tell the one group that it names rightly."""
    local, bad = small(place)[1], "tp_group" if place.tp == 1 else "dp_group"
    groups = {**place.groups, bad: "world"} if place.tp_rank + place.dp_rank == 1 else place.groups
    with pytest.raises(LossContractError, match=f"{bad} must be None or a process group"):
        grpo_torch.distributed_grpo_loss(**local, **groups)


def sharded_weights(place):
    """A DTensor weight is refused, and the gradient is right once the error's advice is followed."""
    arrays = with_ref_logps(with_advantages(batch((8, 2, 16), denominator=9.0)))
    wanted = np.einsum("btv,bth->vh", expected(arrays).grad, arrays["policy_logits"])
    mesh = dist.init_device_mesh("cpu", (place.dp, place.tp), mesh_dim_names=("dp", "tp"))
    for dimensions, advice in (
        (("dp",), [Partial("avg")]),
        (("tp",), [Replicate()]),
        (("dp", "tp"), [Partial("avg"), Replicate()]),
    ):
        head = torch.nn.Linear(16, 16, bias=False)
        head.weight.detach().copy_(torch.eye(16))
        if "tp" in dimensions:
            parallelize_module(head, mesh["tp"], ColwiseParallel())
        replicas = place.dp if "dp" in dimensions else 1
        if replicas > 1:
            fully_shard(head, mesh=mesh["dp"])
        local = shard(on_device(arrays), cuts(8, replicas, place.dp_rank % replicas), slice(None))
        hidden = local.pop("policy_logits")
        with pytest.raises(TypeError, match=r"grad_placements.*Partial\('avg'\).*FSDP.*Replicate\(\).*tensor par"):
            grpo_torch.linear_grpo_loss(hidden, head.weight, **local)
        result = grpo_torch.linear_grpo_loss(hidden, head.weight.full_tensor(grad_placements=advice), **local)
        (replicas * result.loss).backward()
        assert relative_error(head.weight.grad.full_tensor().numpy(), wanted) < 2e-5


def data_parallel_head(place):
    arrays = with_ref_logps(with_advantages(batch((8, 2, 16))))
    case, weight = (
        on_device({**arrays, "denominator": float(arrays["completion_mask"].sum())}),
        torch.eye(16, device=ARGS.device),
    )
    local = shard(case, cuts(8, place.dp, place.dp_rank), slice(None))
    loss = grpo_torch.linear_grpo_loss(
        local.pop("policy_logits"), weight.requires_grad_(), **local, backend=ARGS.backend
    ).loss
    loss.backward()
    dist.all_reduce(weight.grad, group=place.groups["dp_group"])
    wanted = np.einsum("btv,bth->vh", expected(arrays).grad, arrays["policy_logits"])
    assert relative_error(weight.grad.cpu().numpy(), wanted) < 2e-5


def brief(grids, both):
    same_bits([both], 1, 32, NORMALIZERS[:2])
    head_ranks.same_bits([both], 2, 8, 4 * 70, 4)
    head_ranks.every_route(both, "exact KL and score ids")


def of_logits(grids, both):
    for length in (256, 1000):
        same_bits(grids, length, 112, NORMALIZERS)
    if ARGS.device == "cuda":
        same_bits(grids, 256, 151936, NORMALIZERS)
    for scenario in (identity_and_controls, packed_ranks, by_contract, preflights, preflights_of_values):
        scenario(both)
    beyond_the_sampled_token(both)
    data_parallel_head(grids[1])
    for place in grids[:2]:
        a_bad_group(place)
    if ARGS.device == "cpu":
        for scenario in (sharded_weights, sampling_options, entropy_of_shards):
            scenario(both)


PARTS = {
    "brief": brief,
    "logits": of_logits,
    "head": head_ranks.run_all,
    "alone": lambda *_: every_collective_in_groups_of_one(),
}


def main():
    triton_interpreter.patch_once_per_launch()
    if ARGS.device == "cuda":
        torch.cuda.set_device(ARGS.rank if ARGS.transport == "nccl" else 0)
        torch.cuda.set_per_process_memory_fraction(min((7 << 30) / torch.cuda.mem_get_info()[1], 1.0))
    limit = datetime.timedelta(seconds=LIMIT_SECONDS)
    dist.init_process_group(ARGS.transport, f"file://{ARGS.store}", limit, ARGS.world, ARGS.rank)
    grids = [grid(tp, dp) for tp, dp in ((2, 1), (1, 2), (4, 1), (1, 4), (2, 2)) if tp * dp <= ARGS.world]
    for part in ARGS.parts.split(","):
        PARTS[part](grids, grids and grids[-1 if ARGS.world == 4 else 0])
    dist.barrier()
    dist.destroy_process_group()
    print("all scenarios passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("store", "rank", "world", "transport", "device", "backend", "parts"):
        parser.add_argument(name, type=int if name in ("rank", "world") else str)
    parser.parse_args(namespace=ARGS)
    main()
