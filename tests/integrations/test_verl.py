"""The FSDP engine's methods and loss, and the ways to load the adapter. Starting an engine needs a GPU, so none is."""

import warnings

import pytest
import torch
from verl.utils import torch_functional
from verl.workers.config import ActorConfig
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.utils.losses import ppo_loss
from verl_helpers import assert_engine_is_exact, make_engine, micro_batch, tiny_model

from grpo_torch.integrations import verl as adapter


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


def test_a_users_logits_processor_runs_in_verl():
    with pytest.warns(UserWarning, match="a logits processor other than verl's, verl's own code"):
        assert_same(make_engine(), micro_batch(distillation_use_topk=True))


@pytest.mark.filterwarnings("error:.*verl's own code")
@pytest.mark.parametrize("temperature", [0.7, torch.tensor([0.5, 1, 2, 1.3])], ids=["one", "each"])
@pytest.mark.parametrize(("packed", "pad_to"), [(True, None), (True, 16), (False, None)])
def test_against_float64(packed, pad_to, temperature):
    batch = micro_batch(temperature, use_remove_padding=packed, calculate_entropy=True, a_column_of_the_data_set="x")
    assert_engine_is_exact(make_engine(pad_to), batch)


def test_a_temperature_of_zero_gets_verls_floor():
    engine, batch = make_engine(), micro_batch(torch.tensor([0.0, 1, 2, 1]))
    assert_same(engine, batch)
    assert batch["temperature"][0] == 0


@pytest.mark.filterwarnings("error:.*verl's own code")
@pytest.mark.parametrize(("backend", "packed"), [("triton", True), ("torch", True), ("torch", False)])
def test_use_fused_kernels_runs_our_head(monkeypatch, backend, packed):
    monkeypatch.delattr("verl.utils.experimental.torch_functional.FusedLinearForPPOFunction")
    batch = micro_batch(use_fused_kernels=True, use_remove_padding=packed, calculate_entropy=True)
    assert_engine_is_exact(make_engine(), batch, backend)


OWNER = "from verl.workers.engine import FSDPEngineWithLMHead as E; print(E.prepare_model_outputs.__module__)"


def test_the_environment_variable_installs_it_without_megatron(python):
    script = f"import sys; sys.modules['megatron'] = None; {OWNER}"
    done = python("-c", script, VERL_USE_EXTERNAL_MODULES=adapter.__name__)
    assert done.stdout.split()[-1:] == [adapter.__name__], done.stderr
    assert "grpo_torch leaves" not in done.stderr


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
