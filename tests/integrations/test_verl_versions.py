"""What the adapter does with a verl that differs from the one that it knows."""

import importlib
import inspect
import re
import sys
import warnings

import pytest
import torch
from verl.utils.kernel import linear_cross_entropy as kernel
from verl.workers.engine.fsdp import transformer_impl
from verl_helpers import (
    EVERYTHING,
    IS_0_10,
    assert_engine_is_exact,
    assert_table_is_exact,
    make_engine,
    micro_batch,
    tiny_model,
    with_teacher,
)

from grpo_torch.integrations import verl as adapter

ENGINE = transformer_impl.FSDPEngineWithLMHead
HEAD = (torch.ones(3, 4), torch.ones(5, 4), torch.zeros(3, dtype=torch.long))


@pytest.fixture
def load_again(monkeypatch):
    """Imports the adapter anew after a test has changed verl, and gives the adapter's warnings."""
    monkeypatch.setattr(ENGINE, "prepare_model_outputs", adapter.verl_prepare_model_outputs)
    monkeypatch.setattr(transformer_impl, "logprobs_from_logits", transformer_impl.logprobs_from_logits)

    def load():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            importlib.reload(adapter)
        return [str(each.message) for each in caught if "grpo" in str(each.message)]

    yield load
    monkeypatch.undo()
    importlib.reload(adapter)


def test_verls_method_names_only_keys_that_the_adapter_knows():
    """A batch carries all of a data set's columns, so a call cannot tell which matter. A new one here needs code."""
    settings = {"calculate_entropy", "calculate_sum_pi_squared", "distillation_only", "distillation_use_topk"}
    settings |= {"pad_mode", "use_fused_kernels", "use_remove_padding"}
    inputs = {
        "input_ids",
        "input_ids_rmpad_rolled",
        "pad_size",
        "temperature",
        "temperature_is_one",
        "temperature_rmpad",
    }
    results = {"distillation_losses", "entropy", "log_probs", "student_mass", "sum_pi_squared", "teacher_mass"}
    quoted = set(re.findall(r"""["'](\w+)["']""", inspect.getsource(adapter.verl_prepare_model_outputs)))
    if IS_0_10:
        settings |= {"score_centering", "pad_to_length_bucket", "data"}
        results = {"entropy", "log_probs", "sum_pi_squared"}
    of_fused_heads = {"topk_log_probs" if IS_0_10 else "fused_linear_aux"}  # which only verl's own route reads
    assert quoted == settings | inputs | results | of_fused_heads


def test_an_older_version_is_refused(load_again, pretend_installed):
    pretend_installed("verl", "0.9.0")
    with pytest.raises(ImportError, match="The verl adapter needs"):
        load_again()


def test_a_newer_version_keeps_its_methods_and_gets_our_functions(load_again, pretend_installed, monkeypatch):
    megatron = importlib.import_module("verl.workers.engine.megatron.transformer_impl")
    processor = megatron.MegatronEngineWithLMHead._lm_head_logits_processor.verl_function
    monkeypatch.setattr(megatron.MegatronEngineWithLMHead, "_lm_head_logits_processor", processor)
    pretend_installed("verl", "99.0")
    warning, *of_older_functions = load_again()
    assert "verl 99.0 is newer" in warning and len(of_older_functions) == (0 if IS_0_10 else 2)
    assert ENGINE.prepare_model_outputs is adapter.verl_prepare_model_outputs
    assert megatron.MegatronEngineWithLMHead._lm_head_logits_processor is processor
    functions = kernel.linear_cross_entropy, transformer_impl.logprobs_from_logits, megatron.vocab_parallel_entropy
    assert {function.__module__ for function in functions[len(of_older_functions) :]} == {adapter.__name__}
    for packed in (True, False):
        assert_engine_is_exact(make_engine(), micro_batch(use_remove_padding=packed, calculate_entropy=True))
    assert_table_is_exact(ENGINE.prepare_model_outputs, make_engine(), with_teacher(micro_batch(**EVERYTHING)))


def test_internals_that_moved_are_left_with_a_warning(load_again, pretend_installed, monkeypatch):
    pretend_installed("verl", "99.0")
    monkeypatch.delattr(ENGINE, "prepare_model_outputs")
    monkeypatch.delattr(transformer_impl, "logprobs_from_logits")
    monkeypatch.setitem(sys.modules, kernel.__name__, None)
    _, scorer, head = load_again()
    assert "logprobs_from_logits to verl" in scorer
    assert "linear_cross_entropy to verl" in head
    assert adapter.linear_cross_entropy(*HEAD)[0].exp().tolist() == pytest.approx([0.2] * 3)


@pytest.mark.parametrize(
    "changed",
    [
        lambda hidden, weight, bias, labels, temperature=1.0, reduction="none", dist_process_group=None: None,
        lambda hidden, weight, labels, temperature=1.0, reduction="mean", dist_process_group=None: None,
    ],
    ids=["order", "default"],
)
def test_a_function_whose_parameters_changed_is_not_replaced(load_again, monkeypatch, changed):
    monkeypatch.setattr(kernel, "linear_cross_entropy", changed)
    (warning,) = load_again()
    assert "its parameters are now (hidden, weight," in warning
    assert kernel.linear_cross_entropy is changed


def test_an_unknown_argument_reaches_verl(load_again, monkeypatch, pretend_installed):
    pretend_installed("verl", "0.9.1")

    def with_bias(hidden, weight, labels, temperature=1.0, reduction="none", dist_process_group=None, bias=None):
        return bias

    monkeypatch.setattr(kernel, "linear_cross_entropy", with_bias)
    assert ["_lm_head_logits_processor to verl" in message for message in load_again()] == [True] * IS_0_10
    assert kernel.linear_cross_entropy(*HEAD)[0].exp().tolist() == pytest.approx([0.2] * 3)
    with pytest.warns(UserWarning, match="the argument bias, verl's own code"):
        assert kernel.linear_cross_entropy(*HEAD, bias="by name") == "by name"
    with pytest.warns(UserWarning, match="the argument bias, verl's own code"):
        assert kernel.linear_cross_entropy(*HEAD, 1.0, "none", None, "by position") == "by position"


@pytest.mark.parametrize("name", ["logit_bias", "extra"])
def test_an_unknown_input_of_the_fsdp_engine_reaches_verl(load_again, monkeypatch, name):
    def forked(self, output, output_args, micro_batch, logits_processor_func, extra=None):
        return output.logits, output_args.get("logit_bias"), extra

    monkeypatch.setattr(ENGINE, "prepare_model_outputs", forked)
    load_again()
    engine, batch, value, keywords = make_engine(), micro_batch(), torch.ones(4), {}
    inputs, output_args = engine.prepare_model_inputs(batch)
    {"logit_bias": output_args, "extra": keywords}[name][name] = value
    output = tiny_model()(**inputs)
    with pytest.warns(UserWarning, match=f"{name}, verl's own code"):
        logits, *received = engine.prepare_model_outputs(output, output_args, batch, None, **keywords)
    assert logits is output.logits
    assert any(each is value for each in received)
