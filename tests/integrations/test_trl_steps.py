"""Each optimizer step's gradient and logs are TRL's, although its rows are dealt into other passes."""

import pytest
import torch
import trl
from hybrids import hybrid
from own_logits import DEVICE, V
from peft import LoraConfig
from tiny_models import tiny_llava, tiny_model
from transformers import TrainerCallback
from trl_runs import Clearing, assert_same_run, images_in_a_batch, run, stack_images

from grpo_jax.semantics.tree.builder import Branches
from grpo_jax.semantics.tree.scheduler import Cost
from grpo_torch.integrations.trl import GRPOTrainer
from grpo_torch.models import passes as planning

pytestmark = pytest.mark.filterwarnings("ignore:.*TRL's own objective", "error:.*TRL's own head")


def compare(**keywords):
    ours = run(GRPOTrainer, **keywords)
    assert_same_run(ours, run(trl.GRPOTrainer, **keywords))
    return ours


def label(settings):
    return ",".join(f"{name}={value}" for name, value in settings.items())


OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05}
SETTINGS = [
    {},
    *({"loss_type": name, **OFF_POLICY} for name in ("dapo", "grpo", "bnpo", "dr_grpo", "luspo", "sapo", "vespo")),
    {"loss_type": "cispo", "epsilon_high": 1.05, "num_iterations": 2},
    {"loss_type": "bnpo", "beta": 0.1},
    {"beta": 0.1, "importance_sampling_level": "sequence", **OFF_POLICY},
    {"steps_per_generation": 8, "beta": 0.1},
    {"steps_per_generation": 2, "beta": 0.1},
    {"steps_per_generation": 3, "num_iterations": 2},
    {"steps_per_generation": 2, "num_iterations": 2},
    {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8},
    {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8, "top_entropy_quantile": 0.5},
    {"mask_truncated_completions": True, "pad_to_multiple_of": 8, "loss_type": "grpo"},
    {"top_entropy_quantile": 0.5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8},
    {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "beta": 0.1},
    {"off_policy_mask_threshold": 0.001, "num_iterations": 2, "epsilon": 0.9, "epsilon_high": 9.0},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=label)
def test_settings(settings):
    compare(**settings)


def with_tools(trainer, batch):
    return {**batch, "tool_mask": (batch["completion_ids"] % 3 > 0).long()}


def with_token_advantages(trainer, batch):
    return {**batch, "advantages": batch["advantages"][:, None]}


def with_vllm(trainer, batch):
    """Its probabilities and supports are made up."""
    trainer.use_vllm, trainer.vllm_importance_sampling_clip_min = True, 0.5
    trainer.vllm_importance_sampling_mode = "token_mask"
    ids = batch["completion_ids"]
    supports = (ids[..., None] + 7 * torch.arange(4, device=DEVICE)) % V
    return {**batch, "sampling_per_token_logps": -1.0 - (ids % 5) / 3, "sampling_mask": supports}


class WithoutVllm(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, *_, **__):
        self.trainer.use_vllm = False


@pytest.mark.parametrize("edit", [with_tools, with_token_advantages, with_vllm])
def test_what_a_generation_may_bring(edit):
    compare(edit=edit, prepare=lambda trainer: trainer.add_callback(WithoutVllm(trainer)))


EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("qwen3_moe", {"num_hidden_layers": 2, **EXPERTS}, {}),
        ("qwen3_moe", EXPERTS, {"loss_type": "vespo"}),
    ],
    ids=["router", "router_in_trls_objective"],
)
def test_models(kind, sizes, settings):
    compare(make_model=lambda: tiny_model(kind, **sizes), **settings)


@pytest.mark.filterwarnings("error:.*(padded rows|saves less)")
@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("qwen3_5_text", {}, {"num_iterations": 2}),
        ("lfm2", {}, {"beta": 0.1}),
        ("granitemoehybrid", {}, {}),
        ("granitemoehybrid", {"num_local_experts": 0}, {}),  # for which TRL still logs a router's loss
        ("granitemoehybrid", {"num_local_experts": 0}, {"loss_type": "vespo"}),
    ],
    ids=str,
)
def test_hybrids(kind, sizes, settings):
    compare(make_model=lambda: hybrid(kind, **sizes), **settings)


def test_lora_with_the_base_as_reference():
    compare(peft_config=LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), beta=0.1)


def test_images_without_a_processor(monkeypatch):
    def with_images(trainer, batch):
        batch["prompt_ids"][:, -1] = V - 1
        images = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        return {**batch, **images_in_a_batch(images)}

    stack_images(monkeypatch)
    compare(make_model=tiny_llava, edit=with_images, entropy_coef=0.1, use_adaptive_entropy=True)
    compare(make_model=tiny_llava, edit=with_images)


def test_the_temperature_is_that_of_trls_head():
    compare(prepare=lambda trainer: setattr(trainer, "temperature", 1.3), num_iterations=2)


def test_a_subclass_may_change_each_micro_batchs_loss():
    def scaled(base):
        class Scaled(base):
            def compute_loss(self, model, inputs, **more):
                return (1 + self._step % 4) * super().compute_loss(model, inputs, **more)

        return Scaled

    with pytest.warns(UserWarning, match="your own compute_loss, prompts are shared only within"):
        assert_same_run(run(scaled(GRPOTrainer)), run(scaled(trl.GRPOTrainer)))


def passes_of(base, **keywords):
    """The tokens of each pass of the last step, and whether it had a gradient."""
    passes = []

    def watch(trainer):
        trainer.add_callback(Clearing(passes))
        trainer.model.model.norm.register_forward_hook(
            lambda _, __, x: passes.append((x.shape[:2].numel(), x.requires_grad))
        )

    run(base, prepare=watch, **keywords)
    return passes


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU splits only large batches")
def test_passes_are_fewer_and_no_larger():
    stock, ours = (passes_of(base, num_iterations=2, max_steps=3) for base in (trl.GRPOTrainer, GRPOTrainer))
    for has_gradient, share in ((False, 0.7), (True, 0.3)):  # the first are the old and the silent rows
        mine, theirs = ([size for size, kind in passes if kind == has_gradient] for passes in (ours, stock))
        assert len(mine) < len(theirs) == 4
        assert max(mine) <= max(theirs)
        assert sum(mine) < share * sum(theirs)


def test_a_step_sorts_its_rows_once_and_builds_each_tree_once(monkeypatch):
    sorts, sort, seen = [], Branches.of, []
    monkeypatch.setattr(Branches, "of", lambda rows: sorts.append(1) or sort(rows))

    def watch(trainer):
        trainer.add_callback(Clearing(sorts, seen))
        trainer.model.model.norm.register_forward_hook(lambda *_: seen.append(1))

    run(GRPOTrainer, prepare=watch)
    assert len(sorts) == 1 + len(seen) > 2


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 16}], ids=label
)
def test_silent_rows_stay_where_a_pass_of_their_own_would_cost_more(monkeypatch, settings):
    """As on a GPU, for which such a step is tiny."""
    monkeypatch.setattr(planning, "cost_of", lambda *_: Cost(least_tokens=4000))
    log = compare(**{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, **settings})[1][-1]
    assert log["computed_tokens/forward"] == log["computed_tokens/backward"]


def test_a_step_of_silent_rows_has_a_gradient_of_zeros():
    ours, stock = (run(base, silent=lambda _: True) for base in (GRPOTrainer, trl.GRPOTrainer))
    assert all(map(torch.equal, ours[0], stock[0]))
    assert ours[1][-1]["entropy"] == pytest.approx(stock[1][-1]["entropy"], rel=1e-5)


def test_a_repeated_pass_drops_out_the_same():
    """TRL's objective needs all scores first, so most passes run twice."""
    seen = []

    def watch(trainer):
        trainer.model.model.norm.register_forward_hook(lambda _, __, x: seen.append((x.requires_grad, x.detach())))
        trainer.add_callback(Clearing(seen))  # of the probe's passes

    small = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_steps": 2}
    run(GRPOTrainer, lambda: tiny_model(attention_dropout=0.5), lambda _: False, watch, loss_type="vespo", **small)
    again = [x for has_gradient, x in seen if has_gradient][1:]
    assert again
    assert all(any(not has_gradient and torch.equal(x, first) for has_gradient, first in seen) for x in again)
