"""Logs to MLflow."""

import os
import re
import time
from dataclasses import dataclass
from typing import Any

from loratrain.plugins.trackers._tracker import Start, Tracker

STATUSES = {"failed": "FAILED", "preempted": "KILLED", "killed": "KILLED"}
LONGEST_PARAMETER = 5000  # characters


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

        uri = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        self.client = MlflowClient(uri)
        run = self._find_or_create_run(start)
        self.id = run.info.run_id
        self.client.update_run(self.id, "RUNNING")
        self._log_settings(run, start.settings)
        return f"run {self.id} at {uri}"

    def _find_or_create_run(self, start: Start) -> Any:
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "loratrain")
        experiment = self.client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self.client.create_experiment(name)
        earlier = self.client.search_runs([experiment_id], f"tags.loratrain_id = '{start.id}'")
        if earlier:
            return earlier[0]
        return self.client.create_run(experiment_id, tags={"loratrain_id": start.id}, run_name=start.name)

    def _log_settings(self, run: Any, settings: dict[str, Any]) -> None:
        """A parameter can't be changed, so what a resume changes becomes a tag, now.KEY."""
        from mlflow.entities import Param, RunTag

        texts = {allowed(key): str(value)[:LONGEST_PARAMETER] for key, value in settings.items()}
        params = [Param(key, text) for key, text in texts.items() if key not in run.data.params]
        tags = []
        for key, first_text in run.data.params.items():
            differs = key in texts and texts[key] != first_text
            if differs or f"now.{key}" in run.data.tags:
                tags.append(RunTag(f"now.{key}", texts.get(key, "")))
        self.client.log_batch(self.id, params=params, tags=tags)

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
    """With only the characters that MLflow takes in a name."""
    return re.sub(r"[^\w./ -]", "_", name)
