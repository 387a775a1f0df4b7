"""`model_grpo_loss` and `model_token_logps` against float64 on each model's own logits."""

import importlib.util
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
from accelerate import dispatch_model
from own_logits import (
    DEVICE,
    PROMPT,
    B,
    V,
    assert_gradients,
    assert_own_logits,
    attributes,
    expected,
    gradients_of,
    make_batch,
    our_logps,
    our_loss,
)
from processes import run_all
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForSeq2SeqLM, BartConfig

BATCH = make_batch()
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "gpt2": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 32, "init_std": 0.2},
    "phi": {},  # a bias
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "falcon_h1": {
        "lm_head_multiplier": 0.4,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
    },
    "recurrent_gemma": {"logits_soft_cap": 0.5, "num_hidden_layers": 3, "lru_width": 32, "head_dim": None},
    "inkling_text": {"unpadded_vocab_size": V - 4, **tiny_models.INKLING},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16},
    "granitemoe": {**EXPERTS, "logits_scaling": 2.0},
    "mamba": {},
    "bert": {"is_decoder": True},  # layers of its own before the output layer
}


def tiny_model(*args, **settings):
    return tiny_models.tiny_model(*args, **settings).to(DEVICE)


@pytest.mark.parametrize("kind", FAMILIES)
def test_families(kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    model = tiny_model(kind, **FAMILIES[kind]).eval()
    wanted, before = expected(model, BATCH), attributes(model)
    assert_own_logits(model, wanted, BATCH, tolerance=2e-4)
    assert [entry[:2] + entry[3:4] for entry in attributes(model)] == [entry[:2] + entry[3:4] for entry in before]


def with_images(batch):
    ids = batch["input_ids"].clone()
    ids[:, PROMPT - 1] = V - 1
    return {**batch, "input_ids": ids}, {"pixel_values": torch.randn(B, 3, 8, 8, device=DEVICE)}


def test_a_vision_language_model():
    model, (batch, images) = tiny_models.tiny_llava().to(DEVICE), with_images(BATCH)
    assert_own_logits(model, expected(model, batch, images), batch, model_inputs=images)
    our_loss(model, batch, model_inputs=images).loss.backward()
    assert model.model.multi_modal_projector.linear_1.weight.grad.any()


def lora(**settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(target_modules=["q_proj", "v_proj"]), None),
        (lora(target_modules=["q_proj"], modules_to_save=["lm_head"]), None),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), None),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), None),
        (lora(target_modules=["q_proj", "lm_head"]), "peft.tuners.lora"),
    ],
    ids=["lora", "saved_head", "prompt", "prefix", "lora_on_the_head"],
)
def test_peft(config, reason):
    base = tiny_model("granite", logits_scaling=2.0)
    without = expected(base, BATCH)[0]
    model = peft.get_peft_model(base, config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    assert_own_logits(model, expected(model, BATCH), BATCH, reason)
    with torch.no_grad(), model.disable_adapter():
        torch.testing.assert_close(our_logps(model, BATCH).double(), without, atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny_model("gemma3_text", final_logit_softcapping=2.0).train()
    wanted = expected(model, BATCH)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_own_logits(model, wanted, BATCH)


def test_compiled():
    torch.compiler.reset()  # earlier tests count against the limit on recompiling transformers' decorators
    model, graphs = tiny_model("gemma3_text", final_logit_softcapping=2.0), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    wanted = expected(model, BATCH)
    assert_own_logits(compiled, wanted, BATCH)
    count = len(graphs)
    assert any("grpo.attend" in graph.print_readable(False) for graph in graphs)
    assert_own_logits(compiled, wanted, BATCH)
    assert len(graphs) == count


def test_bfloat16():
    model = tiny_model("cohere", logit_scale=0.3).bfloat16()
    assert_own_logits(model, expected(model, BATCH), BATCH, tolerance=8e-2)


def test_a_head_that_accelerate_has_offloaded(tmp_path):
    model = tiny_model()
    wanted = expected(model, BATCH)[0]
    dispatch_model(model, {"model": 0 if DEVICE == "cuda" else "cpu", "lm_head": "disk"}, offload_dir=str(tmp_path))
    hooked = model.lm_head.forward
    with torch.no_grad():
        result = our_loss(model, BATCH)
    torch.testing.assert_close(result.logps.double(), wanted, atol=1e-4, rtol=0)
    assert result.provenance["matmuls"] == 1
    assert model.lm_head.forward is hooked


def test_a_model_that_returns_tuples():
    model = tiny_model("cohere", logit_scale=0.3)
    found = our_logps(model, BATCH, model_inputs={"return_dict": False})
    torch.testing.assert_close(found.double(), expected(model, BATCH)[0], atol=1e-4, rtol=0)


def test_models_that_are_not_causal_language_models():
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        our_logps(AutoModel.from_config(tiny_model().config).to(DEVICE), BATCH)
    sizes = {f"{part}_{size}": 1 for part in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    with pytest.raises(TypeError, match="causal language model"):
        our_logps(AutoModelForSeq2SeqLM.from_config(BartConfig(vocab_size=V, d_model=8, **sizes)), BATCH)


@pytest.mark.parametrize(
    ("script", "wrapper"),
    [
        *(("transformers", wrapper) for wrapper in ("ddp", "fsdp2", "deepspeed", "tp")),
        *(("mixed", wrapper) for wrapper in ("ddp", "fsdp2", "zero3")),
    ],
)
def test_two_ranks(tmp_path, script, wrapper):
    if wrapper in ("deepspeed", "zero3") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    script = Path(__file__).with_name(f"{script}_two_ranks.py")
    outputs = run_all([[script, rank, tmp_path, wrapper] for rank in range(2)])
    assert all("all cases passed" in output for output in outputs)


def test_groups_that_span_three_ranks(tmp_path):
    script = Path(__file__).with_name("spanning_groups.py")
    outputs = run_all([[script, rank, tmp_path] for rank in range(3)])
    assert all("all cases passed" in output for output in outputs)


@pytest.mark.skipif(DEVICE != "cuda", reason="FSDP1 needs an accelerator")
def test_fsdp1_on_one_rank(tmp_path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = tiny_model("granite", logits_scaling=2.0)
    wanted = expected(model, BATCH)
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = FullyShardedDataParallel(model, use_orig_params=True)
        result = our_loss(wrapped, BATCH, dp_group=torch.distributed.group.WORLD, layout="tree")
        result.loss.backward()
        found = [x.view_as(like) for x, like in zip(gradients_of(wrapped), wanted[2], strict=True)]
        assert_gradients(found, wanted[2], 2e-4)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.downloads
def test_the_manual(documented):
    names = {}
    for block in documented("transformers"):
        exec(block, names)
    assert names["result"].provenance["matmuls"] == 3
    assert names["result"].clip_fraction_high == names["result"].clip_fraction_low == 0
    assert names["with_kl"].kl == 0 and names["distilled"].kl < 1e-9
    assert names["model"].get_output_embeddings().weight.grad.any()
