"""A plugin for `bench diloco`. Notes in result.json, at each step, the time and the bytes that the link has carried."""

import time
from dataclasses import dataclass
from pathlib import Path

from loratrain.launch.bench.link import DEVICE
from loratrain.plugins import Plugin, Run


@dataclass
class LinkMeter(Plugin):
    alone: tuple[int, ...] = ()
    """Which of how many replicas this is, for one that never syncs."""

    def on_setup(self, run: Run) -> None:
        if self.alone:
            run.part = self.alone[0], self.alone[1]

    def on_start(self, run: Run) -> None:
        run.result["last"] = {"step": 0}  # spares the validation before training
        run.result["meter"] = []
        self.on_step(run, {"tokens": 0})

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        lines = Path("/proc/net/dev").read_text().splitlines()
        (counts,) = (line.split(":")[1].split() for line in lines if line.strip().startswith(f"{DEVICE}:"))
        run.result["meter"].append((time.time(), int(counts[0]) + int(counts[8]), metrics["tokens"]))

    all_ranks = True
