"""Top-k distillation and Σp² in the FSDP engine. `verl_ranks.py` has those of Megatron and Ulysses."""

import functools
from types import SimpleNamespace

import pytest
import torch
from verl.trainer.distillation import losses
from verl.trainer.distillation.fsdp import losses as fsdp_losses
from verl_helpers import (
    DISTIL,
    EACH,
    EVERYTHING,
    FLOOR,
    V,
    as_float64,
    assert_near,
    assert_table_is_exact,
    exact_table_outputs,
    make_engine,
    micro_batch,
    table_outputs,
    tiny_model,
    verls_processor,
    weighted,
    with_gradients,
    with_teacher,
)

from grpo_torch.integrations import verl as adapter

pytestmark = pytest.mark.filterwarnings("error:.*verl's own code")

OURS, VERLS = adapter.prepare_model_outputs, adapter.verl_prepare_model_outputs
SQUARES = {"calculate_sum_pi_squared": True}
SWITCHES = {
    "top-k": DISTIL,
    "only top-k": {**DISTIL, "distillation_only": True},
    "only top-k and entropy": {**DISTIL, "distillation_only": True, "calculate_entropy": True},
    "squares": SQUARES,
    "everything": EVERYTHING,
}


@pytest.mark.parametrize("method", [OURS, VERLS], ids=["ours", "verl's"])
@pytest.mark.parametrize(("temperature", "floor"), [(0.7, None), (EACH, FLOOR)], ids=["one", "each and a floor"])
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("switches", SWITCHES)
def test_against_float64(switches, packed, temperature, floor, method):
    """verl's own method must meet the same values, which shows that they follow its definitions."""
    batch = with_teacher(micro_batch(temperature, use_remove_padding=packed, **SWITCHES[switches]))
    assert_table_is_exact(method, make_engine(), batch, floor)


@pytest.mark.parametrize("count", [1, V])
def test_the_smallest_and_the_largest_k(count):
    batch, table = with_teacher(micro_batch(**DISTIL), count), torch.randn(V, V)
    table[batch["input_ids"].values()[0], batch["teacher_ids"].values()[0, 0]] = 5  # so that something overlaps
    assert_table_is_exact(OURS, make_engine(), batch, table=table)


def test_static_padding_is_dropped():
    assert_table_is_exact(OURS, make_engine(pad_to=16), micro_batch(EACH, **SQUARES))


@pytest.mark.parametrize("settings", [{}, {"use_task_rewards": False, "use_chunked_topk": True}])
def test_verls_loss_and_metrics_match(settings):
    def step(method):
        engine, model, loss_function = make_engine(), tiny_model(), verls_processor(**settings)
        batch = with_teacher(micro_batch(**DISTIL, distillation_only=bool(settings)))
        inputs, output_args = engine.prepare_model_inputs(batch)
        outputs = method(engine, model(**inputs, use_cache=False), output_args, batch, loss_function)
        loss, metrics = loss_function(model_output=outputs, data=batch)
        logged = {name: x if isinstance(x, float) else float(x.aggregate()) for name, x in metrics.items()}
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))], logged

    (got, logged), (want, verls_log) = step(OURS), step(VERLS)
    assert_near(got, want, 2e-5)
    assert logged == pytest.approx(verls_log, rel=2e-5)


@pytest.mark.parametrize("logit", [-3e4, -torch.inf])
def test_an_unlikely_label_does_not_harm_sum_pi_squared(logit):
    batch, table = micro_batch(**SQUARES), 2 * torch.randn(V, V)
    table[batch["input_ids"].values(), batch["input_ids"].values().roll(-1)] = logit
    (exact,) = as_float64(table.requires_grad_())
    got = table_outputs(OURS, make_engine(), table, batch, None)["sum_pi_squared"]
    want = exact_table_outputs(exact, batch, None)["sum_pi_squared"]
    assert (got / want - 1).abs().max() < 2e-6
    assert_near(torch.autograd.grad(weighted(got), table), torch.autograd.grad(weighted(want), exact))


def test_the_floor_covers_an_id_that_the_student_rules_out():
    batch, table = with_teacher(micro_batch(**DISTIL, distillation_only=True)), 2 * torch.randn(V, V)
    table[batch["input_ids"].values(), batch["teacher_ids"].values()[:, 0]] = -torch.inf
    assert_table_is_exact(OURS, make_engine(), batch, table=table)


def test_sum_pi_squared_at_a_temperature_of_zero():
    got = table_outputs(OURS, make_engine(), torch.randn(V, V), micro_batch(0.0, **SQUARES), None)
    assert (got["sum_pi_squared"] == 1).all()


def test_bfloat16_logits_are_scored_in_float32():
    batch, table = with_teacher(micro_batch(**EVERYTHING)), (2 * torch.randn(V, V)).bfloat16().requires_grad_()
    (exact,) = as_float64(table)
    with torch.autocast("cpu"):
        got = table_outputs(OURS, make_engine(), table, batch, verls_processor())
    want = exact_table_outputs(exact, batch, FLOOR)
    for outputs in (got, want):  # which depend on how ties are broken
        del outputs["overlap_count"], outputs["overlap_token_advantage"]
    (values, gradient), (exact_values, exact_gradient) = with_gradients(got, table), with_gradients(want, exact)
    assert_near(values, exact_values)
    assert_near(gradient, exact_gradient, 1e-2)


def test_one_gradient_takes_the_place_of_the_logits():
    engine, batch = make_engine(), with_teacher(micro_batch(**DISTIL, calculate_entropy=True))
    inputs, output_args = engine.prepare_model_inputs(batch)
    logits = torch.randn(V, V, requires_grad=True)[inputs["input_ids"]]
    before = logits.detach().clone()
    outputs = OURS(engine, SimpleNamespace(logits=logits), output_args, batch, verls_processor())
    assert torch.equal(logits, before)
    _, (gradient,) = with_gradients({name: value.values() for name, value in outputs.items()}, logits)
    assert gradient.data_ptr() == logits.data_ptr()


@pytest.mark.parametrize(
    ("module", "name"),
    [(losses, "distillation_ppo_loss"), (losses, "compute_topk_loss"), (fsdp_losses, "compute_forward_kl_topk")],
)
def test_a_patch_of_verls_processor_still_runs(monkeypatch, module, name):
    @functools.wraps(unpatched := getattr(module, name))
    def patched(*arguments, **keywords):
        outputs = unpatched(*arguments, **keywords)
        return {**outputs, "mine": outputs["student_mass"]}

    monkeypatch.setattr(module, name, patched)
    processor = functools.partial(losses.distillation_ppo_loss, **verls_processor().keywords)
    with pytest.warns(UserWarning, match="a logits processor other than verl's, verl's own code"):
        outputs = table_outputs(OURS, make_engine(), torch.randn(V, V), with_teacher(micro_batch(**DISTIL)), processor)
    assert torch.equal(outputs["mine"], outputs["student_mass"])


def test_verl_still_refuses_an_unknown_strategy():
    batch = with_teacher(micro_batch(**DISTIL))
    with pytest.warns(UserWarning, match="verl's own code"), pytest.raises(NotImplementedError, match="strategy"):
        table_outputs(OURS, make_engine(), torch.randn(V, V), batch, verls_processor("mine"))


def test_verl_still_refuses_sum_pi_squared_from_a_fused_head():
    with pytest.raises(NotImplementedError, match="use_fused_kernels"):
        table_outputs(OURS, make_engine(), torch.randn(V, V), micro_batch(use_fused_kernels=True, **SQUARES), None)


@pytest.mark.parametrize("outside", [-1, V])
def test_a_teachers_id_outside_the_vocabulary_is_refused(outside):
    batch = with_teacher(micro_batch(**DISTIL))
    batch["teacher_ids"].values()[3, 2] = outside
    with pytest.raises(ValueError, match=r"teacher_ids must be in the student's vocabulary \[0, 97\)"):
        table_outputs(OURS, make_engine(), torch.randn(V, V), batch, verls_processor())


def test_a_teacher_of_another_shape_is_refused():
    batch = with_teacher(micro_batch(**DISTIL))
    batch["teacher_logprobs"] = with_teacher(micro_batch(), count=1)["teacher_logprobs"]
    with pytest.raises(ValueError, match="teacher_ids and teacher_logprobs must hold K values"):
        table_outputs(OURS, make_engine(), torch.randn(V, V), batch, verls_processor())
