"""Checkpoints on their way to a store, beside training, and the pruning of those that are there."""

import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from loratrain.plugins._services import cause, warn
from loratrain.plugins.stores._shelf import Shelf
from loratrain.prepare.retries import asked_pause
from loratrain.prepare.storage import sha256

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # between tries. The last is repeated


class Stored(NamedTuple):
    """A checkpoint's name in a store. Each upload has a new number, so none replaces another."""

    step: int
    number: int
    run: str

    def __str__(self) -> str:
        return f"checkpoint-{self.number:04d}-{self.run}-step-{self.step:06d}"


def stored_checkpoints(shelf: Shelf) -> list[Stored]:
    """Whole or not, by step."""
    stored = []
    for name in shelf.names():
        if match := re.fullmatch(r"checkpoint-(\d+)-(\w+)-step-(\d+)", name):
            number, run, step = match.groups()
            stored.append(Stored(int(step), int(number), run))
    return sorted(stored)


def snapshot(source: Path, also: Iterable[Path], outbox: Path) -> Path:
    """A copy of `source` in the outbox. Hard links cost nothing, and stay when keep_best removes a checkpoint.

    The files in `also` may still grow, so they are really copied.
    """

    def link(path: str, target: str) -> None:
        try:
            os.link(path, target)
        except OSError:
            shutil.copy(path, target)

    outbox.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=outbox))
    shutil.copytree(source, folder, copy_function=link, dirs_exist_ok=True)
    for path in also:
        if path.exists():
            shutil.copy(path, folder)
    return folder


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class Waiting(NamedTuple):
    folder: Path  # a checkpoint's snapshot
    best: list[int]  # the best steps when it was saved


class Uploads:
    """One run's queue of checkpoints, and the thread that works it off."""

    def __init__(self, shelf: Shelf, place: str, run: str, keep: int, outbox: Path, name: str | None = None) -> None:
        self.shelf = shelf
        self.place = place
        self.run = run
        self.keep = keep
        self.outbox = outbox
        self.name = name or outbox.parent.resolve().name

        self.change = threading.Condition()  # of any of the following
        self.waiting: dict[int, Waiting] = {}  # by step
        self.best: list[int] = []  # the steps that may yet be exported
        self.newest_sent = -1  # its step
        self.busy = False  # the thread is running
        self.is_finishing = False
        self.given_up = False
        self.failures = 0  # in a row
        self.problem = ""  # what to tell the user if it ends now
        self.paused_until = -math.inf  # by time.monotonic(), as the store has asked

    def add(self, newest: Path, best: list[Path]) -> None:
        with self.change:
            self.best = [_step_of(path) for path in best]
            for step in self.waiting.keys() - self.best:  # a slow link skips to the newest
                shutil.rmtree(self.waiting.pop(step).folder)
            for path in (*best, newest):
                if _step_of(path) not in self.waiting:
                    folder = snapshot(path, [path.parents[1] / "metrics.jsonl"], self.outbox)
                    self.waiting[_step_of(path)] = Waiting(folder, self.best)
            if not self.busy:
                self.busy = True
                threading.Thread(target=self._work, daemon=True).start()
            self.change.notify_all()

    def finish(self, tries: int, seconds: float, longest_pause: float = math.inf) -> bool:
        """Waits for all uploads. Returns False after so many more failures or seconds, or if asked to wait too long."""
        with self.change:
            most_failures = self.failures + tries
            latest_try = time.monotonic() + min(seconds, longest_pause)

            def is_over() -> bool:
                is_hopeless = self.failures >= most_failures or self.paused_until > latest_try
                return not self.busy or self.given_up or is_hopeless

            self.is_finishing = True
            self.change.notify_all()
            self.change.wait_for(is_over, seconds)
            if self.busy:
                self.given_up = True
            self.change.notify_all()
            return not self.given_up

    def _work(self) -> None:
        while taken := self._take_next():
            step, checkpoint = taken
            try:
                self._upload(step, checkpoint)
                self.failures = 0
                self.newest_sent = max(step, self.newest_sent)
            except Exception as error:
                if self._queue_again(step, checkpoint, error):
                    continue
            shutil.rmtree(checkpoint.folder, ignore_errors=True)

    def _take_next(self) -> tuple[int, Waiting] | None:
        """The newest checkpoint, as soon as the store may have it. None when the thread is to end."""
        with self.change:
            while self.waiting and not self.given_up:
                seconds = self._seconds_to_wait()
                if seconds <= 0:
                    step = max(self.waiting)
                    self.problem = f"step {step} is not yet in {self.place}: the upload takes too long."
                    return step, self.waiting.pop(step)
                self.change.wait(min(seconds, 3600))
            self.busy = False
            self.change.notify_all()
            return None

    def _seconds_to_wait(self) -> float:
        """The store's own pace holds back neither the end of the run, nor a best checkpoint behind the newest."""
        is_paced = not self.is_finishing and max(self.waiting) > self.newest_sent
        until = max(self.paused_until, self.shelf.ready_at) if is_paced else self.paused_until
        return until - time.monotonic()

    def _queue_again(self, step: int, checkpoint: Waiting, error: Exception) -> bool:
        """After a failed upload, with a pause. Returns False if a later save has taken its place."""
        with self.change:
            self.problem = f"step {step} is not yet in {self.place}: {cause(error)}."
            if not self.failures:
                warn(f"{self.problem} It is safe in the run folder, and is tried again.")
            self.failures += 1
            self.paused_until = time.monotonic() + asked_pause(error)
            self.change.notify_all()

            is_wanted = step in self.best or step > max(self.waiting, default=-1)
            if not is_wanted or step in self.waiting:
                return False
            self.waiting[step] = checkpoint
            self.change.wait(PAUSES[min(self.failures, len(PAUSES)) - 1])  # a new save ends the pause
            return True

    def _upload(self, step: int, checkpoint: Waiting) -> None:
        stored = stored_checkpoints(self.shelf)
        markers = {item: self.shelf.marker(str(item)) for item in stored if item.run == self.run}
        checksum = sha256(checkpoint.folder / "checkpoint.json")  # which has the other files' checksums
        is_there = any(marker["files"]["checkpoint.json"] == checksum for marker in markers.values() if marker)
        if not is_there:
            number = 1 + max((item.number for item in stored), default=0)
            item = Stored(step, number, self.run)
            self.shelf.upload(str(item), checkpoint.folder, self.run, best=checkpoint.best, folder_name=self.name)
            markers[item] = {"best": checkpoint.best}
        self._prune(markers)

    def _prune(self, markers: dict[Stored, dict[str, Any]]) -> None:
        """Takes this run's checkpoints. Only this thread uploads them, so none is in flight."""
        whole = {item.step: item for item in sorted(markers) if markers[item]}  # of each step, the last upload
        newest = whole[max(whole)]
        kept_steps = {*sorted(whole)[-self.keep :], *self.best, *markers[newest]["best"]}
        kept = {item for step, item in whole.items() if step in kept_steps}
        try:
            for item in markers.keys() - kept:
                self.shelf.discard(str(item))
        except Exception as error:
            self.paused_until = time.monotonic() + asked_pause(error)
            warn(f"an old checkpoint stays in {self.place}: {cause(error)}.")
