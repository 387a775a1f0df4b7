"""The README's chart: a step's time at the smallest and largest vocabulary, and from hidden states."""

from pathlib import Path
from typing import Any

from harness.measure import Row
from harness.report import Results
from workloads.cases import OURS, Shape

COLOURS = {"torch": "#e4572e", "jax": "#2e6fdb", "peer": "#aab1ba"}


def _panels(results: Results) -> list[list[Row]]:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in results.rows.values():
        if "relative" in row and row["phase"] == "step" and (row["label"] == OURS or row["role"] == "peer"):
            cases.setdefault((row["suite"], row["case"]), []).append(row)

    def fullest(suite: str) -> list[list[Row]]:
        """The cases of the first dtype and batch size that was run."""
        found = [rows for (name, _), rows in cases.items() if name == suite]
        alike = ("dtype", "prompts")
        return [rows for rows in found if all(rows[0]["shape"][k] == found[0][0]["shape"][k] for k in alike)]

    loss = sorted(fullest("loss"), key=lambda rows: rows[0]["shape"]["vocab"])
    return [*loss[:1], *loss[1:][-1:], *fullest("linear")[:1]]


def _name(row: Row) -> str:
    if row["label"] == OURS:
        return f"grpo_{row['framework']}"
    twin = {"torch": "PyTorch", "jax": "JAX"}[row["framework"]]
    name = f"full logits, {twin}" if row["label"] == "full logits" else row["label"]
    return f"{name}*" if row["framework"] == "torch" and row.get("lengths") == "fixed" else name


def _draw_panel(axes: Any, rows: list[Row]) -> None:
    rows, shape = sorted(rows, key=lambda row: row["ms"]), Shape(**rows[0]["shape"])
    colours = [COLOURS[row["framework"] if row["label"] == OURS else "peer"] for row in rows]
    # A very slow peer runs off the axis, so that the others stay readable.
    longest = min(rows[-1]["ms"], 4 * rows[0]["ms"])
    bars = axes.barh(list(map(_name, rows)), [min(row["ms"], longest) for row in rows], 0.7, color=colours)
    labels = [f"{row['ms']:.{2 if row['ms'] < 10 else 1}f} ms" for row in rows]
    for i, row in enumerate(rows):
        if shape.hidden and row["mib"] is not None:
            labels[i] += f", {row['mib'] / 1024:.1f} GiB"
        if row["ms"] > longest:
            axes.text(0.9 * longest, i, "//", color="white", size=17, weight="bold", ha="center", va="center")
    axes.bar_label(bars, labels, padding=3, size=9)
    source = f"hidden states, H={shape.hidden:,}" if shape.hidden else "logits"
    axes.set_title(f"From {source}\n{shape.rows:,} tokens, V={shape.vocab:,}", size=10, loc="left")
    axes.set(xlim=(0, longest * (1.85 if shape.hidden else 1.4)), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = _panels(results)
    if not panels:
        raise ValueError("The chart needs timed steps from the loss or the linear suite.")
    widths = [4.6 if rows[0]["shape"]["hidden"] else 3.5 for rows in panels]
    figure = Figure(figsize=(max(sum(widths), 7), 3.4), layout="constrained", facecolor="white")
    grid = figure.subplots(1, len(panels), squeeze=False, width_ratios=widths)
    for axes, rows in zip(grid[0], panels, strict=True):
        _draw_panel(axes, rows)
    device = ", ".join(dict.fromkeys(machine["device"] for machine in results.machines.values()))
    dtype = panels[0][0]["shape"]["dtype"]
    figure.suptitle(f"GRPO loss, forward and backward ({device}, {dtype}; shorter is better)", size=11)
    figure.supxlabel("PyTorch gets a new length at each step, except where marked *. JAX gets one length.", size=8)
    # Without a date or random ids, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "grpo"}):
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
