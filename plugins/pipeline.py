"""Lets `loratrain pipeline` see how far training is, and approve or reject it."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import run_id
from loratrain.prepare.storage import as_json


@dataclass
class Pipeline(Plugin):
    """Added by the pipeline itself, whose folder is in LORATRAIN_JOB. Without that, it does nothing."""

    reads_metrics = True

    def on_plan(self, run: Run) -> None:
        self.folder = Path(os.environ["LORATRAIN_JOB"]) if "LORATRAIN_JOB" in os.environ else None
        self.seen: dict[str, Any] = {"run_id": run_id(run)[:8], "total_steps": run.total_steps}
        if self.folder:  # the test split is for the stored model
            run.dataset.test.numbers = run.dataset.test.numbers[:0]

    def on_start(self, run: Run) -> None:
        self.on_step(run, {})

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        if not self.folder:
            return
        self.seen |= metrics | {"step": run.step}
        partial = self.folder / "progress.partial"
        partial.write_text(json.dumps(as_json(self.seen)))
        partial.replace(self.folder / "progress.json")
        with contextlib.suppress(OSError, ValueError):  # there are no orders yet
            orders = json.loads((self.folder / "orders.json").read_bytes())
            if orders["stop"] in ("approved", "rejected") and run.step >= orders["step"]:
                run.request_stop(orders["stop"])

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        self.on_step(run, metrics)
