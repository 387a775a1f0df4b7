"""Tiny models that take pictures, batches for them, and float64 results on each row alone."""

import copy
import functools
import inspect
from typing import NamedTuple

import numpy as np
import torch
from hybrids import DELTA_NET, with_lasting_states
from own_logits import DEVICE, V, gradients_of, logps_alone, loss_of
from tiny_models import SIZES, text_config
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoModelForImageTextToText

IMAGE, VIDEO = V - 1, V - 2
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
PATCHES = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
PATCHES |= {"patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.2}
TILES = {**SIZES, "image_size": 8, "patch_size": 4, "initializer_range": 0.2}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {"use_bidirectional_attention": "vision", "global_head_dim": 16, "vocab_size_per_layer_input": V, **WINDOWS}


def _text(kind, **settings):
    return text_config(kind, num_hidden_layers=2, **settings).to_dict()


SETTINGS = {
    "qwen2_5_vl": lambda: {
        "text_config": _text("qwen2_5_vl_text", rope_parameters=dict(ROPE)),
        "vision_config": {**PATCHES, "window_size": 4, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": lambda: {
        "text_config": _text("qwen3_vl_text", rope_parameters=dict(ROPE)),
        "vision_config": {**PATCHES, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    },
    "qwen3_5": lambda: {
        "text_config": _text("qwen3_5_text", rope_parameters=dict(ROPE), **DELTA_NET),
        "vision_config": {**PATCHES, "num_position_embeddings": 16},
    },
    "llava": lambda: {"text_config": _text("llama"), "vision_config": TILES, "vision_feature_layer": -1},
    "internvl": lambda: {"text_config": _text("qwen2"), "vision_config": {**TILES, "patch_size": 2}},
    "gemma3": lambda: {
        "text_config": _text("gemma3_text", **WINDOWS),
        "vision_config": TILES,
        "mm_tokens_per_image": 4,
    },
    "gemma4": lambda: {
        "text_config": _text("gemma4_text", hidden_size_per_layer_input=4, **GEMMA4),
        "vision_config": {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2},
    },
}


def vision_model(kind, attn_implementation=None):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SETTINGS[kind](), image_token_id=IMAGE, video_token_id=VIDEO)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation=attn_implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # which begins as zeros
            torch.nn.init.normal_(parameter, std=0.2)
    return with_lasting_states(model).to(DEVICE).train()


class Picture(NamedTuple):
    ids: list
    inputs: dict


def picture(kind, seed, is_video=False):
    """Its size follows from its seed, if the model takes several sizes."""
    drawn = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    height, width = 2 + 2 * (seed % 2), 2 + 2 * (seed % 3)
    tokens = height * width // 4
    if is_video:
        inputs = {"pixel_values_videos": drawn(8 * tokens, 12), "video_grid_thw": torch.tensor([[2, height, width]])}
        if kind == "qwen2_5_vl":
            return Picture([VIDEO] * 2 * tokens, {**inputs, "second_per_grid_ts": torch.tensor([1.0 + seed])})
        return Picture([*[VIDEO] * tokens, 3, *[VIDEO] * tokens], inputs)  # with a timestamp between the frames
    if kind.startswith("qwen"):
        return Picture(
            [IMAGE] * tokens,
            {"pixel_values": drawn(4 * tokens, 12), "image_grid_thw": torch.tensor([[1, height, width]])},
        )
    if kind == "gemma4":
        places = torch.full((1, 24, 2), -1)
        places[0, : 4 * tokens] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        return Picture([IMAGE] * tokens, {"pixel_values": drawn(1, 24, 12), "image_position_ids": places})
    tiles = 1 + seed % 2 * (kind == "internvl")
    return Picture([IMAGE] * 4 * tiles, {"pixel_values": drawn(tiles, 3, 8, 8)})


def _joined(pictures):
    names = {name for one in pictures for name in one.inputs}
    return {name: torch.cat([x.inputs[name] for x in pictures if name in x.inputs]).to(DEVICE) for name in names}


def _types(kind, ids):
    takes = inspect.signature(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[CONFIG_MAPPING[kind]].forward).parameters
    return dict.fromkeys(takes.keys() & {"token_type_ids", "mm_token_type_ids"}, (ids == IMAGE) + 2 * (ids == VIDEO))


class Rows:
    """Each prompt is a list of ids and pictures, and is padded on the left. Completions are drawn unless given."""

    def __init__(self, kind, prompts, completions=None, advantages=None, seed=0):
        rng = np.random.default_rng(seed)
        completions = completions or [rng.integers(3, V - 10, rng.integers(2, 9)).tolist() for _ in prompts]
        self.kind, self.pictures = kind, [[x for x in prompt if isinstance(x, Picture)] for prompt in prompts]
        prompts = [[id for x in prompt for id in (x.ids if isinstance(x, Picture) else [x])] for prompt in prompts]
        left, right = max(map(len, prompts)), max(map(len, completions))
        padded = [np.pad(a + b, (left - len(a), right - len(b))) for a, b in zip(prompts, completions, strict=True)]
        ids = torch.tensor(np.stack(padded), device=DEVICE)
        advantages = rng.normal(size=len(ids)) if advantages is None else advantages
        self.batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "completion_mask": ids[:, left:] > 0}
        self.batch["advantages"] = torch.tensor(advantages, dtype=torch.float32, device=DEVICE)
        self.inputs = _joined([x for row in self.pictures for x in row]) | _types(kind, ids)

    def logps_alone(self, exact):
        """As a sampler computes them: the prompt with its pictures, and then the completion from the cache."""
        rows, width = [], self.batch["completion_mask"].shape[1]
        for row, pictures in enumerate(self.pictures):
            inputs = {name: x.to(exact.dtype) if x.is_floating_point() else x for name, x in _joined(pictures).items()}
            count = int(self.batch["completion_mask"][row].sum())

            def alone(input_ids, inputs=inputs, count=count, **_):
                if not (input_ids[0, -count:] >= VIDEO).any():
                    return exact(input_ids=input_ids, **inputs, **_types(self.kind, input_ids), use_cache=False)
                prompt = input_ids[:, :-count]
                if self.kind.startswith("qwen"):  # whose cache has no gradient, but which embeds ids as they are
                    hidden = torch.cat([prompt, input_ids[:, -count:].clamp(max=VIDEO - 1)], 1)
                    with exact.get_input_embeddings().register_forward_pre_hook(lambda *_: input_ids):
                        return exact(input_ids=hidden, **inputs, **_types(self.kind, hidden), use_cache=False)
                first = exact(input_ids=prompt, **inputs, **_types(self.kind, prompt), use_cache=True)
                rest = exact(input_ids=input_ids[:, -count:], past_key_values=first.past_key_values)
                rest.logits = torch.cat([first.logits, rest.logits], 1)
                return rest

            rows.append(logps_alone(alone, {name: x[row, None] for name, x in self.batch.items()}))
        return torch.cat(rows).view(-1, width)

    def expected(self, model, dtype=torch.float64):
        logps = self.logps_alone(exact := copy.deepcopy(model).to(dtype))
        (loss := loss_of(logps, self.batch)).backward()
        return logps.detach(), loss.detach(), gradients_of(exact)


def mixed_rows(kind):
    """Groups with one picture, with the same ids and another, with two of which the first is shared, and with none."""
    first, second, third, same_size = (picture(kind, seed) for seed in (1, 2, 5, 7))
    prompts = [[5, 6, first, 7, 8], [5, 6, same_size, 7, 8], [5, 6, first, 7, second, 9], [5, 6, first, 7, third, 9]]
    prompts = [*prompts, [5, 6, 7, 8], [4, second]] * 2
    return Rows(kind, prompts, advantages=np.linspace(-1, 2, 12) * (np.arange(12) % 6 != 1))
