"""`loratrain bench context`: a rank's peak activation memory, with a row on one rank and split over several."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA
from loratrain.launch.bench.measure import HERE, launcher, run_process
from loratrain.launch.bench.workloads import long_rows, write_rows
from loratrain.prepare.dataset import prepare

# glibc then maps each tensor by itself, and unmaps it when it is freed, so what is resident is what is in use.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}


@dataclass
class Context:
    """Measure how far one pass raises a rank's memory, with --context-parallel and without. Needs Linux.

    That is all that forward and backward allocate, with gathered keys and the buffers of collectives. On a CPU it is
    resident memory, and on a card allocated memory.
    """

    data: str = str(EXAMPLE_DATA)
    """A file whose text the rows are made of."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    tokens: int = 8192
    """The row's length."""
    ranks: int = 2
    """How many it is split over."""
    checkpoint_layers: tuple[Literal["0", "all"], ...] = ("0", "all")
    """Each is measured in turn."""
    tile_tokens: int = 0
    """As in training."""


def _measure(flags: list[Any], ranks: int, folder: Path) -> tuple[int, float]:
    """The highest of the ranks' peaks, and the loss."""
    flags = [*flags, "--context-parallel", ranks, "--output-dir", folder, "--plugins", HERE / "pass_peak.py"]
    run_process([*launcher(ranks), *flags], RETURN_FREED_MEMORY)
    peaks = json.loads((folder / "result.json").read_text())["pass_peaks"]
    return max(peaks), json.loads((folder / "metrics.jsonl").read_text())["loss"]


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Context, args=argv, prog=prog)
    if sys.platform != "linux":
        raise InputError("bench context reads a process's peak memory from /proc, which only Linux has.")
    if min(bench.ranks, bench.tokens) < 2:
        raise InputError("--ranks and --tokens must be at least 2.")
    flags: list[Any] = ["--model.name", bench.model, "--split.val", "0", "--compile.mode", "off"]
    source = prepare(parse([*flags, "--data.path", bench.data]))

    print(f"One pass over a row of {bench.tokens:,} tokens, on the rank that needs the most:")
    print(f"{'checkpointed':14}{'1 rank':>12}{f'{bench.ranks} ranks':>12}{'ratio':>8}   losses")
    with tempfile.TemporaryDirectory() as scratch:
        file = write_rows(Path(scratch, "long.jsonl"), long_rows(source, 2, bench.tokens))
        flags += ["--data.path", file, "--data.max-length", bench.tokens, "--tile-tokens", bench.tile_tokens]
        flags += ["--batch-size", 2, "--micro-tokens", 1, "--speed.no-share-prefix"]  # two passes, of a row each
        flags += ["--without", "memory", "report"]  # the first would have glibc keep what is freed
        for layers in bench.checkpoint_layers:
            these = [*flags, "--checkpoint-layers", layers]
            whole, whole_loss = _measure(these, 1, Path(scratch, f"whole-{layers}"))
            split, split_loss = _measure(these, bench.ranks, Path(scratch, f"split-{layers}"))
            sizes = f"{whole / 1e6:9,.0f} MB{split / 1e6:9,.0f} MB"
            print(f"{layers:14}{sizes}{split / whole:8.2f}   {whole_loss:.5f}, {split_loss:.5f}", flush=True)
