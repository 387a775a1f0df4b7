"""From a case to its rows: check each entry, then take its memory and its time."""

import contextlib
import gc
import traceback
from collections.abc import Iterator
from typing import Any, TypeAlias, cast

from harness import timing
from harness.framework import EagerProgram, Framework, Program, Unavailable
from workloads.cases import MIB, OURS, Case, Entry, Shape
from workloads.lengths import NewLengths
from workloads.problems import Workload

Row: TypeAlias = dict[str, Any]
"""One entry's figures, as saved. Its `status` is "ok", "skipped", "failed" or "not run"."""
Rivals: TypeAlias = dict[tuple[str, bool], Program]


def blank_row(framework: str, case: Case, entry: Entry) -> Row:
    return {
        "suite": case.suite,
        "case": case.name,
        "shape": case.shape._asdict(),
        "framework": framework,
        "label": entry.label,
        "phase": "step" if entry.call.backward else "forward",
        "role": entry.role,
        "targets": [target.as_saved() for target in entry.targets],
        "status": "not run",
    }


def _checked(workload: Workload, entry: Entry) -> tuple[Program, dict[str, float]]:
    """Runs an entry once, and says how far it is from the plain formula that all are held to."""
    framework, call = workload.framework, entry.call
    problem = workload.problem(entry)
    program = framework.program(workload.shape, call, problem.inputs, problem.arrays)
    outputs, gradients = program.run()
    if entry.role == "unit":
        return program, {}
    pairs = zip(outputs, problem.cotangents, strict=True)
    loss = sum((framework.download(output) * cotangent).sum() for output, cotangent in pairs)
    errors = {"loss_error": float(abs(loss / problem.loss - 1))}
    if call.backward:
        slopes = (framework.upload(problem.by_logp), framework.upload(problem.by_entropy))
        errors["gradient_error"] = framework.gradient_error(problem.inputs, gradients, problem.sampling, slopes)
    return program, errors


def _tolerances(shape: Shape) -> dict[str, float]:
    # A head may or may not round its logits. That moves each ratio by about 1%, which the loss averages.
    loss, gradient = (2 / shape.rows**0.5, 3e-2) if shape.hidden else (1e-3, 1e-2)
    return {"loss_error": loss, "gradient_error": gradient}


def _rival(entry: Entry) -> tuple[str, bool]:
    """The method and phase of the earlier row whose laps alternate with this one's, if the case has such a row."""
    return OURS if entry.beside_plain else "matmuls", entry.call.backward


def _figures(workload: Workload, entry: Entry, lengths: NewLengths, seconds: float, rivals: Rivals) -> Row:
    """Adds its program to `rivals`, if later rows may be timed beside it."""
    rival = rivals.get(_rival(entry))
    if entry.beside_plain and rival is None:
        return {"status": "failed", "reason": "the plain call beside it failed"}
    (program, errors), shape, call = _checked(workload, entry), workload.shape, entry.call
    if not all(error <= _tolerances(workload.shape)[name] for name, error in errors.items()):
        found = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        return {"status": "failed", "reason": f"disagrees with the plain formula: {found}"}
    extra = program.extra_bytes()
    resized = isinstance(program, EagerProgram) and call.takes_new_lengths
    if call.method == "matmuls" or entry.label == OURS:
        rivals[call.method, call.backward] = program
    if call.inplace:  # it destroys the logits, so a second step would not do the same work
        times = {}
    elif rival is not None:
        times = timing.beside(rival, program, entry, shape, lengths if resized else None, seconds)
    elif resized:
        times = timing.at_new_lengths(cast(EagerProgram, program), shape, lengths, seconds)
    else:
        times = timing.alone(program, seconds)
    if times:
        times["lengths"] = "fixed" if not resized else "new" if lengths.are_enough(shape) else "shared"
    return {"status": "ok", **errors, "mib": None if extra is None else extra / MIB, **times, **program.notes}


def _free(framework: Framework) -> None:
    if framework.on_gpu:  # a CPU's shapes are too small to be worth the time
        gc.collect()
    # After a fault on the device this fails too, and so will each later row, which says so.
    with contextlib.suppress(RuntimeError):
        framework.release()


def rehearse(framework: Framework, case: Case) -> None:
    """Compiles what `measure` will run. Whatever fails here fails again there, and is reported."""
    for entry in case.entries:
        with contextlib.suppress(Exception):
            _checked(Workload(framework, framework.rehearsal_shape(case.shape, entry.call)), entry)
    _free(framework)


def measure(framework: Framework, name: str, case: Case, lengths: NewLengths, seconds: float) -> Iterator[Row]:
    workload, unit_ms, rivals = None, None, Rivals()
    seconds *= 2 if case.shape.hidden else 1  # a head's step is long
    for entry in case.entries:
        row = blank_row(name, case, entry)
        try:
            workload = workload or Workload(framework, case.shape)
            row |= _figures(workload, entry, lengths, seconds, rivals)
        except Unavailable as reason:
            row |= {"status": "skipped", "reason": str(reason)}
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
            row |= {"status": "failed", "reason": reason, "traceback": traceback.format_exc()}
        if row["role"] == "unit":
            unit_ms = row.get("ms")
        if unit_ms and "ms" in row:
            row.setdefault("relative", row["ms"] / unit_ms)
        yield row
    del workload, rivals
    _free(framework)
