"""What only a GPU can show: real sizes, memory, syncs, graphs and kept kernel handles."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from batches import (
    assert_logps,
    assert_matches,
    assert_same_bits,
    batch,
    check,
    expected,
    matching_score_ids,
    packed,
    relative_error,
    with_ref_logps,
)
from twins import BFLOAT16, Twin, capturing, fields, numpy

import grpo_jax
import grpo_torch
from grpo_jax.semantics.records import Backward, Batch, Slopes, Softmax
from grpo_jax.semantics.reference import Distribution
from grpo_torch import bridge

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def tensors(case):
    given = Twin("triton").convert({**case, "action_ids": case["action_ids"].astype(np.int64)})
    given["policy_logits"].requires_grad_()
    return given


def step(given, function=grpo_torch.grpo_loss):
    result = function(**given)
    return result, torch.autograd.grad(result.loss, given["policy_logits"])[0]


def finished(result, grad):
    return fields(result, grad=numpy(grad))


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        (1025, np.float32),
        (32768, np.float16),
        (50257, BFLOAT16),
        (128256, np.float32),
        (151936, BFLOAT16),
        (1000003, np.float32),
    ],
)
def test_real_vocabularies(tuned, vocab, dtype):
    case = batch((2, 3, vocab), dtype=dtype, entropy_coef=0.01, temperature=0.8, denominator=1e-3)
    two, one = check(tuned, case), check(tuned, {**case, "single_pass": True})
    assert_same_bits(one, two, ("loss", "logps"))
    exact = check(tuned, {**case, "kl_estimator": "exact_forward" if vocab % 2 else "exact", "beta": 2.0})
    assert_same_bits(exact, two, ("logps", "per_sequence_policy"))


@pytest.mark.large(gib=4)
def test_many_rows_keep_their_bits_in_a_single_pass(tuned):
    """More rows than fit on the chip at once, twice over, which is where a race would show."""
    logits = torch.randn(4, 300, 151936, device="cuda", dtype=torch.bfloat16) * 3
    case = {
        **with_ref_logps(batch((4, 300, 64), clip_eps=1e9)),
        "policy_logits": logits if tuned.is_torch else bridge.to_jax(logits),
    }
    case["ref_logps"], case["old_logps"] = (case[name] * 0.1 - 16 for name in ("ref_logps", "old_logps"))
    two, one, again = (tuned.loss(**case, single_pass=flag) for flag in (False, True, True))
    assert_same_bits(one, two, ("loss", "logps"))
    assert (one.grad.view(np.uint16) == again.grad.view(np.uint16)).all()
    assert relative_error(one.grad[:, ::7], two.grad[:, ::7].astype(np.float64)) < 1e-4


@pytest.mark.large(gib=8)
@pytest.mark.parametrize("tiles", [None, 8])
@pytest.mark.parametrize("estimator", ["exact", "exact_forward"])
def test_many_rows_of_an_exact_kl(tuned, estimator, tiles):
    """More rows than fit on the chip at once, with masked rows and a whole tile of padding between them."""
    vocab, ids = 130001, torch.arange(600, device="cuda")[:, None] * 216
    logits = torch.randn(600, 1, 151936, device="cuda", dtype=torch.bfloat16) * 3
    ref_logits, mask = logits + torch.randn_like(logits), ids % 7 != 0
    exact = logits.double().requires_grad_()
    lead, other = (x[..., :vocab].log_softmax(-1) for x in (exact, ref_logits.double()))
    lead, other = (lead, other) if estimator == "exact" else (other, lead)
    kl = ((lead.exp() * (lead - other)).sum(-1) * mask)[:, 0]
    (gradient,) = torch.autograd.grad(kl.sum() / mask.sum(), exact)

    logits[..., vocab:], ref_logits[~mask] = torch.nan, torch.nan
    arrays = {"policy_logits": logits, "ref_logits": ref_logits, "action_ids": ids.int(), "completion_mask": mask}
    case = {name: x if tuned.is_torch else bridge.to_jax(x) for name, x in arrays.items()}
    case |= {"beta": 1.0, "kl_estimator": estimator, "vocab_size": vocab}
    if tiles:
        mesh = {"mesh": jax.sharding.Mesh(jax.devices()[:1], "x"), "logits_spec": jax.P()}
        case |= {"name": "distributed_grpo_loss", "num_vocab_tiles": tiles, **({} if tuned.is_torch else mesh)}
    actual, again = tuned.loss(**case), tuned.loss(**case)
    np.testing.assert_allclose(actual.per_sequence_kl, numpy(kl), rtol=2e-5)
    assert relative_error(actual.grad[::5], numpy(gradient[::5])) < tuned.rounding(BFLOAT16)
    assert (actual.grad.view(np.uint16) == again.grad.view(np.uint16)).all()


def test_more_than_65535_tokens_in_a_sequence(twin):
    case = batch((2, 70000, 5), single_pass=True, clip_eps=1e9)
    result, wanted = twin.loss(**case), expected(case)
    assert result.loss == pytest.approx(wanted.loss, abs=1e-6) and relative_error(result.grad, wanted.grad) < 2e-5


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.large(gib=26)
def test_more_than_2_to_the_32_elements(tuned, single_pass):
    rows, vocab, seen = 28672, 151936, [0, 14200, 28300, 28671]
    logits = torch.empty(1, rows, vocab, device="cuda", dtype=torch.bfloat16).normal_()
    ids = torch.arange(rows, device="cuda")[None] * 5
    wanted = Distribution(numpy(logits[0, seen]))
    function = grpo_torch.grpo_loss if tuned.is_torch else bridge.jax_grpo_loss
    result = function(
        logits.requires_grad_(), None, ids, advantages=-torch.ones(1, device="cuda"), single_pass=single_pass
    )
    (grad,) = torch.autograd.grad(result.loss, logits)
    assert_logps(numpy(result.logps[0, seen]), wanted.logps(5 * np.array(seen)))
    assert relative_error(numpy(grad[0, seen]), wanted.pullback(5 * np.array(seen), 1 / rows)) < 2**-8


def test_pallas_shards_one_after_another():
    rng, vocab, kernels = np.random.default_rng(0), 151936, grpo_jax.kernels.BACKENDS.load("pallas", "gpu")
    logits = jnp.asarray(3 * rng.standard_normal((2, 16, vocab), np.float32), jnp.bfloat16)
    ids, seeds = (
        jnp.asarray(rng.integers(151665, size=(2, 16))),
        jnp.asarray(rng.standard_normal((2, 2, 16)), jnp.float32),
    )
    softmax, outcomes = Softmax(None, 151665, entropy=True), []
    tokens = Batch(ids, inverse_temperature=jnp.full(ids.shape, 1.25))
    for degree in (1, 2, 4, 8):
        shards = [
            (shard, jnp.int32(rank * vocab // degree)) for rank, shard in enumerate(jnp.split(logits, degree, -1))
        ]
        tile_stats = jax.jit(lambda x, first, tiles=16 // degree: kernels.tile_stats(x, tokens, softmax, first, tiles))
        tiles = jnp.concatenate([tile_stats(*shard) for shard in shards])
        stats = jax.jit(kernels.merge_tiles, static_argnums=2)(tiles, tokens, softmax)
        gradient = jax.jit(
            lambda x, first, stats: kernels.row_gradient(x, Backward(tokens, stats, Slopes(*seeds)), softmax, first)
        )
        outcomes.append([*stats[:4], jnp.concatenate([gradient(*shard, stats) for shard in shards], -1)])
    wanted = Distribution(logits, 0.8, None, 151665)
    assert_logps(outcomes[0][0], wanted.logps(ids))
    assert relative_error(np.asarray(outcomes[0][-1]), wanted.pullback(ids, *np.asarray(seeds))) < 2**-8
    assert all((a == b).all() for other in outcomes[1:] for a, b in zip(other, outcomes[0], strict=True))


@pytest.mark.parametrize(
    ("options", "gradients"), [({}, 1), ({"single_pass": True}, 1), ({"inplace_backward": True}, 0)]
)
def test_memory_with_sliced_logits(options, gradients):
    given = tensors(batch((32, 256, 8), **options))
    for name in ("policy_logits", "ref_logits"):
        given[name] = torch.randn(32, 257, 4099, device="cuda", dtype=torch.bfloat16)[:, :-1].requires_grad_()
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(given)
        assert torch.cuda.max_memory_allocated() - before <= gradients * given["policy_logits"].nbytes + 2 * MIB


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


CALLS = {
    "plain": batch(),
    "single pass": batch(single_pass=True),
    "single pass by sequence": batch(single_pass=True, normalizer="per_sequence_then_mean"),
    "host boundaries": batch(samples_per_prompt=None, group_boundaries=[0, 1, 4]),
    "device boundaries": batch(samples_per_prompt=None, group_boundaries=np.array([0, 1, 4])),
    "device scalars": batch(beta=np.array(0.3, np.float32), denominator=np.array(9)),
    "packed": packed(batch(single_pass=True)),
    "an exact KL and score ids": batch(kl_estimator="exact", **matching_score_ids((4, 3), 37)),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_sync_and_graph_capture(torch_twin, name):
    case = CALLS[name]
    given = {**tensors(case), "backend": torch_twin.backend}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_sync():
        for _ in range(3):
            step(given)
    with capturing(graph):
        captured = step(given)
    given["policy_logits"].detach().mul_(0.9)
    graph.replay()
    actual = finished(*captured)
    assert_same_bits(actual, finished(*step(given)))
    assert relative_error(actual.grad, expected({**case, "policy_logits": numpy(given["policy_logits"])}).grad) < 2e-5


def test_no_sync_in_the_other_functions():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    given = tensors(batch((4, 3, 64), samples_per_prompt=8))
    logits, ids = given["policy_logits"], given["action_ids"]
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)  # gloo itself syncs
    try:
        groups = {"tp_group": torch.distributed.new_group([0, 1]), "dp_group": torch.distributed.new_group([0, 2])}
        with no_sync():
            result, _ = step({**given, **groups, "preflight": False}, grpo_torch.distributed_grpo_loss)
            sum(grpo_torch.ratio_kl(logits, given["ref_logits"], ids)).sum().backward()
            grpo_torch.group_advantages(given["rewards"], group_ids=ids[:, 0], ddof=1, nan_policy="omit")
    finally:
        torch.distributed.destroy_process_group()
    assert result.per_sequence_kl.shape == (8,)


def test_kept_handles_serve_every_new_shape_dtype_and_coefficient():
    """All calls are alive at once, and each differs from the last in something that must or must not recompile."""
    cases = []
    for seed, (sequences, length) in enumerate([(4, 3), (2, 1), (16, 16), (6, 17), (4, 3)]):
        for options in ({}, {"single_pass": True, "entropy_coef": 0.1 * seed}, {"denominator": np.array(7 + seed)}):
            case = batch((sequences, length, 1003), seed, beta=0.1 * seed, clip_eps=(0.1, 0.1 * seed), **options)
            case["rewards"] = (9 * case["rewards"]).astype((np.float32, np.float64, np.int64)[seed % 3])
            cases += [case, packed(case)]
    pending = [(given, grpo_torch.grpo_loss(**given)) for given in map(tensors, cases)]
    for (given, result), case in zip(pending, cases, strict=True):
        wanted = expected(case)
        grads = [torch.autograd.grad(result.loss * x, given["policy_logits"], retain_graph=True)[0] for x in (1, 2)]
        assert_matches(finished(result, grads[0]), wanted)
        assert relative_error(numpy(grads[1]), 2 * wanted.grad) < 2e-5


@pytest.mark.multi_gpu
def test_a_gpu_other_than_the_current_one():
    case = batch(single_pass=True)
    given = {k: v.detach().to("cuda:1") if isinstance(v, torch.Tensor) else v for k, v in tensors(case).items()}
    given["policy_logits"].requires_grad_()
    assert relative_error(numpy(step(given)[1]), expected(case).grad) < 2e-5 and torch.cuda.current_device() == 0
