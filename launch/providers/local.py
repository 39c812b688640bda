"""This machine. Nothing travels or is installed."""

import fcntl
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from loratrain import limits
from loratrain.launch.jobs import ROOT
from loratrain.launch.providers import AGENT, Machine, Provider
from loratrain.prepare.storage import whole_file


@dataclass
class Local(Provider):
    max_hours: float | None = limits(None, 1e-6)
    """Over all attempts at this version."""
    gpus: int = limits(0, 0)
    """With fewer that work, it is passed over."""
    price: float = limits(0.0, 0)
    """Dollars an hour, if you count any."""

    is_rented = is_remote = False

    def hourly(self) -> float:
        return self.price

    def workspace(self, machine: Machine) -> Path:
        return Path(machine.run, "pipeline", "job")

    def put(self, machine: Machine, file: Path, name: str) -> None:
        self.workspace(machine).mkdir(mode=0o700, exist_ok=True)
        with whole_file(self.workspace(machine) / name) as partial:
            shutil.copy(file, partial)

    def get(self, machine: Machine, name: str) -> bytes:
        path = self.workspace(machine) / name
        return path.read_bytes() if path.exists() else b""

    def start(self, machine: Machine) -> None:
        command = [sys.executable, "-I", str(ROOT / AGENT.partition("/")[2]), str(self.workspace(machine))]
        quiet = subprocess.DEVNULL
        self.agent = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
        machine.note(started_at=time.time())

    def is_gone(self, machine: Machine) -> bool:
        """A living agent holds the lock."""
        try:
            with (self.workspace(machine) / "agent.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            return True
        return bool(time.time() > machine.facts.get("started_at", 0) + 10)
