"""The adapter against verl's own engine methods and loss. Starting an engine needs a GPU, so none is."""

import importlib
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from transformers import AutoConfig, AutoModelForCausalLM
from verl.utils import tensordict_utils, torch_functional
from verl.workers.config import ActorConfig, FSDPEngineConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.utils.losses import ppo_loss

from grpo_torch.integrations import verl as adapter

V = 97
PROMPTS, RESPONSES = [3, 1, 5, 2], [6, 1, 2, 9]


def make_engine(pad_to=None):
    """The class that verl would choose, with the attributes that its two `prepare_` methods read."""
    engine = object.__new__(EngineRegistry.get_engine_cls("language_model", "fsdp"))
    engine.engine_config = FSDPEngineConfig()
    engine.compute_entropy_from_logits = torch_functional.entropy_from_logits
    engine.use_ulysses_sp, engine.pad_to_length, engine.pad_to_length_bucket = False, bool(pad_to), pad_to
    return engine


def tiny_model(kind="llama"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": V}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **heads))


def micro_batch(temperature=0.7, **settings):
    torch.manual_seed(1)
    prompts, responses = ([torch.randint(V, (n,)) for n in lengths] for lengths in (PROMPTS, RESPONSES))
    rows = [torch.cat(parts) for parts in zip(prompts, responses, strict=True)]
    ragged = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": rows,
        "position_ids": [torch.arange(len(row)) for row in rows],
        "response_mask": [torch.ones(n) for n in RESPONSES],
        **{name: [torch.randn(n) - 5 for n in RESPONSES] for name in ("old_log_probs", "ref_log_prob")},
        "advantages": [torch.randn(n) for n in RESPONSES],
    }
    batch = TensorDict({k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in ragged.items()}, [4])
    totals = {"dp_size": 1, "batch_num_tokens": sum(RESPONSES), "global_batch_size": 4}
    tensordict_utils.assign_non_tensor(batch, **totals, **settings)
    if isinstance(temperature, torch.Tensor):
        return batch.set("temperature", temperature)
    tensordict_utils.assign_non_tensor_data(batch, "temperature", temperature)
    return batch


def distillation(student_logits, data):
    return {"student_mass": student_logits.softmax(-1)[..., 0]}


def step(prepare_outputs, engine, batch, kind, autocast):
    """The engine's `forward_step`, without its move to the GPU."""
    model = tiny_model(kind)
    inputs, output_args = engine.prepare_model_inputs(batch)
    with torch.autocast("cpu", enabled=autocast):
        outputs = prepare_outputs(engine, model(**inputs, use_cache=False), output_args, batch, distillation)
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=0.1, use_kl_loss=True)
    loss = ppo_loss(config, outputs, batch)[0]
    loss.backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert all(torch.equal(value.offsets(), batch["input_ids"].offsets()) for value in outputs.values())
    return {"loss": loss, "gradient": gradient, **{name: value.values() for name, value in outputs.items()}}


def assert_same(engine, batch, kind="llama", autocast=False):
    stock = step(adapter.verl_prepare_model_outputs, engine, batch, kind, autocast)
    ours = step(type(engine).prepare_model_outputs, engine, batch, kind, autocast)
    assert ours.keys() == stock.keys()
    for name, value in stock.items():
        assert (ours[name] - value).norm() < (5e-2 if autocast else 2e-5) * value.norm(), name


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("packed", [True, False])
def test_outputs_loss_and_gradient_match(packed, entropy, temperature):
    batch = micro_batch(temperature, use_remove_padding=packed, calculate_entropy=entropy)
    assert_same(make_engine(), batch)
    assert "use_fused_kernels" not in batch.keys()  # noqa: SIM118


def test_static_padding_is_dropped():
    assert_same(make_engine(pad_to=16), micro_batch(calculate_entropy=True))


def test_writing_over_soft_capped_logits_is_safe():
    assert_same(make_engine(), micro_batch(1.0, calculate_entropy=True), kind="gemma2")


def test_bfloat16_autocast():
    assert_same(make_engine(), micro_batch(1.0, calculate_entropy=True), autocast=True)


@pytest.mark.parametrize("packed", [True, False])
def test_none_of_verls_passes_over_the_vocabulary_runs(monkeypatch, packed):
    engine, batch = make_engine(), micro_batch(use_remove_padding=packed, calculate_entropy=True)
    for owner, name in [
        (transformer_impl, "logprobs_from_logits"),
        (transformer_impl, "_scale_logits_by_temperature"),
        (torch_functional, "entropy_from_logits"),
        (engine, "compute_entropy_from_logits"),
    ]:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"verl's {name} ran"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*verl's own code")
        assert step(type(engine).prepare_model_outputs, engine, batch, "llama", False)["gradient"].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("calculate_sum_pi_squared", True),
        ("distillation_use_topk", True),
        ("temperature", torch.tensor([0.5, 1, 2, 1])),
    ],
)
def test_other_settings_run_in_verl(name, value):
    with pytest.warns(UserWarning, match=name):
        assert_same(make_engine(), micro_batch(**{name: value}))


def test_verls_fused_kernels_pass_through():
    engine, batch = make_engine(), micro_batch(use_fused_kernels=True)
    output = SimpleNamespace(log_probs=torch.randn(1, sum(PROMPTS + RESPONSES)))
    with pytest.warns(UserWarning, match="use_fused_kernels"):
        outputs = engine.prepare_model_outputs(output, engine.prepare_model_inputs(batch)[1], batch, None)
    assert torch.equal(outputs["log_probs"].values(), output.log_probs[0])


OWNER = "from verl.workers.engine import FSDPEngineWithLMHead as E; print(E.prepare_model_outputs.__module__)"


def test_the_environment_variable_installs_it(python):
    done = python("-c", OWNER, VERL_USE_EXTERNAL_MODULES=adapter.__name__)
    assert done.stdout.split()[-1:] == [adapter.__name__], done.stderr


def test_the_manuals_override_installs_it(python, documented, tmp_path):
    """Every worker builds an `HFModelConfig` from the overrides before it builds an engine."""
    (command,) = documented("verl", "bash")
    (override,) = (word for word in command.split() if "external_lib" in word)
    tiny_model().save_pretrained(tmp_path)
    script = f"""
from hydra import compose, initialize_config_module
from verl.utils.config import omega_conf_to_dataclass
with initialize_config_module("verl.trainer.config", version_base=None):
    model = ["actor_rollout_ref.model.path={tmp_path}", "+actor_rollout_ref.model.load_tokenizer=False"]
    omega_conf_to_dataclass(compose("ppo_trainer", [{override!r}, *model]).actor_rollout_ref.model)
{OWNER}
"""
    done = python("-c", script)
    assert done.stdout.split()[-1:] == [adapter.__name__], done.stderr


def test_another_version_is_refused_on_import(pretend_installed):
    pretend_installed("verl", "99.0")
    with pytest.raises(ImportError, match="The verl adapter needs"):
        importlib.reload(sys.modules["grpo_torch.integrations.verl"])
