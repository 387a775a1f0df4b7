"""The scenarios of `torch_ranks` for a linear head whose vocabulary is split over ranks."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from batches import assert_logps, expected, relative_error, without
from grids import ARGS, NORMALIZERS, cuts, on_device, own_sequences
from heads import (
    GRADIENT_BOUND,
    HEAD,
    chain,
    logits_of,
    make_case,
    make_head,
    score_id_routes,
    sharded_routes,
    walking,
    with_ref_logits,
)
from processes import ROOT
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import grpo_torch
from grpo_torch import LossContractError

TOTALS = ("loss", "kl", "approx_kl", "per_sequence_policy", "per_sequence_kl")
SHAPE, VOCAB = (4, 3), 64
ROUTES, SCORE_ID_ROUTES = sharded_routes(SHAPE, VOCAB), score_id_routes(SHAPE, 8, VOCAB)


def numpy(x):
    return x.detach().double().cpu().numpy()


def step(head, case, trained=3, **keywords):
    leaves = {name: x.detach().requires_grad_(name in HEAD[:trained]) for name, x in head.items()}
    result = grpo_torch.linear_grpo_loss(**leaves, **case, backend=ARGS.backend, **keywords)
    return result, torch.autograd.grad(result.loss, [x for x in leaves.values() if x.requires_grad])


def own_part(head, case, rows, columns):
    parts = {name: x[rows if name == "hidden" else columns] for name, x in head.items()}
    second = {name: case[name][columns] for name in ("ref_weight", "ref_bias") if name in case}
    return parts, {**own_sequences(case, rows), **second}


def assert_gradients(place, actual, wanted, rows, columns, bound):
    """`wanted` are the whole batch's, in float64."""
    for index, (own, whole) in enumerate(zip(actual, wanted, strict=False)):
        if index and place.dp > 1:
            dist.all_reduce(own := own.float(), group=place.groups["dp_group"])
        # Against the norm of the whole, as a part may be all zeros.
        error = np.linalg.norm(numpy(own) - whole[columns if index else rows]) / np.linalg.norm(whole)
        assert error < bound, (HEAD[index], error)


def bound():
    return GRADIENT_BOUND * (2 if ARGS.backend == "triton" and ARGS.device == "cpu" else 1)


def same_bits(grids, length, hidden_size, vocab, tiles):
    """On the fused kernel. A library's matmul rounds as it likes, but the result must still be close."""
    seeded = torch.Generator(ARGS.device).manual_seed(0)
    hidden, weight = (
        torch.randn(*shape, hidden_size, generator=seeded, device=ARGS.device, dtype=torch.bfloat16)
        for shape in ((4, length), (vocab,))
    )
    head, rng = {"hidden": hidden, "weight": weight.mul_(3 / hidden_size**0.5)}, np.random.default_rng(0)
    mask = rng.random((4, length)) < 0.9
    mask[0] = False  # with uneven shards, the first DP rank has nothing active
    arrays = {"action_ids": rng.integers(vocab - 9, size=mask.shape), "completion_mask": mask}
    case = on_device({**arrays, "rewards": np.float32([0, 1, 3, 2]), "ref_logps": np.full(mask.shape, -9, np.float32)})
    options = {"samples_per_prompt": 4, "beta": 0.1, "kl_estimator": "k2", "logits_dtype": torch.float32}
    options.update(vocab_size=vocab - 9, num_vocab_tiles=tiles)
    whole, wanted = step(head, case, **options)
    # A sample of the weight's rows, the same in each tile, as all of them would take gigabytes in float64.
    stride = max(n for n in range(1, vocab // tiles // 8 + 1) if vocab // tiles % n == 0)
    fused, wanted = whole.provenance["first_matmul"] == "fused", [numpy(wanted[0]), numpy(wanted[1][::stride])]
    assert fused == (ARGS.backend == "triton")
    for place in grids:
        rows = cuts(4, place.dp, place.dp_rank, 1)
        columns = cuts(vocab, place.tp, place.tp_rank, vocab // tiles)
        local = own_part(head, case, rows, columns)
        result, grads = step(*local, **options, **place.groups, chunk_tokens=length + 1)
        for actual, exact in [
            (result.logps, whole.logps[rows]),
            *((getattr(result, x), getattr(whole, x)) for x in TOTALS),
        ]:
            assert torch.equal(actual, exact) if fused else torch.allclose(actual, exact, rtol=1e-4, atol=1e-4)
        sampled = slice(columns.start // stride, columns.stop // stride)
        assert_gradients(place, (grads[0], grads[1][::stride].contiguous()), wanted, rows, sampled, 1.5 * bound())
    other, _ = step(head, case, **{**options, "num_vocab_tiles": None})  # the comparison can fail
    assert length < 100 or not fused or not torch.equal(other.logps, whole.logps)


def small(options=None, dtype=None):
    head = make_head(SHAPE, 8, VOCAB)
    head = {name: x.astype(dtype or x.dtype) for name, x in head.items()}
    case = make_case(logits_of(head, False), **(options or {}))
    case["advantages"][1] = 0
    wanted = expected({**with_ref_logits(case, False), "policy_logits": logits_of(head, False)})
    return on_device(head), on_device(case), wanted, chain(head, wanted.grad)


def every_route(place, *only):
    rows, columns = cuts(4, place.dp, place.dp_rank), cuts(VOCAB, place.tp, place.tp_rank, 16)
    routes = ROUTES | SCORE_ID_ROUTES
    for index, (options, trained) in enumerate(routes[name] for name in only or routes):
        head, case, wanted, exact = small(options)
        more = {"logits_dtype": torch.float32, "num_vocab_tiles": (4, None)[(index + place.dp) % 2]}
        result, grads = step(*own_part(head, case, rows, columns), trained, **more, **place.groups)
        assert_logps(numpy(result.logps), wanted.logps[rows])
        assert result.loss.item() == pytest.approx(wanted.loss, abs=1e-5, rel=1e-6)
        assert_gradients(place, grads, exact, rows, columns, bound())


def the_vocabulary_walk(place):
    """`place` must not split the batch, or a rank's tokens would fit one chunk."""
    with walking(grpo_torch):
        every_route(place, "recomputed")


@contextlib.contextmanager
def recorded():
    """Each collective's name, and its tensor's dtype and size."""
    calls = []

    def spy(name, place):
        original = getattr(dist, name)

        def call(*arguments, **keywords):
            x = arguments[place]
            calls.append((name, x.dtype, x.numel()) if isinstance(x, torch.Tensor) else (name,))
            return original(*arguments, **keywords)

        return mock.patch.object(dist, name, call)

    with spy("all_gather", 1), spy("all_reduce", 0), spy("all_gather_object", 1):
        yield calls


def collectives_are_small_and_do_not_depend_on_the_data(place):
    rows, columns = cuts(4, place.dp, place.dp_rank), cuts(VOCAB, place.tp, place.tp_rank)
    for route, (options, trained) in (ROUTES | SCORE_ID_ROUTES).items():
        head, case, _, _ = small(options)
        mask, runs = case["completion_mask"], []
        for change in ({}, {"completion_mask": mask & False}, {"advantages": 0 * case["advantages"]}):
            local = own_part(head, {**case, **change}, rows, columns)
            with recorded() as calls:
                step(*local, trained, **place.groups, preflight=False)
            runs.append(calls)
        tokens = local[1]["action_ids"].numel()
        assert runs[0] == runs[1] == runs[2]
        assert [call for call in calls if call[0] != "all_gather"] == [("all_reduce", torch.float32, tokens * 8)]
        assert max(size for name, _, size in calls if name == "all_gather") <= (4 if route in ROUTES else 7) * tokens


def a_caller_may_sum_the_hidden_gradient(place):
    head, case, _, exact = small(dtype=np.float32)
    local = own_part(head, case, slice(None), cuts(VOCAB, place.tp, place.tp_rank))
    _, (part, *_) = step(*local, tp_group=place.groups["tp_group"], reduce_hidden_grad=False)
    assert relative_error(numpy(part), exact[0]) > 0.1
    dist.all_reduce(part, group=place.groups["tp_group"])
    assert relative_error(numpy(part), exact[0]) < 2e-5


def scoring(place):
    head, case, wanted, _ = small({"return_entropy": True}, np.float32)
    local, tokens = own_part(head, case, slice(None), cuts(VOCAB, place.tp, place.tp_rank, 5))
    given = {"action_ids": tokens["action_ids"], "mask": tokens["completion_mask"], "backend": ARGS.backend}
    logps, entropy = grpo_torch.linear_token_logps_and_entropy(**local, **given, tp_group=place.groups["tp_group"])
    assert_logps(numpy(logps), wanted.logps)
    assert (entropy.sum() / given["mask"].sum()).item() == pytest.approx(wanted.entropy, rel=1e-5)


def preflights(place):
    head, case, _, _ = small()
    head, case = own_part(head, case, cuts(4, place.dp, place.dp_rank), cuts(VOCAB, place.tp, place.tp_rank))
    last = dist.get_rank() == dist.get_world_size() - 1
    for words, change in (
        ("disagree on chunk_tokens", {"chunk_tokens": 2}),
        ("disagree on single_pass", {"single_pass": False}),
        ("disagree on reduce_hidden_grad", {"reduce_hidden_grad": False}),
        (
            "disagree on which of hidden, weight and bias need a gradient",
            {"hidden": head["hidden"].clone().requires_grad_()},
        ),
        ("disagree on the checksum of advantages", {"advantages": case["advantages"] + 1}),
        ("bad input.*weight must have shape", {"weight": head["weight"].T}),
        ("bad input.*must divide", {"num_vocab_tiles": 5}),
        ("disagree on ref_logps", {"ref_hidden": head["hidden"], "ref_weight": head["weight"], "ref_logps": None}),
        (
            "bad input.*on this rank.*vocab_size",
            {"ref_hidden": head["hidden"], "ref_weight": head["weight"][1:], "ref_logps": None},
        ),
    ):
        with pytest.raises(LossContractError, match=words):
            grpo_torch.linear_grpo_loss(**{**head, **case, **(change if last else {})}, **place.groups)
    with pytest.raises(LossContractError, match="may share only this rank"):
        grpo_torch.linear_grpo_loss(**head, **case, **dict.fromkeys(place.groups, place.groups["tp_group"]))


def dtensors(place):
    """Uneven, and with no preflight to learn the sizes from."""
    arrays = {name: x.astype(np.float32) for name, x in make_head(SHAPE, 8, 37).items()}
    case = make_case(logits_of(arrays, False), denominator=9.0)
    exact = chain(arrays, expected({**case, "policy_logits": logits_of(arrays, False)}).grad)
    head, case = on_device(arrays), on_device(case)
    mesh = dist.init_device_mesh("cpu", (place.dp, place.tp), mesh_dim_names=("dp", "tp"))
    rows, tp_group = cuts(4, place.dp, place.dp_rank), mesh["tp"].get_group()

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 37)
            self.linear.load_state_dict(without(head, "hidden"))

        def forward(self, hidden, **keywords):
            given = {"bias": self.linear.bias, **own_sequences(case, rows), **keywords}
            return grpo_torch.linear_grpo_loss(hidden, self.linear.weight, **given).loss

    both = Head()
    parallelize_module(both.linear, mesh["tp"], ColwiseParallel())
    fully_shard(both, mesh=mesh["dp"])
    hidden = head["hidden"][rows].clone().requires_grad_()
    (place.dp * both(hidden, tp_group=tp_group, preflight=False)).backward()
    assert relative_error(numpy(hidden.grad), place.dp * exact[0][rows]) < 2e-5
    for parameter, wanted in zip(both.linear.parameters(), exact[1:], strict=True):
        assert relative_error(numpy(parameter.grad.full_tensor()), wanted) < 2e-5
    # Outside its forward, FSDP's part is still split over the ranks that hold other tokens.
    for module in (both, fully_shard(Head(), mesh=mesh["dp"])):
        with pytest.raises(
            LossContractError, match=r"weight is a DTensor.*must be \[Shard\(0\)\] on the ranks of tp_group"
        ):
            grpo_torch.linear_grpo_loss(hidden, module.linear.weight, **own_sequences(case, rows), tp_group=tp_group)
    with pytest.raises(LossContractError, match="disagree on the checksum"):  # FSDP's group, named as the TP group
        grpo_torch.linear_grpo_loss(
            hidden, module.linear.weight, **own_sequences(case, rows), tp_group=mesh["dp"].get_group()
        )


def the_context_parallel_recipe(place):
    """This grid's DP groups stand in for the CP groups."""
    section = (ROOT / "docs/distributed.md").read_text().split("## Context parallelism")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], recipe := {})
    positions, columns = (
        torch.arange(place.dp_rank, 3, place.dp, device=ARGS.device),
        cuts(VOCAB, place.tp, place.tp_rank),
    )
    for options in (*NORMALIZERS, {"ratio_level": "sequence", "normalizer": "per_sequence_then_mean", "beta": 0.1}):
        head, case, wanted, exact = small(options, np.float32)
        leaves = (head["hidden"][:, positions] + 0).requires_grad_(), (head["weight"][columns] + 0).requires_grad_()
        groups = place.groups["dp_group"], place.groups["tp_group"]
        result = recipe["context_parallel_loss"](*leaves, head["bias"][columns], positions, *groups, **case)
        assert result.loss.item() == pytest.approx(wanted.loss, abs=1e-5)
        own = (slice(None), positions.cpu().numpy())
        assert_gradients(place, torch.autograd.grad(result.loss, leaves), exact, own, columns, 2e-5)


def run_all(grids, both):
    if ARGS.device == "cuda":  # where each new set of options compiles, in every rank
        same_bits(grids, 300, 1536, 151936, 16)
        every_route(both, "entropy bonus", "recomputed", "supports", "exact KL and score ids")
        the_vocabulary_walk(grids[0])
        return
    same_bits(grids, 5, 16, 4 * 70, 4)
    every_route(grids[0])
    for scenario in (every_route, a_caller_may_sum_the_hidden_gradient, scoring, preflights, dtensors):
        scenario(both)
    the_vocabulary_walk(grids[0])
    collectives_are_small_and_do_not_depend_on_the_data(both)
    the_context_parallel_recipe(both)
