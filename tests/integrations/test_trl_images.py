"""Real `train()` calls on images, with a real processor, beside TRL's own trainer."""

import functools

import numpy as np
import pytest
import transformers
import trl
from datasets import Dataset, Image, List
from own_logits import V
from PIL.Image import fromarray
from tokenizers import Tokenizer, models, pre_tokenizers
from trl_runs import assert_same_run, run
from vision_models import IMAGE, VIDEO, vision_model

from grpo_torch.integrations.trl import GRPOTrainer

pytestmark = pytest.mark.filterwarnings("error:.*(padded rows|saves less|TRL's own)")

PROCESSES_LATE = hasattr(trl.GRPOTrainer, "_get_image_inputs")
MARKS = {"<|vision_start|>": V - 4, "<|vision_end|>": V - 3, "<|video_pad|>": VIDEO, "<|image_pad|>": IMAGE}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}"
)


def processor():
    words = Tokenizer(models.WordLevel({**{str(index): index for index in range(V - 4)}, **MARKS}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(MARKS))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", padding_side="left")
    images = transformers.Qwen2VLImageProcessor(patch_size=2, temporal_patch_size=1, min_pixels=16, max_pixels=256)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), TEMPLATE)


def dataset(counts):
    """All prompts have the same text."""
    rng, counts = np.random.default_rng(0), np.maximum(counts, not PROCESSES_LATE)  # TRL 1.20 needs an image in each
    images = [
        [fromarray(rng.integers(256, size=(8, 4 * rng.integers(2, 4), 3), dtype=np.uint8)) for _ in range(count)]
        for count in np.resize(counts, 40)
    ]
    prompts = [[{"role": "user", "content": "7 8 9"}]] * 40
    return Dataset.from_dict({"prompt": prompts, "images": images}).cast_column("images", List(Image()))


def train(base, kind="qwen3_vl", counts=(1, 2, 0, 1), **settings):
    given = {"dataset": dataset(counts), "processing_class": processor(), "shuffle_dataset": False}
    return run(base, functools.partial(vision_model, kind), **given, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kind": "qwen3_5", "num_iterations": 2, "beta": 0.1},
        {"steps_per_generation": 2, "counts": (1, 2, 0, 0)},
        {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 16},
    ],
    ids=str,
)
def test_the_update_is_trls(settings):
    ours = train(GRPOTrainer, **settings)
    assert_same_run(ours, train(trl.GRPOTrainer, **settings))
    assert all(log["computed_tokens/forward"] < 0.6 for log in ours[1])


@pytest.mark.skipif(not PROCESSES_LATE, reason="it processes them while it generates")
def test_each_image_is_processed_and_encoded_once_in_a_step():
    processed, encoded = [], []

    def watch(trainer):
        own = trainer._get_image_inputs
        trainer._get_image_inputs = lambda images, ids: processed.append(sum(map(bool, images))) or own(images, ids)
        note = lambda _, __, kwargs: encoded.append(len(kwargs["grid_thw"]))  # noqa: E731
        trainer.model.model.visual.register_forward_pre_hook(note, with_kwargs=True)

    train(GRPOTrainer, counts=[1], prepare=watch)
    assert processed == [4] * 3 and encoded[:2] == [3, 2]  # which are the probe's
    assert 4 * 3 <= sum(encoded[2:]) <= 5 * 3  # a group may not fit one pass


def test_the_policy_may_sample_a_placeholder():
    def with_a_stray(_, batch):
        batch["completion_ids"][::3, 0] = IMAGE
        return batch

    gradients = train(GRPOTrainer, edit=with_a_stray)[0]
    assert len(gradients) == 3 and all(x.isfinite().all() and x.any() for x in gradients)
