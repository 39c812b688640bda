"""Runs one tracker's client. Calls come as JSON lines on stdin; see _tracker.py."""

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


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # a scheduler may signal all of a job
        signal.signal(number, lambda *_: None)
    calls_in, replies = os.fdopen(os.dup(0)), os.dup(1)
    for stream in (0, 1):  # a client may print, or ask for a login
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    flags, start = json.loads(calls_in.readline())
    calls: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    closing = threading.Event()

    def read() -> None:
        for line in calls_in:
            if line.endswith("\n"):
                calls.put(call := json.loads(line))
                if call[0] == "close":
                    closing.set()
        calls.put(["close", "killed"])  # the trainer is gone, so nobody else will end this process
        closing.set()
        threading.Timer(flags["wait_seconds"], os.killpg, [0, signal.SIGKILL]).start()

    def reply(kind: str, text: str = "") -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, json.dumps([kind, text]).encode() + b"\n")

    def attempt(method: str, *arguments: Any) -> bool:
        late_tries = 0
        for pause in (*PAUSES, 0):
            late_tries += closing.is_set()
            try:
                if place := getattr(tracker, method)(*arguments):
                    reply("place", str(place))
                return True
            except Exception as error:
                reply("error", cause(error))
            if late_tries == 2:
                break
            time.sleep(1) if late_tries else closing.wait(pause)
        return False

    threading.Thread(target=read, daemon=True).start()
    from loratrain.plugins import Plugin
    from loratrain.plugins._finding import load
    from loratrain.plugins._services import cause
    from loratrain.plugins.trackers._tracker import Start

    tracker = load(sys.argv[1], Plugin)(**flags)
    while not (opened := attempt("open", Start(**start))) and not closing.is_set():
        pass
    if opened:
        given_up = False  # once the run has ended, it is not to wait for each call to fail in turn
        while (call := calls.get())[0] != "close":
            given_up = given_up or (not attempt(*call) and closing.is_set())
        attempt(*call)
    reply("done")
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # The trainer's own copy of the package, installed or not, as in train.py.
    spec = importlib.util.spec_from_file_location("loratrain", Path(__file__).resolve().parents[2] / "__init__.py")
    assert spec and spec.loader
    sys.modules["loratrain"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["loratrain"])
    main()
