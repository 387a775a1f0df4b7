"""Images and videos on the tree, against float64 on each row alone."""

import numpy as np
import peft
import pytest
import torch
from own_logits import DEVICE, assert_gradients, attributes, our_logps, our_loss
from tiny_models import assert_right, tiny_model
from vision_models import IMAGE, SETTINGS, VIDEO, Picture, Rows, mixed_rows, picture, vision_model

from grpo_torch.models import Model, read_batch

QWENS = [kind for kind in SETTINGS if kind.startswith("qwen")]


def check(model, rows, taken="tree", **keywords):
    return assert_right(model, rows.batch, taken, rows.expected(model), model_inputs=rows.inputs, **keywords)


def encoded_by(model, call):
    """How many entries of pixels the vision tower gets in each pass."""
    tower, seen = next(x for name, x in model.model.named_children() if name in ("visual", "vision_tower")), []
    note = lambda _, args, kwargs: seen.append(len(args[0] if args else kwargs["pixel_values"]))  # noqa: E731
    with tower.register_forward_pre_hook(note, with_kwargs=True):
        call()
    return seen


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_each_model(kind, layout):
    model, rows = vision_model(kind), mixed_rows(kind)
    model.gradient_checkpointing_enable()
    provenance = check(model, rows, layout, layout=layout).provenance
    assert DEVICE != "cpu" or provenance["backward_tokens"] < provenance["model_tokens"]
    assert layout == "padded" or provenance["model_tokens"] < 0.55 * rows.batch["attention_mask"].sum()


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "llava"])
def test_eager_attention(kind):
    check(vision_model(kind, "eager"), mixed_rows(kind))


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl"])
def test_an_image_is_encoded_once_and_only_for_its_own_rows(kind):
    """The second differs from the first in one value, which is not among those that are looked at first."""
    first, model = picture(kind, 1), vision_model(kind)
    other = Picture(first.ids, {name: x.clone() for name, x in first.inputs.items()})
    other.inputs["pixel_values"].view(-1)[1] += 5
    rows = Rows(kind, [[5, first, 7], [5, other, 7]] * 3)
    model(input_ids=rows.batch["input_ids"], **rows.inputs)  # after which transformers keeps hooks of its own
    model.model.rope_deltas = None
    before = attributes(model)
    check(model, rows)
    assert attributes(model) == before and model.model.rope_deltas is None
    found = encoded_by(model, lambda: our_logps(model, rows.batch, model_inputs=rows.inputs))
    assert found == [2 * len(first.inputs["pixel_values"])]


def test_pixels_with_a_gradient_each_get_their_own():
    model, rows, found = vision_model("llava"), Rows("llava", [[5, picture("llava", 1), 7]] * 3), []
    pixels = rows.inputs["pixel_values"].requires_grad_()
    for layout in ("tree", "padded"):
        found += torch.autograd.grad(our_loss(model, rows.batch, model_inputs=rows.inputs, layout=layout).loss, pixels)
    assert_gradients(*(list(x) for x in found), 1e-4)


@pytest.mark.parametrize("kind", QWENS)
def test_videos(kind):
    video, other, image = picture(kind, 1, True), picture(kind, 7, True), picture(kind, 2)
    rows = Rows(kind, [[5, video, 7], [5, other, 7], [5, image, 6, video, 7], [5, 6]] * 2)
    assert check(vision_model(kind), rows).provenance["model_tokens"] < 0.7 * rows.batch["attention_mask"].sum()


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_pictures_that_touch_each_other_the_start_or_the_completion(kind):
    a, b, c = (picture(kind, seed) for seed in range(3))
    check(vision_model(kind), Rows(kind, [[a, b], [a, c], [a], [a, 5, b], [b, a, 6]] * 2))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3", "internvl"])
def test_random_batches(kind):
    model, rng = vision_model(kind), np.random.default_rng(0)
    for seed in range(8):
        parts = [5, 6, *([picture(kind, number), 7] for number in range(3))]
        drawn = [[parts[part] for part in rng.choice(5, rng.integers(4))] for _ in range(rng.integers(1, 9))]
        prompts = [[4, *(x for part in row for x in (part if isinstance(part, list) else [part]))] for row in drawn]
        advantages = rng.normal(size=len(prompts)) * np.append(1, rng.integers(2, size=len(prompts) - 1))
        check(model, Rows(kind, prompts, advantages=advantages, seed=seed))


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_a_sampled_placeholder_is_a_plain_token(kind, layout):
    one, model = picture(kind, 2), vision_model(kind)
    completions = [[8, IMAGE, 9], [IMAGE, 9], [8, IMAGE, IMAGE, 9, IMAGE], [8, IMAGE, VIDEO, 3]]
    rows = Rows(kind, [[5, one, 7]] * 3 + [[5, 6]], completions)
    ids = rows.batch["input_ids"].clone()
    check(model, rows, layout, layout=layout)
    assert torch.equal(rows.batch["input_ids"], ids)
    check(model, Rows(kind, [[5, 6]] * 2, completions[:2]), layout, layout=layout)


def test_a_sampled_placeholder_beside_an_input_that_we_do_not_know():
    model, rows = vision_model("llava"), Rows("llava", [[5, picture("llava", 1), 7]] * 2, [[8, IMAGE, 9], [8, 9]])
    rows.inputs["vision_feature_layer"] = -1
    with pytest.warns(UserWarning, match="the call gives the model vision_feature_layer"):
        check(model, rows, "padded")


def test_a_picture_among_the_scored_tokens_is_a_picture():
    """TRL scores a tool's output too, for the old log-probabilities."""
    model, rows = vision_model("qwen3_vl"), mixed_rows("qwen3_vl")
    wanted, present = rows.expected(model)[0], rows.batch["attention_mask"].bool()
    everything = {**rows.batch, "completion_mask": present & (present.cumsum(1) > 3)}
    found = our_logps(model, everything, model_inputs=rows.inputs, layout="tree")[:, -wanted.shape[1] :]
    torch.testing.assert_close(found.double(), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_a_tower_whose_rows_are_all_silent_gets_zeros(layout):
    model = vision_model("llava")
    rows = Rows("llava", [[5, picture("llava", 1), 7], [5, 6]] * 2, advantages=[0, 1, 0, -1])
    our_loss(model, rows.batch, model_inputs=rows.inputs, layout=layout).loss.backward()
    assert not model.model.multi_modal_projector.linear_1.weight.grad.any() and model.lm_head.weight.grad.any()


def test_packed_sequences():
    model, rows = vision_model("qwen3_vl"), mixed_rows("qwen3_vl")
    batch, wanted = rows.batch, rows.expected(model)[0]
    present = batch["attention_mask"].bool()
    scored = torch.nn.functional.pad(batch["completion_mask"], (present.shape[1] - wanted.shape[1], 0))[present]
    packed = {"input_ids": batch["input_ids"][present][None], "attention_mask": None, "completion_mask": scored[None]}
    inputs = {**rows.inputs, "mm_token_type_ids": rows.inputs["mm_token_type_ids"][present][None]}
    found = our_logps(
        model, packed, model_inputs=inputs, cu_seqlens=[0, *present.sum(1).cumsum(0).tolist()], layout="tree"
    )
    torch.testing.assert_close(found[0, scored].double(), wanted[batch["completion_mask"]], atol=2e-4, rtol=0)


def test_lora_and_its_base():
    model, rows = vision_model("qwen3_5"), mixed_rows("qwen3_5")
    with_reference = {**rows.batch, "ref_logps": rows.expected(model)[0]}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv", "in_proj_qkv"], init_lora_weights=False))
    batch, rows.batch = rows.batch, with_reference
    assert_right(model, batch, "tree", rows.expected(model), model_inputs=rows.inputs, ref_model="base", beta=0.1)


def test_a_reference_that_cannot_see_is_refused():
    model, rows = vision_model("llava"), mixed_rows("llava")
    with pytest.raises(ValueError, match=r"ref_model is a LlamaForCausalLM, which would ignore .*pixel_values"):
        our_loss(model, rows.batch, model_inputs=rows.inputs, ref_model=tiny_model().to(DEVICE), beta=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_positions_that_we_cannot_follow_cost_only_the_pictures_their_tree(monkeypatch, dtype):
    model, rows = vision_model("qwen3_vl"), mixed_rows("qwen3_vl")
    own = type(model.model).compute_3d_position_ids
    swapped = lambda *args, **kwargs: None if (x := own(*args, **kwargs)) is None else x.flip(0)  # noqa: E731
    monkeypatch.setattr(type(model.model), "compute_3d_position_ids", swapped)
    with pytest.warns(UserWarning, match="positions that get_rope_index does not tell"):
        check(model, rows, "padded") if dtype == torch.float32 else our_loss(
            model.to(dtype), rows.batch, model_inputs=rows.inputs
        )
    assert our_loss(model, Rows("qwen3_vl", [[5, 6]] * 2).batch).provenance["layout"] == "tree"


def test_pictures_that_are_mended_take_the_tree():
    model, rows = vision_model("llava"), mixed_rows("llava")
    with pytest.raises(ValueError, match="size"):
        our_loss(model, rows.batch, model_inputs={"pixel_values": rows.inputs["pixel_values"][..., :4]})
    check(model, rows)


def test_text_that_sees_ahead_keeps_its_padded_rows():
    model, rows = vision_model("gemma3"), Rows("gemma3", [[5, 6, picture("gemma3", 1), 7], [5, 9, 9]] * 2)
    check(model, rows)
    marked = {
        **rows.inputs,
        "token_type_ids": rows.inputs["token_type_ids"]
        | torch.isin(rows.batch["input_ids"], torch.tensor([5, 6], device=DEVICE))
        & ~torch.nn.functional.pad(rows.batch["completion_mask"], (7, 0)),
    }
    assert our_loss(model, rows.batch, model_inputs=marked).provenance["layout"] == "padded"


@pytest.mark.parametrize(
    ("counts", "inputs", "rows"),
    [
        ([[3], [], [2, 5]], {"pixel_values": (3, 2, 3, 8, 8), "image_sizes": (3, 2)}, [0, 2, 2]),  # LLaVA-NeXT
        ([[2, 2], [3, 3, 3]], {"pixel_values": (2, 3, 8, 8), "image_sizes": (2, 2)}, [0, 1]),  # Pixtral, with breaks
        ([[4, 4], [4]], {"pixel_values": (2, 2, 3, 8, 8)}, [0, 1]),  # Idefics, with a list for each row
        ([[], [4], [4, 4]], {"pixel_values": (3, 2, 3, 8, 8)}, None),
        ([[2, 2], [3, 3, 3]], {"pixel_values": (3, 3, 8, 8), "image_sizes": (3, 2)}, None),
        ([[6], [2]], {"pixel_values": (3, 3, 8, 8)}, None),
    ],
)
def test_whose_pictures_are_whose(counts, inputs, rows):
    prompts = [[5, *(x for count in own for x in [*[IMAGE] * count, 7])] for own in counts]
    batch, inputs = Rows("llava", prompts).batch, {name: torch.rand(shape) for name, shape in inputs.items()}
    found = read_batch(Model(vision_model("llava")), *list(batch.values())[:3], inputs).pictures
    assert (found[0].rows.tolist() if found else None) == rows


def test_no_token_is_clipped_on_policy_in_bfloat16():
    model, one, two = vision_model("qwen3_5").bfloat16(), *(picture("qwen3_5", seed) for seed in (1, 2))
    prompts, completions = [[5, one, 7], [5, two, 7], [5, 6, 6, 6, 7]] * 2, [[8 + row, 9, 10] for row in range(6)]
    with torch.no_grad():
        alone = [Rows("qwen3_5", [a], [b]) for a, b in zip(prompts, completions, strict=True)]
        old_logps = torch.cat([our_logps(model, x.batch, model_inputs=x.inputs) for x in alone])
    rows = Rows("qwen3_5", prompts, completions)
    result = our_loss(
        model, rows.batch, model_inputs=rows.inputs, old_logps=old_logps, ratio_level="sequence", clip_eps=3e-4
    )
    assert result.provenance["layout"] == "tree" and result.approx_kl.abs() < 0.02
    assert DEVICE == "cpu" or result.clip_fraction_low == result.clip_fraction_high == 0  # a CPU's bits follow shapes


def test_compiled():
    torch.compiler.reset()
    model = vision_model("llava")
    compiled = torch.compile(model, backend="eager", dynamic=True)
    for completion in ([8, 9, 9], [8, IMAGE, 9]):
        rows = Rows("llava", [[5, picture("llava", 1), 7]] * 2, [completion, [9, 9]])
        assert_right(compiled, rows.batch, "tree", rows.expected(model), model_inputs=rows.inputs)
