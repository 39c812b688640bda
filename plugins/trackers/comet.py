"""Logs to Comet."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain.plugins.trackers._tracker import Start, Tracker


@dataclass
class Comet(Tracker):
    """Reads COMET_API_KEY and the client's other variables."""

    project: str | None = None
    """Default: COMET_PROJECT_NAME, or loratrain."""
    workspace: str | None = None
    """Default: the key's own."""
    offline: bool = False
    """Write archives for `comet upload` to comet/ in the run folder."""

    package = "comet_ml"

    def open(self, start: Start) -> str:
        os.environ.setdefault("COMET_ERROR_TRACKING_ENABLE", "false")
        os.environ.update(COMET_DISABLE_AUTO_LOGGING="1", COMET_AUTO_LOG_ENV_DETAILS="false")
        import comet_ml

        folder = str(Path(start.folder, "comet"))
        config = comet_ml.ExperimentConfig(
            name=start.name,
            offline_directory=folder,
            # Its details of the environment would ask a cloud's metadata address, and may hold secrets.
            log_env_details=False,
            log_git_metadata=False,
            log_git_patch=False,
            log_code=False,
            auto_output_logging=False,
            parse_args=False,
        )
        self.client = comet_ml.start(
            project_name=self.project or os.environ.get("COMET_PROJECT_NAME", "loratrain"),
            workspace=self.workspace,
            experiment_key=start.id,
            mode="get_or_create",
            online=not self.offline,
            experiment_config=config,
        )
        if not self.client.alive:  # it reports most faults only to its log
            raise ConnectionError("Comet did not start the experiment. Check COMET_API_KEY and the connection")
        self.client.log_parameters(start.settings)
        return f"offline, in {folder}" if self.offline else str(self.client.url)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.client.log_metrics(metrics, step=step)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        for sample in samples:
            self.client.log_text(sample["answer"], step=step, metadata={"prompt": sample["prompt"]})

    def close(self, status: str) -> None:
        self.client.log_other("status", status)
        self.client.end()
