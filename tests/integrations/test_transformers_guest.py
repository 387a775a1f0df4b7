"""A call leaves the model as it found it, sees it as training does, and shares it with other threads."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import tiny_models
import torch
import transformers
from own_logits import (
    DEVICE,
    assert_gradients,
    expected,
    gradients_of,
    logps_alone,
    loss_of,
    make_groups,
    our_logps,
    our_loss,
    rows_of_lengths,
)
from tiny_models import assert_right
from torch import nn

BATCH = make_groups()


def tiny_model(*args, **settings):
    return tiny_models.tiny_model(*args, **settings).to(DEVICE)


def own_gradient(model):
    loss_of(logps_alone(model, BATCH), BATCH).backward()
    return gradients_of(model)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("first", ["loss", "old_logps", "base"])
def test_qlora_keeps_its_gradient(tmp_path, training, first):
    """On a CPU with avx512_bf16, bitsandbytes repacks a layer for good if it runs as in inference."""
    pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32, num_hidden_layers=2).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    base.enable_input_require_grads()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    wanted = own_gradient(model.train(training))
    with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(first != "old_logps"):
        our_loss(model, BATCH, **({"ref_model": "base", "beta": 0.1} if first == "base" else {}))
    with warnings.catch_warnings(action="ignore"):
        our_loss(model, BATCH, layout="tree").loss.backward()
    assert_gradients(gradients_of(model), wanted, 1e-3)
    assert_gradients(own_gradient(model), wanted, 1e-6)


class Stateful(nn.Module):
    """Writes to itself in every way that a layer can, and freezes for good in a pass without gradients."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.calls, self.history, self.box = layer, 0, [], type("Box", (), {})()
        self.scale = nn.Parameter(torch.ones(32, device=DEVICE))
        self.register_buffer("bank", torch.zeros(1 << 21, device=DEVICE))
        self.box.is_frozen = False

    def forward(self, x):
        self.calls, self.last = self.calls + 1, x.detach()
        self.history.append(1)
        self.bank += 1
        self.box.is_frozen |= not torch.is_grad_enabled()
        return self.layer(x).detach() if self.box.is_frozen else self.layer(x) * self.scale


def test_only_the_real_pass_leaves_anything_behind():
    model = tiny_model()
    layer = model.model.layers[0].mlp = Stateful(model.model.layers[0].mlp)
    with pytest.warns(UserWarning, match="backward pass for its silent rows too"):
        assert_right(model, BATCH, "tree")
    assert (layer.calls, layer.history, layer.bank.max(), layer.box.is_frozen) == (1, [1], 1, False)
    with torch.no_grad():
        our_logps(model, BATCH)
    assert not layer.box.is_frozen


def test_the_probe_changes_no_mode():
    for training in (True, False):
        model, seen = tiny_model(attention_dropout=0.3).train(training), set()
        model.model.norm.register_forward_hook(lambda module, *_, seen=seen: seen.add(module.training))
        assert our_loss(model, BATCH).provenance["layout"] == "tree"
        assert seen == {training}


class Mixing(nn.Module):
    def __init__(self, layer, when):
        super().__init__()
        self.layer, self.when = layer, when

    def forward(self, x):
        return self.layer(x) + (x.cumsum(1) / 9 if self.when(self) else 0)


def test_a_model_is_probed_again_in_a_new_mode():
    model = tiny_model().eval()
    model.model.layers[0].mlp = Mixing(model.model.layers[0].mlp, lambda layer: layer.training).eval()
    assert "Mixing" not in assert_right(model, BATCH, "tree").provenance["layout_reason"]
    assert "Mixing" in assert_right(model.train(), BATCH, "tree").provenance["layout_reason"]


def test_a_layer_that_mixes_tokens_only_with_a_gradient():
    model, batch = tiny_model(), {**BATCH, "advantages": BATCH["advantages"] + 0.1}
    model.model.layers[0].mlp = Mixing(model.model.layers[0].mlp, lambda _: torch.is_grad_enabled())
    assert_right(model, batch, "padded")


def test_a_scale_that_follows_the_length_only_in_training():
    model = tiny_model().train()
    model.model.embed_tokens.register_forward_hook(lambda layer, _, x: x * (1 + layer.training / x.shape[1] ** 0.5))
    assert_right(model, BATCH, "padded")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noise_that_follows_the_length_is_that_of_each_row_alone(dtype):
    model, widths = tiny_model().to(dtype).train(), []

    def add_noise(_, __, x):
        widths.append(x.shape[:2])
        return x + torch.randn_like(x) * 1e-4 / x.shape[1] ** 0.5

    model.model.embed_tokens.register_forward_hook(add_noise)
    assert "noise" in our_loss(model, BATCH).provenance["layout_reason"]
    assert sorted(widths[-9:]) == sorted((1, length) for length in BATCH["attention_mask"].sum(1).tolist())


def dynamic_rope():
    return tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=64).eval()


def test_dynamic_frequencies_stay_as_generation_left_them():
    model, long = dynamic_rope(), rows_of_lengths([100, 90])
    wanted = expected(model, long)
    model.generate(long["input_ids"][:1], max_new_tokens=20, min_new_tokens=20)
    untouched = copy.deepcopy(model)
    assert_right(model, long, "padded", wanted)
    assert torch.equal(model(long["input_ids"]).logits, untouched(long["input_ids"]).logits)


@pytest.mark.parametrize("lengths", [[20, 64, 80, 120], [64, 64], [63, 65], [120, 80, 70]])
def test_every_call_with_dynamic_frequencies_is_right(lengths):
    model, batch = dynamic_rope(), rows_of_lengths(lengths)
    wanted = expected(model, batch)
    for _ in range(3):
        assert_right(model, batch, "padded", wanted)
        model(rows_of_lengths([130])["input_ids"])


@pytest.mark.parametrize("kind", ["llama", "mamba", "dynamic", "base", "teacher"])
def test_threads_share_a_model(kind):
    model = dynamic_rope() if kind == "dynamic" else tiny_model("mamba" if kind == "mamba" else "llama").eval()
    more, teacher = {}, tiny_model(attention_dropout=0.5).train()
    if kind == "base":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    if kind in ("base", "teacher"):
        more = {"ref_model": "base" if kind == "base" else teacher, "beta": 0.1}
    model.requires_grad_(False)
    model.lm_head.register_forward_pre_hook(lambda *_: threading.Event().wait(0.002) or None)
    batches = [rows_of_lengths([20 + 25 * seed, 30], seed) for seed in range(4)]
    wanted = [our_loss(copy.deepcopy(model), batch, **more) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: our_loss(model, batch, **more), batches * 6))
    for result, right in zip(found, wanted * 6, strict=True):
        torch.testing.assert_close((result.logps, result.kl), (right.logps, right.kl))
    assert all(module.training for module in teacher.modules())


def test_another_thread_gets_the_models_own_logits_meanwhile():
    model, found, caller = tiny_model().eval(), [], threading.get_ident()
    wanted = model(BATCH["input_ids"]).logits
    our_logps(model, BATCH)

    def call_from_outside(*_):
        if threading.get_ident() == caller:
            assert "forward" not in vars(model.lm_head)
            with ThreadPoolExecutor(1) as pool:
                found.append(pool.submit(lambda: model(BATCH["input_ids"]).logits).result(60))

    model.model.norm.register_forward_hook(call_from_outside)
    our_logps(model, BATCH)
    assert found and all(torch.equal(logits, wanted) for logits in found)


def test_a_hook_on_the_output_layer_sees_its_real_input():
    model, seen = tiny_model(), []
    model.model.norm.register_forward_hook(lambda _, __, x: seen.append(x))
    model.lm_head.register_forward_hook(lambda _, args, __: seen.append(args[0]))
    our_logps(model, BATCH)
    assert torch.equal(*seen[-2:])
