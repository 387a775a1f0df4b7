"""The linear head against the reference on float64 logits."""

import jax
import numpy as np
import pytest
import torch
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
from twins import BFLOAT16, DEVICE, numpy, tensor

import grpo_jax
import grpo_torch
from grpo_jax.semantics.reference import Distribution

HEAD = ("hidden", "weight", "bias")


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


def chain(head, of_logits):
    hidden, weight = head["hidden"].astype(np.float64), head["weight"].astype(np.float64)
    return of_logits @ weight, np.einsum("btv,bth->vh", of_logits, hidden), of_logits.sum((0, 1))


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


def test_torch_multiplies_only_what_it_must():
    head, case, _ = head_case()
    leaves = {name: tensor(value) for name, value in head.items() if name != "bias"}
    for trained, matmuls in (("hidden", 2), ("weight", 3)):
        leaves[trained].requires_grad_()
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            given = {name: tensor(value) for name, value in case.items()}
            grpo_torch.linear_grpo_loss(**leaves, **given, backend="native").loss.backward()
        assert counter.get_total_flops() == matmuls * 2 * case["completion_mask"].sum() * 133 * 7


@pytest.mark.parametrize(("wrt", "matmuls"), [((0,), 2), ((0, 1), 3)])
def test_jax_has_no_other_matmuls(wrt, matmuls):
    head, case, _ = head_case()
    step = jax.grad(lambda h, w: grpo_jax.linear_grpo_loss(h, w, **case, backend="xla").loss, wrt)
    text = jax.jit(step).lower(head["hidden"], head["weight"]).as_text()
    assert text.count("dot_general") == matmuls + 1  # a second loop scores the tokens that have no slope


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
