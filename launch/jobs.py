"""Training as a child process, for the commands that start several runs: its devices, its log, its signals."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from loratrain import InputError, Preempted, cores
from loratrain.config import Config
from loratrain.plugins.signals import STOP_SIGNALS, signals_to_catch
from loratrain.plugins.stores._store import Store
from loratrain.redaction import as_variables

ROOT = Path(__file__).resolve().parents[1]
SAVE_SECONDS = 600  # that torchrun leaves its ranks after a signal
EXIT_SECONDS = 5  # that a torchrun with no ranks is left after a signal
ON_LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
PR_SET_PDEATHSIG = 1


def train_command(ranks: int, meeting: Sequence[str] = ()) -> list[str]:
    """`meeting` has torchrun's flags for several nodes."""
    script = str(ROOT / "train.py")
    if ranks <= 1 and not meeting:
        return [sys.executable, script]
    torchrun = ["-m", "torch.distributed.run", *(meeting or ON_LOOPBACK.split()), "--nproc-per-node", str(ranks)]
    torchrun += ["--signals-to-handle", ",".join(number.name for number in (*STOP_SIGNALS, signal.SIGQUIT))]
    return [sys.executable, *torchrun, script]


def cards() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. Without importing torch."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [card for card in visible.replace(" ", "").split(",") if card not in ("", "-1")]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    return []


def cards_for(device: str) -> list[str]:
    return [] if device == "cpu" else cards()


def shares(jobs: int, ranks: int, device: str) -> list[dict[str, str]]:
    """For each of several jobs, the variables that give it cards of its own, and its share of the cores."""
    present = cards_for(device)
    if present and jobs * ranks > len(present):
        need = f"{jobs} jobs need {jobs * ranks} GPUs, and there are {len(present)}"
        raise InputError(f"{need}. Use fewer jobs or ranks, or --device cpu.")
    threads = str(max(1, cores() // (jobs * ranks)))
    environments = [{"OMP_NUM_THREADS": threads} for _ in range(jobs)]
    if present:
        for job, environment in enumerate(environments):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(present[job * ranks : (job + 1) * ranks])
    return environments


def own_folder(config: Config, folder: Path) -> list[str]:
    """The flags for one of several runs. A store would otherwise take each sweep's trial-000 for the same run."""
    words = ["--output-dir", str(folder)]
    for key, store in config.sections(Store).items():
        group = store.run_name or folder.resolve().parent.name
        words.append(f"{key}.run_name={group}-{folder.name}")
    return [as_variables(word) for word in words]


def result_in(folder: Path) -> dict[str, Any]:
    """Empty if the run was killed, or never began."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / "result.json").read_text(encoding="utf-8")))
    return {}


class Job:
    """It writes to a file, not a pipe, and gets SIGTERM if this process dies: so it can always still save."""

    def __init__(self, command: Sequence[Any], log: Path, environment: Mapping[str, str]) -> None:
        self.log = log
        self.unfinished_line = b""
        self.is_stopping = False
        self.idle_since: float | None = None
        self.is_torchrun = "torch.distributed.run" in command
        log.parent.mkdir(parents=True, exist_ok=True)
        prctl = ctypes.CDLL(None).prctl
        with log.open("ab") as file:
            self.start = file.tell()  # earlier starts have written up to here
            self.read_to = self.start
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
        for pid in self._ranks() or [self.process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def end_if_idle(self) -> None:
        """Kills a torchrun that stays without ranks: it is waiting for the other nodes, and hears no signal there."""
        if self._ranks() != []:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = time.monotonic()
        elif time.monotonic() - self.idle_since > EXIT_SECONDS:
            self.process.kill()

    def _ranks(self) -> list[int] | None:
        """The process ids of torchrun's children. None if this is no torchrun, or the kernel does not tell."""
        if not self.is_torchrun:
            return None
        try:
            by_thread = [path.read_text() for path in Path(f"/proc/{self.process.pid}/task").glob("*/children")]
        except OSError:
            return None
        return list(map(int, " ".join(by_thread).split())) if by_thread else None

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
        output = self.output()
        status = self.process.returncode
        first_failure = re.search(r"failed \(exitcode: (-?\d+)\)", output)
        if self.is_torchrun and status == 1 and first_failure:
            status = int(first_failure[1])
        if status in (0, InputError.exit_status, Preempted.exit_status):
            return status
        if self.is_stopping and not re.search("(?m)^error: (?!SIG)", output):
            return Preempted.exit_status  # the signal came before it could be caught, or torchrun had one too
        return 1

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
    """Each saves and stops. After a second Ctrl-C, none waits for that. Call it until all have ended."""
    for job in jobs:
        if heard.count(signal.SIGINT) > 1:
            job.send_signal(signal.SIGINT)
        elif heard and not job.is_stopping:
            job.send_signal(signal.SIGTERM)
        if heard:
            job.is_stopping = True
            job.end_if_idle()
