"""Runs one tracker's client, in a process of its own: python _tracker_process.py PLUGIN_FILE. _tracker.py starts it.

Both ways go JSON lines. In: [flags, start], and then [method, *arguments] for each call. Out: [kind, text].
It runs as a file, so loratrain can be imported only once the last lines below have registered it.
"""

import contextlib
import importlib.util
import json
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

PAUSES = (1, 2, 4, 8, 15)  # between the tries of a call. Later calls wait in line, so a short outage loses nothing
TRIES_AFTER_THE_END = 2  # of each call, once the run has ended and is waiting for us


class Trainer:
    """This process's connection to the trainer."""

    def __init__(self) -> None:
        self.lines = os.fdopen(os.dup(0))
        self.replies = os.dup(1)
        for descriptor in (0, 1):  # a client may print, or ask for a login
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        self.flags, self.start = json.loads(self.lines.readline())
        self.calls: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self.has_ended = threading.Event()
        threading.Thread(target=self.receive, daemon=True).start()

    def receive(self) -> None:
        for line in self.lines:
            if line.endswith("\n"):  # else the trainer was killed as it wrote
                call = json.loads(line)
                self.calls.put(call)
                if call[0] == "close":
                    self.has_ended.set()
        # The trainer is gone, so nobody else will end this process.
        self.calls.put(["close", "killed"])
        self.has_ended.set()
        threading.Timer(self.flags["wait_seconds"], kill_own_group).start()

    def reply(self, kind: str, text: str = "") -> None:
        """The kind is place, error or done."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self.replies, json.dumps([kind, text]).encode() + b"\n")


def main() -> None:
    from loratrain.plugins.signals import STOP_SIGNALS

    for number in STOP_SIGNALS:  # a scheduler may signal every process of a job
        signal.signal(number, lambda *_: None)
    trainer = Trainer()
    serve(trainer, plugin_file=sys.argv[1])
    trainer.reply("done")
    kill_own_group()


def serve(trainer: Trainer, plugin_file: str) -> None:
    """Opens the tracker, and makes the trainer's calls up to `close`."""
    from loratrain.plugins import Plugin
    from loratrain.plugins._finding import load
    from loratrain.plugins.trackers._tracker import Start

    tracker = load(plugin_file, Plugin)(**trainer.flags)
    while not attempt(trainer, tracker, "open", Start(**trainer.start)):
        if trainer.has_ended.is_set():
            return

    has_given_up = False  # a run that has ended is not to wait for each call to fail in turn
    while (call := trainer.calls.get())[0] != "close":
        if not has_given_up and not attempt(trainer, tracker, *call):
            has_given_up = trainer.has_ended.is_set()
    attempt(trainer, tracker, *call)


def attempt(trainer: Trainer, tracker: Any, method: str, *arguments: Any) -> bool:
    """Calls one of the tracker's methods, with retries. Returns whether it worked."""
    from loratrain.plugins._services import cause

    late_tries = 0
    for pause in (*PAUSES, 0):
        if trainer.has_ended.is_set():
            late_tries += 1
        try:
            place = getattr(tracker, method)(*arguments)
            if place:
                trainer.reply("place", str(place))
            return True
        except Exception as error:
            trainer.reply("error", cause(error))
        if late_tries == TRIES_AFTER_THE_END:
            break
        if late_tries:
            time.sleep(1)
        else:
            trainer.has_ended.wait(pause)
    return False


def kill_own_group() -> None:
    """This process, and any that the client has started."""
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # The trainer's own copy of the package, installed or not, as in train.py.
    spec = importlib.util.spec_from_file_location("loratrain", Path(__file__).resolve().parents[2] / "__init__.py")
    assert spec and spec.loader
    sys.modules["loratrain"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["loratrain"])
    main()
