"""Tiny random models of real families."""

import pytest
import torch
import transformers
from own_logits import V, assert_gradients, expected, gradients_of, our_loss
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

HAS_THE_TREE = hasattr(transformers.AttentionInterface, "get_interface")
needs_the_tree = pytest.mark.skipif(not HAS_THE_TREE, reason="this version of transformers gets the padded layout")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

INKLING = {"logits_mup_width_multiplier": 3.0, "n_routed_experts": 8, "moe_intermediate_size": 16, "swa_head_dim": 4}


def text_config(kind="llama", **settings):
    common = {"vocab_size": V, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2, "pad_token_id": 0}
    given = {**SIZES, **common, **settings}
    return AutoConfig.for_model(kind, **{name: value for name, value in given.items() if value is not None})


def tiny_model(kind="llama", attn_implementation=None, **settings):
    """Only the eager experts run in float64."""
    torch.manual_seed(0)
    experts = {} if transformers.__version__.startswith("4.") else {"experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(
        text_config(kind, **settings), attn_implementation=attn_implementation, **experts
    )
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        torch.nn.init.normal_(bias)
    return model


def tiny_llava():
    """Untied, and an image takes the place of one token, id V - 1."""
    torch.manual_seed(0)
    vision = AutoConfig.for_model("clip_vision_model", image_size=8, patch_size=8, **SIZES)
    settings = {"vision_config": vision, "text_config": text_config(), "image_token_index": V - 1}
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model("llava", tie_word_embeddings=False, **settings))


def tiny_qwen2_vl():
    """Each id V - 1 stands for four patches, and positions have three axes."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {**SIZES, "vocab_size": V, "num_key_value_heads": 2, "initializer_range": 0.2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    config = AutoConfig.for_model("qwen2_vl", text_config=text, vision_config=vision, image_token_id=V - 1)
    return AutoModelForImageTextToText.from_config(config)


def assert_right(model, batch, taken, wanted=None, **keywords):
    """`taken` is the layout that the call must end up with."""
    logps, loss, gradients = wanted or expected(model, batch)
    result = our_loss(model, batch, **keywords)
    result.loss.backward()
    assert result.provenance["layout"] == taken, result.provenance["layout_reason"]
    assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    torch.testing.assert_close(result.logps.double(), logps, atol=2e-4, rtol=0)
    assert_gradients(gradients_of(model), gradients, 3e-4)
    return result
