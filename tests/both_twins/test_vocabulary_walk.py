"""The backward pass by runs of ids, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from batches import expected, relative_error
from heads import BFLOAT16, HEAD, bound_of, chain, check_head, logits_of, make_case, make_head, walking

import grpo_jax
from grpo_jax.semantics.reference import Distribution

VOCAB = 700  # three runs, of which the last is short in PyTorch and overlaps in JAX
TWO_PASSES = {"single_pass": False, "chunk_tokens": 2}
EDGES = np.int32([[0, 255, 256], [443, 444, 447], [448, 511, 512], [513, 649, 300]])


@pytest.fixture
def walks(request):
    twin = request.getfixturevalue("twin" if "twin" in request.fixturenames else "portable")
    with walking(twin.package):
        yield


def head_for(twin):
    head = make_head(hidden_size=20, vocab=VOCAB)
    return {**head, "bias": 0 * head["bias"]} if twin.backend == "xla" else head  # XLA rounds before it adds one


OPTIONS = {
    "plain": {},
    "capped and padded": {"softcap": 8.0, "vocab_size": 650, "temperature": np.float32([0.6, 1, 1.2, 2])},
    "entropy": {"entropy_coef": 0.3, "beta": 0.1, "ratio_level": "sequence"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(twin, walks, name):
    head = head_for(twin)
    case = make_case(logits_of(head), action_ids=EDGES, **TWO_PASSES, **OPTIONS[name])
    case["advantages"][1] *= name != "plain"
    first = check_head(twin, head, case, float32_logits=name == "entropy")
    again = check_head(twin, head, case, float32_logits=name == "entropy")
    assert all(np.array_equal(*pair) for pair in zip(first.grads, again.grads, strict=True))
    assert "vocab_size" not in case or not first.grads[1][650:].any()


def test_with_nearly_all_tokens_and_with_fewer(twin, walks):
    head = head_for(twin)
    for masked in range(3):
        given = {"action_ids": EDGES, "completion_mask": np.arange(EDGES.size).reshape(EDGES.shape) >= masked}
        check_head(twin, head, make_case(logits_of(head), **given, clip_eps=9.0, softcap=30.0, **TWO_PASSES))


def test_a_weight_alone_with_tiles_and_a_steep_bias(twin, walks):
    """An empty row has the bias for its logits, and a silent one may be NaN."""
    head = head_for(twin)
    head["bias"][[0, 280]] = (-200, 200) if twin.backend != "xla" else 0
    head["hidden"][..., 0], head["weight"][:, 0], head["weight"][280, 0] = 1, 0, -head["bias"][280]
    case = make_case(logits_of(head), clip_eps=9.0, **TWO_PASSES)
    case["advantages"][1] = 0
    wanted = chain(head, expected({**case, "policy_logits": logits_of(head)}).grad)
    head["hidden"][1, 0] = BFLOAT16(np.nan)
    result = twin.loss("linear_grpo_loss", HEAD[1:], **head, **case, num_vocab_tiles=2)
    assert all(relative_error(*pair) < bound_of(twin) for pair in zip(result.grads, wanted[1:], strict=True))


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 2e-5), (np.float16, 3e-3)])
def test_scoring_with_an_offset_and_a_float32_weight(portable, walks, dtype, bound):
    head = {name: x.astype(dtype if name == "hidden" else np.float32) for name, x in head_for(portable).items()}
    seeds = np.random.default_rng(0).random((2, 4, 3))
    exact = chain(head, Distribution(logits_of(head, False)).pullback(EDGES, *seeds))
    head["hidden"] = np.pad(head["hidden"], [(0, 0), (2, 1), (0, 0)], constant_values=np.nan)
    given = {"action_ids": EDGES, "logits_offset": 2, "chunk_tokens": 2, "logits_dtype": "float32"}
    _, grads = portable.pull("linear_token_logps_and_entropy", HEAD, seeds, **head, **given)
    assert relative_error(grads[0], np.pad(exact[0], [(0, 0), (2, 1), (0, 0)])) < bound
    assert all(relative_error(*pair) < bound for pair in zip(grads[1:], exact[1:], strict=True))


@pytest.mark.parametrize(("tokens", "walked"), [(16384, True), (163840, False)])
def test_only_where_it_takes_less_memory(tokens, walked):
    def total(hidden, weight):
        return grpo_jax.linear_token_logps(hidden, weight, jnp.zeros(tokens, int), backend="xla").sum()

    shapes = [jax.ShapeDtypeStruct((rows, 1536), jnp.bfloat16) for rows in (tokens, 151936)]
    text = jax.jit(jax.grad(total, (0, 1))).lower(*shapes).as_text()
    assert ("151936x1536xf32" not in text) == walked == (f"{tokens}x1536xf32" in text)
