"""Bad arguments are refused by name, in the same words by both twins."""

import numpy as np
import pytest
from batches import batch, packed, with_advantages
from twins import Twin

CASE = batch()


def floats(*shape):
    return np.zeros(shape, np.float32)


REFUSED = [
    (TypeError, "policy_logits must have float16", {"policy_logits": np.zeros((4, 3, 37), np.int32)}),
    (ValueError, "policy_logits must have shape", {"policy_logits": floats(37)}),
    (ValueError, "logits_offset", {"policy_logits": floats(4, 4, 37), "ref_logits": floats(4, 4, 37)}),
    (ValueError, "logits_offset=1", {"logits_offset": 1}),
    (ValueError, "logits_offset must be at least 0", {"logits_offset": -1}),
    (ValueError, "ref_logits must have shape", {"ref_logits": floats(4, 2, 37)}),
    (ValueError, "ref_logits covers 36 ids.*vocab_size", {"ref_logits": floats(4, 3, 36)}),
    (TypeError, "action_ids is required", {"action_ids": None}),
    (TypeError, "action_ids must have an integer dtype", {"action_ids": floats(4, 3)}),
    (ValueError, "old_logps must have shape", {"old_logps": floats(4, 1)}),
    (ValueError, "completion_mask must have shape", {"completion_mask": floats(3)}),
    (ValueError, "completion_mask must hold only 0 and 1", {"completion_mask": floats(4, 3) + 0.5, "check": True}),
    (ValueError, "rewards must have shape", {"rewards": floats(4, 1)}),
    (ValueError, "token_weights must have shape", {"token_weights": floats(3)}),
    (ValueError, "rewards and advantages, got both", {"advantages": floats(4)}),
    (ValueError, "rewards and advantages, got neither", {"rewards": None, "beta": 0.0}),
    (ValueError, "samples_per_prompt groups rewards", {"rewards": None, "advantages": floats(4)}),
    (ValueError, "both ref_logits and ref_logps", {"ref_logps": floats(4, 3)}),
    (ValueError, "samples_per_prompt=1", {"samples_per_prompt": 1}),
    (ValueError, "samples_per_prompt=3 does not divide", {"samples_per_prompt": 3}),
    (TypeError, "samples_per_prompt must be a Python int", {"samples_per_prompt": 2.0}),
    (ValueError, "exactly one of samples_per_prompt", {"samples_per_prompt": None}),
    (ValueError, "exactly one of samples_per_prompt", {"group_boundaries": [0, 4]}),
    (ValueError, "group_boundaries must start at 0", {"samples_per_prompt": None, "group_boundaries": [0, 2, 2, 4]}),
    (ValueError, "cu_seqlens", {"cu_seqlens": [0, 3]}),
    (ValueError, "beta needs a reference", {"ref_logits": None}),
    (ValueError, "beta needs a reference", {"ref_logits": None, "beta": floats()}),
    (ValueError, "beta must be a finite number of at least 0", {"beta": -0.1}),
    (ValueError, "beta must be a finite", {"beta": float("nan")}),
    (ValueError, "beta must be a scalar", {"beta": floats(4)}),
    (ValueError, "clip_eps must be a pair", {"clip_eps": (0.1, 0.2, 0.3)}),
    (ValueError, "temperature must be a finite number above 0", {"temperature": 0}),
    (ValueError, "vocab_size=38 exceeds", {"vocab_size": 38}),
    (ValueError, "needs denominator", {"normalizer": "fixed_constant"}),
    (ValueError, "denominator must be above 0", {"denominator": 0}),
    (ValueError, "denominator must be above 0", {"denominator": 0, "completion_mask": None, "check": False}),
    (ValueError, "denominator must be a finite", {"denominator": -1}),
    (ValueError, "dual_clip has no effect", {"surrogate": "cispo", "dual_clip": 3.0}),
    (ValueError, "sapo_tau has no effect", {"sapo_tau": (2.0, 2.0)}),
    (ValueError, "Did you mean 'sequence'", {"ratio_level": "sequense"}),
    (TypeError, "Did you mean 'clip_eps'", {"clip_epsilon": 0.2}),
    (TypeError, "single_pass must be True or False", {"single_pass": "yes"}),
]


def messages(kind, words, name, arguments):
    found = set()
    for twin in (Twin("native"), Twin("xla")):
        with pytest.raises(kind, match=words) as caught:
            twin.call(name, **arguments)
        found.add(str(caught.value))
    return found


@pytest.mark.parametrize(("kind", "words", "change"), REFUSED, ids=[words for _, words, _ in REFUSED])
def test_grpo_loss(kind, words, change):
    assert len(messages(kind, words, "grpo_loss", {**CASE, **change})) == 1


ROWS = {"logits": floats(4, 37), "action_ids": np.zeros(4, np.int32)}
LOGPS = {"logps": floats(4, 3), "advantages": floats(4)}
HEAD = {"hidden": floats(4, 3, 8), "weight": floats(37, 8), "action_ids": CASE["action_ids"], "advantages": floats(4)}


@pytest.mark.parametrize(
    ("name", "kind", "words", "arguments"),
    [
        ("grpo_loss", ValueError, "logits_offset cannot go with cu_seqlens", {**packed(CASE), "logits_offset": 0}),
        (
            "grpo_loss",
            ValueError,
            r"\[4\] \(per sequence\)",
            {**packed(with_advantages(CASE)), "advantages": floats(5)},
        ),
        ("grpo_loss", ValueError, "Pass cu_seqlens", {**packed(CASE), "cu_seqlens": None}),
        ("token_logps", ValueError, "logits_offset needs 3-D", {**ROWS, "logits_offset": 0}),
        ("token_logps", TypeError, "Unknown keyword 'beta'", {**ROWS, "beta": 0.1}),
        ("grpo_loss_from_logps", TypeError, "temperature concerns logits", {**LOGPS, "temperature": 0.5}),
        ("grpo_loss_from_logps", ValueError, "need entropy", {**LOGPS, "entropy_coef": 0.1}),
        ("linear_grpo_loss", ValueError, "Transpose", {**HEAD, "weight": floats(8, 37)}),
        ("linear_grpo_loss", ValueError, "bias must have shape", {**HEAD, "bias": floats(8)}),
        ("linear_grpo_loss", TypeError, "as ref_logps", {**HEAD, "ref_logits": floats(4, 3, 37)}),
        ("group_advantages", ValueError, "Unknown std", {"rewards": floats(4), "samples_per_prompt": 2, "std": "all"}),
        ("group_advantages", ValueError, "group_ids must have shape", {"rewards": floats(4), "group_ids": [1, 2]}),
        ("group_advantages", ValueError, "group_ids must have shape", {"rewards": floats(4), "group_ids": "abab"}),
        (
            "group_advantages",
            ValueError,
            r"Make \[1, 2\] a tuple",
            {"rewards": floats(2), "group_ids": [[1, 2], [1, 3]]},
        ),
        ("group_advantages", TypeError, "group_ids must hold", {"rewards": floats(2), "group_ids": [0.5, 0.5]}),
    ],
)
def test_the_other_functions(name, kind, words, arguments):
    assert len(messages(kind, words, name, arguments)) == 1


def test_unknown_backends_and_lists(portable):
    with pytest.raises(ValueError, match="Unknown backend 'cuda'"):
        portable.call("grpo_loss", **CASE, backend="cuda")
    with pytest.raises(TypeError, match="rewards must be a"):
        portable.call("grpo_loss", **{**CASE, "rewards": [0.0, 1.0, 0.0, 1.0]})
