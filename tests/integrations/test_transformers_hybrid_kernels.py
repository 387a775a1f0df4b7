"""Hybrids with the packages whose kernels transformers calls, against float64 with its own functions."""

import inspect
import sys

import pytest
import torch
from hybrids import forking_at, hybrid
from own_logits import DEVICE, assert_gradients, expected, gradients_of, our_logps, our_loss

from grpo_torch.models import Model, probe_model, read_batch
from grpo_torch.models.mixers.routes import Way

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="these kernels need a GPU")

BATCH = forking_at([1, 2, 63, 64, 65, 127, 128, 130, 131, 200])
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA = {"hidden_size": 128, "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "initializer_range": 0.1}
CASES = {
    "qwen3_5_text": ("fla", Way.PACKED_STATES, DELTA_NET),
    "qwen3_next": ("fla", Way.PACKED_STATES, {**DELTA_NET, "num_experts_per_tok": 4}),  # no choice for rounding to flip
    "lfm2": ("causal_conv1d", Way.PREDECESSORS, {}),
    "bamba": ("mamba_ssm", Way.ROWS, MAMBA),
}


def in_float64(model, monkeypatch):
    home = sys.modules[type(model).__module__]
    with monkeypatch.context() as patch:
        for name, function in vars(home).items():
            if inspect.isfunction(function):
                patch.setattr(home, name, inspect.unwrap(function))
        return expected(model, BATCH)


@pytest.fixture(params=CASES)
def model(request, monkeypatch):
    package, way, settings = CASES[request.param]
    pytest.importorskip(package)
    monkeypatch.setattr("grpo_torch.models.passes._CALL_SHARE", 0)  # so that a state is handed on at every fork
    model = hybrid(request.param, **settings)
    model.gradient_checkpointing_enable()
    described = Model(model)
    with torch.autocast("cuda", torch.bfloat16):
        batch = read_batch(described, BATCH["input_ids"], BATCH["attention_mask"], BATCH["completion_mask"])
        assert {mixer.route.way for mixer in probe_model(described, batch).mixers} == {way}
    return model


def test_the_tree_is_as_near_to_float64_as_padded_rows(model, monkeypatch):
    wanted = in_float64(model, monkeypatch)[0]
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        tree, padded = ((our_logps(model, BATCH, layout=name) - wanted).norm() for name in ("tree", "padded"))
    assert tree < min(1.5 * padded, 0.01 * wanted.norm())


def test_a_row_has_the_same_bits_in_any_batch(model):
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        alone = [our_logps(model, {name: x[None, row] for name, x in BATCH.items()}) for row in range(11)]
        torch.testing.assert_close(our_logps(model, BATCH), torch.cat(alone), rtol=0, atol=0)


def test_the_gradient(model, monkeypatch):
    with torch.autocast("cuda", torch.bfloat16):
        loss = our_loss(model, BATCH, layout="tree").loss
    loss.backward()
    assert_gradients(gradients_of(model), in_float64(model, monkeypatch)[2], 0.1)
