"""A saving is lost only if it must be, the caller hears of it once, and padded rows cost no more than they need to."""

import warnings

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from own_logits import DEVICE, V, make_groups, our_logps, our_loss, rows_of_lengths
from tiny_models import assert_right
from torch import nn

BATCH = make_groups()
WITHOUT_ATTENTION = {"layer_types": ["conv"]}


def tiny_model(*args, **settings):
    return tiny_models.tiny_model(*args, **settings).to(DEVICE)


def messages_of(*calls):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in calls:
            call()
    return [str(warning.message) for warning in caught if "tree" in str(warning.message)]


def test_a_lost_tree_is_told_once():
    model = tiny_model("lfm2", **WITHOUT_ATTENTION)
    assert not messages_of(lambda: our_loss(model, BATCH, layout="padded"), lambda: our_loss(tiny_model(), BATCH))
    (message,) = messages_of(*[lambda: our_logps(model, BATCH), lambda: our_loss(model, BATCH)] * 2)
    assert "Lfm2ForCausalLM runs on padded rows" in message and "does not attend" in message


@pytest.mark.parametrize("layout", [None, "tree"])
def test_a_model_that_is_mended_takes_the_tree(layout):
    model = tiny_model()
    model.model.layers[0].mlp.bfloat16()
    with pytest.raises((RuntimeError, ValueError), match="type"):
        our_loss(model, BATCH, layout=layout)
    assert_right(model.float(), BATCH, "tree")


def test_gemma_4_with_layers_that_share_their_keys():
    sizes = {"vocab_size_per_layer_input": V, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    assert_right(tiny_model("gemma4_text", num_kv_shared_layers=2, sliding_window=4, **layers, **sizes), BATCH, "tree")


@pytest.mark.parametrize(("index", "layout"), [(np.s_[:, :, -0:, :], "tree"), (np.s_[..., :1000], "padded")])
def test_a_model_that_slices_its_mask(index, layout):
    model = tiny_model(attn_implementation="eager")
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, given: (args, {**given, "attention_mask": given["attention_mask"][index]}), with_kwargs=True
    )
    assert_right(model, BATCH, layout)


class Launched(nn.Module):
    """A norm whose launcher has another kernel for many rows."""

    def __init__(self, for_many):
        super().__init__()

        class Norm(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                rows = x.reshape(-1, x.shape[-1])
                return (rows / 2 if rows.shape[0] < 32768 else for_many(rows)).view(x.shape)

            @staticmethod
            def backward(ctx, gradient):
                return gradient / 2

        self.forward = lambda x: Norm.apply(x)


@pytest.mark.parametrize(
    ("for_many", "layout"),
    [(lambda x: 0.5 * x, "tree"), (lambda x: x / 3, "padded"), (lambda x: x / 2 + 0 * x.roll(1, 0), "padded")],
)
def test_a_launcher_may_choose_its_kernel_by_the_number_of_rows(for_many, layout):
    model = tiny_model("gemma3_text", num_key_value_heads=1)
    model.model.layers[0].self_attn.k_norm = Launched(for_many)
    assert_right(model, BATCH, layout)


@pytest.mark.skipif(DEVICE != "cuda", reason="Liger's kernels need a GPU")
def test_gemma_3_with_one_key_head_under_liger():
    liger = pytest.importorskip("liger_kernel.transformers.rms_norm")
    model = tiny_model("gemma3_text", num_key_value_heads=1)
    wanted = tiny_models.expected(model, BATCH)
    model.model.layers[0].self_attn.k_norm = liger.LigerRMSNormForGemma3(16).to(DEVICE)
    assert_right(model, BATCH, "tree", wanted)


def test_few_shapes_of_padded_passes_and_little_padding():
    model, rng, shapes, tokens = tiny_model("lfm2", **WITHOUT_ATTENTION), np.random.default_rng(0), [], 0
    our_logps(model, BATCH)
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: shapes.append(tuple(args[0].shape)))
    for seed in range(40):
        lengths = rng.lognormal(np.log(200), 0.6, 16).astype(int).clip(5, 900).tolist()
        tokens += sum(lengths)
        with torch.no_grad():
            our_logps(model, rows_of_lengths(lengths, seed))
    assert len({width for _, width in shapes}) <= 24 and len(set(shapes)) < len(shapes) / 3
    assert DEVICE != "cpu" or sum(rows * width for rows, width in shapes) < 1.3 * tokens


def test_few_shapes_of_attention_blocks(monkeypatch):
    model, rng, shapes = tiny_model(), np.random.default_rng(0), []
    own = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(module, query, key, *args, **kwargs):
        shapes.append((len(query), query.shape[2], key.shape[2]))
        return own(module, query, key, *args, **kwargs)

    our_logps(model, BATCH)
    monkeypatch.setitem(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", attend)
    for seed in range(60):
        with torch.no_grad():
            our_logps(model, make_groups(seed, tuple(rng.integers(200, 400, 3)), samples=4, longest=120))
    assert len(set(shapes)) <= 40 < len(shapes) / 3
