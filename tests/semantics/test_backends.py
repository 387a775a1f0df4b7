"""Which backend runs, and what the provenance says about the plan."""

import copy
import warnings
from typing import get_args

import numpy as np
import pytest
import torch
from batches import batch, expected, relative_error, with_ref_logps, without

from grpo_jax import GRPOLossContract, LogprobContract, ShardingSpec
from grpo_jax.semantics import reference
from grpo_jax.semantics.arguments import options
from grpo_jax.semantics.formulas import terms
from grpo_jax.semantics.kernels.backends import Backend, BackendTable
from grpo_torch.kernels import BACKENDS


def table(*obstacles):
    rows = [Backend(f"tuned{i}", str, lambda device, x=x: x, needs_gpu=True) for i, x in enumerate(obstacles)]
    return BackendTable([*rows, Backend("portable", str)], lambda device: device == "gpu", lambda: "gpu")


def test_the_first_row_that_can_run_wins_without_a_warning():
    with warnings.catch_warnings(action="error"):
        assert table("too old", None, None).choose(None, "gpu") == "tuned1"
        assert table(None).choose(None, "cpu") == "portable"
        assert table(None).choose("tuned0", "cpu") == "tuned0"


def test_a_named_backend_never_falls_back():
    with pytest.raises(ValueError, match=r"backend='tuned0' cannot run: too old. Or pass backend='portable'"):
        table("too old").choose("tuned0", "gpu")


@pytest.mark.parametrize(
    ("backends", "device", "words"),
    [
        (table("too new", "too hot"), "gpu", "too new.*too hot"),
        (BACKENDS, torch.device("xpu", 0), "slower 'native'.*xpu"),
        (BACKENDS, torch.device("mps"), "slower 'native'.*mps"),
    ],
)
def test_any_gpu_falls_back_with_one_warning(backends, device, words):
    with pytest.warns(RuntimeWarning, match=words) as caught:
        assert {backends.choose(None, device) for _ in range(3)} == {backends.rows[-1].name}
    assert len(caught) == 1


def test_a_third_backend_may_replace_any_kernel_in_either_twin(portable, monkeypatch):
    backends = portable.package.kernels.BACKENDS
    kernels, case = copy.copy(backends.load(portable.backend, backends.default_device())), batch((4, 3, 48))

    class DoubledSlopes(type(kernels)):
        def sequence_terms(self, *arguments):
            totals, slopes = super().sequence_terms(*arguments)
            return totals, slopes._replace(logp=2 * slopes.logp)

    kernels.__class__ = DoubledSlopes
    monkeypatch.setattr(backends, "rows", [Backend("third", lambda device: kernels), *backends.rows])
    result = portable.loss(**case, backend=None)
    assert result.provenance["backend"] == "third" and relative_error(result.grad, 2 * expected(case).grad) < 2e-5
    logprob = LogprobContract(ShardingSpec(48, ((0, 48),)), num_tokens=12)
    contract = GRPOLossContract(
        logprob=logprob, sequence_shard_bounds=((0, 4),), padded_seq_len=3, group_boundaries=(0, 4)
    )
    assert portable.package.kernel_registry.get_loss_op(contract).backend == "third"


def test_the_types_name_the_choices_that_run(portable):
    assert list(get_args(portable.package.keywords.BackendName)) == [
        x.name for x in portable.package.kernels.BACKENDS.rows
    ]
    assert set(get_args(options.Surrogate)) == set(terms.SURROGATES) == set(reference.SURROGATES)
    estimators = {name.removesuffix("+") for name in get_args(options.KLEstimator)}
    assert estimators == {*terms.KL_ESTIMATORS, *terms.EXACT_KLS}
    assert get_args(options.RatioLevel) == options.RATIO_LEVELS
    assert set(get_args(options.NormalizerName)) == set(options.TokenNormalizer)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, "single_pass is off"),
        ({"single_pass": True}, "on chip"),
        ({"single_pass": True, "ratio_level": "sequence"}, "sequence-level ratio"),
    ],
)
def test_the_provenance_says_why_there_are_two_passes(portable, change, reason):
    provenance = portable.loss(**batch(**change)).provenance
    assert provenance["passes"] == 2 and reason in provenance["reason"] and "matmuls" not in provenance


@pytest.mark.parametrize(
    ("dtype", "change", "matmuls", "reason"),
    [
        (np.float32, {}, 3, "single_pass is on"),
        (np.float32, {"single_pass": False, "chunk_tokens": 11}, 4, "single_pass is off"),
        (np.float16, {"chunk_tokens": 12}, 3, "loss scale"),
    ],
)
def test_the_provenance_counts_a_head_s_matmuls(portable, dtype, change, matmuls, reason):
    case = with_ref_logps(batch(dtype=dtype, **change))
    head = {"hidden": case["policy_logits"], "weight": np.eye(37, dtype=dtype), **without(case, "policy_logits")}
    provenance = portable.loss("linear_grpo_loss", ("hidden", "weight"), **head).provenance
    assert provenance["matmuls"] == matmuls and reason in provenance["reason"]
    assert provenance["first_matmul"] == "library" and "needs bfloat16" in provenance["first_matmul_reason"]
