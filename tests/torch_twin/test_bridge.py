"""DLPack both ways, and the twins against each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from batches import batch, expected, packed, relative_error
from twins import DEVICE, Twin, numpy, require

from grpo_torch import bridge


def tensors(case):
    return Twin("native").convert(case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool])
def test_a_round_trip_shares_memory(dtype):
    tensor = torch.arange(24, device=DEVICE).reshape(2, 1, 12).to(dtype)
    back = bridge.to_torch(bridge.to_jax(tensor))
    assert back.data_ptr() == tensor.data_ptr() and back.dtype == dtype and torch.equal(back, tensor)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :-1], lambda x: x.T, lambda x: x.ravel()[1:], lambda x: x[:1].expand(3, 5)]
)
def test_views_and_tensors_with_a_graph(view):
    tensor = view(torch.arange(20.0, device=DEVICE).reshape(4, 5).requires_grad_())
    np.testing.assert_array_equal(bridge.to_jax(tensor), numpy(tensor))


def test_copies_are_independent():
    tensor, array = torch.ones(64, device=DEVICE), jnp.ones(64)
    copied = bridge.to_jax(tensor, copy=True)
    tensor.zero_()
    bridge.to_torch(array, copy=True).zero_()
    assert copied.sum() == array.sum() == 64


def test_int64_is_never_wrapped():
    assert bridge.to_jax(torch.tensor([-100, 7], device=DEVICE)).tolist() == [-100, 7]
    with pytest.raises(ValueError, match="do not fit 32 bits"):
        bridge.to_jax(torch.tensor([2**32 + 5], device=DEVICE))


def test_the_jax_loss_in_torch_autograd_survives_later_changes(jax_twin):
    case = batch()
    given = tensors(case)
    logits = given["policy_logits"].requires_grad_()
    result = bridge.jax_grpo_loss(**given, backend=jax_twin.backend)
    for name in ("ref_logits", "action_ids", "old_logps", "rewards"):
        given[name].zero_()
    (3 * result.loss).backward(retain_graph=True)
    assert result.loss.item() == pytest.approx(expected(case).loss, abs=1e-6)
    assert relative_error(numpy(logits.grad), 3 * expected(case).grad) < 2e-5
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.loss.backward()


def test_it_checks_values_like_the_twins():
    given = tensors(batch())
    given["policy_logits"].requires_grad_()
    given["action_ids"][0, 0] = 37
    with pytest.raises(ValueError, match=r"action_ids\[0, 0\] is 37"):
        bridge.jax_grpo_loss(**given, check=True)
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(bridge.to_torch)(jnp.ones(2))


@pytest.mark.parametrize(("torch_backend", "jax_backend"), [("native", "xla"), ("triton", "pallas")])
@pytest.mark.parametrize("case", [batch(entropy_coef=0.1), packed(batch())], ids=["padded", "packed"])
def test_cross_check(case, torch_backend, jax_backend):
    require(torch_backend)
    require(jax_backend)
    report = bridge.cross_check(**tensors(case), torch_backend=torch_backend, jax_backend=jax_backend)
    assert (report.torch.provenance["backend"], report.jax.provenance["backend"]) == (torch_backend, jax_backend)
    assert len(report.differences) == 3 and report.differences["jax_vs_reference"]["grad"] > 0
    assert max(value for pair in report.differences.values() for value in pair.values()) < 2e-5


@pytest.mark.parametrize(
    "rewards", [np.int64([0, 1, 1, 0]) + 2**40, np.float64([0, 1, 1, 0]) + 1e9], ids=["int", "float"]
)
def test_wide_rewards_cross_with_all_their_digits(rewards):
    assert bridge.jax_grpo_loss(**tensors(batch(rewards=rewards))).advantages.tolist() == [-1, 1, 1, -1]


@pytest.mark.multi_gpu
def test_a_tensor_on_a_gpu_other_than_the_current_one():
    array = bridge.to_jax(torch.arange(4.0, device="cuda:1"))
    assert array.devices() == {jax.devices()[1]} and array.tolist() == [0, 1, 2, 3] and torch.cuda.current_device() == 0
