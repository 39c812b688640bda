"""A plugin that slows training down for as long as a file exists, so that a test can act in mid-run."""

import time
from dataclasses import dataclass
from pathlib import Path

from loratrain.plugins import Plugin


@dataclass
class Pace(Plugin):
    file: str = "slow"
    seconds: float = 0.2

    def on_step(self, run, metrics):
        time.sleep(self.seconds * Path(self.file).exists())
