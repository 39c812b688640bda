"""Runs a job's steps on the machine, whether or not the controller is still there: python3 agent.py WORKSPACE.

It starts before anything is installed, so it imports only the standard library. The controller talks to it by files:
job.json and orders.json go in, and status.json comes out.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import IO, Any

NOTICE_SECONDS = 5  # between two looks for a spot instance's notice
KEPT_LINES = 500
PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.2
LONGEST_LINE = 2000  # characters
PREEMPTED = 75  # loratrain's exit status for a run that can go on
# The reasons to stop for which a step gets no signal. Training reads a rejection from the orders itself, and
# publishing may use the rest of the machine's time.
GOES_ON_AFTER = {"train": ("rejected",), "publish": ("capped", "revoked")}


class Agent:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job = self.read("job.json")
        self.environment = {**os.environ, **self.read("secrets.json"), **self.job["environment"]}
        self.environment.update(LORATRAIN_JOB=str(folder), PYTHONUNBUFFERED="1")
        for name in ("secrets.json", "progress.json"):
            (folder / name).unlink(missing_ok=True)
        self.save_at = time.monotonic() + (self.job["seconds"] or float("inf"))
        self.lines: collections.deque[str] = collections.deque(maxlen=KEPT_LINES)
        # `why` is the reason to stop, if there is one: rejected, interrupted, capped or revoked.
        self.status: dict[str, Any] = {"job": self.job["id"], "line_count": 0, "why": "", "exit": None}

    def read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.folder / name).read_bytes()))
        return {}

    def __call__(self) -> None:
        if self.job["notice_url"]:
            threading.Thread(target=self.watch_for_notice, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: self.status.update(why="revoked"))  # as at a shutdown
        self.status["exit"] = self.run_steps()
        self.look()

    def run_steps(self) -> int:
        """Up to the first that fails. Returns its exit status."""
        for name, command in self.job["steps"]:
            if name == "publish" and not self.wait_for_order_to_publish():
                return PREEMPTED
            self.status["step"] = name
            exit_status = self.run(name, command)
            if exit_status:
                return exit_status
        return 0

    def wait_for_order_to_publish(self) -> bool:
        """The controller gives it once the run can no longer be rejected."""
        self.status["step"] = "trained"
        while not self.look().get("publish") and not self.status["why"]:
            time.sleep(POLL_SECONDS)
        return bool(self.look().get("publish"))

    def run(self, name: str, command: list[str]) -> int:
        """One step. Returns its exit status."""
        with (self.folder / "log").open("ab") as log, (self.folder / "log").open("rb") as output:
            output.seek(log.tell())
            try:
                process = self.start(command, log)
            except OSError as error:
                self.add_line(f"error: {error}")
                return 1
            unfinished_line = b""
            is_signalled = False
            while True:
                exit_status = process.poll()  # before the read, so that no output is missed
                *lines, unfinished_line = (unfinished_line + output.read()).split(b"\n")
                for line in lines:
                    self.add_line(line.decode(errors="replace")[-LONGEST_LINE:])
                if exit_status is not None:
                    return exit_status
                self.look()
                why = self.status["why"]
                if why and why not in GOES_ON_AFTER.get(name, ()) and not is_signalled:
                    is_signalled = True
                    os.killpg(process.pid, signal.SIGTERM)
                time.sleep(POLL_SECONDS)

    def start(self, command: list[str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        prctl = ctypes.CDLL(None).prctl
        return subprocess.Popen(
            command,
            cwd=self.job["cwd"] or self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),  # it saves and stops if the agent dies
        )

    def add_line(self, line: str) -> None:
        self.lines.append(line)
        self.status["line_count"] += 1

    def look(self) -> dict[str, Any]:
        """Writes the status, and returns the orders."""
        orders = self.read("orders.json")
        if orders.get("stop") in ("rejected", "interrupted"):
            self.status["why"] = orders["stop"]
        elif time.monotonic() > self.save_at and not self.status["why"]:
            self.status["why"] = "capped"
        news = {"beat": time.time(), "lines": list(self.lines), "progress": self.read("progress.json")}
        with contextlib.suppress(OSError):  # a full disk is training's to report
            (self.folder / "status.partial").write_text(json.dumps({**self.status, **news}))
            (self.folder / "status.partial").replace(self.folder / "status.json")
        return orders

    def watch_for_notice(self) -> None:
        """EC2 announces a revocation two minutes ahead. Until then, it answers 404."""
        while True:
            with contextlib.suppress(Exception):
                if _spot_action(self.job["notice_url"]):
                    self.status["why"] = "revoked"
                    return
            time.sleep(NOTICE_SECONDS)


def _spot_action(url: str) -> Any:
    """From EC2's metadata service, which first hands out a token."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    request = urllib.request.Request(f"{url}/latest/api/token", headers=headers, method="PUT")
    token = without_proxy.open(request, timeout=2).read().decode()

    headers = {"X-aws-ec2-metadata-token": token}
    request = urllib.request.Request(f"{url}/latest/meta-data/spot/instance-action", headers=headers)
    return json.load(without_proxy.open(request, timeout=2))["action"]


if __name__ == "__main__":
    workspace = Path(sys.argv[1]).resolve()
    with (workspace / "agent.lock").open("a") as lock:  # not by filelock, which is not installed yet
        fcntl.flock(lock, fcntl.LOCK_EX)  # an earlier agent may still be saving
        agent = Agent(workspace)
        if agent.read("status.json").get("job") != agent.job["id"]:  # else it was started twice
            agent()
