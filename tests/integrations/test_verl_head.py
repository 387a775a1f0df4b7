"""verl's two fused heads on one rank, against float64."""

import pytest
import torch
from verl.utils.experimental.torch_functional import FusedLinearForPPO, FusedLinearForPPOFunction
from verl_helpers import V, as_float64, assert_near, exact_scores, weighted

from grpo_torch.integrations.verl import linear_cross_entropy


def operands(tokens=(2, 6), dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight = torch.randn(*tokens, 16), torch.randn(V, 16) / 2
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), torch.randint(V, tokens)


def exact_head(hidden, weight, labels, temperature=1.0, reduce=lambda logps: logps):
    """Flat scores, and the gradients of their weighted sum."""
    inputs = as_float64(hidden, weight)
    logps, entropy = exact_scores(inputs[0].flatten(0, -2) @ inputs[1].T / temperature, labels.flatten())
    return (reduce(logps), entropy), torch.autograd.grad(weighted(reduce(logps), entropy), inputs)


def with_gradients(scores, *inputs):
    return scores, torch.autograd.grad(weighted(*scores), inputs)


@pytest.mark.parametrize("tokens", [(12,), (2, 6)])
@pytest.mark.parametrize(("reduction", "reduce"), [("none", torch.clone), ("sum", torch.sum), ("Mean", torch.mean)])
def test_each_reduction(tokens, reduction, reduce):
    hidden, weight, labels = operands(tokens)
    got = with_gradients(linear_cross_entropy(hidden, weight, labels, 0.7, reduction, None), hidden, weight)
    assert_near(sum(got, ()), sum(exact_head(hidden, weight, labels, 0.7, reduce), ()))


def test_megatrons_layout_and_the_defaults():
    hidden, weight, labels = operands((12, 1))
    got = with_gradients(linear_cross_entropy(hidden, weight, labels.T), hidden, weight)
    assert_near(sum(got, ()), sum(exact_head(hidden, weight, labels), ()))


@pytest.mark.parametrize("output", [0, 1], ids=["log_probs", "entropy"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_gradient_of_one_output_over_several_chunks(output, frozen):
    hidden, weight, labels = operands((2500,))
    exact = as_float64(hidden, weight)
    want = torch.autograd.grad(weighted(exact_scores(exact[0] @ exact[1].T, labels)[output]), exact)
    trained = [hidden] if frozen else [hidden, weight]
    scores = linear_cross_entropy(hidden, weight.requires_grad_(not frozen), labels)
    assert_near(torch.autograd.grad(weighted(scores[output]), trained), want[: len(trained)])


def test_bfloat16_keeps_the_accumulators():
    hidden, weight, labels = operands(dtype=torch.bfloat16)
    scores, gradients = with_gradients(linear_cross_entropy(hidden, weight, labels, 0.7), hidden, weight)
    want = exact_head(hidden, weight, labels, 0.7)
    assert [x.dtype for x in (*scores, *gradients)] == [torch.float32] * 2 + [torch.bfloat16] * 2
    assert_near(scores, want[0])
    assert_near(gradients, want[1], 1e-2)


def test_autocast_changes_nothing():
    hidden, weight, labels = operands()
    with torch.autocast("cpu"):
        scores = linear_cross_entropy(hidden, weight, labels)
    assert_near(sum(with_gradients(scores, hidden, weight), ()), sum(exact_head(hidden, weight, labels), ()))


@pytest.mark.parametrize("head", [linear_cross_entropy, FusedLinearForPPO()], ids=["triton", "torch"])
def test_labels_outside_the_vocabulary_score_zero_and_keep_their_entropy(head):
    hidden, weight, labels = operands((12,))
    labels[:4] = given = torch.tensor([-100, V, 0, V - 1])
    got = with_gradients(head(hidden, weight, labels), hidden, weight)
    assert got[0][0][:2].tolist() == [0, 0]
    assert_near(sum(got, ()), sum(exact_head(hidden, weight, labels), ()))
    assert torch.equal(labels[:4], given)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"reduction": "max"}, ValueError),
        ({"temperature": 0.0}, ValueError),
        ({"labels": torch.zeros(11, dtype=torch.long)}, ValueError),
        ({"dist_process_group": "tp"}, TypeError),
    ],
)
def test_bad_input_is_named(keywords, error):
    hidden, weight, labels = operands()
    with pytest.raises(error, match=f"{next(iter(keywords))} must"):
        linear_cross_entropy(hidden, weight, **{"labels": labels, **keywords})


@pytest.mark.parametrize("tokens", [(12,), (2, 6)])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)], ids=str
)
def test_the_torch_backend_keeps_its_shapes_dtypes_and_rounding(tokens, dtype, autocast):
    hidden, weight, labels = operands(tokens, dtype)
    with torch.autocast("cpu", enabled=autocast):
        scores = FusedLinearForPPO()(hidden, weight, labels.int(), 0.7)
        stock = FusedLinearForPPOFunction.apply(hidden, weight, labels, 0.7)
        logits = hidden @ weight.T
    assert [(x.shape, x.dtype) for x in scores] == [(x.shape, x.dtype) for x in stock]
    assert_near(scores[:1], exact_scores(logits.double() / 0.7, labels)[:1])
    (_, entropy), gradients = exact_head(hidden, weight, labels, 0.7)
    got = scores[1].flatten(), *with_gradients(scores, hidden, weight)[1]
    assert_near(got, (entropy, *gradients), 1e-5 if logits.dtype == torch.float32 else 3e-2)


def test_the_liger_backend_stays_verls():
    hidden, weight, labels = operands((12,))
    with pytest.warns(UserWarning, match="impl_backend='liger', verl's own code"):
        scores = FusedLinearForPPO(impl_backend="liger")(hidden, weight, labels)
    assert_near(scores, exact_head(hidden, weight, labels)[0])
