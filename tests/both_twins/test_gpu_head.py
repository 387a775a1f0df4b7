"""What only a GPU can show of the linear head: real sizes, races, memory, syncs and graphs."""

import contextlib
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from batches import random_supports, relative_error
from heads import float32_of, logits_of, make_case, make_head, score_id_routes, walking
from surrogates import damped
from twins import Twin, capturing, numpy, require, tensor

import grpo_torch
from grpo_jax import autodiff
from grpo_jax.arrays import xp
from grpo_jax.distributed.axes import MeshAxes
from grpo_jax.semantics.arguments.operands import from_head
from grpo_jax.semantics.arguments.requests import parse_loss
from grpo_jax.semantics.objective import Plan
from grpo_jax.semantics.records import Inputs

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def averaged(logp, old_logp, advantage, score_logps):
    return 1e-3 * score_logps.mean()


def random_head(tokens, hidden_size, vocab):
    seeded = torch.Generator("cuda").manual_seed(0)
    hidden, weight = (
        torch.randn(*shape, hidden_size, device="cuda", generator=seeded, dtype=torch.bfloat16)
        for shape in (tokens, (vocab,))
    )
    return hidden, weight.mul_(4 / hidden_size**0.5), torch.randint(vocab, tokens, device="cuda", generator=seeded)


@pytest.mark.parametrize(("vocab", "walks"), [(50257, False), (151936, False), (50257, True)])
@pytest.mark.large(gib=16)
def test_the_linear_head_is_as_accurate_as_full_logits(tuned, vocab, walks):
    seeded = torch.Generator("cuda").manual_seed(0)
    hidden, weight = (
        torch.randn(*shape, 64, device="cuda", generator=seeded).bfloat16() / 2 for shape in ((2, 1500), (vocab,))
    )
    ids = torch.randint(vocab, (2, 1500), device="cuda", generator=seeded)
    # With one slope for all tokens, the full logits' error would be the luck of a single rounding.
    mask, advantages = ids % 8 != 0, torch.rand(2, 1500, device="cuda", generator=seeded).exp2() * (ids % 2 - 0.5)

    def by_logits(dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (hidden, weight)]
        logps = (
            (leaves[0] @ leaves[1].T)
            .to(torch.promote_types(dtype, torch.float32))
            .log_softmax(-1)
            .gather(-1, ids[..., None])
        )
        return [numpy(g) for g in torch.autograd.grad((logps[..., 0] * -advantages)[mask].mean(), leaves)]

    given = {"hidden": hidden, "weight": weight, "action_ids": ids, "completion_mask": mask, "advantages": advantages}
    given = {name: numpy(value) for name, value in given.items()}
    with walking(tuned.package) if walks else contextlib.nullcontext():
        given |= {"single_pass": False, "chunk_tokens": 2048} if walks else {}  # JAX would hold them all
        first, second = (tuned.loss("linear_grpo_loss", ("hidden", "weight"), **given) for _ in range(2))
    for ours, again, full, exact in zip(
        first.grads, second.grads, by_logits(torch.bfloat16), by_logits(torch.float64), strict=True
    ):
        assert relative_error(ours, exact) < 1.05 * relative_error(full, exact) < 1e-2 and (ours == again).all()


@pytest.mark.large(gib=6)
def test_float32_logits_are_exact_and_keep_their_bits_in_any_batch(tuned):
    """Every program takes many tiles here, which is where a race would show."""
    hidden, weight, ids = random_head((2, 1301), 1536, 50257)
    exact = (hidden[1, :300].double() @ weight.double().T).log_softmax(-1).gather(-1, ids[1, :300, None])[:, 0]
    given = {"hidden": numpy(hidden), "weight": numpy(weight), "action_ids": numpy(ids.int())}
    given["logits_dtype"] = float32_of(tuned)
    whole = tuned.values("linear_token_logps", **given)
    assert np.abs(whole[1, :300] - numpy(exact)).max() < 1e-4
    few = {**given, **{name: given[name][1, 77:94] for name in ("hidden", "action_ids")}}
    np.testing.assert_array_equal(tuned.values("linear_token_logps_and_entropy", **few)[0], whole[1, 77:94])
    result = tuned.loss("linear_grpo_loss", ["hidden"], **given, advantages=np.float32([0, 1]), chunk_tokens=1000)
    np.testing.assert_array_equal(result.logps, whole)


def test_an_exact_kl_and_score_ids_at_a_real_size(tuned):
    """Against float64 on the same logits, with a teacher so near that the KL is about 1e-4."""
    hidden, weight, ids = random_head((2, 150), 256, 151936)
    ref_hidden = (hidden + 0.004 * hidden.flip(1)).to(hidden.dtype)
    further = ((ids[..., None] + torch.arange(300, device="cuda") ** 2 % 1009) % 151936).int()  # with repeats
    leaves = [x.double().requires_grad_() for x in (hidden, weight)]
    logps, ref_logps = (
        (leaves[0] @ leaves[1].T).log_softmax(-1),
        (ref_hidden.double() @ weight.double().T).log_softmax(-1),
    )
    kl = (logps.exp() * (logps - ref_logps)).sum(-1)
    loss = 20 * kl.mean() + 1e-3 * logps.gather(-1, further.long()).mean()
    given = {"hidden": hidden, "weight": weight, "ref_hidden": ref_hidden, "ref_weight": weight, "score_ids": further}
    given = {name: numpy(x) for name, x in {**given, "action_ids": ids.int()}.items()}
    given |= {
        "beta": 20.0,
        "kl_estimator": "exact",
        "logits_dtype": "float32",
        "chunk_tokens": 256,
        "surrogate": averaged,
    }
    first, second = (tuned.loss("linear_grpo_loss", ("hidden", "weight"), **given) for _ in range(2))
    assert 3e-5 < kl.mean() < 3e-4
    np.testing.assert_allclose(first.per_sequence_kl, numpy(kl.sum(1)), rtol=1e-3)
    for ours, again, exact in zip(first.grads, second.grads, torch.autograd.grad(loss, leaves), strict=True):
        assert relative_error(ours, numpy(exact)) < 2**-8 and (ours == again).all()


@pytest.mark.large(gib=4)
def test_memory():
    hidden, weight, ids = random_head((32, 512), 1536, 151936)

    def peak(run):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / MIB

    def step(**options):
        leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        grpo_torch.linear_grpo_loss(*leaves, action_ids=ids, advantages=ids[:, 0], **options).loss.backward()

    assert peak(lambda: grpo_torch.linear_token_logps(hidden, weight, ids)) < 200
    assert peak(lambda: step(chunk_tokens=1024)) + 200 < peak(step) < 1736
    assert peak(lambda: step(single_pass=False)) < 900


@pytest.mark.large(gib=12)
def test_pallas_shards_one_after_another():
    """vmap stands in for a mesh: it has the same collectives, and runs each shard's kernels in turn."""
    require("pallas")
    hidden, weight, ids = (jnp.asarray(numpy(x)) for x in random_head((2, 300), 1536, 151936))
    given = {"action_ids": ids % 151900, "advantages": jnp.float32([1, -2]), "vocab_size": 151900, "chunk_tokens": 512}
    request = parse_loss(
        xp, from_head(xp, hidden, weight, None), {**given, "num_vocab_tiles": 16, "logits_dtype": jnp.float32}
    )
    plan = Plan(request.scoring.softmax, request.objective.variant(), 0, single_pass=True)
    pipeline = autodiff._prepare(request.scoring, None)
    pipeline = dataclasses.replace(pipeline, conditions=pipeline.conditions._replace(wanted=Inputs(True, True)))

    def at_degree(tp):
        def shard(own, hidden, batch):
            axes = MeshAxes(jax.sharding.AbstractMesh((tp,), ("tp",)), (("v", ("tp",)),))
            done = pipeline._on(axes).evaluate(Inputs(hidden, own), None, batch, request.coefficients, plan)
            return done.stats.logps, done.summary.loss, *done.carried.gradients[:2]

        shards = jax.jit(jax.vmap(shard, (0, None, None), axis_name="tp"))
        *replicated, of_weight = shards(weight.reshape(tp, -1, 1536), hidden, request.scoring.batch)
        return *(np.asarray(x[-1], float) for x in replicated), np.asarray(of_weight.reshape(-1, 1536)[::16], float)

    whole, split = at_degree(1), at_degree(4)
    assert (split[0] == whole[0]).all() and split[1] == whole[1] != 0
    assert relative_error(split[2], whole[2]) < 2**-8 and relative_error(split[3], whole[3]) < 2**-8
    exact = (tensor(np.asarray(hidden[0])).double() @ tensor(np.asarray(weight[:151900])).double().T).log_softmax(-1)
    assert np.abs(whole[0][0] - numpy(exact)[np.arange(300), np.asarray(given["action_ids"][0])]).max() < 1e-4


def skewed_supports(tokens, vocab):
    """One to three ids each and id 7 in all of them, but for one support of 5,000."""
    rng = np.random.default_rng(0)
    lengths = np.where(np.arange(tokens) == 11, 5000, rng.integers(1, 4, tokens))
    offsets, ids = np.append(0, lengths.cumsum()), rng.integers(vocab, size=lengths.sum())
    ids[offsets[:-1]] = 7
    return {"support_ids": ids.astype(np.int32), "support_offsets": offsets.astype(np.int32)}


@pytest.mark.large(gib=8)
def test_supports_at_a_real_size_are_exact_and_repeat(twin):
    (hidden, weight, ids), supports = random_head((2, 700), 1000, 50257), skewed_supports(1400, 50257)
    leaves, owners = [x.double().requires_grad_() for x in (hidden, weight)], np.diff(supports["support_offsets"])
    outside = torch.ones(1400, 50257, dtype=torch.bool, device="cuda").scatter(1, ids.view(-1, 1), False)
    outside[np.repeat(np.arange(1400), owners), supports["support_ids"]] = False
    exact = (
        (leaves[0].flatten(0, 1) @ leaves[1].T)
        .masked_fill(outside, -torch.inf)
        .log_softmax(-1)
        .gather(1, ids.view(-1, 1))
    )
    given = {"hidden": numpy(hidden), "weight": numpy(weight), "action_ids": numpy(ids.int()), **supports}
    (logps, grads), (_, again) = (
        twin.pull(
            "linear_token_logps", ["hidden", "weight"], [np.ones((2, 700))], **given, logits_dtype=float32_of(twin)
        )
        for _ in range(2)
    )
    assert np.abs(numpy(logps).ravel() - numpy(exact).ravel()).max() < 2e-5
    for actual, second, wanted in zip(grads, again, torch.autograd.grad(exact.sum(), leaves), strict=True):
        assert relative_error(actual, numpy(wanted)) < 2**-8 and (actual == second).all()


def small_step(options, trained):
    """A function that gives the gradients, with NaN in the masked hidden states."""
    head = make_head()
    case = Twin("triton").convert(make_case(logits_of(head), **options))
    case["advantages"][1] = 0
    hidden, weight = tensor(head["hidden"]), tensor(head["weight"])
    hidden[~case["completion_mask"]] = torch.nan
    leaves = [x.requires_grad_() for x in (hidden, weight)[:trained]]
    return lambda: torch.autograd.grad(grpo_torch.linear_grpo_loss(hidden, weight, **case).loss, leaves)


# (options, the inputs that are trained, syncs)
ROUTES = {
    "single pass": ({"chunk_tokens": 8}, 2, 1),
    "frozen": ({"single_pass": False, "chunk_tokens": 8}, 1, 1),
    "one chunk": ({"single_pass": False}, 2, 1),
    "recomputed": ({"single_pass": False, "chunk_tokens": 8}, 2, 1),
    "a function": ({"surrogate": damped, "extras": {"pull": 0.1}, "temperature": np.float32([1, 2, 3, 4])}, 2, 1),
    "supports": ({"support_ids": random_supports((4, 3), 300)}, 2, 0),
    "an exact KL and score ids": (score_id_routes((4, 3), 72, 300)["exact KL and score ids"][0], 2, 1),
}


@pytest.mark.parametrize("route", ROUTES)
def test_syncs_and_graph_capture(route, monkeypatch):
    waits, to_list = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda counts: waits.append(counts) or to_list(counts))
    options, trained, syncs = ROUTES[route]
    gradients, stream, graph = small_step(options, trained), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            eager = gradients()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # A wait in the backward pass's thread may warn elsewhere.
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= len(waits)
    assert len(waits) == syncs
    with capturing(graph):
        captured = gradients()
    graph.replay()
    for actual, wanted in zip(captured, eager, strict=True):
        assert relative_error(numpy(actual), numpy(wanted).astype(float)) < 2**-8
