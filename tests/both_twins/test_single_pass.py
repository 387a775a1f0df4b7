"""`single_pass=True` changes the speed and nothing else."""

import jax
import numpy as np
import pytest
import torch
from batches import assert_same_bits, batch, check, expected, packed, relative_error
from twins import BFLOAT16, numpy

FORWARD = ("loss", "logps", "per_sequence_policy", "per_sequence_kl")


@pytest.mark.parametrize(
    ("vocab", "dtype", "options"),
    [
        (1003, np.float32, {"normalizer": "per_sequence_then_mean", "entropy_coef": 0.1, "vocab_size": 1000}),
        (26000, np.float32, {"softcap": 30.0}),
        (90112, BFLOAT16, {}),  # four warpgroups, each with part of its row in shared memory and part not
    ],
)
def test_it_keeps_the_two_pass_bits(tuned, vocab, dtype, options):
    case = batch((2, 2, vocab), dtype=dtype, completion_mask=np.array([[1, 0], [1, 1]], bool), **options)
    one, two = check(tuned, {**case, "single_pass": True}), tuned.loss(**case)
    assert (one.provenance["passes"], two.provenance["passes"]) == (1, 2)
    assert_same_bits(one, two, FORWARD)


def test_packed_and_offset(tuned):
    case = batch(single_pass=True, normalizer="per_sequence_then_mean", token_weights=np.float32([1, 2, 3, 4]))
    assert check(tuned, packed(case)).provenance["passes"] == 1
    wide = {name: np.pad(case[name], [(0, 0), (1, 1), (0, 0)]) for name in ("policy_logits", "ref_logits")}
    assert check(tuned, {**case, **wide, "logits_offset": 1}).provenance["passes"] == 1


def test_each_backward_may_have_its_own_upstream_gradient(tuned):
    case = batch((2, 2, 5000), single_pass=True)
    logits, scales = tuned.array(case["policy_logits"]), [1.0, -2.5, 1.0]

    def loss(x):
        return tuned.call("grpo_loss", **{**case, "policy_logits": x}).loss

    for order in (scales, scales[1:]):
        if tuned.is_torch:
            value = loss(logits.requires_grad_())
            grads = [torch.autograd.grad(value * scale, logits, retain_graph=True)[0] for scale in order]
        else:
            pullback = jax.vjp(loss, logits)[1]
            grads = [pullback(jax.numpy.float32(scale))[0] for scale in order]
        for scale, grad in zip(order, grads, strict=True):
            assert relative_error(numpy(grad), scale * expected(case).grad) < 2e-5


def test_where_it_cannot_help_the_provenance_says_two(twin):
    assert check(twin, batch(single_pass=True, ratio_level="sequence")).provenance["passes"] == 2
    if twin.is_torch:
        assert check(twin, batch(single_pass=True, inplace_backward=True)).provenance["passes"] == 2
        assert twin.call("grpo_loss", **batch(single_pass=True)).provenance["passes"] == 2
