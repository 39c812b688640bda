"""Where the pipeline trains. A provider is one dataclass: its fields are its part of the manifest's `compute`."""

import json
import math
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from loratrain import limits
from loratrain.prepare.storage import write_json

AGENT = "loratrain/launch/pipeline/agent.py"
UNPACK = "rm -rf loratrain files plugins && tar -xzf bundle.tar.gz && rm bundle.tar.gz"
SLOWEST_UPLOAD = 1e5  # bytes a second, for timeouts
Found = TypeVar("Found")


class Unavailable(Exception):
    """No capacity, quota or permission. Nothing was created."""


class Fault(Exception):
    """A failure that may pass. A machine may or may not have been created."""


def records() -> Path:
    """The folder of the machines' records. Not in the cache or a run folder, which get deleted."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "loratrain" / "machines"


@dataclass
class Machine:
    """On disk from before it is created until it is known to be gone, with all that is needed to destroy it."""

    name: str
    provider: str
    settings: dict[str, Any]
    run: str  # the pipeline's folder
    workspace: str  # the same for all of one pipeline's machines
    seconds: float | None  # until its cap
    asked_at: float = field(default_factory=time.time)
    facts: dict[str, Any] = field(default_factory=dict)  # what its provider has learnt of it
    format_version: int = 1

    @property
    def folder(self) -> Path:
        return records() / self.name

    @property
    def cap(self) -> float:
        """When its time is up, by time.time(). Infinite if it has no cap."""
        return self.asked_at + (self.seconds or math.inf)

    def note(self, **facts: Any) -> None:
        """Adds to its facts, and saves its record."""
        self.facts |= facts
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(self.folder / "machine.json", asdict(self))

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @classmethod
    def all(cls) -> list["Machine"]:
        return [cls(**json.loads(path.read_bytes())) for path in sorted(records().glob("*/machine.json"))]

    @classmethod
    def of_run(cls, folder: Path) -> list["Machine"]:
        return [machine for machine in cls.all() if machine.run == str(folder)]


@dataclass
class Provider:
    max_hours: float | None = limits(12.0, 1e-6)
    """Over all its machines for this version."""
    max_dollars: float | None = limits(None, 1e-9)
    """Likewise."""
    gpus: int = limits(1, 0)
    """A machine with fewer that work is passed over."""

    is_rented: ClassVar[bool] = True
    is_remote: ClassVar[bool] = True
    ends_itself: ClassVar[bool] = True  # at its cap

    def check_settings(self) -> None:
        """Raises InputError for one that is missing or wrong."""

    def check(self) -> None:
        """Likewise for a program or a secret. Asks no server."""

    def hourly(self) -> float:
        """The most that an hour costs, in dollars."""
        raise NotImplementedError

    def create(self, machine: Machine) -> None:
        """Asks for it. Called once."""

    def is_ready(self, machine: Machine) -> bool:
        return True

    def put(self, machine: Machine, file: Path, name: str) -> None:
        """Into the machine's workspace, for its owner alone to read."""
        raise NotImplementedError

    def get(self, machine: Machine, name: str) -> bytes:
        """From the workspace. Empty if the file is not there."""
        raise NotImplementedError

    def start(self, machine: Machine) -> None:
        """Unpacks the bundle, and starts the agent so that it outlives this process."""
        raise NotImplementedError

    def notice_url(self) -> str:
        """Where, on the machine, its revocation is announced."""
        return ""

    def is_gone(self, machine: Machine) -> bool:
        """Asked when the machine does not answer. True only if it is certain."""
        return False

    def destroy(self, machine: Machine) -> None:
        """Returns only once it costs nothing more. It may not exist, and `create` may have been cut short."""


def start_detached(command: list[str]) -> subprocess.Popen[bytes]:
    """A process that outlives this one, and that a Ctrl-C here does not reach."""
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )


def until(deadline: float, look: Callable[[], Found], pause: float = 2.0) -> Found:
    """Repeats `look` until it finds something, or until the deadline. Looks at least once."""
    while not (found := look()) and time.time() < deadline:
        time.sleep(pause)
    return found
