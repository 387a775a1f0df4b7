"""Strides, in-place gradients, autograd's rules, autocast and torch.compile."""

import numpy as np
import pytest
import torch
from batches import (
    assert_logps,
    assert_matches,
    assert_same_bits,
    batch,
    expected,
    packed,
    relative_error,
    with_ref_logps,
    without,
)
from torch.utils.checkpoint import checkpoint
from twins import DEVICE, Twin, fields, numpy, tensor

import grpo_torch
from grpo_jax.semantics.reference import Distribution


def step(twin, given, function=grpo_torch.grpo_loss):
    logits = given["policy_logits"].requires_grad_()
    result = function(**given, backend=twin.backend)
    return fields(result, grad=numpy(torch.autograd.grad(result.loss, logits)[0]))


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


# Inductor needs a C++ compiler and many seconds on a CPU; the tracing that can fail comes before it.
COMPILER = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, dynamic=True, backend=COMPILER)


@pytest.mark.parametrize("layout", [lambda case: case, packed], ids=["padded", "packed"])
def test_compile_gives_the_eager_bits_for_new_shapes_and_coefficients(torch_twin, compiled, layout):
    function = compiled(grpo_torch.grpo_loss)
    for index, (sequences, length, beta) in enumerate([(4, 3, 0.1), (6, 5, 0.2), (8, 7, 0.3)]):
        case = layout(
            batch((sequences, length, 37), beta=beta, entropy_coef=beta, temperature=0.7, clip_eps=(0.2, 0.3))
        )
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_bits(step(torch_twin, torch_twin.convert(case), function), torch_twin.loss(**case))


def test_compile_takes_every_function(compiled):
    """On the default backend: the trace is the same for both."""
    case = {name: tensor(value) for name, value in with_ref_logps(batch()).items()}
    ids, mask, rest = case["action_ids"], case["completion_mask"], without(case, "policy_logits", "action_ids")
    weight = torch.randn(37, 37, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0)) / 6

    def everything(logits, weight):
        logps, entropy = grpo_torch.token_logps_and_entropy(logits, ids, mask, inplace_backward=False)
        loss, _, _ = grpo_torch.grpo_loss_from_logps(logps, entropy=entropy, entropy_coef=0.1, **rest)
        ratio, kl = grpo_torch.ratio_kl(logits, logits.flip(0), ids, mask, case["old_logps"])
        advantages = grpo_torch.group_advantages(case["rewards"], group_boundaries=[0, 1, 4], ddof=1)
        wide = torch.nn.functional.pad(logits, (0, 0, 1, 0))
        hinted = grpo_torch.grpo_loss(wide, None, ids, advantages=advantages, logits_offset=1, single_pass=True)
        fused = grpo_torch.linear_grpo_loss(logits, weight, action_ids=ids, **rest)
        return loss + (ratio + kl).mean() + hinted.loss + 3 * fused.loss

    leaves = (case["policy_logits"].requires_grad_(), weight.requires_grad_())
    eager, traced = (torch.autograd.grad(f(*leaves), leaves) for f in (everything, compiled(everything)))
    for actual, wanted in zip(traced, eager, strict=True):
        assert relative_error(numpy(actual), numpy(wanted)) < 1e-6


EVERY_OPTION = [
    {"softcap": 3.0, "temperature": 0.7, "vocab_size": 35, "entropy_coef": 0.1, "dual_clip": 1.1, "kl_clamp": 0.1},
    {"surrogate": "sapo", "sapo_tau": (0.7, 2.0), "ratio_level": "sequence", "kl_times_ratio": True},
    {"surrogate": "cispo", "clip_eps": (0.1, 0.3), "kl_estimator": "k1+", "normalizer": "per_sequence_then_mean"},
    {"denominator": 3.5, "return_entropy": True, "token_weights": np.float32([1, 2, 3, 4])},
]


@pytest.mark.parametrize("options", EVERY_OPTION, ids=lambda options: next(iter(options)))
def test_compile_drops_no_option(compiled, options):
    twin, case = Twin("native"), batch(**options)
    assert_matches(step(twin, twin.convert(case), compiled(grpo_torch.grpo_loss)), expected(case))


def test_compile_drops_no_option_of_the_scoring_functions(compiled):
    softmax = {"softcap": 3.0, "temperature": 0.7, "vocab_size": 35}
    case, seeds = batch(**softmax), np.random.default_rng(0).standard_normal((2, 4, 2), np.float32)
    logits, ids = tensor(case["policy_logits"]).requires_grad_(), case["action_ids"][:, 1:]
    outputs = compiled(grpo_torch.token_logps_and_entropy)(logits, tensor(ids), logits_offset=1, **softmax)
    (grad,) = torch.autograd.grad(outputs, logits, tuple(tensor(seeds)))
    policy = Distribution(case["policy_logits"][:, 1:], **softmax)
    assert_logps(numpy(outputs[0]), policy.logps(ids))
    assert relative_error(numpy(grad[:, 1:]), policy.pullback(ids, *seeds)) < 2e-5 and not grad[:, 0].any()
