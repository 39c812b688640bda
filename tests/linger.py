"""A plugin that keeps rank 1 alive after its run, until a test removes the file `lingering`."""

import atexit
import os
import time
from dataclasses import dataclass
from pathlib import Path

from loratrain.plugins import Plugin


def linger():
    sign = Path("lingering")
    sign.touch()
    while sign.exists():
        time.sleep(0.1)


@dataclass
class Linger(Plugin):
    def on_plan(self, run):
        if os.environ["RANK"] == "1":
            atexit.register(linger)
