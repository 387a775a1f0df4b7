"""The old log-probabilities and one update in verl's real FSDP2 engine on one rank, stock and with ours.

    python benchmarks/benchmark_verl_update.py    # needs the `verl` extra

The model has Qwen2.5-1.5B's shape and random weights. Lengths change at every step, and two steps are not timed.
Nor is one in which either engine compiles a kernel. Without a GPU it runs toy shapes. The exit status is 1 if the
gradients' norms disagree.
"""

import argparse
import functools
import gc
import sys
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
import torch
import triton
from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.workers import config as configs
from verl.workers.engine import BaseEngine
from verl.workers.utils.losses import ppo_loss

from contenders.verl_engine import PACKED_ATTENTION, Stock, jagged, stand_in_for_flash_attn, use_the_cpu
from grpo_torch.integrations.verl.engine import TreeEngine
from harness.timing import host_speed
from workloads.models import random_model
from workloads.rollouts import GPU, LONG_PROMPT, LONG_REASONING, REASONING, SHRINK, Workload, draw

TOLERANCE, MEMORY_TARGET, WARM_UP_STEPS, MICRO_BATCH_TOKENS = 0.02, 1.05, 2, 16_384


class Case(NamedTuple):
    workload: Workload
    target: float  # for our time over verl's
    half_silent: bool = False  # and so without a KL term


CASES = {
    "reasoning": Case(REASONING, 0.90),
    "long_prompt": Case(LONG_PROMPT, 0.29),
    "reasoning_half_silent": Case(REASONING, 0.70, True),
    "long_prompt_half_silent": Case(LONG_PROMPT, 0.23, True),
    "long_reasoning": Case(LONG_REASONING, 1.00),
    "many_long_prompts": Case(LONG_PROMPT._replace(rows=96), 0.29),
    "small": Case(Workload((20, 40), 48, 96, rows=8), 1.00),
}


def batch_of(case: Case, seed: int) -> TensorDict:
    (prompts, responses), group = draw(case.workload, rng := np.random.default_rng(seed)), case.workload.group
    prompts = [prompts[row // group] for row in range(len(responses))]
    ids = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    advantages = rng.normal(size=len(ids)) * (np.arange(len(ids)) // group % 2 >= case.half_silent)
    columns = {"prompts": prompts, "responses": responses, "input_ids": ids, "position_ids": map(range, map(len, ids))}
    columns |= dict.fromkeys(("response_mask", "loss_mask"), [[1] * len(response) for response in responses])  # noqa: RUF024
    columns["advantages"] = [[float(x)] * len(response) for x, response in zip(advantages, responses, strict=True)]
    settings = {"temperature": 1.0, "use_remove_padding": GPU, "global_batch_size": len(ids)}
    settings["max_token_len_per_gpu"] = max(MICRO_BATCH_TOKENS // SHRINK, *map(len, ids))
    return tensordict_utils.get_tensordict({name: jagged(rows) for name, rows in columns.items()}, settings)


def step(engine: BaseEngine, data: TensorDict, case: Case) -> float:
    """Returns the gradient's norm."""
    with engine.eval_mode():
        scores = engine.infer_batch(tensordict_utils.assign_non_tensor(data.copy(), calculate_entropy=True))
    rows = zip(scores["model_output"]["log_probs"].cpu().unbind(), data["prompts"].unbind(), strict=True)
    data["old_log_probs"] = jagged([row[len(prompt) - 1 : -1].float() for row, prompt in rows])
    data["ref_log_prob"] = data["old_log_probs"] - 0.1
    actor = configs.ActorConfig(strategy="fsdp2", rollout_n=8, use_dynamic_bsz=True, use_kl_loss=not case.half_silent)
    with engine.train_mode():
        return engine.train_batch(data, functools.partial(ppo_loss, config=actor))["metrics"]["grad_norm"]


class Measured(NamedTuple):
    steps_ms: np.ndarray  # NaN where a step is not timed
    peak_mib: float
    gradient_norms: list[float]


def measure(kind: type, folder: str, names: list[str], steps: int) -> dict[str, Measured]:
    """With a learning rate of 0, the weights stay."""
    gc.collect()
    attention = {"attn_implementation": PACKED_ATTENTION if GPU and kind is Stock else "sdpa"}
    engine = kind(
        configs.HFModelConfig(path=folder, load_tokenizer=False, override_config=attention, use_fused_kernels=False),
        configs.FSDPEngineConfig(strategy="fsdp2", use_torch_compile=GPU),
        configs.FSDPOptimizerConfig(lr=0.0, total_training_steps=1),
        None,
    )
    engine._build_model_optimizer()
    found, compiled = {}, list[str]()
    triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)
    for name in names:
        times, norms = [], []
        for seed in range(WARM_UP_STEPS + steps):
            if GPU and seed == WARM_UP_STEPS:
                gc.collect()  # or the garbage of compiling could cost a timed step half a second
                torch.cuda.reset_peak_memory_stats()
            data, known, start = batch_of(CASES[name], seed), len(compiled), time.perf_counter()
            norms.append(step(engine, data, CASES[name]))
            is_timed = seed >= WARM_UP_STEPS and len(compiled) == known
            times.append(1e3 * (time.perf_counter() - start) if is_timed else np.nan)
        found[name] = Measured(np.array(times), torch.cuda.max_memory_allocated() / 2**20 if GPU else 1, norms)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, gaps = parser.parse_args(), []
    warnings.filterwarnings("error", ".*(not on the tree|full logits|slower|saves less)")
    stand_in_for_flash_attn() if GPU else use_the_cpu()
    with tempfile.TemporaryDirectory() as folder:
        backend = "cpu:gloo,cuda:nccl" if GPU else "gloo"
        torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        random_model(torch.bfloat16).save_pretrained(folder)
        stock, ours = (measure(kind, folder, arguments.cases, arguments.steps) for kind in (Stock, TreeEngine))
        torch.distributed.destroy_process_group()
    print(host_speed())
    for name in arguments.cases:
        (their_times, their_peak, their_norms), (times, peak, norms) = stock[name], ours[name]
        their_ms, ms = (x[np.isfinite(times + their_times)].mean() for x in (their_times, times))
        gaps.append(np.abs(np.divide(norms, their_norms) - 1).max())
        misses = GPU and (round(ms / their_ms, 2) > CASES[name].target or peak > MEMORY_TARGET * their_peak)
        print(
            f"{name:25}{ms:.0f} ms over {their_ms:.0f}: {ms / their_ms:.3f}{', misses its target' * bool(misses)}; "
            f"peak {peak:,.0f} MiB over {their_peak:,.0f}; gradient norm within {gaps[-1]:.1e}"
        )
    return int(not max(gaps) < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
