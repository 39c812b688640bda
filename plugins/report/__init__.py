"""Writes report.html: curves, data, samples and settings, in one file that needs no network."""

import time
from dataclasses import dataclass
from pathlib import Path

from loratrain.plugins import Plugin, Run
from loratrain.plugins.report._page import Shown, page
from loratrain.prepare.storage import write_text

LEAST_SECONDS = 60  # between two reports during training


@dataclass
class Report(Plugin):
    """Writes report.html in the run folder: at the end, and at saves that are a minute or more apart."""

    best_effort = True

    def __post_init__(self) -> None:
        self.written: float | None = None  # by time.monotonic(); at first, when training began

    def on_start(self, run: Run) -> None:
        run.result["data"] = run.dataset.report
        self.written = time.monotonic()

    def on_save(self, run: Run, path: Path) -> None:
        if self.written and time.monotonic() - self.written >= LEAST_SECONDS:
            self.write(run, "running")

    def on_end(self, run: Run, status: str) -> None:
        if self.written:  # else the folder was left as it was
            self.write(run, status)

    def write(self, run: Run, status: str) -> None:
        shown = Shown.read(run.folder, run.summary(status))
        write_text(run.folder / "report.html", page([shown]))
        self.written = time.monotonic()
