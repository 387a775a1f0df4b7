"""What only a GPU can show of the linear head: real sizes, races, memory, syncs and graphs."""

import warnings

import numpy as np
import pytest
import torch
from batches import relative_error
from heads import float32_of, logits_of, make_case, make_head
from twins import Twin, numpy, tensor

import grpo_torch

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def random_head(tokens, hidden_size, vocab):
    seeded = torch.Generator("cuda").manual_seed(0)
    hidden, weight = (
        torch.randn(*shape, hidden_size, device="cuda", generator=seeded, dtype=torch.bfloat16)
        for shape in (tokens, (vocab,))
    )
    return hidden, weight.mul_(4 / hidden_size**0.5), torch.randint(vocab, tokens, device="cuda", generator=seeded)


@pytest.mark.parametrize("vocab", [50257, 151936])
@pytest.mark.large(gib=16)
def test_the_linear_head_is_as_accurate_as_full_logits(tuned, vocab):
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
    "one chunk": ({"single_pass": False}, 2, 2),
    "recomputed": ({"single_pass": False, "chunk_tokens": 8}, 2, 2),
}


@pytest.mark.parametrize("route", ROUTES)
def test_syncs_and_graph_capture(route):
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
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == syncs
    with torch.cuda.graph(graph):
        captured = gradients()
    graph.replay()
    for actual, wanted in zip(captured, eager, strict=True):
        assert relative_error(numpy(actual), numpy(wanted).astype(float)) < 2**-8
