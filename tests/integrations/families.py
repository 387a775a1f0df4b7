"""A tiny model for each kind of attention, and a batch of groups."""

import tiny_models
from own_logits import (
    DEVICE,
    make_groups,
)

BATCH = make_groups()
EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "llama": {"num_key_value_heads": 1},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": WINDOWS,
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4},
    "qwen3_moe": EXPERTS,
    "gemma2": {"attn_logit_softcapping": 0.5, "attn_implementation": "eager", **WINDOWS},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **WINDOWS},  # sinks
    "deepseek_v3": {"head_dim": None, "kv_lora_rank": 8, "q_lora_rank": 8, **LATENT},  # narrower values
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}


def tiny_model(kind="llama", **settings):
    return tiny_models.tiny_model(kind, num_hidden_layers=2, **{**FAMILIES.get(kind, {}), **settings}).to(DEVICE)
