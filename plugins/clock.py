"""Saves by the clock, and stops ahead of a time limit."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from loratrain import limits
from loratrain.plugins import Plugin, Run

EXIT_SECONDS = 15  # for the imports before the clock starts, and the exit
SAVED_BYTES = 12  # of a weight and its two moments
SLOW_DISK = 5e7  # bytes a second, until a save has been timed


@dataclass
class Clock(Plugin):
    """Checkpoints by minutes, and a wall-clock limit."""

    save_minutes: float = limits(30.0, 0)
    """Save when the last checkpoint is this old; 0 for never."""
    limit_minutes: float | None = limits(None, 1e-9)
    """Save and end as preempted in time to be gone after this long."""

    def __post_init__(self) -> None:
        self.alarm: threading.Timer | None = None
        self.longest_step = 0.0

    def on_setup(self, run: Run) -> None:
        self.started = time.monotonic()

    def on_start(self, run: Run) -> None:
        self.saved = time.monotonic()
        if "save_seconds" in run.result:
            self.save_seconds: float = max(run.result["save_seconds"].values())
        else:
            tenth_of_the_limit = 60 * (self.limit_minutes or 0) / 10
            self.save_seconds = min(SAVED_BYTES * run.adapter_weights / SLOW_DISK, tenth_of_the_limit)
        self.set_alarm(run)

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        self.longest_step = max(self.longest_step, metrics["tokens"] / metrics["tokens_per_s"])
        if self.save_minutes and time.monotonic() - self.saved >= 60 * self.save_minutes:
            self.saved = time.monotonic()
            run.request_save()
        self.set_alarm(run)

    def on_save(self, run: Run, path: Path) -> None:
        self.saved = time.monotonic()
        self.save_seconds = max(run.result["save_seconds"].values())

    def on_end(self, run: Run, status: str) -> None:
        if self.alarm:
            self.alarm.cancel()

    def set_alarm(self, run: Run) -> None:
        """A timer, so that it also goes off inside a long step. Another save may be in flight by then."""
        if not self.limit_minutes:
            return
        if self.alarm:
            self.alarm.cancel()
        limit = 60 * self.limit_minutes
        reserve = min(EXIT_SECONDS, limit / 3) + self.longest_step + 2 * self.save_seconds
        seconds_left = self.started + limit - reserve - time.monotonic()
        self.alarm = threading.Timer(seconds_left, run.request_stop, ["preempted"])
        self.alarm.daemon = True
        self.alarm.start()
