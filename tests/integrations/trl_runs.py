"""Real `train()` calls of both trainers on a tiny model, with scripted completions."""

import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from own_logits import DEVICE, V, whole
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

GROUP = 4


def word_tokenizer():
    words = Tokenizer(models.WordLevel({str(index): index for index in range(V)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")


def every_other_group(row):
    return row // GROUP % 2 == 1


def images_in_a_batch(pixels):
    """One image for each row. From TRL 1.21 on they stay a list, for `stack_images` to process."""
    if hasattr(trl.GRPOTrainer, "_get_image_inputs"):
        return {"images": [[image] for image in pixels]}
    return {"pixel_values": pixels, "num_images": [1] * len(pixels)}


def stack_images(monkeypatch, **more):
    """Stands in for a processor."""

    def process(_, images, input_ids):
        return {"pixel_values": torch.stack([image for row in images for image in row]), **more}

    if hasattr(trl.GRPOTrainer, "_get_image_inputs"):
        monkeypatch.setattr(trl.GRPOTrainer, "_get_image_inputs", process)


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.steps.append(
            torch.cat([whole(x.grad).flatten() for x in model.parameters() if x.grad is not None] or [torch.zeros(0)])
        )


class Clearing(TrainerCallback):
    """So that these lists hold only what the last step added."""

    def __init__(self, *lists):
        self.lists = lists

    def on_step_begin(self, *_, **__):
        for seen in self.lists:
            seen.clear()


def run(base, make_model=tiny_model, silent=every_other_group, prepare=None, edit=None, peft_config=None, **settings):
    """Each step's gradient and log, and the trainer. `edit` changes each generation, as a subclass might."""
    rng, gradients = np.random.default_rng(0), Gradients()
    prompts = [" ".join(map(str, [7, 8, *rng.integers(1, V - 1, rng.integers(1, 14))])) for _ in range(40)]
    dataset = settings.pop("dataset", Dataset.from_dict({"prompt": prompts}))
    processing_class = settings.pop("processing_class", word_tokenizer())

    class Trainer(base):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            own = np.random.default_rng([self.state.global_step, self._step, self.accelerator.process_index])
            return (
                [
                    [*own.integers(1, V - 1, own.integers(0, 11)).tolist(), 5 * (row % 5 == 0)]
                    for row in range(len(prompt_ids))
                ],
                None,
                None,
            )

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch if edit is None else edit(self, batch)

    def reward(completion_ids, **_):
        return [0.0 if silent(row) else float(sum(ids) % 7) for row, ids in enumerate(completion_ids)]

    def reference(*_, **__):
        model = make_model().to(DEVICE)
        model.lm_head.weight.data *= 0.8
        return model

    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "num_generations": GROUP}
    defaults |= {"max_completion_length": 12, "max_steps": 3, "temperature": 0.8, "logging_steps": 1, "bf16": False}
    defaults |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, "use_cpu": DEVICE == "cpu"}
    defaults |= {"pad_to_multiple_of": None}  # on a GPU it would be 128, and all rows would fit one pass
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trl.trainer.grpo_trainer.create_model_from_path", reference),
    ):
        config = trl.GRPOConfig(folder, save_strategy="no", disable_tqdm=True, **{**defaults, **settings})
        more = {"processing_class": processing_class, "callbacks": [gradients], "peft_config": peft_config}
        trainer = Trainer(make_model(), reward, config, dataset, **more)
        trainer.remove_callback(PrinterCallback)
        if prepare:
            prepare(trainer)
        trainer.train()
    return gradients.steps, [entry for entry in trainer.state.log_history if "loss" in entry], trainer


def assert_same_run(ours, stock, tolerance=5e-4):
    assert len(ours[0]) == len(stock[0]) == len(stock[1]) > 1
    for gradient, wanted in zip(ours[0], stock[0], strict=True):
        assert wanted.norm() > 1e-3
        assert (gradient - wanted).norm() < tolerance * wanted.norm()
    for mine, theirs in zip(ours[1], stock[1], strict=True):
        own = {name: x for name, x in mine.items() if not name.startswith("computed_tokens/")}
        assert len(own) == len(mine) - 2
        assert {**own, "step_time": 0} == pytest.approx(
            {**theirs, "step_time": 0}, rel=tolerance, abs=2e-6, nan_ok=True
        )
