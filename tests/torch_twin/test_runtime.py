"""Strides, in-place gradients, and autograd's rules and modes."""

import numpy as np
import pytest
import torch
from batches import assert_matches, assert_same_bits, batch, expected, relative_error, with_ref_logps, without
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from twins import BFLOAT16, DEVICE, numpy, step, tensor

import grpo_torch


def in_a_frame(x):
    frame = x.new_zeros([size + 3 for size in x.shape])
    view = frame[tuple(slice(1, 1 + size) for size in x.shape)]
    return view.copy_(x)


VIEWS = {
    "sliced": in_a_frame,
    "tokens first": lambda x: x.transpose(0, min(x.ndim - 1, 1)).contiguous().transpose(0, min(x.ndim - 1, 1)),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("mode", [{}, {"single_pass": True}, {"inplace_backward": True}], ids=str)
def test_views_give_the_contiguous_bits(torch_twin, view, mode):
    case = batch((4, 3, 520), **mode)
    viewed = {k: VIEWS[view](v) if isinstance(v, torch.Tensor) else v for k, v in torch_twin.convert(case).items()}
    assert_same_bits(step(torch_twin, viewed), torch_twin.loss(**case))


def test_expanded_inputs_and_upstream_gradients(torch_twin):
    case = batch()
    row, ids = tensor(case["policy_logits"][:1]).requires_grad_(), tensor(case["action_ids"])
    grads = [
        torch.autograd.grad(grpo_torch.token_logps(logits, ids, backend=torch_twin.backend).sum(), row)[0]
        for logits in (row.expand(4, 3, 37), row.repeat(4, 1, 1))
    ]
    assert grads[0].abs().max() > 0.1
    torch.testing.assert_close(*grads)
    with pytest.raises(ValueError, match="overlap"):
        grpo_torch.token_logps(row.expand(4, 3, 37), ids, inplace_backward=True)


@pytest.mark.parametrize("single_pass", [False, True])
def test_inputs_are_left_alone(torch_twin, single_pass):
    case = batch(single_pass=single_pass)
    given = torch_twin.convert(case)
    step(torch_twin, given)
    for name, value in case.items():
        np.testing.assert_array_equal(numpy(given[name]), value)


def test_inplace_backward_takes_the_logits_memory_once(torch_twin):
    for _ in range(3):  # on a GPU, the later calls launch kept handles
        given = torch_twin.convert(batch(inplace_backward=True))
        logits = given["policy_logits"].requires_grad_()
        loss = torch_twin.call("grpo_loss", **given).loss
        (grad,) = torch.autograd.grad(loss, logits, retain_graph=True)
        assert grad.data_ptr() == logits.data_ptr() and relative_error(numpy(grad), expected(batch()).grad) < 2e-5
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("name", ["policy_logits", "action_ids", "completion_mask", "old_logps", "rewards"])
def test_a_change_before_backward_raises_or_does_not_matter(torch_twin, name):
    case = batch(single_pass=True)
    for _ in range(3):
        given = torch_twin.convert({**case, "action_ids": case["action_ids"].astype(np.int64)})
        logits = given["policy_logits"].requires_grad_()
        loss = torch_twin.call("grpo_loss", **given).loss
        given[name].detach().zero_()
        loss *= 2
        if name in ("policy_logits", "action_ids"):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        else:
            loss.backward()
            assert relative_error(numpy(logits.grad), 2 * expected(case).grad) < 2e-5


def test_a_second_derivative_raises(torch_twin):
    given = torch_twin.convert(batch())
    logits = given["policy_logits"].requires_grad_()
    (grad,) = torch.autograd.grad(torch_twin.call("grpo_loss", **given).loss, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (grad.square().sum() + logits.sum()).backward()


def scored_by_every_function(twin, given):
    logits, ids, mask = (given[name] for name in ("policy_logits", "action_ids", "completion_mask"))
    rest, weight = without(given, "policy_logits", "action_ids"), torch.eye(37, device=DEVICE)
    logps = twin.call("token_logps", logits=logits, action_ids=ids, mask=mask)
    return [
        twin.call("grpo_loss", **given).loss,
        twin.call("distributed_grpo_loss", **given, num_vocab_tiles=1).loss,
        twin.call("linear_grpo_loss", hidden=logits, weight=weight, action_ids=ids, **rest).loss,
        twin.call("grpo_loss_from_logps", logps=logps, **rest).loss,
    ]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_every_repeated_call_is_right_without_autograd(torch_twin, mode):
    """Each of these arguments is cast on its way in: bfloat16 log-probabilities, int32 ids, masks and counts."""
    for seed in range(3):
        case = with_ref_logps(batch(seed=seed))
        case |= {
            "old_logps": case["old_logps"].astype(BFLOAT16),
            "completion_mask": case["completion_mask"].astype(int),
        }
        with mode():
            given = torch_twin.convert(case)
            losses = scored_by_every_function(torch_twin, {**given, "denominator": given["completion_mask"].sum()})
        assert [loss.item() for loss in losses] == pytest.approx([expected(case).loss] * 4, abs=2e-6)


def test_constants_made_in_inference_mode_can_be_trained_on(torch_twin):
    case = with_ref_logps(batch(single_pass=True))
    with torch.inference_mode():
        given = torch_twin.convert(without(case, "policy_logits"))
    assert_matches(step(torch_twin, {**given, "policy_logits": tensor(case["policy_logits"])}), expected(case))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_is_refused(torch_twin, requires_grad):
    given = torch_twin.convert(with_ref_logps(without(batch(), "old_logps")))
    logits, ids = given.pop("policy_logits").requires_grad_(requires_grad), given.pop("action_ids")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(logits, torch.ones_like(logits))
        calls = {
            "grpo_loss": {"policy_logits": dual, "action_ids": ids, **given},
            "token_logps": {"logits": dual, "action_ids": ids},
            "ratio_kl": {"policy_logits": dual, "ref_logits": logits, "action_ids": ids},
            "grpo_loss_from_logps": {"logps": dual[..., 0], **given},
            "linear_grpo_loss": {"hidden": logits, "weight": dual[0], "action_ids": ids % 3, **given},
            "distributed_grpo_loss": {"policy_logits": dual, "action_ids": ids, "num_vocab_tiles": 1, **given},
        }
        for name, arguments in calls.items():
            with pytest.raises(NotImplementedError, match="is a dual tensor"):
                torch_twin.call(name, **arguments)


def test_autocast_checkpointing_and_the_default_dtype_change_no_bit(torch_twin):
    case = batch(entropy_coef=0.1, single_pass=True)
    wanted = torch_twin.loss(**case)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same_bits(torch_twin.loss(**case), wanted)
    recomputed = step(
        torch_twin, torch_twin.convert(case), lambda **k: checkpoint(grpo_torch.grpo_loss, use_reentrant=False, **k)
    )
    assert_same_bits(recomputed, wanted)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_bits(torch_twin.loss(**case), wanted)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_on_another_device_is_named():
    given = {name: tensor(value) for name, value in batch().items()}
    with pytest.raises(ValueError, match="old_logps is on meta"):
        grpo_torch.grpo_loss(**{**given, "old_logps": given["old_logps"].to("meta")})
