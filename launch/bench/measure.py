"""Runs one contestant in a fresh process, and reads its time, memory and losses."""

import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.launch.jobs import train_command

HERE = Path(__file__).resolve().parent


@dataclass
class Measurement:
    tokens_per_s: float  # real tokens, from the start of the first step to the end of the last
    peak_bytes: float  # resident, of the largest process; on CUDA, allocated on the card
    start_s: float  # from launch to the start of the first step
    losses: list[float]
    floor_share: float = 0.0  # of the speed that the least FLOPs would reach at the rate of a large product

    @classmethod
    def median(cls, runs: Sequence["Measurement"]) -> "Measurement":
        """Of each figure. The losses are the first run's."""
        names = [name for name in vars(runs[0]) if name != "losses"]
        figures = {name: statistics.median(getattr(run, name) for run in runs) for name in names}
        return cls(**figures, losses=runs[0].losses)


def run_process(command: Sequence[Any], environment: Mapping[str, str]) -> tuple[float, int]:
    """Returns when it was launched, and its peak resident bytes."""
    with tempfile.TemporaryFile("w+") as log:
        launched = time.time()
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=log, stderr=log, env={**os.environ, **quiet, **environment}
        )
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            process.terminate()
            raise
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            output = log.read()
            if process.returncode == InputError.exit_status:
                raise InputError(output.rpartition("error: ")[2].strip())
            raise ChildProcessError(
                f"{Path(command[0]).name} ended with status {process.returncode}:\n{output[-3000:]}"
            )
    return launched, peak_bytes(usage)


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def launcher(ranks: int) -> list[Any]:
    """The training command without its first word, Python, which `run_process` adds."""
    return train_command(ranks)[1:]


def run_loratrain(
    flags: Sequence[Any], folder: Path, ranks: int = 1, plugins: Sequence[Any] = (), warm_steps: int = 0
) -> Measurement:
    command = [*launcher(ranks), *flags, "--output-dir", folder]
    launched, peak = run_process([*command, "--plugins", HERE / "stopwatch.py", *plugins], {})
    result = json.loads((folder / "result.json").read_text())
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    result["losses"] = [step["loss"] for step in steps]
    result["clock"] = result["clock"][warm_steps:]
    timed_tokens = sum(step["tokens"] for step in steps[warm_steps:])
    return measurement(result, launched, peak, timed_tokens)


def measurement(result: dict[str, Any], launched: float, peak: int, tokens: int) -> Measurement:
    clock = result["clock"]  # the start of the first step, and the end of each
    tokens_per_s = tokens / (clock[-1] - clock[0])
    return Measurement(
        tokens_per_s=tokens_per_s,
        peak_bytes=result["cuda_peak"] or peak,
        start_s=clock[0] - launched,
        losses=result["losses"],
        floor_share=tokens_per_s / result.get("floor_tokens_per_s", math.inf),
    )
