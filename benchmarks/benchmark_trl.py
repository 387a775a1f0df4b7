"""`trainer.train()` with TRL's GRPOTrainer and with ours: each step's time and peak memory, and whether they agree.

    python benchmarks/benchmark_trl.py --output trl.json

The model has Qwen2.5-0.5B's shape and random weights. Completions are scripted, with new lengths at every step, so a
step is everything but the sampling: rewards, forward, loss, backward, logging and the optimizer. One case samples for
real, and is only compared. Without a GPU it runs a toy shape. The exit status is 1 if the trainers disagree.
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

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.qwen import TOY, Shape, random_model
from grpo_torch.integrations.trl import GRPOTrainer

GPU = torch.cuda.is_available()
GROUP, WARM_UP_STEPS = 4, 2
TOLERANCE = 0.01  # relative; the trainers round to bfloat16 at different points
COMPARED = {"loss": 1e-4, "grad_norm": 0.0, "entropy": 0.0}  # with the absolute tolerance; a loss can be near 0


class Case(NamedTuple):
    """TRL loads float32 weights and trains under bfloat16 autocast. LoRA's frozen weights are bfloat16."""

    lora: bool = False
    float32_head: bool = False
    tied: bool = True
    equal_rewards: bool = False  # in every other group
    top_p: bool = False
    sampled: bool = False


CASES = {
    "default": Case(),
    "lora": Case(lora=True),
    "float32_head": Case(float32_head=True),
    "float32_head_lora": Case(lora=True, float32_head=True, tied=False),  # TRL cannot cast a tied head under PEFT
    "equal_rewards": Case(equal_rewards=True),
    "top_p": Case(top_p=True),
    "sampled": Case(lora=True, sampled=True),
}


def synchronized_time() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.steps_ms: list[float] = []
        self.preparations_ms: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        if GPU and len(self.steps_ms) == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        self.start = synchronized_time()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.steps_ms.append(1e3 * (synchronized_time() - self.start))


def scripted_rollouts(s: Shape, case: Case, steps: int) -> list[tuple[list[list[int]], None, object]]:
    """What TRL's sampling returns at each step. A top-p mask mostly has 1 to 3 ids, and at most 64."""
    rng, rollouts = np.random.default_rng(0), []
    for _ in range(steps):
        lengths = rng.integers(s.completion // 8, s.completion + 1, s.batch)
        completions = [rng.integers(1, s.vocab, length).tolist() for length in lengths]
        masks = None
        if case.top_p:
            masks = [
                [((token + 7 * np.arange(min(rng.zipf(1.7), 64))) % s.vocab).tolist() for token in completion]
                for completion in completions
            ]
        rollouts.append((completions, None, masks))
    return rollouts


def train(base: type, s: Shape, case: Case, tokenizer: PreTrainedTokenizerFast, steps: int) -> dict[str, Any]:
    clock, rollouts = Clock(), scripted_rollouts(s, case, steps)

    class Trainer(base):
        def _generate_single_turn(self, *args: object, **kwargs: object) -> object:
            return super()._generate_single_turn(*args, **kwargs) if case.sampled else rollouts.pop(0)

        def _prepare_inputs(self, batch: object) -> object:
            start, inputs = synchronized_time(), super()._prepare_inputs(batch)
            clock.preparations_ms.append(1e3 * (synchronized_time() - start))
            return inputs

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [
            0.0 if case.equal_rewards and i // GROUP % 2 else sum(ids) % 101 for i, ids in enumerate(completion_ids)
        ]

    settings = {"max_completion_length": s.completion, "max_steps": steps}
    if case.sampled:  # one round of samples for both steps, so that the second is off-policy and has a KL
        settings = {
            "max_completion_length": 32,
            "max_steps": 2,
            "num_iterations": 2,
            "beta": 0.04,
            "learning_rate": 1e-4,
        }
    words = np.random.default_rng(1).integers(1, s.vocab, (steps * s.batch // GROUP, s.prompt))
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=s.batch,
            num_generations=GROUP,
            cast_lm_head_to_fp32=case.float32_head,
            **{"use_cpu": not GPU, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, **settings},
        )
        trainer = Trainer(
            random_model(s, torch.bfloat16 if case.lora else torch.float32, "cuda" if GPU else "cpu", case.tied),
            reward,
            config,
            Dataset.from_dict({"prompt": [" ".join(map(str, row)) for row in words]}),
            processing_class=tokenizer,
            callbacks=[clock],
            peft_config=LoraConfig(task_type="CAUSAL_LM") if case.lora else None,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    row: dict[str, Any] = {name: [log[name] for log in trainer.state.log_history[:-1]] for name in COMPARED}
    if not case.sampled:
        row["step_ms"] = statistics.mean(clock.steps_ms[WARM_UP_STEPS:])
        row["preparation_ms"] = statistics.mean(clock.preparations_ms[WARM_UP_STEPS:])
        row["peak_mib"] = torch.cuda.max_memory_allocated() / 2**20 if GPU else 0
        row["steps_ms"] = clock.steps_ms
    return row


def compare(s: Shape, case: Case, tokenizer: PreTrainedTokenizerFast, steps: int) -> dict[str, Any]:
    rows = {}
    for name, base in (("trl", trl.GRPOTrainer), ("grpo_torch", GRPOTrainer)):
        gc.collect()
        rows[name] = train(base, s, case, tokenizer, steps)
    stock, ours = rows.values()
    agrees = all(np.allclose(ours[name], stock[name], TOLERANCE, absolute) for name, absolute in COMPARED.items())
    gaps = {name: np.abs(np.subtract(ours[name], stock[name])) for name in COMPARED}
    return {
        **rows,
        "agrees": agrees and min(stock["grad_norm"]) > 0,
        "loss_difference": gaps["loss"].max(),
        "relative_gradient_norm_difference": (gaps["grad_norm"] / stock["grad_norm"]).max(),
    }


def describe(name: str, found: dict[str, Any]) -> str:
    timed = [
        f"{key} {row['step_ms']:.0f} ms ({row['preparation_ms']:.0f} for the batch), {row['peak_mib']:,.0f} MiB; "
        for key in ("trl", "grpo_torch")
        if "step_ms" in (row := found[key])
    ]
    gaps = f"loss within {found['loss_difference']:.1e}, gradient norm {found['relative_gradient_norm_difference']:.1e}"
    return f"{name:18}{''.join(timed)}{gaps}{'' if found['agrees'] else '  DISAGREES'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each case")
    parser.add_argument("--steps", type=int, default=8, help=f"timed, after {WARM_UP_STEPS} that are not")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    # Leaving the tuned kernels, the linear head or our objective warns, and would make a row meaningless.
    warnings.filterwarnings("error", message=".*(TRL's own|full logits|slower)")
    # cuDNN's attention plans each new length, which only the first of the two trainers would pay for.
    torch.backends.cuda.enable_cudnn_sdp(False)

    s, device = (Shape(), torch.cuda.get_device_name()) if GPU else (TOY, "cpu")
    words = Tokenizer(models.WordLevel({"<eos>": 0} | {str(index): index for index in range(1, s.vocab)}, "<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    transformers.logging.set_verbosity_error()
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "accelerate", "peft", "trl")}
    print(device if GPU else "No GPU: a toy shape on the CPU. The times mean nothing.", s, versions, sep="\n")
    cases: dict[str, dict[str, Any]] = {}
    for name in arguments.cases:
        cases[name] = compare(s, CASES[name], tokenizer, WARM_UP_STEPS + arguments.steps)
        print(describe(name, cases[name]), flush=True)
        if arguments.output:
            report = {"device": device, "shape": s._asdict(), "versions": versions, "cases": cases}
            arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    return int(not all(found["agrees"] for found in cases.values()))


if __name__ == "__main__":
    sys.exit(main())
