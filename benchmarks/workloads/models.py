"""The models of the whole-update benchmarks."""

from typing import Literal

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from workloads.rollouts import DEVICE, GPU, SHRINK, TEXT_IDS, VOCABULARY

Family = Literal["qwen2.5", "experts", "qwen3.5", "lfm2", "granite4", "latent", "qwen3-vl"]
_MARKS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
IMAGE_TOKENS = dict(zip(_MARKS, range(TEXT_IDS, VOCABULARY), strict=True))


def _text_config(
    kind: str, width: int, inner: int, layers: int, heads: tuple[int, int], **more: object
) -> PreTrainedConfig:
    sizes = {"hidden_size": width // SHRINK, "intermediate_size": inner // SHRINK, "vocab_size": VOCABULARY}
    sizes |= {
        "num_hidden_layers": layers if GPU else 4,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
    }
    return AutoConfig.for_model(kind, **{**sizes, "tie_word_embeddings": True, **more})


def _config(family: Family) -> PreTrainedConfig:
    head = 128 if GPU else 16
    if family == "qwen2.5":  # Qwen2.5-1.5B
        return _text_config("qwen2", 1536, 8960, 28, (12, 2))
    if family == "experts":  # of about that size
        experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768 // SHRINK}
        return _text_config("qwen3_moe", 1536, 8960, 12, (12, 2), **experts)
    if family == "qwen3.5":  # Qwen3.5-2B
        linear = {"linear_num_value_heads": 16, "linear_key_head_dim": head, "linear_value_head_dim": head}
        vocabulary = 248_320 if GPU else VOCABULARY
        return _text_config("qwen3_5_text", 2048, 6144, 24, (8, 2), head_dim=2 * head, vocab_size=vocabulary, **linear)
    if family == "lfm2":  # LFM2-1.2B
        kinds = ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16 if GPU else 4)]
        return _text_config("lfm2", 2048, 12288, 16, (32, 8), layer_types=kinds)
    if family == "granite4":  # Granite 4.0 H 1B
        kinds = ["attention" if layer % 10 == 2 else "mamba" for layer in range(40 if GPU else 4)]
        mamba = {"mamba_n_heads": 48, "mamba_d_head": 64 // SHRINK, "mamba_d_state": head, "mamba_chunk_size": 2 * head}
        dense = {"num_local_experts": 0, "shared_intermediate_size": 4096 // SHRINK, "layer_types": kinds}
        return _text_config("granitemoehybrid", 1536, 4096, 40, (12, 4), **mamba, **dense)
    if family == "latent":  # DeepSeek-V2-Lite's attention, in a dense model
        latent = {"qk_nope_head_dim": head, "qk_rope_head_dim": head // 2, "v_head_dim": head, "q_lora_rank": None}
        return _text_config("deepseek_v3", 2048, 6144, 24, (16, 16), first_k_dense_replace=24, **latent)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20] if GPU else [4, 2, 2]}
    text = _text_config("qwen3_vl_text", 2048, 6144, 28, (16, 8), head_dim=head, rope_parameters=rope)  # Qwen3-VL-2B
    vision = {"hidden_size": 1024 // SHRINK, "intermediate_size": 4096 // SHRINK, "out_hidden_size": 2048 // SHRINK}
    vision |= {
        "depth": 24 if GPU else 2,
        "num_heads": 16 if GPU else 2,
        "deepstack_visual_indexes": [5, 11, 17] if GPU else [0],
    }
    ids = zip(("vision_start", "vision_end", "image", "video"), IMAGE_TOKENS.values(), strict=True)
    marks = {f"{name}_token_id": number for name, number in ids}
    return AutoConfig.for_model(
        "qwen3_vl", text_config=text.to_dict(), vision_config=vision, tie_word_embeddings=True, **marks
    )


def random_model(dtype: torch.dtype, family: Family = "qwen2.5") -> PreTrainedModel:
    """The weights are the same at each call."""
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if family == "qwen3-vl" else AutoModelForCausalLM
    with torch.device(DEVICE):
        return kind.from_config(_config(family), dtype=dtype).train()
