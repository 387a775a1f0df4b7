"""`trainer.train()` with TRL's GRPOTrainer and with ours: each step's time and peak memory, and whether they agree.

    python benchmarks/benchmark_trl.py --output trl.json

The models have real shapes and random weights. Completions are scripted, with new lengths at every step, so a step is
everything but the sampling: tokenising, rewards, forward, loss, backward, logging and the optimizer. One case samples
for real. Both trainers run at their defaults, and first take as many steps as are timed. TRL takes those on the very
lengths that it is then timed on, as a long run would have planned all its shapes. Ours takes them on others.

Qwen 3.5 needs flash-linear-attention, and Mamba needs mamba-ssm and causal-conv1d. Without a GPU it runs toy shapes.
The exit status is 1 if the trainers disagree.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
import trl
from peft import LoraConfig
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from grpo_torch.integrations.trl import GRPOTrainer
from harness.timing import host_speed
from workloads.models import Family, random_model
from workloads.prompts import image_processor, prompt_dataset, word_tokenizer
from workloads.rollouts import GPU, LONG_PROMPT, LONG_REASONING, REASONING, SHRINK, Workload, draw

TOLERANCE = 0.01  # relative; the trainers round to bfloat16 at different points
MEMORY_TARGET = 1.05
COMPARED = {"loss": 1e-4, "grad_norm": 0.0, "entropy": 0.0}  # with the absolute tolerance; a loss can be near 0
SHARES = ("computed_tokens/forward", "computed_tokens/backward")


class Case(NamedTuple):
    """TRL loads float32 weights and trains under bfloat16 autocast. LoRA's frozen weights are bfloat16."""

    workload: Workload
    target: float | None = None  # for our time over TRL's
    half_silent: bool = False  # every other group has equal rewards
    lora: bool = False
    beta: float = 0.0
    family: Family = "qwen2.5"
    liger: bool = False  # its layers, in both trainers
    sampled: bool = False
    unrelated: bool = False  # each row has a prompt of its own
    micro_batch: int = 8


CASES = {
    "reasoning": Case(REASONING, 0.57),
    "reasoning_half_silent": Case(REASONING, 0.38, half_silent=True),
    "long_prompt": Case(LONG_PROMPT, 0.20),
    "long_prompt_half_silent": Case(LONG_PROMPT, 0.16, half_silent=True),
    "long_reasoning": Case(LONG_REASONING, 0.72, micro_batch=1),
    "qwen3.5_reasoning": Case(REASONING, 0.70, family="qwen3.5"),
    "qwen3.5_reasoning_half_silent": Case(REASONING, half_silent=True, family="qwen3.5"),
    "qwen3.5_long_prompt": Case(LONG_PROMPT, 0.27, family="qwen3.5"),
    "qwen3.5_long_prompt_half_silent": Case(LONG_PROMPT, half_silent=True, family="qwen3.5"),
    "lfm2_reasoning": Case(REASONING, 1.0, family="lfm2"),
    "lfm2_long_prompt": Case(LONG_PROMPT, 1.0, family="lfm2"),
    "mamba_reasoning": Case(REASONING, 1.0, family="granite4"),
    "mamba_long_prompt": Case(LONG_PROMPT, 1.0, family="granite4"),
    "latent_attention": Case(REASONING, 1.0, family="latent"),
    "images": Case(LONG_PROMPT._replace(prompts=(100, 100)), 0.35, family="qwen3-vl"),
    "images_half_silent": Case(LONG_PROMPT._replace(prompts=(100, 100)), half_silent=True, family="qwen3-vl"),
    "nothing_to_save": Case(Workload((200, 200), 800, 800, spread=0), 1.0, unrelated=True),
    "small": Case(Workload((20, 40), 48, 96, rows=8), 1.0),
    "lora": Case(REASONING, lora=True),
    "kl": Case(REASONING, beta=0.04),
    "experts": Case(REASONING, family="experts"),
    "sampled": Case(LONG_PROMPT._replace(limit=256), sampled=True),
    # Last, because Liger patches transformers for the whole process.
    "liger_reasoning": Case(REASONING, 1.0, liger=True),
    "liger_long_prompt": Case(LONG_PROMPT, 1.0, liger=True),
}


def synchronized_time() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def __init__(self, warm_up_steps: int) -> None:
        self.warm_up_steps, self.steps_ms = warm_up_steps, list[float]()
        self.allocations: list[int] = []  # from the driver, so far; these can explain a slow step

    def on_step_begin(self, *_: object, **__: object) -> None:
        if GPU and len(self.steps_ms) == self.warm_up_steps:
            gc.collect()  # or the garbage of compiling could cost a timed step half a second
            torch.cuda.reset_peak_memory_stats()
        self.start = synchronized_time()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.steps_ms.append(1e3 * (synchronized_time() - self.start))
        self.allocations.append(torch.cuda.memory_stats()["num_device_alloc"] if GPU else 0)


def train(base: type, case: Case, tokenizer: PreTrainedTokenizerFast, steps: int) -> dict[str, Any]:
    clock, workload, has_images = Clock(steps), case.workload, case.family == "qwen3-vl"
    rngs = np.random.default_rng(int(base is not trl.GRPOTrainer)), np.random.default_rng(0)
    prompts, completions = map(list, zip(*(draw(workload, rng) for rng in rngs for _ in range(steps)), strict=True))

    class Trainer(base):
        def _tokenize_prompts(self, *args: object) -> object:
            ids, *rest = super()._tokenize_prompts(*args)
            return [[1 + row, *x[1:]] for row, x in enumerate(ids)] if case.unrelated else ids, *rest

        def _generate_single_turn(self, *args: object, **kwargs: object) -> object:
            return super()._generate_single_turn(*args, **kwargs) if case.sampled else (completions.pop(0), None, None)

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        is_half = case.half_silent or not clock.steps_ms  # so that no timed step is the first with a silent row
        silent = [is_half and row // workload.group % 2 for row in range(workload.rows)]
        return [0.0 if equal else sum(ids) % 101 for equal, ids in zip(silent, completion_ids, strict=True)]

    def load_model(*_: object, **__: object) -> torch.nn.Module:
        return random_model(torch.bfloat16 if case.lora else torch.float32, case.family)

    # TRL loads a reference by the model's name, and this one has none.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trl.trainer.grpo_trainer.create_model_from_path", load_model),
    ):
        config = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=case.micro_batch,
            gradient_accumulation_steps=workload.rows // case.micro_batch,
            num_generations=workload.group,
            max_completion_length=workload.limit // SHRINK,
            beta=case.beta,
            use_liger_kernel=case.liger and GPU,
            learning_rate=0.0,  # so that both have the same weights after warming up
            max_steps=2 * steps,
            shuffle_dataset=False,
            use_cpu=not GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(
            load_model(),
            reward,
            config,
            prompt_dataset([ids for step in prompts for ids in step], has_images),
            processing_class=image_processor(tokenizer) if has_images else tokenizer,
            callbacks=[clock],
            peft_config=LoraConfig(task_type="CAUSAL_LM") if case.lora else None,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    logs = trainer.state.log_history[steps:-1]
    return {
        **{name: [log[name] for log in logs] for name in (*COMPARED, *SHARES) if name in logs[0]},
        "step_ms": statistics.mean(clock.steps_ms[steps:]),
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20 if GPU else 1,
        "steps_ms": clock.steps_ms,
        "allocations": clock.allocations,
        "host": host_speed(),
    }


def compare(case: Case, tokenizer: PreTrainedTokenizerFast, steps: int) -> dict[str, Any]:
    rows = {}
    for name, base in (("grpo_torch", GRPOTrainer), ("trl", trl.GRPOTrainer)):  # so that ours gets none of TRL's plans
        gc.collect()
        torch.cuda.empty_cache()
        rows[name] = train(base, case, tokenizer, steps)
    ours, stock = rows.values()
    pairs = {name: np.array([ours[name], stock[name]]) for name in COMPARED}
    agrees = case.sampled or all(np.allclose(*pairs[name], TOLERANCE, absolute) for name, absolute in COMPARED.items())
    return {
        **rows,
        "agrees": agrees and min(stock["grad_norm"]) > 0,
        "time_ratio": ours["step_ms"] / stock["step_ms"],
        "memory_ratio": ours["peak_mib"] / stock["peak_mib"],
        "relative_gradient_norm_difference": np.abs(np.divide(*pairs["grad_norm"]) - 1).max(),
    }


def describe(name: str, found: dict[str, Any]) -> str:
    both = [f"{key} {found[key]['step_ms']:.0f} ms, {found[key]['peak_mib']:,.0f} MiB" for key in ("trl", "grpo_torch")]
    target, notes = CASES[name].target, [] if found["agrees"] else ["DISAGREES"]
    if GPU and target is not None and (round(found["time_ratio"], 2) > target or found["memory_ratio"] > MEMORY_TARGET):
        notes.append(f"misses its target of {target} in time or {MEMORY_TARGET} in memory")
    ratios = f"time {found['time_ratio']:.3f}, memory {found['memory_ratio']:.2f}"
    shares = "tokens " + " and ".join(f"{statistics.mean(found['grpo_torch'][name]):.2f}" for name in SHARES)
    gap = f"gradient norm within {found['relative_gradient_norm_difference']:.1e}"
    return f"{name:25}{'; '.join([*both, ratios, shares, gap, *notes])}"


def prepare() -> None:
    # Leaving the tuned kernels, the linear head or our objective warns, and would make a row meaningless.
    warnings.filterwarnings("error", message=".*(TRL's own|full logits|slower|saves less|padded rows)")
    transformers.logging.set_verbosity_error()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each case")
    parser.add_argument("--steps", type=int, default=6, help="timed, after as many that are not")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    prepare()
    device, tokenizer = torch.cuda.get_device_name() if GPU else "cpu", word_tokenizer()
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "accelerate", "peft", "trl")}
    print(
        device if GPU else "No GPU: a toy shape on the CPU. The times mean nothing.", versions, host_speed(), sep="\n"
    )
    cases: dict[str, dict[str, Any]] = {}
    for name in arguments.cases:
        steps = 1 if CASES[name].sampled else arguments.steps
        cases[name] = compare(CASES[name], tokenizer, steps)
        print(describe(name, cases[name]), flush=True)
        if arguments.output:
            report = {"device": device, "versions": versions, "cases": cases}
            arguments.output.write_text(json.dumps(report, indent=1, default=float) + "\n")
    return int(not all(found["agrees"] for found in cases.values()))


if __name__ == "__main__":
    sys.exit(main())
