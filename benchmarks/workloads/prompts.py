"""Scripted prompts as TRL takes them: text in which each id is written as its number, perhaps beside an image."""

import transformers
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from workloads.models import IMAGE_TOKENS
from workloads.rollouts import GPU, VOCABULARY

_IMAGE_SIDE = 1024 if GPU else 128  # a token covers 32 × 32 pixels
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}"
)


def word_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = {str(index): index for index in range(1, VOCABULARY - len(IMAGE_TOKENS))}
    tokenizer = Tokenizer(models.WordLevel({"<eos>": 0, **words, **IMAGE_TOKENS}, "<eos>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(IMAGE_TOKENS))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def image_processor(tokenizer: transformers.PreTrainedTokenizerFast) -> transformers.ProcessorMixin:
    images = transformers.Qwen2VLImageProcessor(patch_size=16, max_pixels=_IMAGE_SIDE**2)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), _TEMPLATE)


def prompt_dataset(prompts: list[list[int]], with_images: bool) -> Dataset:
    texts = [" ".join(map(str, ids)) for ids in prompts]
    if not with_images:
        return Dataset.from_dict({"prompt": texts})
    ramp = Image.radial_gradient("L").resize((_IMAGE_SIDE, _IMAGE_SIDE))
    images = [
        Image.merge("RGB", (ramp, ramp.rotate(45), ramp.point(lambda _, ids=ids: ids[0] % 256))) for ids in prompts
    ]
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in texts], "image": images})
