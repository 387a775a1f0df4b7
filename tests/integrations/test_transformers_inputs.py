"""Further inputs: those that are known follow their rows, and any other stays where the caller put it."""

import copy

import peft
import pytest
import tiny_models
import torch
from own_logits import (
    DEVICE,
    V,
    expected,
    gradients_of,
    logps_alone,
    loss_of,
    make_groups,
    our_logps,
    our_loss,
    rows_of_lengths,
)
from tiny_models import SIZES, assert_right, text_config
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2AudioForConditionalGeneration

from grpo_torch.integrations.transformers import model_token_logps

BATCH = make_groups()  # with padding in front, in the middle and behind
LEFT_PADDED = rows_of_lengths([14, 20, 9], left=True)
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def tiny_model(*args, **settings):
    return tiny_models.tiny_model(*args, **settings).to(DEVICE).eval()


def expected_with(model, batch, inputs_of_row):
    """For inputs that `logps_alone` cannot cut."""
    exact, logps = copy.deepcopy(model).double(), []
    for row in range(len(batch["input_ids"])):
        inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs_of_row(row).items()}
        alone = lambda inputs=inputs, **given: exact(**given, **inputs)  # noqa: E731
        logps.append(logps_alone(alone, {name: x[row, None] for name, x in batch.items()}))
    (loss := loss_of(torch.cat(logps), batch)).backward()
    return torch.cat(logps).detach(), loss.detach(), gradients_of(exact)


def at_token(batch, position):
    return (batch["attention_mask"].cumsum(1) == position + 1) & batch["attention_mask"].bool()


def test_kosmos_2_keeps_its_image_where_its_mask_says():
    torch.manual_seed(0)
    text = {"vocab_size": V, "embed_dim": 32, "layers": 1, "ffn_dim": 32, "attention_heads": 2, "init_std": 0.2}
    vision = {**SIZES, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("kosmos-2", text_config=text, vision_config=vision, latent_query_num=2)
    model = AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()
    batch = {**LEFT_PADDED, "input_ids": LEFT_PADDED["input_ids"].where(LEFT_PADDED["attention_mask"] == 1, 1)}
    marks = (at_token(batch, 1) | at_token(batch, 2)).long()
    inputs = {"pixel_values": torch.randn(3, 3, 8, 8, device=DEVICE), "image_embeds_position_mask": marks}
    assert_right(model, batch, "padded", expected(model, batch, inputs, torch.float32), model_inputs=inputs)


def test_audio_features_whose_shape_begins_like_that_of_the_ids():
    torch.manual_seed(0)
    audio = {"num_mel_bins": 20, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 16, "max_source_positions": 4, "initializer_range": 0.2}
    config = AutoConfig.for_model(
        "qwen2_audio", audio_config=audio, text_config=text_config("qwen2"), audio_token_index=V - 1
    )
    model = Qwen2AudioForConditionalGeneration(config).to(DEVICE).eval()
    sounds = at_token(LEFT_PADDED, 1) | at_token(LEFT_PADDED, 2)
    batch = {**LEFT_PADDED, "input_ids": LEFT_PADDED["input_ids"].masked_fill(sounds, V - 1)}
    inputs = {"input_features": torch.randn(3, 20, 8), "feature_attention_mask": torch.ones(3, 8, dtype=torch.long)}
    inputs = {name: x.to(DEVICE) for name, x in inputs.items()}
    wanted = expected_with(model, batch, lambda row: {name: x[row, None] for name, x in inputs.items()})
    assert_right(model, batch, "padded", wanted, model_inputs=inputs)


class Steered(nn.Module):
    """Doubles the embeddings in some columns."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, image_columns=None, column=None, **inputs):
        embeddings = self.model.get_input_embeddings()(input_ids)
        if (chosen := column if image_columns is None else image_columns) is not None:
            columns = torch.arange(input_ids.shape[1], device=DEVICE)
            embeddings = embeddings * (1 + (columns == torch.as_tensor(chosen, device=DEVICE).view(-1, 1))[..., None])
        return self.model(inputs_embeds=embeddings, **inputs)


def steered_alone(model, batch, columns):
    positions = batch["attention_mask"].cumsum(1).gather(1, columns[:, None])[:, 0] - 1
    return expected_with(model, batch, lambda row: {"image_columns": positions[row]})


@pytest.mark.parametrize("batch", [LEFT_PADDED, BATCH], ids=["left", "anywhere"])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gpt2", NO_DROPOUT), ("opt", {"init_std": 0.2})])
def test_inputs_that_name_columns(kind, settings, batch):
    model = Steered(tiny_model(kind, **settings))
    columns = at_token(batch, 2).long().argmax(1)
    assert_right(model, batch, "padded", steered_alone(model, batch, columns), model_inputs={"image_columns": columns})
    wanted = steered_alone(model, batch, torch.full_like(columns, 12))
    assert_right(model, batch, "padded", wanted, model_inputs={"column": 12})


@pytest.mark.parametrize(("kind", "settings"), [("mistral", {"sliding_window": 16}), ("mamba", {}), ("bart", {})])
def test_padding_that_can_neither_move_nor_stay_is_refused(kind, settings):
    sizes = {"decoder_layers": 1, "decoder_ffn_dim": 32, "decoder_attention_heads": 2, "init_std": 0.2}
    model = Steered(tiny_model(kind, **settings, **(sizes if kind == "bart" else {})))
    with pytest.raises(ValueError, match=r"model_inputs\['column'\].*Move all padding to the right"):
        our_loss(model, BATCH, model_inputs={"column": 12})
    batch, columns = rows_of_lengths([14, 20, 9]), torch.full((3,), 3, device=DEVICE)
    assert_right(model, batch, "padded", steered_alone(model, batch, columns), model_inputs={"column": 3})


def test_an_unknown_input_cannot_follow_packed_sequences():
    ids = BATCH["input_ids"][:1]
    mask, inputs = torch.arange(ids.shape[1], device=DEVICE)[None] % 10 > 0, {"image_columns": ids}
    with pytest.raises(ValueError, match=r"cu_seqlens.*image_columns.*padded rows"):
        model_token_logps(Steered(tiny_model()), ids, completion_mask=mask, cu_seqlens=[0, 10, 20], model_inputs=inputs)


LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 32}
ROPES = {
    "longrope": {"rope_parameters": {"rope_type": "longrope", "factor": 2.0, **LONG_ROPE}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32},
}


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("known", [True, False], ids=["images", "unknown"])
def test_a_short_row_keeps_its_frequencies_beside_a_long_one_with_an_image(rope, known):
    model, batch = tiny_models.tiny_llava(**ROPES[rope]).to(DEVICE), rows_of_lengths([20, 45, 50], left=True)
    batch["input_ids"][1, -40] = V - 1
    image = {"pixel_values": torch.randn(1, 3, 8, 8, device=DEVICE)}
    wanted = expected_with(model, batch, lambda row: image if row == 1 else {})
    for _ in range(2):
        assert_right(
            model, batch, "padded", wanted, model_inputs=image if known else {**image, "vision_feature_layer": -2}
        )


def tiny_gemma3():
    torch.manual_seed(0)
    text = text_config(
        "gemma3_text", num_hidden_layers=2, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    )
    vision = {**SIZES, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=1)
    return AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (tiny_model, "token_type_ids"),
        (lambda: tiny_model("gpt2", **NO_DROPOUT), "token_type_ids"),  # to which a type of 0 adds an embedding
        (tiny_gemma3, "token_type_ids"),
        (tiny_models.tiny_qwen2_vl, "mm_token_type_ids"),
    ],
    ids=["llama", "gpt2", "gemma3", "qwen2_vl"],
)
def test_token_types_of_zero_take_the_tree(make, name):
    model, inputs = make().to(DEVICE).train(), {name: 1 - BATCH["attention_mask"]}
    assert_right(model, BATCH, "tree", expected(model, BATCH, inputs), model_inputs=inputs)


def test_other_token_types_follow_their_rows():
    model, inputs = tiny_model("gpt2"), {"token_type_ids": BATCH["input_ids"] % 2}
    with pytest.warns(UserWarning, match="the call gives the model token_type_ids"):
        assert_right(model, BATCH, "padded", expected(model, BATCH, inputs), model_inputs=inputs)


@pytest.mark.parametrize("width", [32, 128])
def test_a_tied_head_that_peft_has_copied(width):
    saved = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    config = peft.LoraConfig(target_modules=["q_proj"], **saved)
    model = peft.get_peft_model(tiny_model(tie_word_embeddings=True, hidden_size=width), config)
    assert "matmuls" in assert_right(model, BATCH, "tree").provenance


def test_a_mask_of_three_axes():
    mask = torch.ones(9, 23, 23, device=DEVICE).tril()
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[9, 23\].*\[B, 1, L, L\]"):
        our_logps(tiny_model(), {**BATCH, "attention_mask": mask})


@pytest.mark.parametrize("bad", [V, -100])
def test_an_id_outside_the_vocabulary(bad):
    model, ids = tiny_model(), BATCH["input_ids"]
    with pytest.raises(ValueError, match=rf"input_ids\[0, \d+\] is {bad}, which is outside the vocabulary \[0, {V}\)"):
        our_logps(model, {**BATCH, "input_ids": ids.masked_fill(at_token(BATCH, 1), bad)})
    at_padding, steered = {**BATCH, "input_ids": ids.where(BATCH["attention_mask"] == 1, bad)}, Steered(model)
    for inputs in ({}, {"column": 12}):
        found, wanted = (our_logps(steered, batch, model_inputs=inputs) for batch in (at_padding, BATCH))
        torch.testing.assert_close(found, wanted)
