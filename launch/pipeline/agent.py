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
from typing import Any

NOTICE_SECONDS = 5
KEPT_LINES = 500
PR_SET_PDEATHSIG = 1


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
        self.status: dict[str, Any] = {"job": self.job["id"], "line_count": 0, "why": "", "exit": None}

    def read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.folder / name).read_bytes()))
        return {}

    def __call__(self) -> None:
        if self.job["notice_url"]:
            threading.Thread(target=self.watch_for_notice, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: self.status.update(why="revoked"))  # as at a shutdown
        status = 0
        for name, command in self.job["steps"]:
            if name == "publish":
                self.status["step"] = "trained"
                while not self.look().get("publish") and not self.status["why"]:
                    time.sleep(0.2)
                if not self.look().get("publish"):
                    status = 75
                    break
            self.status["step"] = name
            if status := self.run(name, command):
                break
        self.status["exit"] = status
        self.look()

    def run(self, name: str, command: list[str]) -> int:
        prctl, told = ctypes.CDLL(None).prctl, False
        with (self.folder / "log").open("ab") as log, (self.folder / "log").open("rb") as written:
            written.seek(log.tell())
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.job["cwd"] or self.folder,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
                )
            except OSError as error:
                self.lines.append(f"error: {error}")
                self.status["line_count"] += 1
                return 1
            rest = b""
            while True:
                status = process.poll()
                *lines, rest = (rest + written.read()).split(b"\n")
                self.lines.extend(line.decode(errors="replace")[-2000:] for line in lines)
                self.status["line_count"] += len(lines)
                if status is not None:
                    return status
                self.look()
                # Training hears of a rejection itself, and publishing has the rest of the time.
                bears = {"train": ("", "rejected"), "publish": ("", "capped", "revoked")}.get(name, ("",))
                if self.status["why"] not in bears and not told:
                    told = True
                    os.killpg(process.pid, signal.SIGTERM)
                time.sleep(0.2)

    def look(self) -> dict[str, Any]:
        """Writes the status, and returns the orders."""
        orders = self.read("orders.json")
        if orders.get("stop") in ("rejected", "interrupted"):
            self.status["why"] = orders["stop"]
        elif time.monotonic() > self.save_at:
            self.status["why"] = self.status["why"] or "capped"
        news = {"beat": time.time(), "lines": list(self.lines), "progress": self.read("progress.json")}
        with contextlib.suppress(OSError):  # a full disk is training's to report
            (self.folder / "status.partial").write_text(json.dumps({**self.status, **news}))
            (self.folder / "status.partial").replace(self.folder / "status.json")
        return orders

    def watch_for_notice(self) -> None:
        """EC2 announces a revocation two minutes ahead. Until then, it answers 404."""
        base, ask = (
            f"{self.job['notice_url']}/latest",
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open,
        )
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        while True:
            with contextlib.suppress(Exception):
                token = ask(urllib.request.Request(f"{base}/api/token", None, lifetime, method="PUT"), timeout=2).read()
                headers = {"X-aws-ec2-metadata-token": token.decode()}
                notice = ask(urllib.request.Request(f"{base}/meta-data/spot/instance-action", None, headers), timeout=2)
                if json.load(notice)["action"]:
                    self.status["why"] = "revoked"
                    return
            time.sleep(NOTICE_SECONDS)


if __name__ == "__main__":
    workspace = Path(sys.argv[1]).resolve()
    with (workspace / "agent.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # an earlier one may still be saving
        agent = Agent(workspace)
        if agent.read("status.json").get("job") != agent.job["id"]:  # else it was started twice
            agent()
