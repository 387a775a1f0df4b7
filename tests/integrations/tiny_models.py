"""Tiny random models of real families."""

import torch
import transformers
from own_logits import V
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

INKLING = {"logits_mup_width_multiplier": 3.0, "n_routed_experts": 8, "moe_intermediate_size": 16, "swa_head_dim": 4}


def text_config(kind="llama", **settings):
    common = {"vocab_size": V, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2, "pad_token_id": 0}
    given = {**SIZES, **common, **settings}
    return AutoConfig.for_model(kind, **{name: value for name, value in given.items() if value is not None})


def tiny_model(kind="llama", **settings):
    """Only the eager experts run in float64."""
    torch.manual_seed(0)
    experts = {} if transformers.__version__.startswith("4.") else {"experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(text_config(kind, **settings), **experts)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        torch.nn.init.normal_(bias)
    return model


def tiny_llava():
    """Untied, and an image takes the place of one token, id V - 1."""
    torch.manual_seed(0)
    vision = AutoConfig.for_model("clip_vision_model", image_size=8, patch_size=8, **SIZES)
    settings = {"vision_config": vision, "text_config": text_config(), "image_token_index": V - 1}
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model("llava", tie_word_embeddings=False, **settings))
