"""A plugin for `bench context`. Notes in result.json by how much each rank's memory rose in the last pass.

The pass before it has paged in the weights and made the gradients, so those are not counted.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import torch

from loratrain.backends.ranks import from_all_ranks
from loratrain.data import Batch
from loratrain.plugins import Plugin, Run


def peak_bytes(device: torch.device) -> int:
    """Since the last reset: allocated on a card, or resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


@dataclass
class PassPeak(Plugin):
    all_ranks = True

    def __post_init__(self) -> None:
        self.before = 0
        self.rise = 0

    def on_pass(self, run: Run, batch: Batch, outputs: dict[str, torch.Tensor]) -> None:
        self.rise = peak_bytes(run.device) - self.before
        reset_peak(run.device)
        self.before = peak_bytes(run.device)

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        run.result["pass_peaks"] = from_all_ranks(self.rise)
