"""`loratrain bench scaling`: tokens/s and efficiency against the number of ranks, for each backend."""

import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from loratrain import InputError
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA
from loratrain.launch.bench.measure import run_loratrain


@dataclass
class Scaling:
    """Measure how speed grows with ranks, at the same global batch. Use a quiet machine."""

    ranks: tuple[int, ...] = (1, 2)
    """The rank counts to try. Efficiency is relative to the smallest."""
    backends: tuple[Literal["ddp", "fsdp", "deepspeed"], ...] = ("ddp", "fsdp", "deepspeed")
    """The backends to try."""
    data: str = str(EXAMPLE_DATA)
    """A file to train on."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    steps: int = 2
    """Optimizer steps in a run, over the file's first rows."""
    batch_size: int = 16
    """Rows in a step, over all ranks."""
    threads: int = 1
    """CPU threads of each rank."""
    repeats: int = 1
    """Alternating runs of each setting. Medians are reported."""
    output: Path = Path("scaling.png")
    """The plot. Its figures go beside it, as JSON."""


def measure(bench: Scaling) -> list[dict[str, Any]]:
    flags = ["--model.name", bench.model, "--data.path", bench.data, "--data.no-shuffle", "--split.val", 0]
    flags += ["--max-steps", bench.steps, "--batch-size", bench.batch_size, "--speed.threads", bench.threads]
    counts = sorted(set(bench.ranks))
    settings = list(itertools.product(dict.fromkeys(bench.backends), counts))
    speeds: dict[tuple[str, int], list[float]] = {setting: [] for setting in settings}
    for _ in range(bench.repeats):
        for backend, ranks in settings:
            with tempfile.TemporaryDirectory() as folder:
                speed = run_loratrain([*flags, "--backend", backend], Path(folder), ranks).tokens_per_s
            speeds[backend, ranks].append(speed)
            print(f"{backend} on {ranks}: {speed:,.0f} tokens/s", file=sys.stderr)
    rows = []
    for backend, ranks in settings:
        speed = statistics.median(speeds[backend, ranks])
        speedup = speed / statistics.median(speeds[backend, counts[0]])
        rows.append(
            {
                "backend": backend,
                "ranks": ranks,
                "tokens_per_s": speed,
                "speedup": speedup,
                "efficiency": speedup * counts[0] / ranks,
            }
        )
    return rows


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    speed_axes, efficiency_axes = figure.subplots(1, 2)
    _draw(speed_axes, rows, "tokens_per_s", "tokens/s")
    _draw(efficiency_axes, rows, "efficiency", "efficiency")
    efficiency_axes.yaxis.set_major_formatter(PercentFormatter(1))
    efficiency_axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def _draw(axes: Any, rows: list[dict[str, Any]], key: str, label: str) -> None:
    """One line for each backend."""
    counts = sorted({row["ranks"] for row in rows})
    backends = dict.fromkeys(row["backend"] for row in rows)
    for backend, marker in zip(backends, ("o", "s", "^"), strict=False):
        axes.plot(counts, [row[key] for row in rows if row["backend"] == backend], marker=marker, label=backend)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.set(xlabel="ranks", ylabel=label, ylim=(0, 1.1 * max(row[key] for row in rows)))
    axes.grid(alpha=0.3)


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Scaling, args=argv, prog=prog)
    if not importlib.util.find_spec("matplotlib"):
        raise InputError('The plot needs matplotlib. In the checkout, run: pip install -e ".[bench]"')
    if not bench.ranks or not bench.backends or min(*bench.ranks, bench.repeats) < 1:
        raise InputError("--ranks and --backends need a value each, and --ranks and --repeats must be at least 1.")
    if bench.output.suffix not in (".png", ".svg", ".pdf") or not bench.output.parent.is_dir():
        raise InputError(f"--output {bench.output} must be a .png, .svg or .pdf in a folder that exists.")
    cores = os.cpu_count() or 1
    title = f"{Path(bench.model).name}, {bench.batch_size} rows a step, {bench.threads} thread(s) a rank, {cores} cores"
    if max(bench.ranks) * bench.threads > cores:
        print(
            f"notice: past {cores} threads in all, ranks share cores, and efficiency falls for that reason.",
            file=sys.stderr,
        )
    rows = measure(bench)
    bench.output.with_suffix(".json").write_text(json.dumps(rows, indent=2) + "\n")
    plot(rows, title, bench.output)
    print(f"{'backend':12}{'ranks':>6}{'tokens/s':>10}{'speed-up':>10}{'efficiency':>12}")
    for row in rows:
        print("{backend:12}{ranks:6}{tokens_per_s:10,.0f}{speedup:9.2f}x{efficiency:12.0%}".format(**row))
    print(f"Plot: {bench.output}")
