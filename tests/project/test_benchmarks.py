"""The benchmark runs, notices a wrong answer and judges its targets. Nothing here depends on a time."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from processes import LIMIT_SECONDS, ROOT, run_all

from contenders import common
from harness import chart, timing
from harness.measure import blank_row, measure, rehearse
from harness.report import Results, render
from harness.workers import share_out
from workloads.cases import OURS, SUITES, Call, Entry, Selection, Shape
from workloads.lengths import NewLengths, longest
from workloads.problems import Workload, uneven_lengths
from workloads.suites import select_cases
from workloads.supports import draw_supports

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "benchmark_grpo_loss.py"


def command(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    environment.pop("TRITON_INTERPRET", None)
    environment["PYTHONPATH"] = str(SCRIPT.parents[1])
    line = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=LIMIT_SECONDS, check=False)


def small_rows(name, suites, last_only=False):
    pytest.importorskip(name)
    framework = import_module(f"harness.on_{name}").Framework()
    cases = select_cases(Selection(suites, [Shape()], ["bfloat16"], ()), name, on_gpu=False)
    if last_only:
        cases = [replace(case, entries=case.entries[-1:]) for case in cases]
    if name == "jax":
        rehearse(framework, cases[0])
    framework.end_rehearsal()
    lengths = NewLengths(cases)
    return [row for case in cases for row in measure(framework, name, case, lengths, seconds=1e-4)]


def made_up_results():
    """Every row of a full run, each taking one unit of time and 1 MiB."""
    results = Results({name: {"device": "H100", "on_gpu": True, name: "1"} for name in ("torch", "jax")})
    figures = {"status": "ok", "ms": 1.0, "relative": 1.0, "over_plain": 1.0, "mib": 1.0}
    for name in results.machines:
        for case in select_cases(Selection(), name, on_gpu=True):
            results.add(blank_row(name, case, entry) | figures for entry in case.entries)
    return results


def test_the_command_prints_and_saves_its_results(tmp_path):
    pytest.importorskip("torch")
    output = tmp_path / "results.json"
    narrow = ("--frameworks", "torch", "--dtypes", "bfloat16", "--seconds", "1e-4")
    done = command("--configs", "4,8,256,50257", *narrow, "--output", output)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "small shapes" in done.stdout
    rows = json.loads(output.read_text())["rows"]
    assert {row["status"] for row in rows} <= {"ok", "skipped"}
    timed = {row["label"] for row in rows if "gradient_error" in row and "ms" in row}
    assert timed == {OURS, "eager PyTorch"}
    assert command("--from-json", output).stdout == done.stdout


def test_the_attention_benchmark_runs(tmp_path):
    arguments = "--cases", "sinks_and_window", "--contenders", "native", "xla", "eager", "--output", tmp_path / "a.json"
    run_all([[ROOT / "benchmarks/benchmark_attention.py", *arguments]])
    (found,) = json.loads((tmp_path / "a.json").read_text())["cases"].values()
    assert min(found[name][which] for name in ("cudnn_ms", "native", "xla", "eager") for which in range(2)) > 0


def test_the_jax_update_s_benchmark_runs(tmp_path):
    arguments = "--steps", "1", "--workloads", "nothing_to_save", "--output", tmp_path / "a.json"
    run_all([[ROOT / "benchmarks/benchmark_jax_update.py", *arguments]])
    found = json.loads((tmp_path / "a.json").read_text())["nothing_to_save"]
    padded, tree = (found[name]["steps"][0][0]["gradient_norm"] for name in ("padded", "tree"))
    assert padded > 0 and tree == pytest.approx(padded, rel=0.02)


def test_the_other_suites_match_the_plain_formula():
    rows = small_rows("torch", (*SUITES[1:], "ratio_kl"))
    assert [row for row in rows if row["status"] != "ok"] == []
    assert all((row["lengths"] == "fixed") == (row["role"] == "unit" or row["suite"] == "shards") for row in rows)


def test_a_jax_rehearsal_leads_to_the_same_checks():
    # One suite only: they are written once, and each JAX program costs a compilation.
    assert [row for row in small_rows("jax", ["single_pass"]) if row["status"] != "ok"] == []


def test_a_head_s_shard_matches_the_plain_formula_in_jax():
    # Its pipeline is put together by hand, and JAX's loop over chunks is not PyTorch's.
    (row,) = small_rows("jax", ["head_shards"], last_only=True)
    assert (row["status"], row.get("passes"), row.get("matmuls")) == ("ok", 1, 3), row


@pytest.mark.parametrize(
    "spoil",
    [
        lambda loss: loss + 1e-3,
        lambda loss: loss.detach() + 1.05 * (loss - loss.detach()),
        lambda loss: loss * float("nan"),
    ],
    ids=["loss", "gradient", "nan"],
)
def test_a_wrong_answer_is_not_timed(monkeypatch, spoil):
    ours = common.ours
    monkeypatch.setattr(common, "ours", lambda *a: lambda *b: (spoil(ours(*a)(*b)[0]),))
    results = Results()
    results.add(small_rows("torch", ["single_pass"]))
    _, *rows = results.rows.values()
    assert all("disagrees" in row["reason"] and "ms" not in row for row in rows)
    assert results.failed()


def test_alternating_laps_cancel_a_steady_drift():
    slowdown = itertools.count(1.0, 0.01)
    _, ratios = timing.alternate([lambda: 2 * next(slowdown)] * 8, [lambda: next(slowdown)] * 8)
    assert np.median(ratios) == pytest.approx(2, rel=1e-3)


def test_every_target_finds_its_figures():
    text = render(made_up_results())
    assert "≤1.04 met" in text
    assert "1.000≤0.6x MISSED" in text
    assert " 0 not measured" in text


@pytest.mark.parametrize(("copies", "ms", "met"), [(1.5, 0.9, True), (3.0, 0.6, True), (1.7, 0.7, False)])
def test_a_rollout_s_step_needs_one_of_its_two_limits(copies, ms, met):
    results = made_up_results()
    row = next(row for row in results.rows.values() if (row["suite"], row["label"]) == ("rollouts", OURS))
    assert [verdict for _, verdict in results.verdicts(row | {"relative": copies, "ms": ms})] == [met]


def test_no_length_comes_twice_even_in_a_single_process():
    cases = select_cases(Selection(), "torch", on_gpu=True)
    lengths, seen = NewLengths(cases), []
    for case in cases:
        for _ in filter(lambda entry: entry.call.takes_new_lengths, case.entries):
            pairs = lengths.deal(case.shape, 1000)
            assert len(pairs) >= 5 and {sum(pair) for pair in pairs} == {2 * case.shape.tokens}
            seen += [case.shape._replace(tokens=length) for pair in pairs for length in pair]
    untimed = {
        case.shape._replace(tokens=length) for case in cases for length in (case.shape.tokens, longest(case.shape))
    }
    assert len(set(seen) - untimed) == len(seen)


@pytest.mark.parametrize(
    "call",
    [
        Call(),
        Call(spare_row=True, ref_logits=True),
        Call(packed=True, int64_mask=True),
        Call(token_temperatures=True, logit_scale=0.8),
        Call(support=8),
        Call(support=8, padded_support=True),
    ],
)
def test_another_length_keeps_every_row_s_gradient(call):
    """The kernels skip a row without one, which would flatter them."""
    on_torch, shape = import_module("harness.on_torch"), Shape().small()
    framework = on_torch.Framework()
    problem = Workload(framework, shape).problem(Entry(OURS, call))
    program = framework.program(shape, call, problem.inputs, problem.arrays)
    least = 0 if call.support else 1e-3  # among a few ids, an action can be nearly certain
    for length in (5, 11):
        _, (gradient,) = program.step(*on_torch.Resized(shape, call, program.inputs, program.arrays).at(length))
        assert gradient.shape[1] == length + call.spare_row and gradient[:, :length].abs().amax(-1).min() > least


def test_only_our_failures_fail_the_run():
    results = made_up_results()
    for role, failed in [("peer", False), ("ours", True)]:
        row = next(row for row in results.rows.values() if row["role"] == role)
        results.add([row | {"status": "failed", "reason": f"{role} broke"}])
        assert f"FAILED: {role} broke" in render(results)
        assert results.failed() == failed


@pytest.mark.parametrize("workers", [1, 5, 40])
def test_workers_share_every_case_once(workers):
    cases = select_cases(Selection(), "jax", on_gpu=True)
    shared = [case for share in share_out(cases, "jax", workers) for case in share]
    assert sorted(shared, key=cases.index) == cases


def test_uneven_lengths_span_the_stated_range():
    lengths = uneven_lengths(Shape(tokens=1152))
    np.testing.assert_equal((len(lengths), lengths.min(), lengths.max(), lengths.sum()), (32, 1, 32768, 36864))


@pytest.mark.parametrize("spread", ["even", "skewed", "one id in all"])
def test_supports_are_as_their_rows_say(spread):
    shape = Shape(tokens=512)
    ids, offsets, actions = draw_supports(shape, 8, spread)
    sizes = np.diff(offsets)
    owners = np.repeat(np.arange(shape.rows), sizes)
    assert len(ids) == len(np.unique(owners * shape.vocab + ids)) == 8 * shape.rows
    assert (ids == actions.ravel()[owners]).sum() == shape.rows
    assert set(sizes) == ({1, 2, 3, 5000} if spread == "skewed" else {8})
    assert (np.bincount(ids).max() == shape.rows) == (spread == "one id in all")
    assert (sizes == sizes[::-1]).all(), "a pair of lengths would not have the mean number of ids"


def test_bad_configs_are_refused():
    done = command("--configs", "4,1,256,32768")
    assert done.returncode == 2
    assert "prompts,samples,tokens,vocabulary" in done.stderr


def test_the_chart_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    chart.draw(made_up_results(), tmp_path / "chart.svg")
    assert "grpo_jax" in (tmp_path / "chart.svg").read_text()
