"""The base of the trackers. Each client runs in a process of its own, so it can't slow, hang or crash the training."""

import contextlib
import dataclasses
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from loratrain import limits
from loratrain.config_keys import dotted
from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import final_metrics, redacted, require, run_id, warn
from loratrain.prepare.objects import file_of
from loratrain.redaction import hidden

PREEMPTED_SECONDS = 10  # the longest wait for a tracker after a pre-emption, of the 30 that torchrun allows


@dataclass
class Start:
    """What a tracker is told of the run as it opens."""

    id: str  # 32 hex digits, the same after a resume
    name: str
    folder: str
    step: int  # from which training goes on
    settings: dict[str, Any]  # by dotted key, without secrets
    folder_is_secret: bool = False  # its path has the value of a ${VAR}, so it must not be sent


@dataclass
class Tracker(Plugin):
    """A subclass writes `open`, `log`, `log_samples` and `close`. They run in the other process, and are retried."""

    name: str | None = None
    """What the tracker calls the run. Default: the run folder's name."""
    per_rank: bool = False
    """Also log each rank's own loss, and its seconds of forward and backward."""
    wait_seconds: float = limits(60.0, 0)
    """How long the end of the run waits for what is not yet sent."""

    package: ClassVar[str | None] = None  # the client, which the extra of the plugin's name installs
    all_ranks = True
    reads_metrics = True

    def open(self, start: Start) -> str | None:
        """Starts the tracker's run, or goes on with the one of that id. May return where to see it."""
        raise NotImplementedError

    def log(self, step: int, metrics: dict[str, float]) -> None:
        raise NotImplementedError

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Each has a step, a prompt and an answer."""

    def close(self, status: str) -> None:
        """The status is the run's, or `killed`."""

    def __post_init__(self) -> None:
        self.file = file_of(type(self))
        self.process: subprocess.Popen[str] | None = None
        self.warned = False

    def on_setup(self, run: Run) -> None:
        if self.package and run.rank == 0:
            require(self.package, self.file.stem)

    def on_plan(self, run: Run) -> None:
        run_id(run)  # gives the run its id, if it has none yet
        if self.per_rank:
            from loratrain.plugins.trackers._per_rank import PerRank

            self.ranks = PerRank(run)

    def on_start(self, run: Run) -> None:
        if run.rank != 0:
            return
        script = Path(__file__).with_name("_tracker_process.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(script), str(self.file)],  # -P, or our wandb.py would hide the client
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        self.writer = ThreadPoolExecutor(1)  # so that a full pipe does not hold up training
        self.listener = threading.Thread(target=self.listen, args=[run], daemon=True)
        self.listener.start()
        self.samples_sent = len(run.result.get("samples", [])) if run.step else 0
        self.send(dataclasses.asdict(self), dataclasses.asdict(_start_of(run, self.name)))

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        by_rank = self.ranks.gather() if self.per_rank else {}
        is_logged = run.step % run.config.log_every == 0 or run.step == run.total_steps
        if self.process and is_logged:
            logged = {f"train/{name}": value for name, value in metrics.items()}
            logged["train/memory_gb"] = _peak_bytes(run) / 1e9
            self.send_metrics(run, logged | by_rank)

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        self.send_metrics(run, {name.replace("val_", "val/", 1): value for name, value in metrics.items()})

    def on_end(self, run: Run, status: str) -> None:
        process = self.process
        if not process:
            return
        final = {} if status in ("preempted", "failed") else final_metrics(run.result)
        self.send_metrics(run, {f"final/{name}": value for name, value in final.items()})
        self.send("close", status)
        self.process = None

        seconds = min(self.wait_seconds, PREEMPTED_SECONDS) if status == "preempted" else self.wait_seconds
        self.listener.join(seconds)
        if self.listener.is_alive():
            self.warn_once(f"was not done {seconds:g} seconds after the run, and may lack its last steps")
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any process that its client started
        self.writer.shutdown()
        with contextlib.suppress(BrokenPipeError), process:  # which closes its pipes, and reaps it
            self.listener.join(1)

    def send_metrics(self, run: Run, metrics: dict[str, float]) -> None:
        """And any samples that are new."""
        if not self.process:
            return
        metrics = {name: value for name, value in metrics.items() if name not in ("step", "train/step")}
        if metrics:
            self.send("log", run.step, metrics)
        samples = run.result.get("samples", [])[self.samples_sent :]
        self.samples_sent += len(samples)
        for step in sorted({sample["step"] for sample in samples}):
            self.send("log_samples", step, [sample for sample in samples if sample["step"] == step])

    def send(self, *message: Any) -> None:
        assert self.process
        line = json.dumps(message, default=str)
        self.writer.submit(print, line, file=self.process.stdin, flush=True)

    def listen(self, run: Run) -> None:
        """Shows the other process's replies, until it is done."""
        assert self.process and self.process.stdout
        for kind, text in map(json.loads, self.process.stdout):
            if kind == "done":
                return
            if kind == "place":
                run.log(f"{self.file.stem}: {redacted(text)}")
            else:
                self.warn_once(f"failed: {text}")
        self.warn_once("has lost its process")

    def warn_once(self, what: str) -> None:
        if not self.warned:
            self.warned = True
            warn(f"the {self.file.stem} tracker {what}. Training is not affected, and metrics.jsonl has every step.")


def _start_of(run: Run, name: str | None) -> Start:
    folder_name = run.folder.resolve().name
    if hidden(folder_name) != folder_name:  # it shows as ${VAR}, as other runs' names may, so add the id
        folder_name = f"{hidden(folder_name)}-{run_id(run)[:8]}"
    folder = str(run.folder)
    return Start(
        id=run_id(run),
        name=name or folder_name,
        folder=folder,
        step=run.step,
        settings=dotted(run.config.saved()) | {"ranks": run.world_size, "total_steps": run.total_steps},
        folder_is_secret=hidden(folder) != folder,
    )


def _peak_bytes(run: Run) -> int:
    """So far: on the GPU, or else of this process."""
    import torch

    on_gpu = torch.cuda.max_memory_allocated(run.device) if run.device.type == "cuda" else 0
    return on_gpu or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def plain_name(name: str) -> str:
    """A metric's name in the run folder, from its name at a tracker."""
    return name.removeprefix("train/").removeprefix("final/").replace("val/", "val_", 1)
