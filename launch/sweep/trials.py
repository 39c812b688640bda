"""A sweep's trials, as its folder has them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from loratrain import InputError, suggestion
from loratrain.config_keys import flag
from loratrain.launch.jobs import result_in
from loratrain.launch.sweep.space import Point
from loratrain.plugins._services import SUCCESSES, final_metrics
from loratrain.plugins.report._page import Shown
from loratrain.prepare.storage import write_json


@dataclass
class Trial:
    """Saved beside its run folder before it starts, so an interrupted one goes on with the same settings."""

    number: int
    point: Point
    settings: dict[str, Any]
    error: str = ""

    def folder(self, output: Path) -> Path:
        return output / f"trial-{self.number:03d}"

    def save(self, output: Path) -> None:
        write_json(self.folder(output).with_suffix(".json"), asdict(self))

    def words(self) -> list[str]:
        return [f"{key}={shown(value)}" for key, value in self.settings.items()]

    def flags(self) -> list[str]:
        """A word would split a list's items at their commas."""
        flags = []
        for key, value in self.settings.items():
            if isinstance(value, list) and value:
                flags.append(flag(key))
                flags += [",".join(item) if isinstance(item, list) else str(item) for item in value]
            else:
                flags.append(f"{key}={shown(value)}")
        return flags

    def is_done(self, output: Path) -> bool:
        return not self.error and result_in(self.folder(output)).get("status") in SUCCESSES

    def metrics(self, output: Path) -> dict[str, float | None]:
        """Each at its last value, which is what W&B goes by too. None where that is not finite."""
        if not self.is_done(output):
            return {}
        run = Shown.read(self.folder(output))
        metrics = {name: points[-1][1] for name, points in run.curves.items()} | final_metrics(run.result)
        return dict(metrics | run.result.get("last", {}) | run.result.get("test", {}))

    def score(self, output: Path, metric: str) -> float | None:
        return self.metrics(output).get(metric)


def check_metric(metric: str, trials: Iterable[Trial], output: Path) -> None:
    known: dict[str, Any] = {}
    for trial in trials:
        known |= trial.metrics(output)
        if metric in known:
            return
    if known:
        raise InputError(f"No metric {metric}.{suggestion(metric, known)} There are: {', '.join(known)}.")


def shown(value: Any) -> str:
    return f"[{','.join(map(shown, value))}]" if isinstance(value, list) else str(value)


def read_all(output: Path) -> dict[int, Trial]:
    trials = []
    for path in output.glob("trial-*.json"):
        if not path.stem.removeprefix("trial-").isdigit():
            continue
        try:
            trials.append(Trial(**json.loads(path.read_bytes())))
        except (OSError, ValueError, TypeError):
            raise InputError(f"{path} is damaged. Remove it and its folder, and that trial runs again.") from None
    return {trial.number: trial for trial in sorted(trials, key=lambda trial: trial.number)}
