"""`loratrain bench save`: how long a checkpoint holds up training, as a share of a step."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA
from loratrain.launch.bench.measure import run_loratrain


@dataclass
class Save:
    """Save after every step of the speed benchmark's workload. Use a quiet machine."""

    data: str = str(EXAMPLE_DATA)
    """A file to train on."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    backend: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    """The backend whose state is gathered."""
    ranks: int = 1
    """How many processes train."""
    steps: int = 4
    """Optimizer steps, over the file's first rows. Medians are reported."""
    batch_size: int = 8
    """Rows in a step."""


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Save, args=argv, prog=prog)
    flags = ["--model.name", bench.model, "--data.path", bench.data, "--data.no-shuffle", "--split.val", 0]
    flags += ["--max-steps", bench.steps, "--batch-size", bench.batch_size, "--backend", bench.backend]
    with tempfile.TemporaryDirectory() as scratch:
        run_loratrain([*flags, "--save-every", 1], Path(scratch), bench.ranks)
        saves = json.loads(Path(scratch, "result.json").read_text())["saves"]
        steps = [json.loads(line) for line in Path(scratch, "metrics.jsonl").read_text().splitlines()]
    step = statistics.median(line["tokens"] / line["tokens_per_s"] for line in steps)
    pause = statistics.median(save["pause"] for save in saves)
    write = statistics.median(save["write"] for save in saves)
    print(f"A step takes {step:.2f} s. A save holds training up for {pause:.3f} s, which is {pause / step:.1%} of it.")
    print(f"The checkpoint is whole on disk {write:.3f} s after the save began.")
