"""Processes that compile at the same time, then measure one at a time on a quiet machine.

Compiling takes far longer than measuring and is mostly Python, so threads would not help. A process that
exits also gives back the GPU memory that JAX would keep, and a crash costs only its own rows.
"""

import atexit
import contextlib
import gc
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from harness.measure import blank_row, measure, rehearse
from harness.report import Results
from workloads.cases import Case, Selection
from workloads.lengths import NewLengths
from workloads.suites import select_cases

ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def _groups(cases: Sequence[Case], framework: str) -> list[list[Case]]:
    """Cases that one worker takes together."""

    def key(case: Case) -> object:
        if case.suite == "rollouts":
            return case.suite
        if not case.shape.hidden:
            return case
        # JAX tunes a width's matmuls once in a process. PyTorch's suites would use up each other's lengths.
        return case.shape.hidden if framework == "jax" else (case.shape.hidden, case.suite)

    groups: dict[object, list[Case]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return list(groups.values())


def share_out(cases: Sequence[Case], framework: str, workers: int) -> list[list[Case]]:
    """Even shares of the compiling."""

    def cost(group: Sequence[Case]) -> float:
        if any(case.suite == "rollouts" for case in group):  # alone if possible, so that no other row uses up lengths
            return math.inf
        calls = [call for case in group for call in {entry.call for entry in case.entries}]
        return sum(4 if call.method in ("compiled", "liger_head") else 1 for call in calls)

    shares: list[list[Case]] = [[] for _ in range(workers)]
    for group in sorted(_groups(cases, framework), key=cost, reverse=True):
        min(shares, key=cost).extend(group)
    return shares


def _work(pipe: Connection, name: str, index: int, count: int, selection: Selection, seconds: float) -> None:
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    framework = import_module(f"harness.on_{name}").Framework()
    cases = select_cases(selection, name, framework.on_gpu)
    own = share_out(cases, name, count)[index]
    machine = {"device": framework.device, "on_gpu": framework.on_gpu, **framework.versions}
    pipe.send((machine, [blank_row(name, case, entry) for case in cases for entry in case.entries]))
    if framework.on_gpu:
        for case in own:
            rehearse(framework, case)
    gc.freeze()  # keeps later collections short
    pipe.send(None)
    pipe.recv()
    framework.end_rehearsal()
    lengths = NewLengths(own)
    for case in own:
        for row in measure(framework, name, case, lengths, seconds):
            pipe.send(row)
    pipe.send(None)
    sys.stdout.flush()
    # The next worker waits for this one, and the frameworks take seconds to shut down.
    atexit.register(os._exit, 0)


def _messages(pipe: Connection) -> Iterator[Any]:
    """What a worker sends in one phase, unless it dies first."""
    with contextlib.suppress(EOFError, ConnectionError):
        while (message := pipe.recv()) is not None:
            yield message


def run(
    results: Results,
    counts: Mapping[str, int],
    selection: Selection,
    seconds: float,
    save: Callable[[], None],
) -> None:
    """Fills `results`, with up to `counts` workers for each framework. Calls `save` after every row."""
    context, start, workers = multiprocessing.get_context("spawn"), time.monotonic(), []

    def say(message: str) -> None:
        print(f"[{time.monotonic() - start:3.0f} s] {message}", file=sys.stderr, flush=True)

    try:
        for name, most in counts.items():
            # An idle worker would still import its framework, and slow the others.
            count = min(most, len(_groups(select_cases(selection, name, on_gpu=True), name)))
            for index in range(count):
                pipe, far_end = context.Pipe()
                process = context.Process(target=_work, args=(far_end, name, index, count, selection, seconds))
                process.start()
                far_end.close()
                workers.append((name, pipe, process))
        say(f"compiling in {len(workers)} processes")
        for name, pipe, _ in workers:
            for machine, rows in _messages(pipe):
                results.machines[name] = machine
                results.add(rows)
        say("measuring")
        for name, pipe, process in workers:
            with contextlib.suppress(ConnectionError):
                pipe.send("your turn")
            titles = {}
            for row in _messages(pipe):
                results.add([row])
                save()
                titles[row["suite"]] = None
            process.join()
            if process.exitcode:
                results.crashes.append(f"A {name} worker ended with status {process.exitcode}.")
            say(f"{name}: {', '.join(titles) or 'no rows'}")
    finally:
        for _, _, process in workers:
            process.kill()
        save()
