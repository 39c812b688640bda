"""Runs tool calls side by side, each in a process that can be killed: no thread can be made to leave a busy loop."""

import collections
import contextlib
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain.plugins.tasks._tools.formats import Call

START_SECONDS = 300  # for a process to import the tools, which is no part of a call's time


@dataclass
class Job:
    call: Call
    text: str = ""  # the result, or what went wrong
    failure: str | None = None  # its kind, such as the exception's name

    def fail(self, kind: str, text: str) -> None:
        self.failure = kind
        self.text = text


class Worker:
    """One process, which takes one call at a time. See worker_process.py for the messages."""

    def __init__(self, sources: dict[str, Any]) -> None:
        self.connection, theirs = multiprocessing.connection.Pipe()
        script = Path(__file__).with_name("worker_process.py")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", str(script), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # a tool's prints must not get into the JSON of `loratrain eval`
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that what it starts is killed with it, and Ctrl-C is for the trainer
            )
        self.deadline = 0.0
        self.send((sys.path, sources))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # it has ended, which shows when its answer is read
            self.connection.send(message)

    def kill(self) -> int:
        """Returns its exit status."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.connection.close()
        return self.process.returncode


class Workers:
    """Processes start when they are needed, and stay for later calls unless theirs hangs or crashes."""

    def __init__(self, sources: dict[str, Any], count: int, seconds: float) -> None:
        self.sources = sources
        self.count = count
        self.seconds = seconds
        self.waiting: collections.deque[Job] = collections.deque()
        self.busy: dict[Worker, Job] = {}
        self.idle: list[Worker] = []

    def submit(self, jobs: Sequence[Job]) -> None:
        """In place of any that are left from a rollout that was interrupted."""
        for job in [*self.waiting, *self.busy.values()]:  # if that goes on, they must not pass for empty results
            job.fail("cancelled", "The call was cancelled.")
        self.waiting = collections.deque(jobs)
        while self.busy:
            worker, _ = self.busy.popitem()
            worker.kill()

    def work(self, seconds: float) -> bool:
        """For at most so long. Returns whether all jobs are done."""
        end = time.monotonic() + seconds
        while (self.waiting or self.busy) and time.monotonic() < end:
            while self.waiting and len(self.busy) < self.count:
                self._begin(self.waiting.popleft())
            first_deadline = min(end, *(worker.deadline for worker in self.busy))
            connections = [worker.connection for worker in self.busy]
            multiprocessing.connection.wait(connections, max(0, first_deadline - time.monotonic()))
            for worker in list(self.busy):
                self._attend_to(worker)
        return not (self.waiting or self.busy)

    def _begin(self, job: Job) -> None:
        while self.idle and self.idle[-1].connection.poll():  # an idle one says nothing, so it has ended
            self.idle.pop().kill()
        worker = self.idle.pop() if self.idle else Worker(self.sources)
        self.busy[worker] = job
        worker.deadline = time.monotonic() + START_SECONDS
        worker.send((job.call.name, job.call.arguments))

    def _attend_to(self, worker: Worker) -> None:
        if not worker.connection.poll():
            if time.monotonic() >= worker.deadline:
                worker.kill()
                self.busy.pop(worker).fail("timeout", f"The tool gave no result in {self.seconds:g} seconds.")
            return
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            self.busy.pop(worker).fail("crash", f"The tool's process ended with status {worker.kill()}.")
            return
        if message is None:  # the call has begun
            worker.deadline = time.monotonic() + self.seconds
        else:
            job = self.busy.pop(worker)
            job.failure, job.text = message
            self.idle.append(worker)

    def close(self) -> None:
        self.submit([])
        while self.idle:
            self.idle.pop().kill()
