"""The results: saved, judged against their targets, and printed."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.measure import Row
from workloads.cases import Shape

HEADINGS = {
    "loss": "The loss, with reference logits",
    "rollouts": "Micro-batches of a rollout, with ref_logps and an int64 mask",
    "options": "Options, with ref_logps",
    "single_pass": "Single pass, with ref_logps",
    "shards": "One rank's kernels, with reference logits, in copies of its shard",
    "linear": "Linear head, with ref_logps, in units of one bare matmul, or for a step of the three",
    "head_shards": "One rank's kernels for a sharded head, with ref_logps, in units of its own three bare matmuls",
    "head_options": "Options of the linear head, with ref_logps",
    "supports": "Sampling supports, with ref_logps: a head in units of its bare matmuls, and logits in copies",
    "ratio_kl": "ratio_kl alone",
}
LEGEND = (
    "A step is forward and backward. A copy is one of the logits, timed in the same process.\n"
    "MiB is peak memory beyond the inputs, gradients included. host is PyTorch's time to queue a step, in ms.\n"
    "PyTorch gets a new length and beta at each step, around the T shown, unless its row says otherwise. JAX gets T."
)
_KEY = ("suite", "case", "framework", "label", "phase")


@dataclass
class Results:
    machines: dict[str, dict[str, Any]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    host: str = ""
    crashes: list[str] = field(default_factory=list)
    rows: dict[tuple[str, ...], Row] = field(default_factory=dict)

    def add(self, rows: Iterable[Row]) -> None:
        """A later row replaces an earlier one of the same entry, unless it was not run."""
        for row in rows:
            key = tuple(row[name] for name in _KEY)
            if row["status"] != "not run" or key not in self.rows:
                self.rows[key] = row

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run that is cut off leaves a whole file.
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps({**vars(self), "rows": list(self.rows.values())}, indent=1, default=str))
        draft.replace(path)

    @classmethod
    def load(cls, paths: Sequence[Path]) -> "Results":
        results = cls()
        for path in paths:
            saved = json.loads(path.read_text())
            results.machines |= saved["machines"]
            results.versions |= saved["versions"]
            results.crashes, results.host = saved["crashes"], saved["host"]
            results.add(saved["rows"])
        return results

    def failed(self) -> bool:
        """Whether anything but a peer went wrong. A missed target is a finding, not a failure."""
        return bool(self.crashes) or any(r["status"] != "ok" for r in self.rows.values() if r["role"] != "peer")

    def _verdict(self, row: Row, target: dict[str, Any]) -> tuple[str, bool] | None:
        figure, limit, versus = target["figure"], target["limit"], target["versus"]
        value, unit = row.get(figure), " MiB" if figure == "mib" else ""
        if versus and value is not None:
            other = self.rows.get((row["suite"], versus[0], row["framework"], versus[1], row["phase"]), {})
            if other.get(figure) is None:
                return None
            value, unit = (value - other[figure], " MiB more") if unit else (value / other[figure], "x")
        if value is None:
            return None
        shown = f"{value:.{1 if figure == 'mib' else 3}f}" if versus else ""
        text, met = f"{shown}≤{round(limit, 2):g}{unit}", value <= limit
        if not target.get("or_else"):
            return text, met
        if (second := self._verdict(row, target["or_else"])) is None:
            return (text, met) if met else None
        return f"{text} or {second[0]}", met or second[1]

    def verdicts(self, row: Row) -> Iterator[tuple[str, bool]]:
        """Each of a row's targets that has its figures, in words, and whether it is met."""
        for text, met in filter(None, (self._verdict(row, target) for target in row["targets"])):
            yield f"{text} {'met' if met else 'MISSED'}", met


def _aligned(lines: Sequence[Sequence[str] | str]) -> Iterator[str]:
    """Lists are a name, figures and remarks. Strings stand as they are."""
    widths = [max(map(len, column)) for column in zip(*(x for x in lines if not isinstance(x, str)), strict=True)]
    for line in lines:
        if isinstance(line, str):
            yield line
        else:
            figures = (cell.rjust(width) for cell, width in zip(line[1:-1], widths[1:-1], strict=True))
            yield " ".join([line[0].ljust(widths[0]), *figures, "", line[-1]]).rstrip()


def _number(row: Row, name: str, digits: int) -> str:
    value = row.get(name)
    return "-" if value is None else f"{value:.{digits if value < 10 else 1 if value < 100 else 0}f}"


def _remarks(results: Results, rows: Sequence[Row]) -> str:
    remarks = [f"{row['over_plain']:.3f} of the plain call" for row in rows if "over_plain" in row]
    remarks += [", ".join(text for text, _ in results.verdicts(row)) for row in rows]
    for row in rows:
        if row["status"] != "ok":
            remarks.append(": ".join(filter(None, [row["status"].replace("failed", "FAILED"), row.get("reason")])))
        if row.get("backend") in ("xla", "native") and results.machines[row["framework"]]["on_gpu"]:
            remarks.append(f"on {row['backend']}")
        if row["framework"] == "torch" and row["role"] != "unit" and row.get("lengths", "new") != "new":
            remarks.append({"fixed": "at a fixed length", "shared": "too short for new lengths"}[row["lengths"]])
        if row.get("first_matmul") == "library":
            remarks.append("on library matmuls")
        if row["label"] == "single_pass" and row.get("passes") == 2:
            remarks.append("ran two")
    return "; ".join(dict.fromkeys(filter(None, remarks)))


def _grouped(rows: Iterable[Row], *names: str) -> list[list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in names), []).append(row)
    return list(groups.values())


def _table(results: Results, suite: Sequence[Row]) -> Iterator[str]:
    phases = [phase for phase in ("forward", "step") if any(row["phase"] == phase for row in suite)]
    unit = "units" if suite[0]["shape"]["hidden"] else "copies"
    columns = [title for phase in phases for title in ("fwd ms" if phase == "forward" else "step ms", unit, "MiB")]
    lines: list[Sequence[str] | str] = [f"\n{HEADINGS[suite[0]['suite']]}", ["", *columns, "host", "targets"]]
    for case in _grouped(suite, "case"):
        units = [row for row in case if row["role"] == "unit"]
        times = [
            f"{rows[0]['label']}: "
            + ", ".join(f"{r['framework']} {_number(r, 'ms', 3)} ms {_remarks(results, [r])}".rstrip() for r in rows)
            for rows in _grouped(units, "label")
        ]
        lines.append("; ".join([Shape(**case[0]["shape"]).title, *times]))
        for rows in _grouped((row for row in case if row["role"] != "unit"), "framework", "label"):
            by_phase = {row["phase"]: row for row in rows}
            figures = [
                _number(by_phase.get(phase, {}), name, digits)
                for phase in phases
                for name, digits in (("ms", 3), ("relative", 3), ("mib", 1))
            ]
            host = _number(by_phase.get("step", {}), "host_ms", 2)
            lines.append([f" {rows[0]['framework']} {rows[0]['label']}", *figures, host, _remarks(results, rows)])
    return _aligned(lines)


def render(results: Results) -> str:
    lines = [f"{name} {machine[name]} on {machine['device']}" for name, machine in results.machines.items()]
    lines = [
        "; ".join([*lines, *(f"{name} {version}" for name, version in results.versions.items()), results.host]),
        LEGEND,
    ]
    rows = list(results.rows.values())
    for suite in _grouped(rows, "suite"):
        lines += _table(results, suite)
    lines.append("")
    for name, machine in results.machines.items():
        if not machine["on_gpu"]:
            lines.append(f"No GPU for {name}: these are small shapes, and say nothing about the kernels' speed.")
    if checked := [row for row in rows if "loss_error" in row]:
        loss, gradient = (max(row.get(f"{name}_error", 0) for row in checked) for name in ("loss", "gradient"))
        lines.append(f"{len(checked)} results match the plain formula: loss {loss:.0e}, gradient {gradient:.0e}.")
    if targets := sum(len(row["targets"]) for row in rows):
        met = [met for row in rows for _, met in results.verdicts(row)]
        lines.append(f"H100 targets: {sum(met)} met, {len(met) - sum(met)} missed, {targets - len(met)} not measured.")
    if broken := [row for row in rows if row["status"] in ("failed", "not run")]:
        ours = sum(row["role"] != "peer" for row in broken)
        lines.append(f"Failed or not run: {ours} of ours, {len(broken) - ours} of the peers'. The JSON has tracebacks.")
    return "\n".join([*lines, *results.crashes])
