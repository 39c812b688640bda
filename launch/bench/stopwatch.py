"""A plugin for benchmarks. Notes in result.json when each step ended, and how fast this machine multiplies."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import torch

from loratrain.fused.products import product
from loratrain.launch.bench.measure import peak_bytes
from loratrain.plugins import Plugin, Run


@dataclass
class Stopwatch(Plugin):
    def on_start(self, run: Run) -> None:
        run.result["clock"] = [time.time()]

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        run.result["clock"].append(time.time())
        run.result["cuda_peak"] = torch.cuda.max_memory_allocated() if run.device.type == "cuda" else 0
        peak_so_far = run.result["cuda_peak"] or peak_bytes(getrusage(RUSAGE_SELF))
        run.result.setdefault("peaks", []).append(peak_so_far)

    def on_save(self, run: Run, path: Path) -> None:
        run.result.setdefault("saves", []).append(dict(run.result["save_seconds"]))

    def on_export(self, run: Run, path: Path) -> None:
        """The FLOP floor: the speed of the least arithmetic that the gradients need. See docs/performance.md."""
        rows = run.dataset.train
        flops = sum(run.architecture.flops(len(row.tokens), int(row.trained.sum())) for row in rows)
        flops_per_token = flops / rows.lengths().sum() + 6 * run.adapter_weights
        run.result["floor_tokens_per_s"] = run.world_size * matrix_rate(run.device, run.dtype) / flops_per_token


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large product, by the library that training takes. Torch's own choice may be slower."""
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(size, size, device=device).to(dtype)
    seconds = []
    for _ in range(25):
        started = time.perf_counter()
        product(matrix, matrix.T)[0, 0].item()  # reading a value waits for the card
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / statistics.median(seconds)
