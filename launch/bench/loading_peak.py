"""A plugin for `bench load`. Samples anonymous memory until the model is loaded, writes the peak, and exits."""

import os
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from loratrain.plugins import Plugin, Run


def anonymous_bytes() -> int:
    (kilobytes,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


@dataclass
class LoadingPeak(Plugin):
    all_ranks = True

    def on_setup(self, run: Run) -> None:
        self.idle = anonymous_bytes()
        self.peak = self.idle
        threading.Thread(target=self.sample, daemon=True).start()

    def sample(self) -> None:
        while True:
            self.peak = max(self.peak, anonymous_bytes())
            time.sleep(0.005)

    def on_start(self, run: Run) -> None:
        peak = max(self.peak, anonymous_bytes())
        (run.folder / f"peak-{run.rank}").write_text(str(peak - self.idle))
        dist.barrier()
        os._exit(0)
