"""Calls that look redundant, but that code driven by a configuration makes."""

import numpy as np
import pytest
from batches import (
    assert_logps,
    assert_same_bits,
    batch,
    check,
    logps_of,
    packed,
    with_advantages,
    with_ref_logps,
    without,
)
from heads import logits_of, make_case, make_head

NO_REFERENCE = without(batch(), "ref_logits", "beta")


@pytest.mark.parametrize(
    "options",
    [
        {"denominator": 0},
        {"denominator": 0.0, "normalizer": "fixed_constant", "single_pass": True},
        {"denominator": np.array(0), "normalizer": "per_sequence_then_mean", "single_pass": True},
    ],
    ids=["int", "float", "array"],
)
def test_a_denominator_of_zero_with_nothing_active(twin, options):
    case = with_ref_logps(batch(completion_mask=np.zeros((4, 3), bool), entropy_coef=0.1, **options))
    head = {**without(case, "policy_logits"), "hidden": case["policy_logits"], "weight": np.eye(37, dtype=np.float32)}
    for result in (twin.loss(**case), twin.loss("linear_grpo_loss", ("hidden", "weight"), **head)):
        assert result.loss == result.kl == result.entropy == 0 and not any(grad.any() for grad in result.grads)


def test_a_denominator_of_zero_where_no_sequence_owns_a_row(twin):
    result = twin.loss(**packed(batch(completion_mask=np.zeros((4, 3), bool), denominator=0)))
    assert result.loss == 0 and result.grad.shape == (2, 37) and not result.grad.any()


def test_kl_options_without_a_reference_when_beta_is_zero(twin):
    options = {"beta": 0, "kl_estimator": "k2", "kl_times_ratio": True, "kl_clamp": 10.0}
    result = check(twin, {**NO_REFERENCE, **options})
    assert result.kl == 0
    assert_same_bits(result, twin.loss(**NO_REFERENCE))


@pytest.mark.parametrize("single_pass", [False, True])
def test_packed_input_with_a_flat_value_for_each_sequence(twin, single_pass):
    case = packed(with_advantages(batch(token_weights=np.float32([1, 2, 3, 4]), single_pass=single_pass)))
    result = twin.loss(**{**case, **{name: case[name][:, 0] for name in ("advantages", "token_weights")}})
    assert result.advantages.shape == (4,)
    assert_same_bits(result, check(twin, case))


def test_a_flat_value_is_per_token_where_there_are_as_many_sequences(twin):
    case = packed(with_advantages(batch((2, 2, 37), completion_mask=np.ones((2, 2), bool))), spare=0)
    check(twin, {**case, "cu_seqlens": [0, 3, 3, 3, 4], "advantages": np.float32([1, -2, 3, 4])})


@pytest.mark.parametrize("batched", [("policy_logits", "ref_logits"), ("action_ids", "old_logps"), None], ids=str)
def test_packed_input_with_a_batch_axis_of_one(twin, batched):
    flat = packed(with_advantages(batch(), np.random.default_rng(0).standard_normal((4, 3), np.float32)))
    names = batched or ("policy_logits", "ref_logits", "action_ids", "old_logps", "advantages")
    case = {**flat, **{name: flat[name][None] for name in names}}
    result, wanted = twin.loss(**case), check(twin, flat)
    assert (result.grad.shape, result.logps.shape) == (case["policy_logits"].shape, case["action_ids"].shape)
    assert result.loss == wanted.loss and (result.grad.reshape(wanted.grad.shape) == wanted.grad).all()


def test_a_subclass_of_float_as_a_yaml_parser_gives_it(twin):
    class Parsed(float):
        pass

    numbers = {"beta": 0.1, "clip_eps": 0.3, "softcap": 9.0, "temperature": 0.5}
    assert_same_bits(twin.loss(**batch(**{k: Parsed(v) for k, v in numbers.items()})), twin.loss(**batch(**numbers)))


def test_logits_dtype_by_its_name(portable):
    head = make_head()
    given = {**head, "action_ids": make_case(logits_of(head))["action_ids"]}
    logps = portable.values("linear_token_logps", **given, logits_dtype="float32")
    assert_logps(logps, logps_of(logits_of(head, rounded=False), given["action_ids"], {}))
    with pytest.raises(ValueError, match=r"logits_dtype must be None, .* or 'float32'.* got 'float16'"):
        portable.call("linear_token_logps", **given, logits_dtype="float16")
