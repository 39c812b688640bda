"""`fit(ranks=N)`: each rank is a new Python that runs child.py, so the caller's script or notebook is not run again."""

import codecs
import contextlib
import json
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from loratrain import InputError, RunError
from loratrain.launch import jobs
from loratrain.launch.python.call import Call
from loratrain.launch.python.outcome import Outcome, interruption
from loratrain.plugins import progress
from loratrain.prepare import objects

CALL, OUTCOME, ERROR = "call", "outcome", "error"  # pickles, in a folder that only this user can read
GRACE_SECONDS = 2  # after one rank has failed, for the others to notice. Then they get SIGTERM
KILL_SECONDS = 90  # and then SIGKILL
# The caller's own copy of the package, installed or not, and the caller's modules.
START = """
import importlib.util, json, pathlib, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
package, sys.path[:], folder = json.loads(sys.argv.pop())
spec = importlib.util.spec_from_file_location("loratrain", package)
sys.modules["loratrain"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["loratrain"])
importlib.import_module("loratrain.launch.python.child").main(pathlib.Path(folder))
"""


def train_on(count: int, call: Call) -> Outcome:
    pickled = _pickled(call)
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        (folder / CALL).write_bytes(pickled)
        heard: list[int] = stack.enter_context(jobs.signals_heard()) if is_main_thread else []
        ranks = []
        for rank in range(count):
            ranks.append(_start(rank, count, folder))
            stack.callback(_kill, ranks[-1])
        first_to_fail = _follow(ranks, heard)
        outcome: Outcome | None = _read(folder / OUTCOME)
        error: BaseException | None = _read(folder / ERROR)
        if heard and not isinstance(error, RunError | KeyboardInterrupt):
            raise interruption(heard[0], outcome)
        if outcome:
            return outcome
        assert first_to_fail, "ranks that end well have an outcome"
        rank = ranks.index(first_to_fail)
        if error and (folder / f"{ERROR}-{rank}").exists():
            raise error
        raise _sudden_end(rank, first_to_fail)  # any `error` is what the others made of that


def _pickled(call: Call) -> bytes:
    """With the families and the export formats that the program itself has registered."""
    families = _registered("loratrain.families", "FAMILIES")
    formats = _registered("loratrain.plugins.export._formats", "FORMATS")
    try:
        return objects.pickled((call, families, formats))
    except Exception:
        _refuse_unpicklable(call)
        raise


def _refuse_unpicklable(call: Call) -> None:
    for reference, thing in (call.functions | call.plugins).items():
        try:
            objects.pickled(thing)
        except Exception as error:
            raise InputError(
                f"{objects.name_in(reference)} cannot be sent to the ranks: {error}. Have it make what can't be "
                "pickled when it is first called, or train on one rank."
            ) from error


def _registered(module: str, registry: str) -> dict[str, Any]:
    """Nothing is, if that module was never imported. The ranks load built-ins and plugins' files themselves."""
    entries = getattr(sys.modules.get(module), registry, {})
    return {name: entry for name, entry in entries.items() if not entry.__module__.startswith("loratrain")}


def _start(rank: int, count: int, folder: Path) -> jobs.Job:
    """All write to one log."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    variables = {name: str(number) for name, number in place.items()}
    variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")  # as under torchrun
    variables["PYTHONIOENCODING"] = "utf-8"
    if progress.can_redraw():
        variables[progress.REDRAWS] = "1"
    places = json.dumps([str(jobs.ROOT / "__init__.py"), list(map(str, sys.path)), str(folder)])
    return jobs.Job([sys.executable, "-P", "-u", "-c", START, places], folder / "log", variables)


def _follow(ranks: list[jobs.Job], heard: list[int]) -> jobs.Job | None:
    """Shows their output and passes signals on, until all have ended. Returns the first that failed, if any did."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    first_to_fail = None
    failed_at = 0.0
    with ranks[0].log.open("rb") as log:
        while True:
            running = [rank for rank in ranks if rank.process.poll() is None]
            with contextlib.suppress(OSError, UnicodeError):  # the terminal may have gone, and the run must still save
                print(decoder.decode(log.read()), end="", flush=True)
            if not first_to_fail:
                failed = [rank for rank in ranks if rank.process.returncode]
                # One that was killed has a negative status, and is the cause of the others' failures.
                first_to_fail = min(failed, key=lambda rank: rank.process.returncode, default=None)
                failed_at = time.monotonic()
            waited = time.monotonic() - failed_at
            if not running or heard.count(signal.SIGINT) > 1 or waited > KILL_SECONDS:
                return first_to_fail
            for rank in running:
                if not rank.is_stopping and (heard or waited > GRACE_SECONDS):
                    rank.send_signal(heard[0] if heard else signal.SIGTERM)
                    rank.is_stopping = True
            time.sleep(0.05)


def _kill(rank: jobs.Job) -> None:
    """With whatever it has started: it leads a process group."""
    if rank.process.poll() is None:
        os.killpg(rank.process.pid, signal.SIGKILL)
        rank.process.wait()


def _sudden_end(rank: int, job: jobs.Job) -> RunError:
    """It was killed, it crashed, or the watchdog ended it with a message."""
    status = job.process.returncode
    said = [line.removeprefix("error: ") for line in job.output().splitlines() if line.startswith("error: ")]
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    hint = " As a rule, that is for lack of memory." if status == -signal.SIGKILL else ""
    return RunError(said[-1] if said else f"Rank {rank} {how}.{hint} The same call goes on from the last checkpoint.")


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None
