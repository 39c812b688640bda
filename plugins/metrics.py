"""Writes metrics.jsonl: a line for each step and each validation, as it happens."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

from loratrain.plugins import Plugin, Run
from loratrain.prepare.storage import flush, write_text


@dataclass
class Metrics(Plugin):
    """Writes metrics.jsonl in the run folder."""

    reads_metrics = True

    def on_start(self, run: Run) -> None:
        """Drops the lines of steps that are about to be made again, and a line that a kill cut short."""
        path = run.folder / "metrics.jsonl"
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        last_validated = run.result.get("last", {}).get("step", -1)
        kept = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                metrics = json.loads(line)
                is_of_a_step = "lr" in metrics
                if metrics["step"] <= (run.step if is_of_a_step else last_validated):
                    kept.append(line + "\n")
        write_text(path, "".join(kept))

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with (run.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def on_save(self, run: Run, path: Path) -> None:
        flush(run.folder / "metrics.jsonl")  # or a power cut might keep the checkpoint and lose its steps

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        self.on_step(run, metrics)
