"""A plugin that slows training down for as long as a file exists, so that a test can act in mid-run."""

import time
from dataclasses import dataclass
from pathlib import Path

from loratrain.plugins import Plugin


@dataclass
class Pace(Plugin):
    file: str = "slow"
    seconds: float = 0.2
    hold_at: int = 0  # the step at which it stays, before that step is logged, until the run is told to stop

    def on_step(self, run, metrics):
        time.sleep(self.seconds * Path(self.file).exists())
        while run.step == self.hold_at and Path(self.file).exists() and not run.wants_stop:
            time.sleep(0.02)
