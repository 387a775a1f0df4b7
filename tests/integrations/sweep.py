"""Every causal or image-text model type of transformers, shrunk, against float64 on each row alone.

    python tests/integrations/sweep.py [--images] [TYPE ...]

It takes some minutes, and its exit status is 1 if any type is wrong. Windows, chunks and rotary limits are set below
the rows' lengths. A type that cannot be shrunk, or does not run on made-up inputs, is counted as not built.
"""

import collections
import copy
import functools
import itertools
import re
import signal
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import torch
import transformers
from bad_indices import no_bad_index
from hybrids import with_lasting_states
from made_up_images import VISION_SIZES, rows_with_images
from own_logits import DEVICE, V, assert_gradients, expected, gradients_of, make_groups, our_loss
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto
from vision_models import IMAGE, VIDEO

SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width d_embed dim "
    "attention_hidden_size hidden_dim embedding_dim mamba_d_ssm input_embedding_size output_embedding_size "
    "index_n_heads",  # with fewer, an indexer's scores tie at 0, and the width of a pass breaks the ties
    24: "intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim encoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dff d_inner dim_ff "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size expert_intermediate_size",
    16: "head_dim kv_channels d_head dim_head v_head_dim kv_lora_rank q_lora_rank global_head_dim swa_head_dim "
    "qk_head_dim linear_key_head_dim linear_value_head_dim index_head_dim attention_head_size o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input state_size mamba_d_state "
    "ssm_state_size laurel_rank linear_head_dim",
    6: "sliding_window window_size attention_chunk_size attention_window_size index_topk keep_window_size floor_scale",
    4: "num_hidden_layers n_layer num_layers decoder_layers n_layers num_experts num_local_experts n_routed_experts "
    "moe_num_experts encoder_layers mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads",
    2: "num_attention_heads n_head num_heads n_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
    "swa_num_attention_heads swa_num_key_value_heads num_decoder_layers num_decoder_attention_heads top_k_experts "
    "num_experts_per_token attn_layer_period linear_num_heads",
    1: "n_group topk_group first_k_dense_replace attn_layer_offset n_groups mamba_n_groups depth",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    V: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
BATCH = make_groups(prompts=(9, 5, 70))
MROPE = re.compile("(qwen2_vl|qwen2_5_vl|glm4v|glm4v_moe|glm_ocr|paddleocr_vl)_text")  # with defaults in their code
LAYERS = {  # where the default has only one kind
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    **dict.fromkeys(("lfm2", "lfm2_moe"), {"layer_types": ["conv", "full_attention"] * 2}),  # noqa: RUF024
}


def shrunk(settings, unset):
    """`unset` are the sizes to give even where the default is None."""
    small = {}
    layers = next((settings[name] for name in SIZES[4].split()[:5] if type(settings.get(name)) is int), None)
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if name == "window_size" and "spatial_merge_size" in settings:  # in pixels
            value = VISION_SIZES["image_size"]
        elif name in SMALL and (type(value) is int or name in unset):
            value = SMALL[name]
        elif isinstance(value, dict) and ("model_type" in value or name.endswith("_config")):
            value = shrunk(value, unset)
        elif name.startswith(("image_token_i", "video_token_i")):
            value = IMAGE if name.startswith("image") else VIDEO
        elif name in VISION_SIZES and isinstance(value, int | list | tuple):
            value = VISION_SIZES[name] if type(value) is int else [VISION_SIZES[name]] * len(value)
        elif name.endswith("token_id") and type(value) is int and value >= 3:
            value = V - 3 - len(name) % 7
        elif isinstance(value, list) and len(value) == layers:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = (kinds * 4)[:4] if name not in SMALL else [SMALL[name]] * 4
        elif name in ("initializer_range", "init_std"):
            value = 0.15
        elif name in ("mamba_d_head", "mamba_head_dim"):
            value = 16 if "mamba_d_ssm" not in settings else 8
        small[name] = True if name == "is_decoder" else value
    if "mrope_section" in (rope := small.get("rope_parameters") or {}) or MROPE.search(small.get("model_type", "")):
        half = int(SMALL["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        small["rope_parameters"] = {**rope, "mrope_section": [half - half // 3 * 2, half // 3, half // 3]}
    return small | LAYERS.get(small.get("model_type"), {})


def build(kind, images):
    """The model, a batch, its further inputs, and their right results."""
    auto = AutoModelForImageTextToText if images else AutoModelForCausalLM
    default = AutoConfig.for_model(kind, **({"vision_config": {}} if images and kind == "gemma4" else {}))
    failure, drops = None, ((), ("layer_types", "mlp_layer_types", "rope_parameters"), ("head_dim",), ("num_heads",))
    for dropped, unset in itertools.product(drops, (["sliding_window"], SMALL, ())):
        try:
            settings = shrunk(default.to_dict(), unset)
            config = type(default).from_dict(
                {name: x for name, x in copy.deepcopy(settings).items() if name not in dropped}
            )
            with torch.device("meta"):
                size = sum(x.numel() for x in auto.from_config(copy.deepcopy(config)).parameters())
            assert size < 6e7, f"{size} parameters"
            torch.manual_seed(0)
            model = auto.from_config(config, experts_implementation="eager", dtype=torch.float32)
            model = with_lasting_states(model).to(DEVICE).eval()
            rows = rows_with_images(model) if images else None
            given = (rows.batch, rows.inputs) if images else (BATCH, None)
            right = rows.expected if images else functools.partial(expected, batch=BATCH)
            try:
                return model, *given, right(model)
            except (RuntimeError, TypeError):  # some layers insist on float32
                return model, *given, right(model, dtype=torch.float32)
        except Exception as error:
            failure = failure or error
    raise failure


def verdict(kind, images=False):
    try:
        model, batch, inputs, (logps, _, gradients) = build(kind, images)
        assert all(x.isfinite().all() for x in (logps, *gradients)), "its own result is not finite"
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    try:
        with no_bad_index():
            result = our_loss(model, batch, model_inputs=inputs)
        result.loss.backward()
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"
    try:
        torch.testing.assert_close(result.logps.double(), logps, atol=1e-3, rtol=0)
        assert_gradients(gradients_of(model), gradients, 2e-3)
    except AssertionError as error:
        return "WRONG", f"{result.provenance['layout']}: {error}"
    return result.provenance["layout"], result.provenance["layout_reason"]


def too_slow(*_):
    raise TimeoutError


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, too_slow)
    counts = collections.Counter()
    images, task = (True, "IMAGE_TEXT_TO_TEXT") if "--images" in sys.argv else (False, "CAUSAL_LM")
    for kind in sys.argv[1 + images :] or getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"):
        signal.alarm(90)
        outcome, detail = verdict(kind, images)
        counts[outcome] += 1
        print(f"{kind:28}{outcome:11}{' '.join(detail.split())[:150]}", flush=True)
    print(dict(counts))
    sys.exit("WRONG" in counts)
