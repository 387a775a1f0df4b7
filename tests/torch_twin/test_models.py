"""`model_grpo_loss` on a toy model. `tests/integrations/test_transformers.py` has the real ones."""

import pytest
import torch
from own_logits import (
    DEVICE,
    PROMPT,
    B,
    T,
    V,
    assert_gradients,
    assert_own_logits,
    attributes,
    expected,
    falls_back,
    gradients_of,
    logps_of,
    loss_of,
    make_batch,
    our_logps,
    our_loss,
)
from torch import nn
from toy_lm import ToyLM

import grpo_torch
from grpo_torch.integrations.transformers import model_grpo_loss
from grpo_torch.models.lm_head.placeholder import Placeholder, tied_to

BATCH = make_batch()
FULL = {**BATCH, "attention_mask": torch.ones_like(BATCH["input_ids"])}  # which the model gets as it is


def toy(*args, **kwargs):
    return ToyLM(*args, **kwargs).to(DEVICE)


def masks_columns(x, *_):
    x[..., V - 5 :] = torch.finfo(x.dtype).min
    return x


def nudges_one_logit(x, *_):
    x[:, 6:7, 7] += 3
    return x


def hooks_the_gradient(x, *_):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / 2)
    return x


class HalvesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


KNOWN_TAILS = {
    "none": None,
    "scale": lambda x, *_: x / 3,
    "near 1": lambda x, *_: x * 1.002,
    "in place": lambda x, *_: x.mul_(0.7),
    "cap": lambda x, *_: 3 * torch.tanh(x / 3),
    "distant cap": lambda x, *_: 500 * torch.tanh(x / 500),
    "scale, then cap": lambda x, *_: 2.5 * torch.tanh(x * 0.7 / 2.5),
    "buffer": lambda x, *_: torch.tensor(0.5, device=DEVICE) * x.float(),
    "cap, then scale": lambda x, *_: 1.7 * torch.tanh(x / 2) * 2,
    "padded vocabulary": lambda x, *_: x[..., : V - 4] / 2,
}
OTHER_TAILS = {
    "clamp": (lambda x, *_: x.clamp(max=2), "`clamp`"),
    "distant clamp": (lambda x, *_: x.clamp_(-300, 300), "`clamp_`"),
    "two caps": (lambda x, *_: 4 * (x / 3).tanh().tanh(), "cap them once"),
    "negative": (lambda x, *_: x * -1, "cap them once"),
    "square": (lambda x, *_: x * x / 4, "`mul`"),
    "masked columns": (masks_columns, "`__setitem__`"),
    "one column of one late token": (nudges_one_logit, "`__getitem__`"),
    "through a view": (lambda x, *_: (x[:, 2:].div_(2), x)[1], "`__getitem__`"),
    "flipped columns": (lambda x, *_: x.flip(-1), "`flip`"),
    "by position": (lambda x, *_: x * (1 + 0.1 * torch.arange(x.shape[1], device=DEVICE)[:, None]), "`mul`"),
    "by hidden state": (lambda x, h, _: x * (2 + h[..., :1]), "`mul`"),
    "trained scale of 1": (lambda x, _, model: x * model.gain, "`mul`"),
    "straight through": (lambda x, *_: 0.1 * x + 0.9 * x.detach(), "`add`"),
    "gradient hook": (hooks_the_gradient, "a backward hook"),
    "gradient function": (lambda x, *_: HalvesGradient.apply(x), "changes the gradient"),
}


@pytest.mark.parametrize("name", KNOWN_TAILS)
def test_scales_and_caps_are_learnt(name):
    model = toy(KNOWN_TAILS[name])
    assert_own_logits(model, expected(model, BATCH), BATCH, backend="native")


@pytest.mark.parametrize("name", OTHER_TAILS)
def test_other_tails_go_through_the_logits(name):
    model = toy(OTHER_TAILS[name][0])
    assert_own_logits(model, expected(model, BATCH), BATCH, OTHER_TAILS[name][1], backend="native")


def test_a_head_that_is_used_twice():
    model = toy(lambda x, h, model: x + 0 * model.lm_head(h.flip(-1)).sum())
    assert_own_logits(model, expected(model, BATCH), BATCH, "more than once", backend="native")


def test_each_backend(torch_twin):
    model = toy(KNOWN_TAILS["scale, then cap"])
    assert_own_logits(model, expected(model, BATCH), BATCH, backend=torch_twin.backend)


def test_a_hook_that_reads_the_logits_gets_them():
    model, means = toy(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: means.append(logits.mean().item()))
    with falls_back("`mean`"):
        our_logps(model, FULL)
    ours = means[-1]
    model(FULL["input_ids"])
    assert ours == means[-1] != 0


def test_logits_that_a_hook_kept_cannot_be_read():
    model, kept = toy(), []
    model.register_forward_hook(lambda _, __, output: kept.append(output.logits.detach()))
    with falls_back(None):
        our_logps(model, BATCH)
    assert kept[0].shape == (B, PROMPT + T, V)
    with pytest.raises(RuntimeError, match="without computing them"):
        kept[0].sum()


def test_the_logits_take_no_memory_in_either_pass():
    """They would need terabytes."""
    source = torch.ones((), device=DEVICE, requires_grad=True)
    logits, watch = Placeholder.after(source * 2, (4096, 4096, 1 << 18), torch.empty(0, device=DEVICE))
    logits = (30 * torch.tanh(logits.bfloat16() / 60))[..., :-5].float().contiguous()
    assert not logits._is_view()  # of which FSDP2 warns
    assert watch.transform(logits) == (0.5, 30, (1 << 18) - 5)
    tied_to(logits, source * 3, source.device).backward()
    assert source.grad == 3


def test_a_tail_that_changes_is_followed():
    model = toy()
    for name in ("scale", "cap", "none"):
        model.tail = KNOWN_TAILS[name]
        assert_own_logits(model, expected(model, BATCH), BATCH, backend="native")


class NormalisedHead(nn.Linear):
    def forward(self, x):
        return x @ nn.functional.normalize(self.weight).T


def test_another_kind_of_head():
    model = toy()
    model.lm_head = NormalisedHead(16, V, bias=False, device=DEVICE)
    assert_own_logits(model, expected(model, BATCH), BATCH, "NormalisedHead", backend="native", chunk_tokens=8)


def test_hooks_on_the_head_count():
    model = toy()
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].roll(1, -1),))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / 2)
    assert_own_logits(model, expected(model, BATCH), BATCH, backend="native")


@pytest.mark.parametrize(("tail", "passes"), [("none", [1, 1]), ("cap", [2, 1])])
def test_only_a_new_tail_costs_a_pass_and_it_drops_out_the_same(tail, passes):
    model, calls = toy(KNOWN_TAILS[tail], dropout=0.5), []
    torch.manual_seed(3)
    wanted = logps_of(model(FULL["input_ids"]).logits, FULL)
    model.register_forward_hook(lambda *_: calls.append(1))
    for count in passes:
        calls.clear()
        torch.manual_seed(3)
        torch.testing.assert_close(our_logps(model, FULL).double(), wanted, atol=1e-5, rtol=0)
        assert len(calls) == count


@pytest.mark.parametrize("tail", ["scale", "cap", "padded vocabulary"])
def test_keywords_apply_to_the_models_logits(tail):
    model = toy(KNOWN_TAILS[tail])
    supports = torch.randint(V - 10, (B, T, 5), device=DEVICE)
    keywords = {"logit_scale": 1.5, "vocab_size": V - 8, "softcap": None if tail == "cap" else 2.0}
    logits = model(BATCH["input_ids"], BATCH["attention_mask"]).logits[:, PROMPT - 1 : -1]
    for more in ({}, {"support_ids": supports, "temperature": torch.rand(B, T, device=DEVICE) + 0.5}):
        both = {"temperature": 0.8, "backend": "native", **keywords, **more}
        wanted = grpo_torch.token_logps(logits, BATCH["input_ids"][:, PROMPT:], BATCH["completion_mask"], **both)
        torch.testing.assert_close(our_logps(model, BATCH, **both), wanted)


@pytest.mark.filterwarnings("ignore:.*full logits")
@pytest.mark.parametrize("tail", [None, OTHER_TAILS["clamp"][0]])
def test_a_mask_may_cover_the_prompt_too(tail):
    model = toy(tail)
    whole = {**BATCH, "completion_mask": nn.functional.pad(BATCH["completion_mask"], (PROMPT, 0))}
    torch.testing.assert_close(our_logps(model, whole), nn.functional.pad(our_logps(model, BATCH), (PROMPT, 0)))


def test_inference_mode_then_training():
    model = toy(KNOWN_TAILS["scale"])
    with torch.inference_mode():
        logps = our_logps(model, BATCH, backend="native")
    wanted = expected(model, BATCH)
    torch.testing.assert_close(logps.double(), wanted[0], atol=1e-5, rtol=0)
    assert_own_logits(model, wanted, BATCH, backend="native")


def test_autocast():
    model = toy(KNOWN_TAILS["cap"])
    with torch.autocast(DEVICE, torch.bfloat16):
        result = our_loss(model, BATCH, backend="native")
    result.loss.backward()
    assert_gradients(gradients_of(model), expected(model, BATCH)[2], 5e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("tail", KNOWN_TAILS)
def test_a_bfloat16_model_gets_the_fused_matmul(tail):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    model = toy(KNOWN_TAILS[tail], width=64).bfloat16()
    assert_own_logits(model, expected(model, BATCH), BATCH, tolerance=4e-2)
    assert our_loss(model, BATCH).provenance["first_matmul"] == "fused"


def test_a_compiled_model_stays_compiled():
    model, graphs = toy(KNOWN_TAILS["scale, then cap"]), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    wanted = expected(model, BATCH)
    compiled(BATCH["input_ids"], BATCH["attention_mask"])
    assert_own_logits(compiled, wanted, BATCH, backend="native")
    count = len(graphs)
    assert count > 1
    assert_own_logits(compiled, wanted, BATCH, backend="native")
    assert len(graphs) == count
    logits = compiled(BATCH["input_ids"], BATCH["attention_mask"]).logits
    assert loss_of(logps_of(logits, BATCH), BATCH).item() == pytest.approx(wanted[1].item(), rel=1e-5)


@pytest.mark.parametrize(
    ("tail", "fullgraph", "reason"),
    [(None, True, "torch.compile"), (OTHER_TAILS["trained scale of 1"][0], False, "`mul`")],
)
def test_compiled_models_that_need_their_logits(tail, fullgraph, reason):
    torch.compiler.reset()
    model = toy(tail)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    assert_own_logits(compiled, expected(model, BATCH), BATCH, reason, backend="native")


def fail(*_):
    raise RuntimeError("planted")


@pytest.mark.parametrize("where", ["mix", "lm_head", "tail", "loss"])
def test_an_error_leaves_the_model_as_it_was(where):
    model = toy(fail if where == "tail" else None)
    wanted, before = expected(toy(), BATCH), attributes(model)
    hook = getattr(model, where).register_forward_hook(fail) if where in ("mix", "lm_head") else None
    with pytest.raises((RuntimeError, ValueError), match=r"planted|beta"):
        our_loss(model, BATCH, beta=-1.0 if where == "loss" else 0.1)
    model.tail = hook and hook.remove()
    assert attributes(model) == before
    assert_own_logits(model, wanted, BATCH, backend="native")
    assert attributes(model) == before


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": nn.Linear(2, 2)}, TypeError, "model must be a Hugging Face causal"),
        ({"model": "gpt2"}, TypeError, "model must be a Hugging Face causal"),
        ({"input_ids": BATCH["input_ids"][0]}, ValueError, r"input_ids must have shape \[B, L\]"),
        ({"input_ids": BATCH["input_ids"].tolist()}, TypeError, "input_ids must be a tensor"),
        ({"completion_mask": torch.ones(B, PROMPT + T + 1)}, ValueError, "T at most 11"),
        ({"completion_mask": torch.ones(B, PROMPT + T)}, ValueError, "nothing predicts"),
        ({"attention_mask": BATCH["completion_mask"]}, ValueError, "attention_mask must have shape"),
        ({"attention_mask": [1]}, TypeError, "attention_mask must be a tensor"),
        ({"model_inputs": {"labels": BATCH["input_ids"]}}, ValueError, "model_inputs cannot hold labels"),
        ({"action_ids": BATCH["input_ids"]}, TypeError, "action_ids is not a keyword here"),
        ({"pixel_values": torch.ones(1)}, TypeError, "Unknown keyword 'pixel_values'.*model_inputs"),
        ({"softcap": 30.0}, ValueError, "already caps its logits at 3"),
        ({"logit_scale": -1.0}, ValueError, "logit_scale"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        model_grpo_loss(**{"model": toy(KNOWN_TAILS["cap"]), **BATCH, **change})
