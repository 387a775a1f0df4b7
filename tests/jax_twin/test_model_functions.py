"""`model_grpo_loss_and_grad` and `model_token_logps`: their values, their savings and their errors."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.tree_util import Partial
from jax_lm import (
    HEADS,
    KEY_HEADS,
    LAYERS,
    OPTIONS,
    H,
    V,
    assert_gradients,
    assert_right,
    forward,
    half_silent,
    in_float64,
    make_batch,
    weights,
)

from grpo_jax import model_grpo_loss_and_grad, model_token_logps
from grpo_torch.integrations.transformers import model_grpo_loss

pytestmark = pytest.mark.filterwarnings("ignore:Attention on the tree takes the slower")

PARAMS, REFERENCE = jax.device_put((weights(), weights(1)))
BATCH, REWARDS = make_batch(np.random.default_rng(0)), half_silent(np.random.default_rng(0))
B, T = BATCH["completion_mask"].shape
RNG = np.random.default_rng(1)
NEAR = in_float64(PARAMS, BATCH, **REWARDS)[0].logps + 0.3 * RNG.normal(size=(2, B, T))
SUPPORTS = np.concatenate([BATCH["input_ids"][:, -T:, None], RNG.integers(-1, V, (B, T, 4))], 2).clip(-1)


def pulls_both_ways(logp, old_logp, advantage, *, score_logps, by_token, by_row, number):
    return -advantage * logp * by_token + by_row * number * score_logps.sum(-1)


SETTINGS = {
    "clipped": {**REWARDS, "old_logps": NEAR[0], "clip_eps": (0.1, 0.2), "dual_clip": 1.3, "return_entropy": True},
    "kl and entropy": {**REWARDS, "ref_logps": NEAR[1], "beta": 0.3, "entropy_coef": 0.1, "temperature": 0.7},
    "gspo": {**REWARDS, "old_logps": NEAR[0], "ratio_level": "sequence", "normalizer": "per_sequence_then_mean"},
    "by token": {
        "advantages": RNG.normal(size=(B, T)),
        "token_weights": np.arange(B) % 3 * 0.5,
        "temperature": RNG.uniform(0.5, 2, B),
        "denominator": 50,
        "softcap": 2.0,
    },
    "uneven groups": {"rewards": np.arange(B) % 5, "group_boundaries": [0, 1, 7, B], "surrogate": "cispo"},
    "a reference": {**REWARDS, "ref_params": REFERENCE, "beta": 0.2},
    "distillation": {"ref_params": REFERENCE, "beta": 1.0, "kl_estimator": "exact"},
    "supports": {**REWARDS, "support_ids": SUPPORTS},
    "flat supports": {
        **REWARDS,
        "support_ids": SUPPORTS[SUPPORTS >= 0],
        "support_offsets": np.append(0, (SUPPORTS >= 0).sum(2).cumsum()),
    },
    "a function": {
        **REWARDS,
        "surrogate": pulls_both_ways,
        "score_ids": RNG.integers(0, V, (B, T, 3)),
        "extras": {"by_token": RNG.normal(size=(B, T)), "by_row": RNG.normal(size=B), "number": 0.2},
    },
}


def fresh(function=forward):
    """A model that no earlier test has given shapes."""
    return functools.partial(function)


@contextlib.contextmanager
def compiled_programs():
    names = []

    def note(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("name", SETTINGS)
def test_each_option_over_several_passes(name):
    found = model_grpo_loss_and_grad(forward, PARAMS, **BATCH, **SETTINGS[name], max_tokens=32)
    assert found[0].provenance["model_tokens"] > 64
    assert_right(found, in_float64(PARAMS, BATCH, **SETTINGS[name]))


def test_random_batches():
    model = fresh()
    for seed in range(25):
        rng = np.random.default_rng(seed)
        groups, samples = rng.integers(1, 5), rng.integers(2, 7)
        batch = make_batch(rng, groups, samples, (1, int(rng.integers(1, 20))), int(rng.integers(3, 20)))
        order, shape = rng.permutation(groups * samples), batch["completion_mask"].shape
        batch = {name: x[order] for name, x in batch.items()}
        advantages = rng.normal(size=len(order)) * (rng.random(groups) < 0.6).repeat(samples)[order]
        advantages[batch["completion_mask"].sum(1).argmax()] = 1
        on_policy = in_float64(PARAMS, batch, advantages=advantages)[0].logps
        options = {"advantages": advantages, "old_logps": on_policy + 0.1 * rng.normal(size=shape), "clip_eps": 0.1}
        found = model_grpo_loss_and_grad(model, PARAMS, **batch, **options, max_tokens=64)
        assert_right(found, in_float64(PARAMS, batch, **options), 1e-4)
        np.testing.assert_allclose(model_token_logps(model, PARAMS, **batch, max_tokens=64), on_policy, atol=3e-5)


class TorchTwin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = jax.tree.map(lambda x: torch.nn.Parameter(torch.tensor(x)), weights())
        self.own, self.lm_head = torch.nn.ParameterList(jax.tree.leaves(self.weights)), torch.nn.Linear(H, V)
        self.lm_head.weight, self.lm_head.bias = self.weights["head"], self.weights["bias"]

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, attention_mask=None):
        w, places, (window, cap, scale) = self.weights["layers"], torch.arange(input_ids.shape[1]), OPTIONS.values()
        x, distance = self.weights["ids"][input_ids] + self.weights["positions"][places], places[:, None] - places
        for layer in range(LAYERS):
            q, k, v = (torch.einsum("rnh,hkd->rknd", x.tanh(), w[name][layer]) for name in "qkv")
            k, v = (each.repeat_interleave(HEADS // KEY_HEADS, 1) for each in (k, v))
            shares = (cap * (q @ k.mT * scale / cap).tanh()).exp() * ((distance >= 0) & (distance < window))
            shares = shares / (shares.sum(3, keepdim=True) + w["sinks"][layer].exp()[:, None, None])
            x = x + torch.einsum("rknd,kdh->rnh", shares @ v, w["o"][layer])
        return types.SimpleNamespace(logits=self.lm_head(x))


@pytest.mark.filterwarnings("ignore:.*saves less")
def test_pytorch_agrees_on_the_same_weights():
    twin, given = TorchTwin(), {**BATCH, **SETTINGS["clipped"]}
    theirs = model_grpo_loss(twin, **{k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in given.items()})
    theirs.loss.backward()
    values = types.SimpleNamespace(**{k: x.detach().numpy() for k, x in vars(theirs).items() if torch.is_tensor(x)})
    gradients = jax.tree.map(lambda x: x.grad.numpy(), twin.weights)
    assert_right(model_grpo_loss_and_grad(forward, PARAMS, **given, max_tokens=32), (values, gradients))


def test_packed_rows_and_device_arrays():
    present, scored = BATCH["attention_mask"] != 0, np.pad(BATCH["completion_mask"], ((0, 0), (T, 0)))
    packed = jax.device_put({"input_ids": BATCH["input_ids"][present][None], "completion_mask": scored[present][None]})
    packed["cu_seqlens"], wanted = np.append(0, present.sum(1).cumsum()), in_float64(PARAMS, BATCH, **REWARDS)
    result, gradients = model_grpo_loss_and_grad(forward, PARAMS, **packed, **REWARDS, max_tokens=32)
    assert_gradients(gradients, wanted[1])
    for logps in (result.logps, model_token_logps(forward, PARAMS, **packed, max_tokens=32)):
        np.testing.assert_allclose(logps[0], np.pad(wanted[0].logps, ((0, 0), (T, 0)))[present], atol=3e-5)


def test_scoring_takes_the_samplers_settings():
    sampling = {"support_ids": SUPPORTS, "temperature": 0.6}
    wanted = in_float64(PARAMS, BATCH, **REWARDS, **sampling)[0].logps
    np.testing.assert_allclose(model_token_logps(forward, PARAMS, **BATCH, **sampling), wanted, atol=3e-5)


def test_silent_rows_get_no_backward_pass():
    batch = make_batch(np.random.default_rng(2), prompt=(14, 16), completion=20, ragged=False)
    counts = model_grpo_loss_and_grad(fresh(), PARAMS, **batch, **REWARDS)[0].provenance
    assert counts["model_tokens"] < 0.7 * batch["attention_mask"].sum()
    assert 0.3 < counts["backward_tokens"] / counts["model_tokens"] < 0.7


@pytest.mark.parametrize("rows", [0, B])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_batch_without_a_gradient(rows, is_masked):
    batch = {name: x[:rows] for name, x in BATCH.items()}
    batch["completion_mask"] = batch["completion_mask"] & (not is_masked)
    result, gradients = model_grpo_loss_and_grad(forward, PARAMS, **batch, advantages=np.zeros(rows), max_tokens=32)
    assert result.loss == result.provenance["backward_tokens"] == 0
    assert jax.tree.map(np.shape, gradients) == jax.tree.map(np.shape, PARAMS)
    assert not any(map(np.any, jax.tree.leaves(gradients)))
    np.testing.assert_array_equal(result.logps < 0, batch["completion_mask"])


def test_new_lengths_and_coefficients_compile_little():
    model, rng, computed, distinct = fresh(), np.random.default_rng(0), 0, 0
    with compiled_programs() as programs:
        for step in range(200):
            batch = make_batch(rng, 4, 8, (8, int(rng.integers(10, 14))), int(rng.integers(20, 26)), ragged=False)
            changing = {"clip_eps": 0.2 + step / 1000, "temperature": 1 + step / 500, **half_silent(rng, 4, 8)}
            computed += model_grpo_loss_and_grad(model, PARAMS, **batch, **changing)[0].provenance["model_tokens"]
            rows = [
                tuple(ids[mask != 0]) for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
            ]
            distinct += len({row[:stop] for row in rows for stop in range(1, len(row))})
    assert 2 < len(programs) <= 8 and computed <= 1.15 * distinct


def test_the_same_call_gives_the_same_bits():
    with jax.default_device(jax.devices("cpu")[0]):
        model, params = fresh(), jax.device_put(weights())
        first, *others = (model_grpo_loss_and_grad(model, params, **BATCH, **REWARDS) for _ in range(4))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


def test_bfloat16_gradients_are_added_in_float32():
    """Hundreds of equal parts would stop a bfloat16 sum from growing."""

    def bag(params, ids, positions, attend):
        return params[0][ids % 2], params[1]

    params = jax.device_put([weights(0, jnp.bfloat16)[name] for name in ("ids", "head")])
    rows = np.stack([2 * np.arange(600), np.ones(600, int)], 1)
    whole, one = (
        model_grpo_loss_and_grad(
            bag, params, x, completion_mask=np.ones((len(x), 1)), advantages=np.ones(len(x)), max_tokens=1
        )
        for x in (rows, rows[:1])
    )
    assert whole[0].provenance["backward_tokens"] == 600 and whole[1][1].dtype == jnp.bfloat16
    assert_gradients(whole[1], jax.tree.map(lambda x: np.float64(np.asarray(x)), one[1]), 0.02)


def with_frozen(frozen, trained, *inputs):
    return forward({**frozen, "layers": trained["layers"]}, *inputs)


def test_frozen_weights_are_bound_and_integers_have_no_gradient():
    trained = {"layers": PARAMS["layers"], "step": jnp.int32(3), "key": jax.random.key(0)}
    for frozen, programs_wanted in ((PARAMS, 2), (REFERENCE, 0)):
        with compiled_programs() as programs:
            _, gradients = model_grpo_loss_and_grad(
                Partial(with_frozen, frozen), trained, **BATCH, advantages=np.ones(B)
            )
        assert len(programs) == programs_wanted and gradients["step"].dtype == jax.dtypes.float0
        wanted = in_float64({**frozen, "layers": PARAMS["layers"]}, BATCH, advantages=np.ones(B))[1]
        assert_gradients(gradients["layers"], wanted["layers"])


def test_a_surrogate_follows_what_it_closes_over():
    def scaled(logp, old_logp, advantage):
        return -factor * logp

    for factor in (1.0, 3.0, jnp.float32(2), jnp.float32(5)):
        result, _ = model_grpo_loss_and_grad(forward, PARAMS, **BATCH, surrogate=scaled, max_tokens=32)
        assert result.loss == pytest.approx(float(-factor * result.logps[BATCH["completion_mask"]].mean()), rel=1e-5)


def changed(change):
    return lambda *inputs: change(*forward(*inputs))


def attending_to(change):
    return lambda *inputs: forward(*inputs[:3], lambda *heads, **options: inputs[3](*map(change, heads), **options))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"max_tokens": 9}, ValueError, r"Row \d+ of input_ids needs \d+ tokens .* more than max_tokens=9"),
        ({"max_tokens": 0.5}, TypeError, "max_tokens"),
        ({"input_ids": BATCH["input_ids"].tolist()}, TypeError, "input_ids must be a JAX or NumPy array"),
        ({"input_ids": BATCH["input_ids"] + V}, ValueError, "outside the vocabulary"),
        ({"attention_mask": None, "completion_mask": np.ones((B, 2 * T))}, ValueError, "which nothing predicts"),
        ({"completion_mask": np.ones((B, T))}, ValueError, "would train on padding"),
        ({"old_logps": np.zeros((B, T + 1))}, ValueError, rf"old_logps must have shape \[{B}, {T}\]"),
        ({"beta": 0.1}, ValueError, "Pass ref_params or ref_logps"),
        ({"ref_params": REFERENCE, "ref_logps": NEAR[0]}, ValueError, "both ref_params and ref_logps"),
        ({"ref_forward": forward}, ValueError, "ref_forward needs ref_params"),
        ({"ref_model": forward}, TypeError, "as ref_params"),
        ({"betta": 0.1}, TypeError, "beta"),
        ({"backend": "triton"}, ValueError, "backend"),
        ({"data_axes": "dp"}, ValueError, "data_axes must be some of the mesh's axes"),
        ({"forward": PARAMS}, TypeError, "forward must be a function"),
        ({"forward": changed(lambda hidden, *_: hidden)}, TypeError, "and not the logits"),
        ({"forward": changed(lambda hidden, weight, _: (hidden, weight.T))}, ValueError, "Transpose an"),
        ({"forward": changed(lambda hidden, weight, _: (hidden[0], weight))}, ValueError, "a state for each of ids"),
        ({"forward": attending_to(lambda x: x.swapaxes(1, 2))}, ValueError, "attend's query must have shape"),
    ],
)
def test_bad_input(given, error, message):
    with pytest.raises(error, match=message):
        model_grpo_loss_and_grad(**{"forward": forward, "params": PARAMS, **BATCH, **REWARDS, **given})


@pytest.mark.parametrize("traced", ["params", "input_ids"])
def test_under_jit_it_says_to_leave_it(traced):
    given = {"params": PARAMS, **BATCH}
    with pytest.raises(ValueError, match="Call it outside jit"):
        jax.jit(lambda x: model_token_logps(forward, **{**given, traced: x}))(given[traced])
