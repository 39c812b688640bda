"""Logs to Weights & Biases."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain.plugins.trackers._tracker import Start, Tracker, plain_name


@dataclass
class Wandb(Tracker):
    """Reads WANDB_API_KEY, WANDB_MODE and the client's other variables."""

    project: str | None = None
    """Default: WANDB_PROJECT, or loratrain."""
    entity: str | None = None
    """The user or team."""
    group: str | None = None
    """Runs of one group are shown together."""
    tags: tuple[str, ...] = ()
    """Labels for the run."""

    package = "wandb"

    def open(self, start: Start) -> str | None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.client = wandb.init(
            project=self.project or os.environ.get("WANDB_PROJECT", "loratrain"),
            entity=self.entity,
            group=self.group,
            tags=self.tags or None,
            name=start.name,
            id=os.environ.get("WANDB_RUN_ID", start.id),  # a sweep's agent names the run
            resume="allow",
            dir=os.environ.get("WANDB_DIR", start.folder),
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=start.folder_is_secret,  # its details of the environment have the folder's path
            ),
        )
        self.client.config.update(start.settings, allow_val_change=True)
        # W&B drops a step below its last, as after going back to a checkpoint. So our step is a metric of its own.
        self.client.define_metric("*", step_metric="step")
        return str(self.client.url or f"offline, in {Path(self.client.dir).parent}")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if "WANDB_SWEEP_ID" in os.environ:  # a sweep file names its metric as metrics.jsonl does
            metrics = metrics | {plain_name(name): value for name, value in metrics.items()}
        self.client.log(metrics | {"step": step})

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        import wandb

        columns = ["step", "prompt", "answer"]
        rows = [[sample["step"], sample["prompt"], sample["answer"]] for sample in samples]
        self.client.log({"samples": wandb.Table(columns, rows), "step": step})

    def close(self, status: str) -> None:
        import wandb

        self.client.summary["status"] = status
        self.client.finish(exit_code=1 if status in ("failed", "killed") else 0)
        wandb.teardown()
