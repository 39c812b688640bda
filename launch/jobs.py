"""Training as a child process, for the commands that start several runs: its devices, its log, its signals."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from loratrain import InputError, cores
from loratrain.config import Config
from loratrain.plugins.signals import STOP_SIGNALS, signals_to_catch
from loratrain.plugins.stores._store import Store
from loratrain.redaction import as_variables

ROOT = Path(__file__).resolve().parents[1]
SAVE_SECONDS = 600  # that torchrun leaves its ranks after a signal
ON_LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
PR_SET_PDEATHSIG = 1


def train_command(ranks: int, meeting: Sequence[str] = ()) -> list[str]:
    """`meeting` has torchrun's flags for several nodes."""
    torchrun = ["-m", "torch.distributed.run", *(meeting or ON_LOOPBACK.split()), "--nproc-per-node", str(ranks)]
    torchrun += ["--signals-to-handle", ",".join(number.name for number in (*STOP_SIGNALS, signal.SIGQUIT))]
    return [sys.executable, *torchrun * (ranks > 1 or bool(meeting)), str(ROOT / "train.py")]


def cards() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. Without importing torch."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [card for card in visible.replace(" ", "").split(",") if card not in ("", "-1")]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    return []


def shares(jobs: int, ranks: int, device: str) -> list[dict[str, str]]:
    """For each of several jobs, the variables that give it cards of its own, and its share of the cores."""
    present = cards() if device != "cpu" else []
    if present and jobs * ranks > len(present):
        need = f"{jobs} jobs need {jobs * ranks} GPUs, and there are {len(present)}"
        raise InputError(f"{need}. Use fewer jobs or ranks, or --device cpu.")
    threads = str(max(1, cores() // (jobs * ranks)))
    own = [",".join(present[job * ranks : (job + 1) * ranks]) for job in range(jobs)]
    return [{"OMP_NUM_THREADS": threads} | ({"CUDA_VISIBLE_DEVICES": part} if part else {}) for part in own]


def own_folder(config: Config, folder: Path) -> list[str]:
    """The flags for one of several runs. A store would otherwise take each sweep's trial-000 for the same run."""
    stores = config.sections(Store).items()
    names = [f"{key}.run_name={store.run_name or folder.resolve().parent.name}-{folder.name}" for key, store in stores]
    return [as_variables(word) for word in ("--output-dir", str(folder), *names)]


def result_in(folder: Path) -> dict[str, Any]:
    """Empty if the run was killed, or never began."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / "result.json").read_text(encoding="utf-8")))
    return {}


class Job:
    """It writes to a file, not a pipe, and gets SIGTERM if this process dies: so it can always still save."""

    def __init__(self, command: Sequence[Any], log: Path, environment: Mapping[str, str]) -> None:
        self.log, self.unfinished_line, self.is_stopping = log, b"", False
        self.is_torchrun = "torch.distributed.run" in command
        log.parent.mkdir(parents=True, exist_ok=True)
        prctl = ctypes.CDLL(None).prctl
        with log.open("ab") as file:
            self.start = self.read_to = file.tell()
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_SECONDS), **os.environ, **environment},
                start_new_session=True,  # or Ctrl-C would reach it twice
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def send_signal(self, number: int) -> None:
        """Past torchrun to its ranks. SLURM signals every process too, and at a second signal torchrun kills them."""
        if self.process.poll() is not None:
            return
        ranks: list[str] = []
        with contextlib.suppress(OSError):
            lists = Path(f"/proc/{self.process.pid}/task").glob("*/children") if self.is_torchrun else ()
            ranks = [pid for path in lists for pid in path.read_text().split()]
        for pid in ranks or [str(self.process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)

    def new_lines(self) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(self.read_to)
            *lines, self.unfinished_line = (self.unfinished_line + file.read()).split(b"\n")
            self.read_to = file.tell()
        return [line.decode(errors="replace") for line in lines]

    def output(self) -> str:
        return self.log.read_bytes()[self.start :].decode(errors="replace")

    def exit_status(self) -> int:
        """0, 2, 75 or 1. torchrun itself exits with 1, and names the status of the rank that ended first."""
        first = re.findall(r"failed \(exitcode: (-?\d+)\)", self.output()) if self.is_torchrun else []
        status = int(first[0]) if first and self.process.returncode == 1 else self.process.returncode
        if self.is_stopping and status not in (0, 2) and not re.search("(?m)^error: (?!SIG)", self.output()):
            return 75  # the signal came before it could be caught, or torchrun had one too
        return status if status in (0, 2, 75) else 1

    def error(self) -> str:
        """Why it ended: its own one message, if it gave any."""
        said = re.findall("(?m)^error: (.*)", self.output())
        return said[-1] if said else f"It ended with status {self.process.returncode}; see {self.log}."


@contextlib.contextmanager
def signals_heard() -> Iterator[list[int]]:
    """Yields a list to which each signal to stop is added."""
    heard: list[int] = []
    before = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in signals_to_catch()}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def pass_on(heard: list[int], jobs: Sequence[Job]) -> None:
    """Each saves and stops. After a second Ctrl-C, none waits for that."""
    for job in jobs:
        if heard.count(signal.SIGINT) > 1:
            job.send_signal(signal.SIGINT)
        elif heard and not job.is_stopping:
            job.send_signal(signal.SIGTERM)
        job.is_stopping |= bool(heard)
