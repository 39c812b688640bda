"""Logs to MLflow."""

import os
import re
import time
from dataclasses import dataclass
from typing import Any

from loratrain.plugins.trackers._tracker import Start, Tracker

STATUSES = {"failed": "FAILED", "preempted": "KILLED", "killed": "KILLED"}


@dataclass
class Mlflow(Tracker):
    """Reads MLFLOW_TRACKING_URI and the client's other variables. Without it, writes to ./mlflow.db."""

    experiment: str | None = None
    """Default: MLFLOW_EXPERIMENT_NAME, or loratrain."""

    package = "mlflow"

    def open(self, start: Start) -> str:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own seven take four minutes to fail
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        uri = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "loratrain")
        self.client = MlflowClient(uri)
        known = self.client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self.client.create_experiment(name)
        earlier = self.client.search_runs([experiment], f"tags.loratrain_id = '{start.id}'")
        run = (
            earlier[0] if earlier else self.client.create_run(experiment, None, {"loratrain_id": start.id}, start.name)
        )
        self.id, logged = run.info.run_id, run.data.params
        self.client.update_run(self.id, "RUNNING")
        # A parameter can't be changed, so what a resume changes becomes a tag.
        settings = {allowed(key): str(value)[:5000] for key, value in start.settings.items()}
        changed = [
            key for key in logged if settings.get(key, logged[key]) != logged[key] or f"now.{key}" in run.data.tags
        ]
        new = [Param(key, value) for key, value in settings.items() if key not in logged]
        self.client.log_batch(
            self.id, params=new, tags=[RunTag(f"now.{key}", settings.get(key, "")) for key in changed]
        )
        return f"run {self.id} at {uri}"

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self.client.log_batch(self.id, [Metric(allowed(name), value, now, step) for name, value in metrics.items()])

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self.client.log_dict(self.id, {"samples": samples}, f"samples/step-{step:06d}.json")

    def close(self, status: str) -> None:
        self.client.set_tag(self.id, "status", status)
        self.client.set_terminated(self.id, STATUSES.get(status, "FINISHED"))


def allowed(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
