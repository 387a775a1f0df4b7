"""`tree_attention` and its peers, as multiples of cuDNN's time on as many scores in equal causal rows.

    python benchmarks/benchmark_attention.py --output attention.json

A cell gives the forward pass, forward and backward, and the MiB that the latter allocates. Operands are bfloat16. Each
case compiles in a process of its own, and then they take turns. Without a GPU it runs toy lengths.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Barrier, Lock
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import torch

from contenders.attention import CONTENDERS, Calls, Problem, cudnn, operands
from harness.timing import alternate
from workloads.rollouts import GPU, LONG_CONTEXT, LONG_PROMPT, LONG_REASONING, REASONING, Workload, draw

LAPS, LAP_SECONDS = 4, 0.025
TARGETS = {"triton": (1.5, 1.6), "pallas": (1.35, 1.5)}


class Case(NamedTuple):
    workload: Workload
    heads: tuple[int, int] = 32, 8
    widths: tuple[int, int] = 128, 128
    window: int | None = None
    sinks: bool = False
    nested: bool = False  # each row goes on from the middle of the last one's completion
    has_target: bool = False


WORKLOADS = {
    "reasoning": REASONING,
    "long_prompt": LONG_PROMPT,
    "long_reasoning": LONG_REASONING,
    "long_context": LONG_CONTEXT,
}
CASES = {
    **{
        f"{name}_{h}/{kv}": Case(x, (h, kv), has_target=True)
        for h, kv in ((32, 8), (12, 2))
        for name, x in WORKLOADS.items()
    },
    "heads_of_256": Case(REASONING, (8, 2), (256, 256)),
    "latent": Case(REASONING, (16, 16), (192, 128)),
    "window": Case(LONG_REASONING, window=1024),
    "sinks": Case(REASONING, (64, 8), (64, 64), sinks=True),
    "sinks_and_window": Case(REASONING, (64, 8), (64, 64), 128, sinks=True),
    "ten_times_the_prompt": Case(LONG_PROMPT._replace(prompts=(15_000, 25_000)), (12, 2)),
    "512_branches": Case(Workload((2000, 2000), 24, 96, rows=512, group=512), (12, 2)),
    "50_turns": Case(Workload((500, 500), 400, 1600, rows=50, group=50), (12, 2), nested=True),
}


def problem_of(case: Case, seed: int) -> Problem:
    prompts, completions = draw(case.workload, np.random.default_rng(seed))
    rows = []
    for number, completion in enumerate(completions):
        rows.append(prompts[number // case.workload.group] + completion)
        if case.nested:
            prompts[0] = prompts[0] + completion[: len(completion) // 2]
    return Problem(np.array([*zip_longest(*rows, fillvalue=0)]).T, case.heads, case.widths, case.window, case.sinks)


def seconds_per_call(call: Callable[[], object], calls: int, scale: float = 1.0) -> float:
    def run(count: int) -> float:
        for _ in range(count):
            last = call()
        jax.block_until_ready(last)
        if GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    start = run(math.ceil(calls / 4))  # until the clocks have settled
    return scale * (run(calls) - start) / calls


def lap_of(calls: Calls, which: int) -> Callable[[], float]:
    count = math.ceil(LAP_SECONDS / seconds_per_call(calls[which], 1)) if GPU else 1
    return partial(seconds_per_call, calls[which], count, calls.scale)


def allocated_mib(calls: Calls) -> float:
    if calls.mib is not None or not GPU:
        return calls.mib or 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    calls.step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(names: list[str], seed: int, ready: Barrier, turn: Lock, case: Case) -> dict[str, Any]:
    try:
        problem = problem_of(case, seed)
        bind_unit, made = cudnn(problem), {name: CONTENDERS[name](problem) for name in names}
        torch.cuda.empty_cache()
    finally:
        ready.wait()
    with turn:
        tokens = len(problem.tree().ids)
        tensors, unit = operands(problem.shapes(tokens)), bind_unit([])
        unit_laps = [lap_of(unit, which) for which in range(2)]
        found: dict[str, Any] = {"tokens": tokens, "cudnn_ms": [1e3 * lap() for lap in unit_laps]}
        for name, bind in made.items():
            if bind is not None:
                calls, laps = bind(tensors), LAPS if GPU and name not in ("native", "xla", "eager") else 1
                pairs = [alternate([lap_of(calls, which)] * laps, [unit_laps[which]] * laps) for which in range(2)]
                found[name] = [*(statistics.median(ratios) for _, ratios in pairs), allocated_mib(calls)]
                del calls
        del tensors, unit, unit_laps
        torch.cuda.empty_cache()
    return found


def describe(name: str, found: dict[str, Any]) -> str:
    cells = [f"{found['tokens']:,} tokens", "cuDNN {:.2f} / {:.2f} ms".format(*found["cudnn_ms"])]
    for who in filter(found.__contains__, CONTENDERS):
        targets = TARGETS.get(who, ()) if GPU and CASES[name].has_target else ()
        misses = any(round(ratio, 2) > target for ratio, target in zip(found[who], targets, strict=False))
        cells.append("{} {:.2f} / {:.2f} / {:,.0f}".format(who, *found[who]) + " MISSES" * misses)
    return f"{name:22}{'; '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="a JSON file")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["triton", "pallas", "flash", "eager"])
    parser.add_argument("--seed", type=int, default=1, help="of the lengths")
    arguments, context, cases = parser.parse_args(), multiprocessing.get_context("spawn"), {}
    for first in range(0, len(arguments.cases), cores := os.cpu_count() or 1):
        names = arguments.cases[first : first + cores]
        with context.Manager() as manager, ProcessPoolExecutor(len(names), context, max_tasks_per_child=1) as pool:
            one = partial(measure, arguments.contenders, arguments.seed, manager.Barrier(len(names)), manager.Lock())
            running = {pool.submit(one, CASES[name]): name for name in names}
            for done in as_completed(running):
                cases[running[done]] = done.result()
                print(describe(running[done], done.result()), flush=True)
    print(device := torch.cuda.get_device_name() if GPU else "No GPU: toy lengths on the CPU. The times mean nothing.")
    if arguments.output:
        arguments.output.write_text(json.dumps({"device": device, "cases": cases}, indent=1) + "\n")


if __name__ == "__main__":
    main()
