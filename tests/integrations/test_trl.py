"""The adapter against TRL's own trainer: real training runs, then each setting on one micro-batch."""

import copy
import importlib
import math
import sys
import warnings
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from own_logits import attributes, falls_back, logps_alone
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from processes import run_all
from tiny_models import INKLING, tiny_llava, tiny_model
from torch.distributed.tensor import DTensor
from transformers import CONFIG_MAPPING
from trl.trainer import utils as trl_utils
from trl_runs import Gradients, images_in_a_batch, stack_images, word_tokenizer

import grpo_torch
from grpo_torch.integrations.trl import GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Dataset.from_dict({"prompt": ["The capital of France is", "2 + 2 =", "Once upon a time", "Cats"]})
B, PROMPT, T, V = 8, 5, 9, 97


def reward(completions, **_):
    return [float(sum(text.encode()) % 17) for text in completions]


def config(folder, **settings):
    small = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 12}
    run = {"use_cpu": True, "bf16": False, "max_steps": 2, "logging_steps": 1, "save_strategy": "no"}
    return trl.GRPOConfig(str(folder), **{**small, **run, "learning_rate": 1e-5, **settings})


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"TRL's {name} ran"))


def forbid_trls_objective(monkeypatch):
    """By a function that it calls, as the adapter would run a patch of the objective itself."""
    forbid(monkeypatch, sys.modules[trl.GRPOTrainer.__module__], "nanmin")


def assert_same_logs(ours, stock, rel=2e-3, abs=2e-6):
    assert len(ours) == len(stock) == 2
    for mine, theirs in zip(ours, stock, strict=True):
        assert mine.keys() == {*theirs, "computed_tokens/forward", "computed_tokens/backward"}
        assert theirs["grad_norm"] > 1e-3
        for name in theirs.keys() - {"step_time"}:
            assert mine[name] == pytest.approx(theirs[name], rel=rel, abs=abs), name


def train(cls, *args, **kwargs):
    """The logs, and each step's gradient."""
    trainer = cls(*args, callbacks=[gradients := Gradients()], **kwargs)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "grad_norm" in entry], gradients.steps


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("settings", "lora"),
    [
        ({}, False),
        ({"beta": 0.04, "gradient_accumulation_steps": 3}, False),
        ({"beta": 0.04, "num_iterations": 2, "learning_rate": 1e-3, "loss_type": "grpo"}, True),
    ],
    ids=["default", "kl_and_accumulation", "lora_off_policy"],
)
def test_two_steps_with_real_sampling(tmp_path, monkeypatch, settings, lora):
    def run(cls):
        peft_config = LoraConfig(task_type="CAUSAL_LM") if lora else None
        return train(cls, MODEL, reward, config(tmp_path, **settings), PROMPTS, peft_config=peft_config)

    stock = run(trl.GRPOTrainer)
    forbid_trls_objective(monkeypatch)
    forbid(monkeypatch, trl_utils._ChunkedLogProbFunction, "apply")
    logs, gradients = run(GRPOTrainer)
    assert_same_logs(logs, stock[0])
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(gradients, stock[1], strict=True)]
    print("The gradients differ by", errors)
    assert max(errors) < 2e-3
    assert "beta" not in settings or stock[0][1]["kl"] > 1e-5


@pytest.fixture(scope="module")
def tokenizer():
    return word_tokenizer()


@pytest.fixture
def pair(tmp_path, tokenizer):
    """Builds TRL's trainer and ours on copies of one model, in the middle of an accumulation window."""

    def build(model=None, peft_config=None, warning=None, beta=0.1, **settings):
        model = model or tiny_model()
        arguments = {"train_dataset": PROMPTS, "processing_class": tokenizer, "peft_config": peft_config}
        settings = {"steps_per_generation": 6, "temperature": 0.8, **settings}
        stock = trl.GRPOTrainer(copy.deepcopy(model), reward, config(tmp_path, **settings), **arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = GRPOTrainer(model, reward, config(tmp_path, **settings), **arguments)
        messages = [str(w.message) for w in caught if "TRL's own" in str(w.message)]
        assert [warning in message for message in messages] == ([True] if warning else [])
        for trainer in (stock, ours):
            trainer.beta = beta  # set late, as the batch brings its reference
            trainer.current_gradient_accumulation_steps = 3
            trainer.model.train()
        return stock, ours

    return build


def micro_batch(stock):
    """Left-padded prompts; ragged completions, one of them empty; ratios on both sides of the clip."""
    torch.manual_seed(1)
    prompt_mask = (torch.arange(PROMPT) >= torch.arange(B)[:, None] % 3).long()
    mask = (torch.arange(T) < torch.tensor([9, 1, 4, 0, 7, 9, 2, 5])[:, None]).long()
    ids = torch.randint(V, (B, PROMPT + T))
    with torch.no_grad():
        logps = stock._get_per_token_logps_and_entropies(stock.model, ids, torch.cat([prompt_mask, mask], 1), T)[0]
    return {
        "prompt_ids": ids[:, :PROMPT],
        "prompt_mask": prompt_mask,
        "completion_ids": ids[:, PROMPT:],
        "completion_mask": mask,
        "advantages": torch.tensor([1.0, -0.5, 2.0, 1.0, -1.5, -0.3, 0.7, 0.0]),
        "old_per_token_logps": logps + 0.6 * torch.randn(B, T) + 0.4 * torch.randn(B, 1),
        "ref_per_token_logps": logps + 0.5 * torch.randn(B, T),
        "num_items_in_batch": torch.tensor(211),
    }


def step(trainer, inputs):
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    gradients = [p.grad for p in trainer.model.parameters() if p.grad is not None]
    gradient = torch.cat([(g.full_tensor() if isinstance(g, DTensor) else g).flatten().float() for g in gradients])
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    return loss.item(), gradient, {name: value for name, (value,) in metrics.items()}


def assert_same_step(stock, ours, inputs=None, tolerance=1e-4):
    inputs = inputs or micro_batch(stock)
    (loss, gradient, metrics), (our_loss, our_gradient, our_metrics) = step(stock, inputs), step(ours, inputs)
    assert our_loss == pytest.approx(loss, rel=tolerance)
    assert (our_gradient - gradient).norm() < tolerance * gradient.norm()
    assert our_metrics == pytest.approx(metrics, rel=tolerance)


def label(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


LOSSES = [{"loss_type": name} for name in ("dapo", "grpo", "bnpo", "dr_grpo", "luspo", "sapo")]
LOSSES.append({"loss_type": "cispo", "epsilon_high": 1.5})


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("settings", LOSSES, ids=label)
def test_loss_types(pair, settings, level, training):
    stock, ours = pair(importance_sampling_level=level, **settings)
    stock.model.train(training)
    ours.model.train(training)
    assert_same_step(stock, ours)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.0},
        {"use_bias_correction_kl": False},
        {"epsilon": 0.1, "epsilon_high": 0.28, "delta": 1.5},
        {"loss_type": "sapo", "sapo_temperature_pos": 0.5, "sapo_temperature_neg": 2.0, "delta": 1.1},
    ],
    ids=label,
)
def test_options(pair, settings):
    assert_same_step(*pair(**settings))


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("old_per_token_logps", lambda: None),
        ("tool_mask", lambda: torch.randint(2, (B, T))),
        ("advantages", lambda: torch.randn(B, T)),
    ],
)
def test_inputs(pair, name, make, level):
    stock, ours = pair(importance_sampling_level=level)
    assert_same_step(stock, ours, {**micro_batch(stock), name: make()})


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_vllm_correction(pair, mode, level, on_policy):
    stock, ours = pair(importance_sampling_level=level, vllm_importance_sampling_mode=mode)
    for trainer in (stock, ours):
        trainer.use_vllm, trainer.vllm_importance_sampling_clip_min = True, 0.4
    inputs = micro_batch(stock)
    inputs["sampling_per_token_logps"] = inputs["old_per_token_logps"] + 0.7 * torch.randn(B, T)
    inputs["sampling_per_token_logps"][0, 2] = torch.nan
    assert_same_step(stock, ours, {**inputs, "old_per_token_logps": None} if on_policy else inputs)


def with_sampling_mask(inputs):
    """Each token's id, up to five others, and padding."""
    others = (inputs["completion_ids"][..., None] + torch.arange(6) * 7) % V
    supports = others.where(torch.arange(6) <= torch.randint(6, (B, T, 1)), -1)
    return {**inputs, "sampling_mask": supports.where(inputs["completion_mask"][..., None] == 1, -1)}


@pytest.mark.parametrize(
    ("warning", "settings"),
    [(None, {}), (None, {"importance_sampling_level": "sequence"}), ("entropy_coef", {"entropy_coef": 0.3})],
    ids=label,
)
def test_sampling_masks(pair, monkeypatch, warning, settings):
    """The metrics compared include the entropy, which stays the whole vocabulary's."""
    stock, ours = pair(warning=warning, **settings)
    inputs = with_sampling_mask(micro_batch(stock))
    shift = 3.5 * inputs["completion_mask"]  # as a support's log-probabilities are higher
    inputs |= {name: inputs[name] + shift for name in ("old_per_token_logps", "ref_per_token_logps")}
    assert_same_step(stock, ours, inputs)
    forbid(monkeypatch, trl_utils._ChunkedLogProbFunction, "apply")
    assert ours.compute_loss(ours.model, inputs) != ours.compute_loss(ours.model, {**inputs, "sampling_mask": None})


def test_a_subclass_can_train_on_the_entropy_beside_a_sampling_mask(pair):
    stock, ours = pair()
    inputs = with_sampling_mask(micro_batch(stock))
    for trainer in (stock, ours):
        keywords = {"compute_entropy": True, "sampling_mask": inputs["sampling_mask"]}
        scores = trainer._get_per_token_logps_and_entropies(trainer.model, *whole_sequences(inputs), T, **keywords)
        scores[1].sum().backward()
    wanted = stock.model.lm_head.weight.grad
    assert (ours.model.lm_head.weight.grad - wanted).norm() < 1e-4 * wanted.norm()


def test_a_fully_masked_micro_batch_still_reaches_every_parameter(pair):
    """DDP waits for every parameter's gradient, whatever `mask_truncated_completions` left."""
    stock, ours = pair()
    inputs = {**micro_batch(stock), "completion_mask": torch.zeros(B, T, dtype=torch.long)}
    (_, gradient, metrics), (loss, our_gradient, our_metrics) = step(stock, inputs), step(ours, inputs)
    assert loss == 0
    assert torch.equal(our_gradient, gradient)
    assert our_metrics == pytest.approx(metrics, nan_ok=True)
    assert math.isnan(our_metrics["clip_ratio/low_min"])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("phi", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("cohere", {"logit_scale": 0.5}),
        ("granite", {"logits_scaling": 2.0}),
        ("mixtral", {"router_aux_loss_coef": 0.1}),
        ("afmoe", {"num_experts": 4, "num_experts_per_tok": 2, "num_dense_layers": 0, "moe_intermediate_size": 16}),
    ],
    ids=["softcap", "bias", "tied", "scale", "divisor", "router", "router_without_a_loss"],
)
def test_heads(pair, monkeypatch, kind, settings):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    stock, ours = pair(tiny_model(kind, **settings), **({"router_aux_loss_coef": 0.1} if kind == "afmoe" else {}))
    inputs = micro_batch(stock)
    assert_same_step(stock, ours, inputs)
    forbid_trls_objective(monkeypatch)
    assert ours.compute_loss(ours.model, inputs).requires_grad


def whole_sequences(inputs):
    return [torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask")]


def float64_step(model, inputs, temperature=0.8):
    """The log-probabilities and the gradient of the default loss without KL, on-policy, from each row alone."""
    model = copy.deepcopy(model).double()
    ids, attention_mask = whole_sequences(inputs)
    batch = {"input_ids": ids, "attention_mask": attention_mask, "completion_mask": inputs["completion_mask"]}
    logps = logps_alone(model, batch, temperature=temperature)
    (-(inputs["advantages"][:, None] * logps).sum() / inputs["num_items_in_batch"]).backward()
    return logps.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("case", ["inkling_text", "lora_on_the_head", "gpt2", "prompt_tuning"])
def test_models_that_trl_gets_wrong(tmp_path, tokenizer, case):
    if case == "lora_on_the_head":
        model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    elif case == "prompt_tuning":  # TRL leaves padding between the virtual tokens and the prompt
        model = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    elif case == "gpt2":  # and counts positions from the padding
        model = tiny_model(case, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    elif case in CONFIG_MAPPING:
        model = tiny_model(case, **INKLING)
    else:
        pytest.skip(f"this version of transformers has no {case}")
    ours = GRPOTrainer(tiny_model(), reward, config(tmp_path, temperature=0.8), PROMPTS, processing_class=tokenizer)
    ours.model = copy.deepcopy(model)  # some versions of TRL refuse to be built on such a model
    ours.current_gradient_accumulation_steps = 1
    with falls_back("peft" if case == "lora_on_the_head" else None):
        inputs = {**micro_batch(ours), "old_per_token_logps": None}
        logps, gradient = float64_step(model, inputs)
        found = ours._get_per_token_logps_and_entropies(ours.model, *whole_sequences(inputs), T)[0]
        torch.testing.assert_close(found.double(), logps, atol=1e-4, rtol=0)
        assert (step(ours, inputs)[1] - gradient).norm() < 1e-4 * gradient.norm()


def test_a_compiled_model(pair):
    stock, ours = pair(tiny_model("granite", logits_scaling=2.0))
    inputs, graphs = micro_batch(stock), []
    ours.model = torch.compile(ours.model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert_same_step(stock, ours, inputs)
    assert graphs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("float32_head", [False, True])
def test_mixed_precision(pair, dtype, float32_head):
    stock, ours = pair(tiny_model().to(dtype), bf16=True, cast_lm_head_to_fp32=float32_head)
    assert_same_step(stock, ours, tolerance=4e-2)


@pytest.mark.parametrize(
    ("dtype", "head", "accumulators"),
    [
        (torch.bfloat16, "frozen", True),
        (torch.bfloat16, "frozen after training", False),
        (torch.bfloat16, "trained", False),
        (torch.float32, "frozen", False),
    ],
)
def test_a_float32_head_multiplies_in_16_bits_only_where_that_is_exact(pair, monkeypatch, dtype, head, accumulators):
    stock, ours = pair(tiny_model().to(dtype), bf16=True, cast_lm_head_to_fp32=True)
    for trainer in (stock, ours):
        trainer.model.lm_head.requires_grad_(head == "trained")
        trainer.model.lm_head.weight.data *= 1.001 if "after" in head else 1
    seen, score = [], grpo_torch.linear_token_logps
    monkeypatch.setattr(
        "grpo_torch.models.scorers.linear_token_logps", lambda **given: seen.append(given) or score(**given)
    )
    ids, mask = whole_sequences(micro_batch(stock))
    logps = ours._get_per_token_logps_and_entropies(ours.model, ids, mask, T)[0][mask[:, PROMPT:] == 1]
    logits = seen[0]["hidden"][0].double() @ ours.model.lm_head.weight.double().T / 0.8
    wanted = logits.log_softmax(-1).gather(-1, seen[0]["action_ids"].T)[:, 0]
    torch.testing.assert_close(logps.double(), wanted, atol=1e-5, rtol=0)
    wanted = (torch.bfloat16, torch.float32) if accumulators else (torch.float32, None)
    assert [(given["weight"].dtype, given["logits_dtype"]) for given in seen] == [wanted]


def test_images_reach_the_model(pair, monkeypatch):
    stock, ours = pair(tiny_llava())
    stack_images(monkeypatch, vision_feature_layer=-1)  # an input that the adapter has never heard of
    inputs = micro_batch(stock)
    inputs["prompt_ids"].clamp_(max=V - 2)[:, -1] = V - 1
    inputs["completion_ids"].clamp_(max=V - 2)
    assert_same_step(stock, ours, {**inputs, **images_in_a_batch(torch.randn(B, 3, 8, 8))})
    assert ours.model.model.multi_modal_projector.linear_1.weight.grad.any()


@pytest.mark.parametrize(
    ("warning", "settings"),
    [
        ("vespo", {"loss_type": "vespo"}),
        ("top_entropy_quantile", {"top_entropy_quantile": 0.5}),
        ("off_policy_mask_threshold", {"off_policy_mask_threshold": 0.01}),
        ("entropy_coef", {"entropy_coef": 0.3}),
        ("use_adaptive_entropy", {"use_adaptive_entropy": True}),
        ("delta", {"delta": 1.1}),
        ("epsilon_high", {"loss_type": "cispo", "epsilon_high": 0.5}),
    ],
    ids=label,
)
def test_other_objectives_run_in_trl_on_our_logps(pair, monkeypatch, warning, settings):
    stock, ours = pair(warning=warning, **settings)
    inputs = micro_batch(stock)
    assert_same_step(stock, ours, inputs)
    forbid(monkeypatch, trl_utils._ChunkedLogProbFunction, "apply")
    assert ours.compute_loss(ours.model, inputs).requires_grad


def test_an_unknown_input_goes_to_trls_objective(pair, monkeypatch):
    stock, ours = pair()
    trl_loss = trl.GRPOTrainer._compute_loss
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", lambda *args: trl_loss(*args) * args[2]["boost"])
    with pytest.warns(UserWarning, match="With boost, TRL's own objective"):
        assert_same_step(stock, ours, {**micro_batch(stock), "boost": torch.tensor(3.0)})


@pytest.mark.parametrize("novelty", ["argument", "model input", "output"])
def test_what_a_newer_scoring_method_adds_goes_to_trls_head(pair, monkeypatch, novelty):
    _, ours = pair()

    def newer(self, model, input_ids, attention_mask, logits_to_keep, boost=None):
        more = {"num_items_in_batch": 5} if novelty == "model input" else {}
        output = model(input_ids=input_ids, attention_mask=attention_mask, labels=input_ids, fused_lm_head=True, **more)
        return output.loss if novelty == "output" else output.log_probs, None, None

    arguments = (*whole_sequences(micro_batch(ours)), T, 2.0 if novelty == "argument" else None)
    monkeypatch.setattr(trl.GRPOTrainer, "_get_per_token_logps_and_entropies", newer)
    name = {"argument": "boost", "model input": "num_items_in_batch", "output": "the output loss"}[novelty]
    with pytest.warns(UserWarning, match=f"With {name}, TRL's own head"):
        found = ours._get_per_token_logps_and_entropies(ours.model, *arguments)[0]
    assert torch.equal(found, newer(ours, ours.model, *arguments)[0])


def test_a_newer_trl_keeps_its_objective(pair, monkeypatch, pretend_installed):
    pretend_installed("trl", "99.0")
    with pytest.warns(UserWarning, match="newer than") as caught:
        importlib.reload(sys.modules["grpo_torch.integrations.trl"])
    assert len(caught) == 1
    stock, ours = pair()
    trl_loss, inputs = trl.GRPOTrainer._compute_loss, micro_batch(stock)
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", lambda *args: 3 * trl_loss(*args))
    assert_same_step(stock, ours, inputs)
    forbid(monkeypatch, trl_utils._ChunkedLogProbFunction, "apply")
    assert ours.compute_loss(ours.model, inputs).requires_grad


def test_an_error_leaves_the_model_as_it_was(pair):
    stock, ours = pair()
    inputs, before = micro_batch(stock), attributes(ours.model)
    with pytest.raises(ValueError, match="advantages must have shape"):
        ours.compute_loss(ours.model, {**inputs, "advantages": torch.ones(B + 1)})
    assert attributes(ours.model) == before


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "deepspeed"])
def test_two_ranks(tmp_path, wrapper):
    if wrapper == "deepspeed" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    script = Path(__file__).with_name("trl_two_ranks.py")
    outputs = run_all([[script, rank, tmp_path, wrapper] for rank in range(2)])
    assert all("all cases passed" in output for output in outputs)


@pytest.mark.downloads
def test_the_manual(tmp_path, documented):
    names = {"model": MODEL, "reward": reward, "dataset": PROMPTS, "config": config(tmp_path, max_steps=1)}
    for block in documented("trl"):
        exec(block, names)
    assert type(names["trainer"]) is GRPOTrainer
    assert names["trainer"].state.log_history[0]["grad_norm"] > 0


def test_an_older_version_is_refused_on_import(pretend_installed):
    pretend_installed("trl", "1.19.0")
    with pytest.raises(ImportError, match="The trl adapter needs"):
        importlib.reload(sys.modules["grpo_torch.integrations.trl"])
