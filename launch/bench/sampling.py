"""`loratrain bench sampling`: how fast rollouts are sampled under each backend, against the first."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from loratrain import InputError
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA
from loratrain.launch.bench.load import BACKENDS as SHARDED
from loratrain.launch.bench.measure import HERE, launcher, run_process

BACKENDS = {"ddp": ["--backend", "ddp"], **SHARDED}


@dataclass
class Sampling:
    """Measure sampled tokens/s over all ranks, with an adapter and the model's stop tokens. Use a quiet machine."""

    backends: tuple[Literal["ddp", "fsdp", "zero3"], ...] = ("ddp", "fsdp", "zero3")
    """The backends to try. Ratios are against the first."""
    ranks: int = 2
    """How many processes share the prompts."""
    data: str = str(EXAMPLE_DATA)
    """A file of conversations, whose first prompts are answered."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    quant: Literal["none", "nf4"] = "none"
    """Of the base."""
    prompts: int = 4
    """In a rollout, over all ranks."""
    samples: int = 8
    """Answers to each prompt."""
    tokens: int = 64
    """The longest answer."""
    repeats: int = 3
    """Alternating runs of each. Medians are reported."""


def tokens_per_s(bench: Sampling, backend: str) -> float:
    flags: list[Any] = ["--model.name", bench.model, "--data.path", bench.data, "--quant.type", bench.quant]
    flags += ["--split.val", 0, "--compile.mode", "off", *BACKENDS[backend], "--plugins", HERE / "timed_rollout.py"]
    for name in ("prompts", "samples", "tokens"):
        flags += [f"--timed-rollout.{name}", getattr(bench, name)]
    with tempfile.TemporaryDirectory() as folder:
        run_process([*launcher(bench.ranks), *flags, "--output-dir", folder], {})
        return float(json.loads(Path(folder, "result.json").read_text())["sampled_tokens_per_s"])


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Sampling, args=argv, prog=prog)
    if not bench.backends or min(bench.ranks, bench.repeats) < 1:
        raise InputError("--backends needs a value, and --ranks and --repeats must be at least 1.")
    runs: dict[str, list[float]] = {backend: [] for backend in bench.backends}
    for _ in range(bench.repeats):
        for backend, speeds in runs.items():
            speeds.append(tokens_per_s(bench, backend))
    print(f"{'backend':10}{'tokens/s':>10}{'ratio':>8}")
    for backend, speeds in runs.items():
        speed = statistics.median(speeds)
        print(f"{backend:10}{speed:10,.1f}{speed / statistics.median(runs[bench.backends[0]]):7.2f}x")
