"""This machine. Nothing travels or is installed."""

import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import filelock

from loratrain import limits
from loratrain.launch.jobs import ROOT
from loratrain.launch.providers import AGENT, Machine, Provider, start_detached
from loratrain.prepare.storage import whole_file

START_SECONDS = 10  # that a new agent may need to take its lock


@dataclass
class Local(Provider):
    max_hours: float | None = limits(None, 1e-6)
    """Over all attempts at this version."""
    gpus: int = limits(0, 0)
    """With fewer that work, it is passed over."""
    price: float = limits(0.0, 0)
    """Dollars an hour, if you count any."""

    is_rented = False
    is_remote = False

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
        script = ROOT / AGENT.removeprefix("loratrain/")
        self.agent = start_detached([sys.executable, "-I", str(script), str(self.workspace(machine))])
        machine.note(started_at=time.time())

    def is_gone(self, machine: Machine) -> bool:
        """A living agent holds the lock."""
        if not self.workspace(machine).is_dir():
            return True
        try:
            with filelock.FileLock(self.workspace(machine) / "agent.lock", timeout=0):
                return bool(time.time() > machine.facts.get("started_at", 0) + START_SECONDS)
        except filelock.Timeout:
            return False
