"""The gradient of 32 rows in JAX, with the host's work: ours over padded rows, and Tunix with ours over stock Tunix.

    python benchmarks/benchmark_jax_update.py --output jax.json
    python benchmarks/benchmark_jax_update.py --contenders tunix tunix_tree tunix_tree_xla    # needs the `tunix` extra

The model has Qwen2.5-1.5B's shape, random bfloat16 weights and a checkpoint around each layer. Lengths change at every
step. Each contender has a process of its own for each workload. It first takes steps in which the tree finds its
shapes, and then those that are timed, with all rows live and with half of them silent. A step that compiles is dropped.

Without a GPU it runs toy shapes. The exit status is 1 if the gradients' norms disagree.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from contenders.jax_updates import Batch, Step, on_padded_rows, on_the_tree
from workloads.rollouts import GPU, LONG_PROMPT, REASONING, SHRINK, Workload, draw

TOLERANCE = 0.02  # relative; the contenders round to bfloat16 at different points
WORKLOADS = {
    "reasoning": REASONING,
    "long_prompt": LONG_PROMPT,
    "nothing_to_save": Workload((224, 224), 800, 800, 0, group=1),
}
BASELINES = {"tree": "padded", "tree_xla": "padded", "tunix_tree": "tunix", "tunix_tree_xla": "tunix"}
# For our time over the baseline's, with all rows live and with half of them silent.
TARGETS = {
    "tree": {"reasoning": (0.50, 0.34), "long_prompt": (0.22, 0.15)},
    "tunix_tree": {"reasoning": (0.33, 0.23), "long_prompt": (0.14, 0.10)},
    "tunix_tree_xla": {"reasoning": (0.45, 0.32), "long_prompt": (0.22, 0.16)},
}


def batch_of(workload: Workload, seed: int, half_silent: bool) -> Batch:
    rng = np.random.default_rng(seed)
    prompts, completions = draw(workload, rng)
    widths = -(-workload.prompts[1] // 32) * 32 // SHRINK, workload.limit // SHRINK
    left = np.stack([np.pad(x, (widths[0] - len(x), 0)) for x in prompts]).repeat(workload.group, 0)
    right = np.stack([np.pad(x, (0, widths[1] - len(x))) for x in completions])
    rewards = rng.random(workload.rows, np.float32) * (np.arange(workload.rows) // 8 % 2 >= half_silent)
    return Batch(left.astype(np.int32), right.astype(np.int32), rewards)


def steps_of(contender: str, batches: Iterator[Batch]) -> Iterator[Step]:
    if not contender.startswith("tunix"):
        backend = "xla" if contender.endswith("xla") else None
        return on_padded_rows(batches) if contender == "padded" else on_the_tree(batches, backend)
    from contenders.tunix_updates import in_tunix
    from grpo_jax.integrations.tunix import POLICY_LOSS
    from grpo_jax.kernels import BACKENDS

    if contender.endswith("xla"):  # as on the jax that Tunix pins
        del BACKENDS.rows[:-1]
    return in_tunix(batches, "grpo" if contender == "tunix" else POLICY_LOSS)


def plan(contender: str, workload: str, steps: int) -> list[tuple[int, bool]]:
    """Each step's seed, and whether it is half silent. Those with a seed under `steps` are timed."""
    warm_up = range(steps, 3 * steps if contender in BASELINES else steps + 1)
    kinds = (False, True) if WORKLOADS[workload].group > 1 else (False,)
    return [(seed, half_silent) for half_silent in kinds for seed in (*warm_up, *range(steps))]


def measure(contender: str, workload: str, steps: int) -> dict[str, Any]:
    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds) if event.endswith("backend_compile_duration") else None
    )
    planned = plan(contender, workload, steps)
    running = steps_of(contender, iter([batch_of(WORKLOADS[workload], *each) for each in planned]))
    timed: tuple[list[dict[str, float]], ...] = [], []
    for seed, half_silent in planned:
        start, before = time.perf_counter(), len(compiling)
        step = next(running)
        if seed < steps and len(compiling) == before:
            timed[half_silent].append({"seed": seed, "ms": 1e3 * (time.perf_counter() - start), **step._asdict()})
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return {"steps": timed, "compiling_s": sum(compiling), "peak_mib": peak / 2**20}


def compare(contender: str, workload: str, ours: dict[str, Any], baseline: dict[str, Any]) -> bool:
    """Prints a line for each kind of step, and returns whether the gradients agree."""
    gaps = []
    for half_silent, (own, others) in enumerate(zip(ours["steps"], baseline["steps"], strict=True)):
        if not own:
            continue
        norms = {step["seed"]: step["gradient_norm"] for step in others}
        gaps.append(max(abs(x["gradient_norm"] / norms[x["seed"]] - 1) for x in own if x["seed"] in norms))
        ms, their_ms = (statistics.mean(step["ms"] for step in steps) for steps in (own, others))
        target = TARGETS.get(contender, {}).get(workload, (1, 1))[half_silent]
        print(
            f"{contender:15}{workload + ', half silent' * half_silent:25}{ms:.0f} ms over {their_ms:.0f}: "
            f"{ms / their_ms:.3f}{f', misses {target}' * (GPU and round(ms / their_ms, 2) > target)}; "
            f"tokens {statistics.mean(step['tokens'] for step in own):.2f}; gradient norm within {gaps[-1]:.1e}; "
            f"peak {ours['peak_mib']:,.0f} MiB over {baseline['peak_mib']:,.0f}; "
            f"compiling {ours['compiling_s']:.0f} s over {baseline['compiling_s']:.0f}",
            flush=True,
        )
    return max(gaps) < TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each workload")
    parser.add_argument("--steps", type=int, default=6, help="timed; the tree first takes twice as many")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=[*BASELINES, "padded", "tunix"], default=["padded", "tree"])
    arguments, results, agrees = parser.parse_args(), dict[str, dict[str, Any]](), True
    print("A GPU." if GPU else "No GPU: toy shapes on the CPU. The times mean nothing.", f"jax {jax.__version__}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for workload in arguments.workloads:
            own = results[workload] = {
                name: processes.submit(measure, name, workload, arguments.steps).result()
                for name in arguments.contenders
            }
            for name in (name for name in own if BASELINES.get(name) in own):
                agrees &= compare(name, workload, own[name], own[BASELINES[name]])
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
