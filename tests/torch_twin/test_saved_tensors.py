"""What waits for the backward pass: autograd sees all of it, wherever it was made."""

import numpy as np
import pytest
import torch
from batches import assert_matches, batch, expected, flat_supports, random_supports, relative_error
from heads import HEAD, bound_of, chain, logits_of, make_case, make_head
from surrogates import damped
from twins import DEVICE, Twin, numpy, step, tensor

import grpo_torch


def kept_tensors(x):
    if isinstance(x, tuple):
        return [found for field in x for found in kept_tensors(field)]
    return [x] if isinstance(x, torch.Tensor) else []


def offloaded():
    """Keeps copies, as `save_on_cpu` does with a GPU's tensors. The kernels get other buffers than they filled."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.to("cpu", copy=True), lambda x: x.to(DEVICE, copy=True))


def test_hooks_see_the_early_gradient_of_logits():
    twin, case = Twin("triton"), batch(single_pass=True)
    given = twin.convert(case)
    logits = given["policy_logits"].requires_grad_()
    with offloaded():
        result = twin.call("grpo_loss", **given)
    assert result.provenance["passes"] == 1 and not kept_tensors(tuple(vars(result.loss.grad_fn).values()))
    for factor in (1, 3):
        (grad,) = torch.autograd.grad(factor * result.loss, logits, retain_graph=True)
        assert relative_error(numpy(grad), factor * expected(case).grad) < 2e-5


@pytest.mark.parametrize("chunk_tokens", [5, None], ids=["chunks", "one chunk"])
@pytest.mark.parametrize("hooks", [offloaded, torch.autograd.graph.save_on_cpu])
def test_hooks_see_the_early_gradients_of_a_head(torch_twin, hooks, chunk_tokens):
    head = make_head(vocab=301)
    case, leaves = make_case(logits_of(head), chunk_tokens=chunk_tokens), torch_twin.convert(head)
    with hooks():
        result = torch_twin.call("linear_grpo_loss", **{k: x.requires_grad_() for k, x in leaves.items()}, **case)
    assert result.provenance["passes"] == 1 and not kept_tensors(tuple(vars(result.loss.grad_fn).values()))
    wanted = chain(head, expected({**case, "policy_logits": logits_of(head)}).grad)
    for factor in (4, 2):  # the first backward pass uses the early gradients up
        grads = torch.autograd.grad(factor * result.loss, list(leaves.values()), retain_graph=True)
        for actual, exact in zip(grads, wanted, strict=True):
            assert relative_error(numpy(actual), factor * exact) < bound_of(torch_twin)


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_a_head_that_alone_is_trained_always_gets_a_gradient(torch_twin, single_pass, advantage):
    """Without an advantage the forward pass has nothing to save, and a fused single pass saves only factors."""
    head = make_head()
    case = make_case(logits_of(head), advantages=np.full(4, advantage, np.float32), single_pass=single_pass)
    grad = torch_twin.loss("linear_grpo_loss", ["weight"], **head, **case).grad
    wanted = chain(head, expected({**case, "policy_logits": logits_of(head)}).grad)[1]
    assert relative_error(grad, wanted) < bound_of(torch_twin) if advantage else not grad.any()


def test_autograd_takes_an_early_gradient_without_a_copy():
    head, addresses = {name: x.astype(np.float32) for name, x in make_head().items()}, []
    leaves = {name: tensor(x).requires_grad_() for name, x in head.items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: addresses.append(x.data_ptr()) or x.detach(), lambda x: x):
        result = Twin("native").call("linear_grpo_loss", **leaves, **make_case(logits_of(head)))
    result.loss.backward()
    assert all(leaf.grad.data_ptr() in addresses for leaf in leaves.values())


SAMPLING = {
    "plain": {},
    "chunks": {"chunk_tokens": 5},
    "temperature": {"temperature": np.full((4, 3), 0.7, np.float32)},
    "supports": {"support_ids": random_supports((4, 3), 300).astype(np.int64)},
    "flat supports": flat_supports({"support_ids": random_supports((4, 3), 300).astype(np.int64)}),
}


def gradients_with_constants_from(mode, twin, options):
    """Ids of int64 and a mask of bool need no cast, so the caller's own tensors reach autograd."""
    head = {name: x.astype(np.float32) for name, x in make_head().items()}
    case = make_case(logits_of(head))
    with mode():
        ids, mask = tensor(case["action_ids"].astype(np.int64)), tensor(case["completion_mask"])
        given, advantages = {**twin.convert(options), "backend": twin.backend}, tensor(case["advantages"])
    of_logits = {name: x for name, x in given.items() if name != "chunk_tokens"}

    def everything(hidden, weight):
        logps = grpo_torch.linear_token_logps(hidden, weight, ids, mask, **given)
        both = grpo_torch.linear_token_logps_and_entropy(hidden, weight, ids, mask, **given)
        again = grpo_torch.token_logps_and_entropy(hidden @ weight.T, ids, mask, **of_logits)
        rest = {"action_ids": ids, "completion_mask": mask, "advantages": advantages, "entropy_coef": 0.1, **given}
        loss = grpo_torch.linear_grpo_loss(hidden, weight, **rest, single_pass=False).loss
        return loss + sum((logps, *both, *again)).sum()

    leaves = [tensor(head[name]).requires_grad_() for name in HEAD[:2]]
    return torch.autograd.grad(everything(*leaves), leaves)


@pytest.mark.parametrize("options", SAMPLING.values(), ids=SAMPLING)
def test_constants_made_in_inference_mode_give_the_same_gradients(torch_twin, options):
    actual, wanted = (
        gradients_with_constants_from(mode, torch_twin, options) for mode in (torch.inference_mode, torch.no_grad)
    )
    assert all(torch.equal(x, y) and y.abs().max() > 0.1 for x, y in zip(actual, wanted, strict=True))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("route", ["eager", "operator", "traced"])
def test_anomaly_detection_ignores_a_surrogate_s_masked_tokens(route):
    twin, case = Twin("native"), batch(surrogate=damped)
    wanted = expected(case)
    case["old_logps"][~case["completion_mask"]] = np.nan
    if route == "traced":
        case["surrogate"] = lambda *token: damped(*token)
    torch.compiler.reset()
    function = torch.compile(grpo_torch.grpo_loss, fullgraph=True, backend="aot_eager", disable=route == "eager")
    with torch.autograd.detect_anomaly():
        assert_matches(step(twin, twin.convert(case), function), wanted)
        case["old_logps"][:] = np.nan
        with pytest.raises(RuntimeError, match="returned nan values"):
            step(twin, twin.convert(case), function)
