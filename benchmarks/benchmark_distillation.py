"""Steps with an exact KL or with score ids, in both twins, beside TRL's kernels and their targets on an H100.

Each step's loss and gradients are checked against the plain float32 formula. It is then timed in laps that alternate
with those of its unit: the bare matmuls, or a copy of the logits. PyTorch gets a new length and a new coefficient at
every step. The exit status is 1 if one of ours disagrees. Without a GPU the sizes are small, and TRL is left out.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.45")  # JAX never gives memory back to PyTorch

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import grpo_jax
import grpo_torch
from contenders.torch_peers import TRL_CHUNK_COLUMNS, trl_kernels
from grpo_torch.bridge import to_jax, to_torch
from harness.on_jax import UNTUNED
from harness.timing import Lap, alternate, host_speed

Arrays: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Arrays], Sequence[Any]]
"""Gives the loss, and then the gradients."""

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SEQUENCES, VOCABULARY, SHRINK = (32, 151_936, 1) if ON_GPU else (2, 256, 64)
HEADS = ("weight", "ref_weight")
LAP_SECONDS, TOLERANCE, MIB = 0.1 / SHRINK, 3e-2, 2**20


class Case(NamedTuple):
    """With a `width` of 0 it starts from logits. With `ids`, it is top-k distillation as a surrogate function."""

    width: int
    estimator: str = "exact"
    ids: int = 0
    frozen: bool = False
    target: float | None = None

    @property
    def name(self) -> str:
        kind = f"{self.ids} score_ids" if self.ids else f"{self.estimator}{', frozen head' * self.frozen}"
        return f"{f'H={self.width}' if self.width else 'logits'}, {kind}"

    @property
    def trained(self) -> tuple[str, ...]:
        return ("logits",) if not self.width else ("hidden",) if self.frozen else ("hidden", "weight")


CASES = (
    Case(0, target=2.6),
    Case(0, "exact_forward", target=2.6),
    Case(0, ids=32),
    Case(1536, target=1.35),
    Case(1536, "exact_forward", target=1.35),
    Case(1536, frozen=True),
    Case(1536, ids=1),
    Case(1536, ids=32, target=1.35),
    Case(1536, ids=256),
    Case(4096, target=1.20),
    Case(4096, ids=32, target=1.15),
)


def length_of(width: int) -> int:
    return (512 if width else 256) // SHRINK


def draw(width: int) -> Arrays:
    """Rows for the longest length, which is an eighth over the mean. The teacher is near the student."""
    rows, normal = SEQUENCES * (length_of(width) * 9 // 8), partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    torch.manual_seed(0)
    if width:
        own = {"hidden": normal(rows, width // SHRINK), "weight": normal(VOCABULARY, width // SHRINK)}
        own["weight"] *= 3 * (SHRINK / width) ** 0.5
    else:
        own = {"logits": normal(rows, VOCABULARY).mul_(3)}
    teacher = {f"ref_{name}": normal(x.shape).mul_(0.2 * x[0].std()).add_(x) for name, x in own.items()}
    return {**own, **teacher, "action_ids": torch.randint(VOCABULARY, (rows,), device=DEVICE)}


def arguments(case: Case, drawn: Arrays, length: int) -> Arrays:
    rows = SEQUENCES * length
    given = {k: x if k in HEADS else x[:rows].unflatten(0, (SEQUENCES, length)) for k, x in drawn.items()}
    if not case.ids:
        return {**given, "beta": length / length_of(case.width)}
    generator = torch.Generator(DEVICE).manual_seed(0)
    ids = torch.randint(VOCABULARY, (SEQUENCES, length, case.ids), device=DEVICE, generator=generator)
    teacher = torch.rand(ids.shape, device=DEVICE, generator=generator) / case.ids
    return {**{k: x for k, x in given.items() if not k.startswith("ref_")}, "score_ids": ids, "teacher": teacher}


def cross_entropy(logp: Any, old_logp: Any, advantage: Any, score_logps: Any, teacher: Any) -> Any:
    return -(teacher * score_logps).sum(-1)


def ours(twin: Any, case: Case, given: Arrays) -> Any:
    given = dict(given)
    if case.ids:
        given |= {"surrogate": cross_entropy, "extras": {"teacher": given.pop("teacher")}}
    else:
        given["kl_estimator"] = case.estimator
    return (twin.linear_grpo_loss(**given) if case.width else twin.grpo_loss(given.pop("logits"), **given)).loss


def trl(case: Case, given: Arrays) -> Tensor:
    rows = {name: x if name in HEADS else x.flatten(0, 1) for name, x in given.items() if isinstance(x, Tensor)}
    head = rows["hidden"], rows["weight"], None
    if case.ids:
        options = 1.0, TRL_CHUNK_COLUMNS, None, 1.0, (), None, rows["score_ids"]
        scores = trl_kernels().ChunkedLogProbFunction.apply(*head, rows["action_ids"], *options)[-1]
        return cross_entropy(None, None, None, scores, rows["teacher"]).mean()
    function, reverse = trl_kernels("chunked_divergence").ChunkedDivergenceFunction, float(case.estimator == "exact")
    return given["beta"] * function.apply(*head, rows["ref_hidden"], rows["ref_weight"], None, reverse)[0].mean()


def plain(case: Case, given: Arrays) -> Tensor:
    """Of one sequence."""

    def logps(prefix: str) -> Tensor:
        logits = given[f"{prefix}hidden"] @ given[f"{prefix}weight"].T if case.width else given[f"{prefix}logits"]
        return logits.float().log_softmax(-1)

    if case.ids:
        return cross_entropy(None, None, None, logps("").gather(-1, given["score_ids"]), given["teacher"]).mean()
    lead, other = map(logps, ("", "ref_") if case.estimator == "exact" else ("ref_", ""))
    return (lead.exp() * (lead - other)).sum(-1).mean()


def torch_step(loss: Callable[[Case, Arrays], Tensor], case: Case, given: Arrays) -> Sequence[Tensor]:
    leaves = {name: given[name].detach().requires_grad_() for name in case.trained}
    value = loss(case, {**given, **leaves})
    return value.detach(), *torch.autograd.grad(value, list(leaves.values()))


def jax_step(case: Case, given: Arrays) -> Sequence[jax.Array]:
    def loss(*leaves: jax.Array) -> jax.Array:
        return ours(grpo_jax, case, {**given, **dict(zip(case.trained, leaves, strict=True))})

    value, gradients = jax.value_and_grad(loss, range(len(case.trained)))(*[given[name] for name in case.trained])
    return value, *gradients


def unit(xp: Any, given: Arrays) -> Sequence[Any]:
    """A copy, or the matmuls of a trained head."""
    if "logits" in given:
        return [given["logits"].clone() if xp is torch else jnp.copy(given["logits"])]
    rows = {name: x.reshape(-1, x.shape[-1]) for name, x in given.items() if name.endswith("hidden")}
    logits = rows["hidden"] @ given["weight"].T
    logits = logits if xp is torch else jax.lax.optimization_barrier(logits)
    second = [rows["ref_hidden"] @ given["ref_weight"].T] if "ref_hidden" in rows else []
    return logits @ given["weight"], xp.einsum("nv,nh->vh", logits, rows["hidden"]), *second


def expected(case: Case, given: Arrays) -> list[Tensor]:
    totals = [torch.zeros(x.shape, device=DEVICE) for x in (torch.zeros(()), *map(given.get, case.trained))]
    for row in range(SEQUENCES):
        own = {name: x if name in (*HEADS, "beta") else x[row] for name, x in given.items()}
        for name, total, part in zip(("loss", *case.trained), totals, torch_step(plain, case, own), strict=True):
            (total if name in ("loss", "weight") else total[row]).add_(part.float() / SEQUENCES)
    return totals


def error_of(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)]).max().item()


def seconds_of(step: Step, calls: Sequence[Arrays]) -> float:
    """For each call but the first, which leads in. JAX's calls each own their outputs, so only two are queued."""

    def finished(outputs: Sequence[Any]) -> float:
        if not isinstance(outputs[0], Tensor):
            jax.block_until_ready(outputs)
        elif ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    start = finished(last := step(calls[0]))
    for given in calls[1:]:
        before, last = last[0], step(given)
        if not isinstance(before, Tensor):
            before.block_until_ready()
    return (finished(last) - start) / (len(calls) - 1)


def timed(step: Step, beside: Step, fixed: Arrays, at: Callable[[int], Arrays] | None, laps: int) -> str:
    """`at` gives the arguments at a length that is this far from the mean."""
    # The first try may wait for the allocator, and would make the laps too short to hide their first launch.
    once, unit_once = (min(seconds_of(each, [fixed] * 2) for _ in range(2)) for each in (step, beside))
    (own, others), shifts = (max(round(LAP_SECONDS / 2 / x), 1) for x in (once, unit_once)), itertools.count(1)

    def lap() -> Lap:
        calls = [fixed] * 2 * own if at is None else [at(s * d) for d in itertools.islice(shifts, own) for s in (1, -1)]
        return partial(seconds_of, step, [fixed, *calls])

    times, ratios = alternate(
        [lap() for _ in range(laps)], [partial(seconds_of, beside, [fixed] * (1 + 2 * others))] * laps
    )
    ratio, ms = statistics.median(ratios), 1e3 * statistics.median(times)
    return f"{ratio:6.3f} = {ms:6.1f} / {ms / ratio:5.1f} ms"


def peak_mib(step: Step, given: Arrays) -> float:
    if not ON_GPU:
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(given)
    return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / MIB


def for_jax(given: Arrays) -> Arrays:
    return {name: to_jax(x) if isinstance(x, Tensor) else jnp.float32(x) for name, x in given.items()}


def compile_all(cases: Sequence[Case], drawn: dict[int, Arrays]) -> dict[object, Any]:
    """By case, and the units by width and number of ids. Compiling takes far longer than measuring."""
    lowered = {}
    for case in cases:
        given = for_jax(arguments(case, drawn[case.width], length_of(case.width)))
        lowered[case] = jax.jit(partial(jax_step, case)).lower(given), {}
        lowered[case.width, case.ids] = jax.jit(partial(unit, jnp)).lower(given), UNTUNED  # as in PyTorch
    with ThreadPoolExecutor(5) as pool:  # each takes gigabytes to tune its matmuls
        return dict(zip(lowered, pool.map(lambda x: x[0].compile(x[1]), lowered.values()), strict=True))


def measure(case: Case, drawn: Arrays, compiled: dict[object, Any], laps: int, with_trl: bool) -> bool:
    mean = length_of(case.width)
    fixed, errors = arguments(case, drawn, mean), {}
    wanted = expected(case, fixed)

    def resized(shift: int) -> Arrays:
        return arguments(case, drawn, mean + (abs(shift) % (mean // 8 + 1)) * (1 if shift > 0 else -1))

    def report(name: str, found: Sequence[Tensor], figures: str, mib: float) -> None:
        errors[name] = error_of(found, wanted)
        target = "" if name == "TRL" or case.target is None else f"target {case.target}"
        print(f"{case.name:30}{name:11}{figures} {mib:7,.0f} MiB  error {errors[name]:.0e}  {target}", flush=True)

    for name, loss in (("grpo_torch", partial(ours, grpo_torch)), ("TRL", trl))[: 1 + with_trl]:
        step = partial(torch_step, loss, case)
        step(resized(mean // 8))  # the longest first, or the allocator's growth would be timed
        figures = timed(step, partial(unit, torch), fixed, resized, 2 if name == "TRL" else laps)
        report(name, step(fixed), figures, peak_mib(step, fixed))
    if ON_GPU:
        torch.cuda.empty_cache()
    given, memory = for_jax(fixed), compiled[case].memory_analysis()
    figures = timed(compiled[case], compiled[case.width, case.ids], given, None, laps)
    mib = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / MIB
    report("grpo_jax", list(map(to_torch, compiled[case](given))), figures, mib)
    return errors["grpo_torch"] < TOLERANCE and errors["grpo_jax"] < TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    parser.add_argument("--laps", type=int, default=6, help="of each of our steps (default: %(default)s)")
    parser.add_argument("--no-peers", action="store_true", help="time only ours")
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in case.name]
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: the times mean nothing", host_speed(), sep="; ")
    drawn = {width: draw(width) for width in {case.width for case in cases}}
    compiled, peers = compile_all(cases, drawn), ON_GPU and not options.no_peers
    print("Each row has a step's time over its unit's, and its peak memory beyond the inputs.")
    agree = [measure(x, drawn[x.width], compiled, options.laps, peers and bool(x.width and x.target)) for x in cases]
    return int(not all(agree))


if __name__ == "__main__":
    sys.exit(main())
