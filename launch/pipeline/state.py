"""What a pipeline has done, in RUN/pipeline/state.json. It is saved before each thing that must not be repeated."""

import contextlib
import fcntl
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.prepare.storage import write_json

FORMAT_VERSION = 1


@dataclass
class Attempt:
    provider: str
    machine: str
    hourly: float
    began: float = field(default_factory=time.time)
    ended: float | None = None
    job: str = ""  # the id of what was last started on the machine
    recipe: str = ""  # of that job
    outcome: str = ""

    def hours(self) -> float:
        return ((self.ended or time.time()) - self.began) / 3600


@dataclass
class State:
    folder: Path
    name: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    phase: str = "starting"  # then training, publishing and tagging
    status: str = ""  # once it has ended
    attempts: list[Attempt] = field(default_factory=list)
    progress: dict[str, Any] = field(default_factory=dict)  # the last step's metrics
    found: list[str] | None = None  # in the store, before this run put anything there
    tagging: str = ""  # the tag that this run has set out to make
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "State | None":
        try:
            saved = json.loads((folder / "pipeline" / "state.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} is from a newer loratrain. Upgrade this one.")
        return cls(**saved | {"folder": folder, "attempts": [Attempt(**one) for one in saved["attempts"]]})

    def save(self, **changes: Any) -> None:
        vars(self).update(changes)
        write_json(self.folder / "pipeline" / "state.json", {k: v for k, v in asdict(self).items() if k != "folder"})

    def spent(self, provider: str | None = None) -> tuple[float, float]:
        """Hours and dollars."""
        counted = [attempt for attempt in self.attempts if provider in (None, attempt.provider)]
        return sum(one.hours() for one in counted), sum(one.hours() * one.hourly for one in counted)

    @property
    def decision_file(self) -> Path:
        return self.folder / "pipeline" / f"decision-{self.id}.json"

    def verdict(self) -> dict[str, Any]:
        """The decision, and the step before which it is not carried out: a resume may begin further back."""
        return dict(json.loads(self.decision_file.read_bytes())) if self.decision_file.exists() else {"stop": ""}

    def decision(self) -> str:
        """approved, rejected, or nothing."""
        return str(self.verdict()["stop"])

    def close_decisions(self, phase: str) -> bool:
        """False if it is rejected. From here on a rejection is refused, so that it comes in time or not at all."""
        with self.deciding():
            if self.decision() != "rejected":
                self.save(phase=phase)
            return self.decision() != "rejected"

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        with (self.folder / "pipeline" / "decision.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


@contextlib.contextmanager
def controlling(folder: Path, patience: float = 0.0) -> Iterator[bool]:
    """Whether this process has become the folder's one controller."""
    with (folder / "pipeline" / "controller.lock").open("a") as lock:
        deadline, has_it = time.monotonic() + patience, False
        while not has_it:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                has_it = True
            if time.monotonic() >= deadline:
                break
            time.sleep(0.05)
        yield has_it
