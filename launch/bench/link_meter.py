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

    all_ranks = True

    def on_setup(self, run: Run) -> None:
        if self.alone:
            replica, replicas = self.alone
            run.part = (replica, replicas)

    def on_start(self, run: Run) -> None:
        run.result["last"] = {"step": 0}  # spares the validation before training
        run.result["meter"] = []
        self.on_step(run, {"tokens": 0})

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        run.result["meter"].append((time.time(), _bytes_carried(), metrics["tokens"]))


def _bytes_carried() -> int:
    """Received and sent."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    (line,) = (line for line in lines if line.strip().startswith(f"{DEVICE}:"))
    counters = line.split(":")[1].split()  # eight of receiving and then eight of sending, each with the bytes first
    return int(counters[0]) + int(counters[8])
