"""Which of a model's attention becomes `tree_attention`, and which stays its own."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from families import BATCH, FAMILIES, tiny_model
from own_logits import (
    DEVICE,
    assert_gradients,
    expected,
    gradients_of,
    make_groups,
    our_logps,
    our_loss,
)
from processes import LIMIT_SECONDS
from tiny_models import assert_right
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel

from grpo_torch.models import Budget, Model, attention, read_batch, schedule_rows


@pytest.fixture
def kernel_calls(monkeypatch):
    """Whether each call had a cap, and sinks. On a CPU, the portable backend stands in for the kernels."""
    calls, attend = [], attention.attend

    def noted(query, key, value, sinks, schedule, options):
        calls.append((options.softcap is not None, sinks is not None))
        return attend(query, key, value, sinks, schedule, options)

    monkeypatch.setattr(attention, "attend", noted)
    if DEVICE == "cpu":
        monkeypatch.setattr(attention, "has_kernels", lambda _: True)
        monkeypatch.setattr(attention, "attention_obstacle", lambda *_: None)
    return calls


def assert_right_in_half_precision(model, layout, reference=None):
    wanted = expected(reference or model, BATCH)
    with torch.autocast(DEVICE, torch.float16):
        result = our_loss(model, BATCH, layout=layout)
    (1024 * result.loss).backward()
    assert_gradients([x / 1024 for x in gradients_of(model)], wanted[2], 0.05)


def assert_right_in_the_kernels(model, layout, reference=None):
    if DEVICE == "cuda":
        return assert_right_in_half_precision(model, layout, reference)
    assert_right(model, BATCH, layout, expected(reference or model, BATCH), layout=layout)


@pytest.mark.parametrize("layout", ["tree", "padded"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_which_attention_takes_the_kernels(kernel_calls, kind, layout):
    model = tiny_model(kind).train()
    model.gradient_checkpointing_enable()
    assert_right_in_the_kernels(model, layout)
    is_eager = kind in ("gemma2", "gpt_oss")
    assert set(kernel_calls) == (set() if is_eager and layout == "padded" else {(kind == "gemma2", kind == "gpt_oss")})


def passes_in_a_budget_of_the_distinct_tokens(module):
    groups, model = make_groups(prompts=(64, 64), samples=4), Model(module)
    batch = read_batch(model, groups["input_ids"], groups["attention_mask"], groups["completion_mask"])
    return len(schedule_rows(model, batch, Budget(128 + int(groups["completion_mask"].sum()))).live)


def test_the_kernels_themselves_in_a_model(monkeypatch, request):
    if DEVICE == "cpu" and "TRITON_INTERPRET" not in os.environ:  # which must be set before Triton is imported
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--confcutdir",
            request.path.parent,
            f"{request.path}::{request.node.name}",
        ]
        subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True, timeout=LIMIT_SECONDS)
        return
    monkeypatch.setattr(attention, "attend", functools.partial(attention.attend, backend="triton"))
    for kind in ("qwen2", "gemma2", "gpt_oss"):
        model = tiny_model(kind).train()
        model.gradient_checkpointing_enable()
        assert_right_in_half_precision(model, "tree")
        with torch.autocast(DEVICE, torch.float16):
            assert passes_in_a_budget_of_the_distinct_tokens(model) == 1


def test_keys_that_are_gathered_count_towards_a_budget(monkeypatch):
    monkeypatch.setattr(attention, "attend", functools.partial(attention.attend, backend="native"))
    assert passes_in_a_budget_of_the_distinct_tokens(tiny_model("qwen2")) == 2


def test_a_cap_that_the_models_attention_ignores_is_left_out(kernel_calls, monkeypatch):
    """As "sdpa" does in transformers 5.17. Later releases refuse the cap."""
    from transformers.models.gemma2 import modeling_gemma2

    @functools.wraps(own := modeling_gemma2.eager_attention_forward)
    def uncapped(*args, softcap, **options):
        return own(*args, **options)

    monkeypatch.setattr(modeling_gemma2, "eager_attention_forward", uncapped)
    assert_right_in_the_kernels(tiny_model("gemma2"), "tree")
    assert set(kernel_calls) == {(False, False)}


@pytest.mark.parametrize("is_disguised", [False, True])
def test_another_attention_function_is_the_one_that_runs(kernel_calls, monkeypatch, is_disguised):
    from transformers.models.llama import modeling_llama

    def halved(*args, own=modeling_llama.eager_attention_forward, **options):
        return own(*args, **options)[0] / 2, None

    halved.__module__ = modeling_llama.__name__ if is_disguised else __name__
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", halved)
    assert_right_in_the_kernels(tiny_model(attn_implementation="eager"), "tree")
    assert not kernel_calls


@pytest.mark.parametrize("change", ["a copy", "in place", "the padding", "a checkpoint"])
def test_padded_rows_keep_a_mask_that_the_model_changes(kernel_calls, change):
    def hide_the_second_token(_, args, given):
        mask = given["attention_mask"]
        if mask is None:  # as a row alone has
            mask = torch.ones(1, 1, *args[0].shape[1:2] * 2, dtype=torch.bool, device=DEVICE).tril()
        mask = mask if change == "in place" else mask.clone()
        mask[..., 1] = 0
        return args, {**given, "attention_mask": mask}

    model = tiny_model()
    if change == "a checkpoint":
        model.model = checkpoint_wrapper(model.model)
    else:
        for module in [model.model] if change == "the padding" else model.model.layers:
            module.register_forward_pre_hook(hide_the_second_token, with_kwargs=True)
    assert_right_in_the_kernels(model, "padded")
    assert not kernel_calls


@pytest.mark.filterwarnings("ignore:.*full logits")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_padded_rows_compile_nothing_new(kernel_calls, fullgraph):
    torch.compiler.reset()
    model, graphs, counts = tiny_model(), [], []
    options = {"dynamic": True, "fullgraph": fullgraph}
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, **options)
    for _ in range(3):
        assert_right_in_the_kernels(compiled, "padded", model)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_the_tree_does_not_need_flash_attention():
    with sdpa_kernel(SDPBackend.MATH):
        assert_right_in_the_kernels(tiny_model(), "tree")


@pytest.mark.skipif(DEVICE != "cuda", reason="the kernels need a GPU to be compiled")
def test_the_kernels_compile_into_the_models_graph():
    torch.compiler.reset()
    model, graphs = tiny_model("qwen2").train(), []
    model.gradient_checkpointing_enable()
    inductor = torch._dynamo.lookup_backend("inductor")
    compiled = torch.compile(model, backend=lambda graph, x: graphs.append(graph) or inductor(graph, x), dynamic=True)
    for batch in map(make_groups, range(3)):
        with torch.autocast(DEVICE, torch.bfloat16):
            result = our_loss(compiled, batch, layout="tree")
        result.loss.backward()
        assert_gradients(gradients_of(model), expected(model, batch)[2], 0.1)
    assert any("grpo.attend" in graph.print_readable(False) for graph in graphs)


def test_attention_dropout_is_kept():
    model = tiny_model(attention_dropout=0.5)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(our_logps(model.eval(), BATCH, layout="tree"), our_logps(model, BATCH))
        assert (our_logps(model.train(), BATCH, layout="tree") - our_logps(model, BATCH)).abs().max() > 0.1
