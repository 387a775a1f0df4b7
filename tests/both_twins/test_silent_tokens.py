"""A token whose advantage or weight is 0 adds nothing to a gradient, on any route and whatever it holds."""

import numpy as np
import pytest
from batches import batch, expected, random_supports, relative_error
from heads import BFLOAT16, HEAD, bound_of, chain, logits_of, make_case, make_head
from surrogates import damped

import grpo_torch

WEIGHTS = np.float32([1, 0, 2, 1])
ROUTES = {
    "single pass": ({}, 3),
    "one chunk": ({"single_pass": False}, 3),
    "recomputed": ({"single_pass": False, "chunk_tokens": 5}, 3),
    "frozen": ({"single_pass": False, "chunk_tokens": 5}, 1),
    "sequence ratio": ({"ratio_level": "sequence", "surrogate": "sapo"}, 2),
    "supports": ({"support_ids": random_supports((4, 3), 300), "surrogate": "cispo"}, 3),
    "function": ({"surrogate": damped, "token_weights": WEIGHTS, "single_pass": False}, 2),
}


def check_a_head(twin, options, trained):
    head = {**make_head(), "bias": np.zeros(300, BFLOAT16)}  # XLA would round before it adds one
    case = make_case(logits_of(head), **options)
    case["advantages"][1] = "token_weights" in options
    wanted = chain(head, expected({**case, "policy_logits": logits_of(head)}).grad)
    head["hidden"][1, 0, 3], head["hidden"][1, 1, 5] = BFLOAT16(np.nan), BFLOAT16(np.inf)
    result = twin.loss("linear_grpo_loss", HEAD[:trained], **head, **case)
    assert np.isnan(result.loss)  # which still shows the bad state
    for actual, exact in zip(result.grads, wanted, strict=False):
        assert relative_error(actual, exact) < bound_of(twin)


@pytest.mark.parametrize("route", ROUTES)
def test_a_nan_hidden_state(twin, route):
    check_a_head(twin, *ROUTES[route])


@pytest.mark.parametrize("route", ["single pass", "one chunk", "recomputed"])
def test_a_nan_hidden_state_where_a_graph_capture_multiplies_every_token(torch_twin, route, monkeypatch):
    monkeypatch.setattr(grpo_torch.arrays, "is_capturing", lambda like: True)
    check_a_head(torch_twin, *ROUTES[route])


@pytest.mark.parametrize("single_pass", [False, True])
def test_nan_logits_and_old_logps(twin, single_pass):
    case = batch((4, 3, 1100), beta=0.0, token_weights=WEIGHTS, single_pass=single_pass)
    case["completion_mask"][1] = True
    wanted = expected(case).grad
    case["policy_logits"][1, 0, 3] = case["old_logps"][1, 1] = np.nan
    result = twin.loss(**case)
    assert np.isnan(result.loss) and relative_error(result.grad, wanted) < 2e-5


@pytest.mark.parametrize("single_pass", [False, True])
def test_an_invalid_action_is_not_silent(twin, single_pass):
    case = batch(beta=0.0, token_weights=WEIGHTS, single_pass=single_pass, check=False)
    case["action_ids"][1, 0] = 37
    assert np.argwhere(np.isnan(twin.loss(**case).grad).all(-1)).tolist() == [[1, 0]]
