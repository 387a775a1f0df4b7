"""The ways to time a program. Each returns the figures for its row."""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from harness.framework import EagerProgram, Program
from workloads.cases import Entry, Shape
from workloads.lengths import NewLengths

Lap: TypeAlias = Callable[[], float]
"""Runs some calls, and returns the seconds for each."""

BATCHES = 5
# Laps beside another program. Each count is even, so that either program goes first equally often.
LAPS_WITH_A_TARGET, LAPS_OF_OURS, LAPS_OF_A_PEER = 8, 4, 2
# In multiples of `seconds`: the least that a lap times, and about the most that a row's laps take in all.
SHORTEST_LAP, ALL_LAPS = 0.1, 9


def host_speed() -> str:
    """Hosts vary twofold, and a step that the host bounds varies with them."""
    seconds = min(timeit.repeat("sum(i * i for i in range(3_000_000))", number=1, repeat=3))
    return f"the host sums 3 million squares in {1e3 * seconds:.0f} ms"


def _split(pairs: Sequence[tuple[int, int]], laps: int) -> list[list[int]]:
    """Whole pairs for each lap, so that every lap has the same mean length. Few pairs make fewer laps."""
    return [[length for pair in pairs[lap::laps] for length in pair] for lap in range(min(laps, len(pairs)))]


def alone(program: Program, seconds: float) -> dict[str, Any]:
    """The median of several batches that take about `seconds` in all, or one batch of slow calls."""
    once = program.seconds_per_call(1)
    batches = BATCHES if once < seconds / 4 else 3 if once < seconds / 2 else 1
    calls = math.ceil(seconds / BATCHES / once)
    times = [1e3 * program.seconds_per_call(calls) for _ in range(batches)]
    return {"ms": statistics.median(times), "batch_ms": times, "calls_per_batch": calls}


def at_new_lengths(program: EagerProgram, shape: Shape, lengths: NewLengths, seconds: float) -> dict[str, Any]:
    """The median of several laps that take at most about `seconds` in all."""
    once = program.seconds_per_call(1)
    program.seconds_per_call(math.ceil(seconds / BATCHES / once))  # until the clocks have settled
    pairs = lengths.deal(shape, math.ceil(seconds / 2 / once))
    times = [1e3 * each for each in program.prepare(_split(pairs, BATCHES))(slice(None))]
    return {"ms": statistics.median(times), "batch_ms": times, "steps": 2 * len(pairs)}


def _lap_count(entry: Entry, both_calls: float, seconds: float) -> int:
    if any(target.figure != "mib" for target in entry.targets):
        wanted = LAPS_WITH_A_TARGET
    else:
        wanted = LAPS_OF_OURS if entry.role == "ours" else LAPS_OF_A_PEER
    affordable = ALL_LAPS * seconds / (3 * both_calls)  # long calls make laps of three: a lead-in and a pair
    return max(min(wanted, 2 * round(affordable / 2)), 1)


def _pairs_in_a_lap(once: float, seconds: float) -> int:
    return math.ceil(SHORTEST_LAP * seconds / once / 2)


def _fixed_lap(program: Program, once: float, seconds: float) -> Lap:
    if once > seconds:  # a lead-in would change nothing but the cost
        return partial(program.seconds_per_call, 1)
    return partial(program.seconds_after_lead_in, 2 * _pairs_in_a_lap(once, seconds))


def _resized_laps(program: Program, lengths: Sequence[Sequence[int]]) -> list[Lap]:
    assert isinstance(program, EagerProgram)
    run = program.prepare(lengths)
    return [partial(lambda lap: run(slice(lap, lap + 1))[0], lap) for lap in range(len(lengths))]


def alternate(laps: Sequence[Lap], other_laps: Sequence[Lap]) -> tuple[list[float], list[float]]:
    """Each lap's time, and its ratio to the other's. They take turns to go first, which cancels a steady drift."""
    times, ratios = [], []
    for index, (lap, other_lap) in enumerate(zip(laps, other_laps, strict=True)):
        own, other = (lap(), other_lap()) if index % 2 else (other_lap(), lap())[::-1]
        times.append(own)
        ratios.append(own / other)
    return times, ratios


def beside(
    other: Program, program: Program, entry: Entry, shape: Shape, lengths: NewLengths | None, seconds: float
) -> dict[str, Any]:
    """In laps that alternate with those of `other`, as a card's clock follows its power and warmth.

    Both have the same lead-in and laps of about the same duration. All arguments are made beforehand, because a
    card that idles between laps starts the next one faster. `other` is a unit, which keeps the mean length, or the
    plain call, which gets the same lengths as `program`.
    """
    other_once, once = other.seconds_per_call(1), program.seconds_per_call(1)
    count = 1 if once > seconds else _lap_count(entry, once + other_once, seconds)
    other_lap = _fixed_lap(other, other_once, seconds)
    if lengths is None:
        laps, other_laps = [_fixed_lap(program, once, seconds)] * count, [other_lap] * count
    else:
        dealt = _split(lengths.deal(shape, count * _pairs_in_a_lap(once, seconds)), count)
        laps = _resized_laps(program, dealt)
        other_laps = _resized_laps(other, dealt) if entry.beside_plain else [other_lap] * len(laps)
    times, ratios = alternate(laps, other_laps)
    times = [1e3 * each for each in times]
    return {
        "ms": statistics.median(times),
        "batch_ms": times,
        "over_plain" if entry.beside_plain else "relative": statistics.median(ratios),
        "lap_ratios": ratios,
    }
