"""Time and memory of the GRPO loss in both frameworks, beside its peers and its targets on an H100.

Every contender's loss and gradient are checked against the same plain formula before it is timed. The exit
status is 1 if one of ours fails; a missed target or a failing peer only shows in the tables. The default
shapes need an 80 GB GPU. Without a GPU, small ones run instead.
"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from harness import chart, timing, workers
from harness.report import Results, render
from workloads.cases import SUITES, Selection, Shape

FRAMEWORKS = ("torch", "jax")
DTYPES = ("bfloat16", "float16", "float32")


def _configs(text: str) -> list[Shape]:
    shapes = []
    for config in filter(str.strip, text.split(";")):
        sizes = [int(size) if size.strip().isdecimal() else 0 for size in config.split(",")]
        if len(sizes) != 4 or sizes[0] < 1 or min(sizes[1:]) < 2:
            raise argparse.ArgumentTypeError(
                f"expected prompts,samples,tokens,vocabulary with the last three at least 2, got {config!r}"
            )
        shapes.append(Shape(sizes[0], sizes[1], sizes[2], sizes[3]))
    return shapes


def _some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}, got {text!r}")
        return names

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--configs",
        type=_configs,
        help='"prompts,samples,tokens,vocabulary;..." for loss, rollouts, single_pass and ratio_kl',
    )
    add(
        "--suites",
        type=_some_of(SUITES),
        help=f"some of {','.join(SUITES)} (default: all; with --configs, loss)",
    )
    add("--ratio-kl", action="store_true", help="time ratio_kl alone, or after the given --suites")
    add("--frameworks", type=_some_of(FRAMEWORKS), help="torch,jax (default: those installed)")
    add(
        "--dtypes",
        type=_some_of(DTYPES),
        default=DTYPES[:2],
        help="loss and ratio_kl run all; the others the first",
    )
    add("--peer-dtypes", type=_some_of(DTYPES), help="where peers run (default: the first of --dtypes)")
    add("--no-peers", action="store_true", help="time only ours")
    add("--seconds", type=float, default=0.2, help="time spent on each figure (default: %(default)s)")
    add("--workers", type=int, help="processes that compile at once, each with about 1 GB of GPU memory")
    add("--output", type=Path, default=Path("benchmark_results.json"), help="rewritten after every row")
    add("--chart", type=Path, help="draw the chart into this .svg or .png")
    add(
        "--from-json",
        type=Path,
        nargs="+",
        help="report saved results instead; later files replace earlier rows",
    )
    return parser


def _worker_counts(frameworks: Sequence[str], total: int | None) -> dict[str, int]:
    if total is None:
        has_gpu = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
        total = min((os.cpu_count() or 1) - 1, 15) if has_gpu else 1
    # JAX has more to compile.
    weights = {name: 2 if name == "jax" else 1 for name in frameworks}
    return {name: max(total * weight // sum(weights.values()), 1) for name, weight in weights.items()}


def _measure(args: argparse.Namespace, frameworks: Sequence[str]) -> Results:
    suites = args.suites or ([] if args.ratio_kl else ["loss"] if args.configs else SUITES)
    selection = Selection(
        suites=[*suites, "ratio_kl"] if args.ratio_kl else suites,
        configs=args.configs or (),
        dtypes=args.dtypes,
        peer_dtypes=() if args.no_peers else args.peer_dtypes or args.dtypes[:1],
    )
    results = Results(host=timing.host_speed())
    for package in ("triton", "liger-kernel", "trl"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            results.versions[package] = metadata.version(package)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    # A run that is told to stop still ends its workers and prints what it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        counts = _worker_counts(frameworks, args.workers)
        workers.run(results, counts, selection, args.seconds, lambda: results.save(args.output))
    return results


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    frameworks = args.frameworks or [name for name in FRAMEWORKS if find_spec(name)]
    if not args.from_json and not (frameworks and all(map(find_spec, frameworks))):
        parser.error("a framework is missing: pip install '.[benchmarks]', or choose one with --frameworks")
    if args.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib. Install it, or draw the chart later with --from-json")
    if not args.seconds > 0:
        parser.error(f"--seconds must be above 0, got {args.seconds}")
    results = Results.load(args.from_json) if args.from_json else _measure(args, frameworks)
    print(render(results), flush=True)
    if args.chart:
        try:
            chart.draw(results, args.chart)
        except (ValueError, OSError) as error:
            sys.exit(f"No chart: {error}")
    return int(results.failed() or not results.rows)


if __name__ == "__main__":
    sys.exit(main())
