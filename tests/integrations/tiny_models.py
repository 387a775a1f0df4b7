"""Tiny random models of real families, and float64 results to compare with."""

import copy

import pytest
import torch
from bad_indices import no_bad_index
from own_logits import V, assert_gradients, expected, gradients_of, our_loss
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from grpo_jax.semantics import reference

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

INKLING = {"logits_mup_width_multiplier": 3.0, "n_routed_experts": 8, "moe_intermediate_size": 16, "swa_head_dim": 4}


def text_config(kind="llama", **settings):
    common = {"vocab_size": V, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2, "pad_token_id": 0}
    given = {**SIZES, **common, **settings}
    return AutoConfig.for_model(kind, **{name: value for name, value in given.items() if value is not None})


def tiny_model(kind="llama", attn_implementation=None, **settings):
    """Only the eager experts run in float64."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        text_config(kind, **settings), attn_implementation=attn_implementation, experts_implementation="eager"
    )
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        torch.nn.init.normal_(bias)
    return model


def tiny_llava(**text):
    """Untied, and an image takes the place of one token, id V - 1."""
    torch.manual_seed(0)
    vision = AutoConfig.for_model("clip_vision_model", image_size=8, patch_size=8, **SIZES)
    settings = {"vision_config": vision, "text_config": text_config(**text), "image_token_index": V - 1}
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model("llava", tie_word_embeddings=False, **settings))


def tiny_qwen2_vl():
    """Each id V - 1 stands for four patches, and positions have three axes."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {**SIZES, "vocab_size": V, "num_key_value_heads": 2, "initializer_range": 0.2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    config = AutoConfig.for_model("qwen2_vl", text_config=text, vision_config=vision, image_token_id=V - 1)
    return AutoModelForImageTextToText.from_config(config)


def logits_alone(model, batch):
    """`[B, T, V]`: those that score each token of `completion_mask` when its row is run by itself."""
    rows = []
    for ids, present in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True):
        logits = model(input_ids=ids[present][None], use_cache=False).logits[0, -int(present.sum()) :]
        rows.append(logits[(present.cumsum(0)[-batch["completion_mask"].shape[1] :] - 2).clamp(min=0)])
    return torch.stack(rows)


def expected_against(teacher, model, batch, **keywords):
    """The float64 reference's result, and the parameters' gradients. `teacher` may be None."""
    given = {name: x.cpu() if torch.is_tensor(x) else x for name, x in {**batch, **keywords}.items()}
    ids, size = given.pop("input_ids"), keywords.get("vocab_size")
    del given["attention_mask"]
    model = copy.deepcopy(model).double()
    logits = logits_alone(model, batch)[..., :size]
    if teacher is not None:
        given["ref_logits"] = logits_alone(copy.deepcopy(teacher).double().eval(), batch)[..., :size].detach().cpu()
    wanted = reference.grpo_loss(logits.detach().cpu(), action_ids=ids[:, -logits.shape[1] :], **given)
    logits.backward(torch.from_numpy(wanted.grad).to(logits.device))
    return wanted, gradients_of(model)


def assert_matches(result, model, wanted, tolerance=2e-4):
    """`wanted` is from `expected_against`."""
    result.loss.backward()
    assert result.loss.item() == pytest.approx(wanted[0].loss, rel=tolerance)
    assert result.kl.item() == pytest.approx(wanted[0].kl, rel=tolerance)
    assert_gradients(gradients_of(model), wanted[1], tolerance)


def assert_right(model, batch, taken, wanted=None, **keywords):
    """`taken` is the layout that the call must end up with."""
    logps, loss, gradients = wanted or expected(model, batch)
    with no_bad_index():
        result = our_loss(model, batch, **keywords)
    result.loss.backward()
    assert result.provenance["layout"] == taken, result.provenance["layout_reason"]
    assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    torch.testing.assert_close(result.logps.double(), logps, atol=2e-4, rtol=0)
    assert_gradients(gradients_of(model), gradients, 3e-4)
    return result
