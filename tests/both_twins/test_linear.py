"""The linear head against the reference on float64 logits."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
import torch.utils.flop_counter
from batches import (
    assert_logps,
    assert_same_bits,
    batch,
    expected,
    logps_of,
    packed,
    relative_error,
    with_ref_logps,
    without,
)
from heads import HEAD, chain
from twins import BFLOAT16, DEVICE, Twin, numpy, tensor

import grpo_jax
import grpo_jax.sources.head
import grpo_torch
from grpo_jax.semantics.reference import Distribution


def head_case(dtype=np.float32, vocab=133, **options):
    """(the head, the other arguments, the logits)"""
    rng = np.random.default_rng(3)
    shapes = {"hidden": (4, 3, 7), "weight": (vocab, 7), "bias": (vocab,)}
    head = {name: (0.7 * rng.standard_normal(shape)).astype(dtype) for name, shape in shapes.items()}
    hidden, weight, bias = (head[name].astype(np.float64) for name in HEAD)
    logits, case = hidden @ weight.T + bias, with_ref_logps(batch((4, 3, vocab), **options))
    logps = logps_of(logits, case["action_ids"], options)
    noise = 0.1 * rng.standard_normal((2, 4, 3), np.float32)
    del case["policy_logits"]
    chunks = {"chunk_tokens": 4}  # several, the last one short
    return head, {**case, **chunks, "old_logps": logps + noise[0], "ref_logps": logps + noise[1]}, logits


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"normalizer": "per_sequence_then_mean", "entropy_coef": 0.1, "softcap": 5.0, "vocab_size": 130}, 1),
        ({"ratio_level": "sequence", "surrogate": "sapo"}, 2),
    ],
)
def test_loss_and_gradients(twin, options, passes):
    head, case, logits = head_case(**options)
    wanted = expected({**case, "policy_logits": logits})
    dirty = np.where(case["completion_mask"][..., None], head["hidden"], np.float32(np.nan))
    runs = [twin.loss("linear_grpo_loss", HEAD, -3.0, **{**head, "hidden": dirty}, **case) for _ in range(2)]
    assert runs[0].provenance["passes"] == passes and runs[0].loss == pytest.approx(wanted.loss, abs=2e-6)
    assert_logps(runs[0].logps, wanted.logps)
    for first, second, exact in zip(runs[0].grads, runs[1].grads, chain(head, -3 * wanted.grad), strict=True):
        assert relative_error(first, exact) < 2e-5
        np.testing.assert_array_equal(first, second)


def test_packed_offset_and_a_frozen_head(portable):
    head, case, logits = head_case()
    exact = chain(head, expected({**case, "policy_logits": logits}).grad)[0]
    flat = packed({**case, "policy_logits": head["hidden"]})
    result = portable.loss("linear_grpo_loss", ["hidden"], **{**head, "hidden": flat.pop("policy_logits")}, **flat)
    assert relative_error(result.grad[:-2], exact[case["completion_mask"]]) < 2e-5
    frame = [(0, 0), (1, 2), (0, 0)]
    wide = {**head, "hidden": np.pad(head["hidden"], frame, constant_values=np.nan)}
    result = portable.loss("linear_grpo_loss", ["hidden"], **wide, **case, logits_offset=1)
    assert relative_error(result.grad, np.pad(exact, frame)) < 2e-5


def test_token_logps_and_entropy(twin):
    head, case, logits = head_case()
    ids, mask, seeds = case["action_ids"], case["completion_mask"], np.random.default_rng(0).random((2, 4, 3))
    rows, policy = {"action_ids": ids, "mask": mask, "temperature": 0.8, "chunk_tokens": 4}, Distribution(logits, 0.8)
    (logps, entropy), grads = twin.pull("linear_token_logps_and_entropy", HEAD, seeds, **head, **rows)
    assert_logps(numpy(logps), policy.logps(ids) * mask)
    assert_logps(numpy(entropy), policy.entropy * mask)
    for actual, exact in zip(grads, chain(head, policy.pullback(ids, *(seeds * mask))), strict=True):
        assert relative_error(actual, exact) < 2e-5
    assert_logps(twin.values("linear_token_logps", **head, **rows), numpy(logps))


def test_nothing_active(twin):
    head, case, _ = head_case(completion_mask=np.zeros((4, 3), bool))
    result = twin.loss("linear_grpo_loss", HEAD, **head, **case)
    assert result.loss == 0 and not any(grad.any() for grad in result.grads)


@pytest.mark.parametrize(("dtype", "scale", "bound"), [(BFLOAT16, 1.0, 2e-2), (np.float16, 65536.0, 3e-3)])
def test_16_bit_states_with_float32_master_weights(portable, dtype, scale, bound):
    head, case, logits = head_case(dtype, clip_eps=1.0, denominator=1e6)
    master = {**head, "weight": head["weight"].astype(np.float32)}
    result = portable.loss("linear_grpo_loss", HEAD, scale, **master, **case)
    assert [grad.dtype for grad in result.grads] == [dtype, np.float32, dtype]
    for actual, exact in zip(result.grads, chain(head, expected({**case, "policy_logits": logits}).grad), strict=True):
        assert relative_error(actual, scale * exact) < bound


def test_autocast_tied_weights_and_a_second_backward(torch_twin):
    head, case, _ = head_case(clip_eps=1.0)
    weight, given = tensor(head["weight"]).requires_grad_(), torch_twin.convert(case)

    def hidden():
        return torch.tanh(weight[given["action_ids"].roll(1, 1)])

    with torch.autocast(DEVICE.type, torch.bfloat16):
        fused = grpo_torch.linear_grpo_loss(hidden(), weight, **given, backend=torch_twin.backend).loss
        full = grpo_torch.grpo_loss(
            hidden() @ weight.T, **without(given, "chunk_tokens"), backend=torch_twin.backend
        ).loss
    wanted = numpy(torch.autograd.grad(full, weight)[0])
    for scale in (2.0, 1.0):
        actual = numpy(torch.autograd.grad(scale * fused, weight, retain_graph=True)[0])
        assert relative_error(actual, scale * wanted) < 1e-2


GSPO, IDLE = {"ratio_level": "sequence", "surrogate": "sapo"}, {"beta": 0.0, "rewards": np.float32([1, 1, 0, 1])}
# (options, the inputs that are trained, matmuls for a token that may have a gradient)
COSTS = {
    "trained": ({}, 2, 3),
    "frozen": ({}, 1, 2),
    "frozen GSPO": ({**GSPO, "return_entropy": True}, 1, 2),
    "GSPO": (GSPO, 2, 4),
    "GSPO in one chunk": ({**GSPO, "chunk_tokens": 12, "entropy_coef": 0.1}, 2, 3),
    "equal rewards": (IDLE, 2, 3),
    "equal rewards, beta on the device": ({**IDLE, "beta": np.array(0.0, np.float32)}, 2, 3),
    "equal rewards, frozen GSPO": ({**IDLE, **GSPO}, 1, 2),
    "equal rewards, one chunk": ({**IDLE, **GSPO, "chunk_tokens": None}, 2, 3),
    "zero weights": ({"beta": 0.0, "token_weights": np.float32([0, 0, 1, 2])}, 2, 3),
}


def torch_matmuls(run):
    """For each token, at the sizes of `head_case`."""
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        outcome = run()
    return outcome, counter.get_total_flops() / (2 * 133 * 7)


@pytest.mark.parametrize("name", COSTS)
def test_torch_multiplies_only_what_it_must(name):
    (options, trained, matmuls), (head, case, logits) = COSTS[name], head_case()
    case, tokens = {**case, **options}, case["completion_mask"].sum(1)
    result, counted = torch_matmuls(lambda: Twin("native").loss("linear_grpo_loss", HEAD[:trained], **head, **case))
    idle = tokens[:2].sum() if case["beta"] == 0 else 0
    assert counted == matmuls * (tokens.sum() - idle) + idle and result.provenance["matmuls"] == matmuls
    wanted = expected({**case, "beta": float(case["beta"]), "policy_logits": logits})
    assert_logps(result.logps, wanted.logps)
    assert all(relative_error(*pair) < 2e-5 for pair in zip(result.grads, chain(head, wanted.grad), strict=False))


@pytest.mark.parametrize(("seeded", "hint", "matmuls"), [(1, False, 2), (2, True, 3)], ids=["logged", "bonus"])
def test_what_entropy_costs_a_frozen_head(seeded, hint, matmuls):
    head, case, _ = head_case()
    given = {**head, "action_ids": case["action_ids"], "chunk_tokens": 4, "entropy_bonus": hint}
    pull = functools.partial(Twin("native").pull, "linear_token_logps_and_entropy", HEAD[:1], np.ones((seeded, 4, 3)))
    assert torch_matmuls(lambda: pull(lambda outputs: outputs[:seeded], **given))[1] == matmuls * 12


@pytest.mark.parametrize("name", ["trained", "frozen", "frozen GSPO", "GSPO", "GSPO in one chunk"])
def test_jax_has_no_other_matmuls(name):
    (options, trained, matmuls), (head, case, _) = COSTS[name], head_case()
    given = {**case, **options, "backend": "xla"}
    step = jax.value_and_grad(lambda h, w: grpo_jax.linear_grpo_loss(h, w, **given).loss, tuple(range(trained)))
    text = jax.jit(step).lower(head["hidden"], head["weight"]).as_text()
    assert text.count("dot_general") == matmuls + (matmuls < 4)  # one more loop scores the tokens that have no slope


def test_a_sequence_level_ratio_moves_a_token_whose_own_weight_is_zero(portable):
    head, case, logits = head_case(beta=0.0, token_weights=np.float32([[0, 0, 0]] + [[0, 1, 1]] * 3), **GSPO)
    exact = chain(head, expected({**case, "policy_logits": logits}).grad)[0]
    assert (
        exact[1:, 0].any()
        and relative_error(portable.loss("linear_grpo_loss", HEAD[:1], **head, **case).grad, exact) < 2e-5
    )


@pytest.mark.parametrize("active", [5, 11, 12])
def test_jax_holds_one_chunk_in_smaller_ones_when_few_tokens_are_active(active, monkeypatch):
    monkeypatch.setattr(grpo_jax.sources.head, "SMALL_CHUNK_TOKENS", 5)  # so the sizes are 5, 6 and 12
    head, case, logits = head_case(vocab=131, completion_mask=np.arange(12).reshape(4, 3) >= 12 - active, **GSPO)
    result = Twin("xla").loss("linear_grpo_loss", HEAD, **head, **{**case, "chunk_tokens": 12})
    exact = chain(head, expected({**case, "policy_logits": logits}).grad)
    assert all(relative_error(*pair) < 2e-5 for pair in zip(result.grads, exact, strict=True))


def test_a_frozen_float16_head_keeps_small_gradients(portable):
    head, case, logits = head_case(np.float16, clip_eps=1.0, denominator=1e6)
    result = portable.loss("linear_grpo_loss", HEAD[:1], 65536.0, **head, **case)
    assert relative_error(result.grad, 65536 * chain(head, expected({**case, "policy_logits": logits}).grad)[0]) < 3e-3


@pytest.mark.parametrize("trained", [1, 2], ids=["frozen", "one chunk"])
def test_what_a_forward_pass_carries_survives_checkpoints_and_a_second_backward(torch_twin, trained):
    head, case, logits = head_case()
    leaves, ids = [tensor(head[name]).requires_grad_(i < trained) for i, name in enumerate(HEAD)], case["action_ids"]

    def score(hidden, weight, bias):
        return grpo_torch.linear_token_logps(hidden, weight, tensor(ids), bias=bias, backend=torch_twin.backend)

    exact = chain(head, Distribution(logits).pullback(ids, 2.0))
    for logps in (score(*leaves), torch.utils.checkpoint.checkpoint(score, *leaves, use_reentrant=False)):
        total = logps.mul_(2).sum()
        for _ in range(2):
            grads = torch.autograd.grad(total, leaves[:trained], retain_graph=True)
            assert all(relative_error(numpy(a), b) < 2e-5 for a, b in zip(grads, exact, strict=False))


def test_recomputing_gives_the_same_loss(portable):
    head, case, _ = head_case()
    one, two = (portable.loss("linear_grpo_loss", HEAD, **head, **case, single_pass=flag) for flag in (True, False))
    assert_same_bits(one, two, ("logps",))
    assert two.provenance["passes"] == 2 and relative_error(two.grads[1], one.grads[1]) < 1e-6


@pytest.mark.parametrize("single_pass", [False, True])
def test_tokens_whose_only_slope_is_the_entropy_s(twin, single_pass):
    head, case, logits = head_case(entropy_coef=0.5, beta=0.0, single_pass=single_pass)
    case["rewards"][:2] = 1
    wanted = expected({**case, "policy_logits": logits}).grad
    result = twin.loss("linear_grpo_loss", HEAD, **head, **case)
    assert relative_error(result.grad[:2], chain(head, wanted)[0][:2]) < 2e-5
    assert relative_error(result.grads[1], chain(head, wanted)[1]) < 2e-5
