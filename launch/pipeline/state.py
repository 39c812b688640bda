"""What a pipeline has done, in RUN/pipeline/state.json. It is saved before each thing that must not be repeated."""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock

from loratrain import InputError
from loratrain.prepare.storage import write_json

FORMAT_VERSION = 1


@dataclass
class Attempt:
    """The use of one machine."""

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
        saved["folder"] = folder
        saved["attempts"] = [Attempt(**attempt) for attempt in saved["attempts"]]
        return cls(**saved)

    def save(self, **changes: Any) -> None:
        """Sets these fields first."""
        vars(self).update(changes)
        content = asdict(self)
        del content["folder"]
        write_json(self.folder / "pipeline" / "state.json", content)

    def end_attempt(self, machine: str, at: float) -> None:
        for attempt in self.attempts:
            if attempt.machine == machine and not attempt.ended:
                attempt.ended = max(attempt.began, at)
        self.save()

    def spent(self, provider: str | None = None) -> tuple[float, float]:
        """Hours and dollars, at one provider or at all."""
        attempts = [attempt for attempt in self.attempts if provider in (None, attempt.provider)]
        hours = sum(attempt.hours() for attempt in attempts)
        dollars = sum(attempt.hours() * attempt.hourly for attempt in attempts)
        return hours, dollars

    @property
    def decision_file(self) -> Path:
        return self.folder / "pipeline" / f"decision-{self.id}.json"

    def verdict(self) -> dict[str, Any]:
        """The decision, and the step before which it is not carried out: a resume may begin further back."""
        if not self.decision_file.exists():
            return {"stop": ""}
        return dict(json.loads(self.decision_file.read_bytes()))

    def decision(self) -> str:
        """approved, rejected, or nothing."""
        return str(self.verdict()["stop"])

    def close_decisions(self, phase: str) -> bool:
        """Moves on to a phase in which a rejection is refused. Returns False if it is rejected already."""
        with self.deciding():
            if self.decision() == "rejected":
                return False
            self.save(phase=phase)
            return True

    def deciding(self) -> filelock.BaseFileLock:
        """A lock, so that a rejection comes in time or not at all."""
        return filelock.FileLock(self.folder / "pipeline" / "decision.lock")


@contextlib.contextmanager
def controlling(folder: Path, patience: float = 0.0) -> Iterator[bool]:
    """Yields whether this process has become the folder's one controller, within `patience` seconds."""
    lock = filelock.FileLock(folder / "pipeline" / "controller.lock")
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(timeout=patience)
    try:
        yield lock.is_locked
    finally:
        lock.release()
