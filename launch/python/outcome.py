"""What `fit` returns, or raises after a signal."""

import contextlib
import json
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loratrain import Preempted
from loratrain.launch.jobs import result_in


@dataclass(frozen=True)
class Outcome:
    status: str
    """finished, early_stopped, approved or rejected; or preempted, if a plugin or the clock asked for that."""
    folder: Path
    """The run folder. `loratrain.load` takes it."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of metrics.jsonl: one for each step and each validation, those before a resume included."""
    result: dict[str, Any] = field(repr=False)
    """What result.json holds."""

    @classmethod
    def read(cls, status: str, folder: Path) -> "Outcome":
        path = folder / "metrics.jsonl"
        metrics = []
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            with contextlib.suppress(ValueError):  # a kill may have cut a line short
                metrics.append(json.loads(line))
        return cls(status, folder.absolute(), metrics, result_in(folder))


def interruption(received: int, outcome: Outcome | None) -> BaseException:
    """Raised once the run has saved, so that a loop over several runs, or a notebook's next cell, does not go on."""
    if outcome is None:
        message = "The run was stopped before it saved. The same call goes on from its last checkpoint, if it has one."
    elif outcome.status == "preempted":
        message = f"The run has saved step {outcome.result.get('step')} in {outcome.folder}. The same call goes on."
    else:
        message = f"The run in {outcome.folder} had {outcome.status} already. The same call returns its result."
    if received == signal.SIGINT:
        return KeyboardInterrupt(message)
    return Preempted(f"{signal.Signals(received).name}: {message}")
