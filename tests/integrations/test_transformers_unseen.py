"""Models that the tree would get wrong, in ways that no list could name. They must be found out, and still be right."""

import pytest
import tiny_models
import torch
from own_logits import DEVICE, expected, make_groups, our_logps, our_loss
from tiny_models import assert_right
from torch import nn
from torch.nn.functional import pad

BATCH = make_groups(prompts=(40, 33, 45), longest=15)  # longer than any trial


def tiny_model(kind="llama", **settings):
    return tiny_models.tiny_model(kind, **settings).to(DEVICE).train()


def delayed(x, steps):
    return pad(x, (0, 0, steps, 0))[:, : x.shape[1]]


def numbers(x):
    return torch.arange(x.shape[1], device=x.device)[:, None]


CAUSAL = {
    "the token before": lambda x, _: delayed(x, 1),
    "a distant token": lambda x, _: delayed(x, 40),
    "the token before, by an index": lambda x, _: x[:, (numbers(x)[:, 0] - 1).clamp(min=0)],
    "a running sum": lambda x, _: x.cumsum(1) / 9,
    "a triangular product": lambda x, _: x.new_ones(x.shape[1], x.shape[1]).tril() @ x / 9,
    "its own positions": lambda x, _: x * (numbers(x) > 35),
    "late tokens, by a slice": lambda x, _: torch.cat([0 * x[:, :35], x[:, 35:]], 1),
    "only in training": lambda x, layer: delayed(x, 1) if layer.training else x,
}
NOT_CAUSAL = {
    "the next token": lambda x, _: delayed(x.flip(1), 1).flip(1),
    "both neighbours": lambda x, _: delayed(x, 1) + delayed(x.flip(1), 1).flip(1),
    "only long rows": lambda x, _: delayed(x, 1) if x.shape[1] > 32 else x,
    "the last token": lambda x, _: x[:, -1:],
}


class Changed(nn.Module):
    """With a gain of 0 it changes no output, but still its gain's gradient."""

    def __init__(self, layer, change, gain):
        super().__init__()
        self.layer, self.change, self.gain = layer, change, nn.Parameter(torch.tensor(gain, device=DEVICE))

    def forward(self, x):
        return self.layer(x) + self.gain * self.change(x, self)


def changed(change, gain=0.5):
    model = tiny_model()
    model.model.layers[0].mlp = Changed(model.model.layers[0].mlp, change, gain)
    return model


@pytest.mark.parametrize("gain", [0.5, 0.0])
@pytest.mark.parametrize("name", CAUSAL)
def test_a_layer_that_reads_earlier_tokens_gets_gathered_rows(name, gain):
    """Nothing shows which way a product with a gain of 0 reads."""
    taken = "padded" if (name, gain) == ("a triangular product", 0) else "tree"
    assert "Changed" in assert_right(changed(CAUSAL[name], gain), BATCH, taken).provenance["layout_reason"]
    assert our_loss(changed(CAUSAL[name], gain).bfloat16(), BATCH).provenance["layout"] == taken


@pytest.mark.parametrize("gain", [0.5, 1e-3, 0.0])
@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_a_layer_that_reads_later_tokens_or_their_number(name, gain):
    model = changed(NOT_CAUSAL[name], gain)
    if gain:  # without which padding on the right changes only its gradient, unseen
        assert_right(model, BATCH, "padded")
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(ValueError, match="layout='tree' cannot run"):
            our_loss(model.to(dtype), BATCH, layout="tree")


def test_a_mixer_inside_another():
    model = changed(CAUSAL["a running sum"])
    model.model.layers[0].mlp = Changed(model.model.layers[0].mlp, CAUSAL["the token before"], 0.5)
    model.gradient_checkpointing_enable()
    assert_right(model, BATCH, "tree")


def test_a_layer_that_keeps_to_its_token_takes_the_tree():
    assert_right(changed(lambda x, _: x.flip(-1).cumsum(-1).softmax(-1)), BATCH, "tree")


@pytest.mark.parametrize("how", ["layer", "hook", "hook in place"])
def test_a_model_that_changes_later_is_examined_again(how):
    model = tiny_model()
    assert_right(model, BATCH, "tree")
    layer = model.model.layers[0]
    if how == "layer":
        layer.mlp = Changed(layer.mlp, CAUSAL["the token before"], 0.5)
    elif how == "hook":
        layer.mlp.register_forward_hook(lambda _, args, out: out + delayed(args[0], 1))
    else:
        layer.mlp.register_forward_hook(lambda _, args, out: out.add_(delayed(args[0], 1)) is None or None)
    assert_right(model, BATCH, "tree" if how == "layer" else "padded")


def test_a_hook_that_only_looks_changes_nothing():
    model, seen, gradients = tiny_model(), [], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    assert_right(model, BATCH, "tree")
    model.register_forward_hook(
        lambda _, __, out: (out.logits.requires_grad and out.logits.register_hook(gradients.append) and None) or None
    )
    with pytest.warns(UserWarning, match="a backward hook"):
        our_loss(model, BATCH).loss.backward()
    assert gradients[0].any()


def test_the_examination_leaves_no_trace():
    model, norm = changed(lambda x, layer: layer.norm(x.mT).mT), nn.BatchNorm1d(32, device=DEVICE)
    model.model.layers[0].mlp.norm = norm
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match="layout='tree' cannot run"):
        our_loss(model, BATCH, layout="tree")
    assert (norm.running_mean == 0).all()
    assert norm.num_batches_tracked == 0
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 48}


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 2.0, **LONG_ROPE}}, "rotary"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 48},
            "rotary",
        ),
        (
            "roberta",
            {"is_decoder": True, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
            "changes its logits",
        ),
        ("bloom", {"head_dim": None}, "attention mask"),
        ("mamba", {}, "attention interface"),
    ],
)
def test_real_models_that_take_the_padded_layout(kind, settings, reason):
    model = tiny_model(kind, **settings)
    wanted = expected(model, BATCH)
    for _ in range(2):
        assert reason in assert_right(model, BATCH, "padded", wanted).provenance["layout_reason"]


def test_hidden_states_in_place_of_logits():
    model = tiny_model()
    model.forward = lambda **inputs: (model.model(**inputs).last_hidden_state,)
    with pytest.raises(ValueError, match="logits of width 32, but its vocabulary has 97"):
        our_logps(model, BATCH)


class Remembering(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, memory=None, **inputs):
        return self.model(**inputs)


def test_a_pass_is_not_repeated_on_an_object_that_it_may_have_changed():
    with pytest.raises(ValueError, match=r"may have changed model_inputs\['memory'\]"):
        our_logps(Remembering(tiny_model("granite", logits_scaling=2.0)), BATCH, model_inputs={"memory": object()})
