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
from typing import NamedTuple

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
    found = (re.fullmatch(r"checkpoint-(\d+)-(\w+)-step-(\d+)", name) for name in shelf.names())
    return sorted(Stored(int(name[3]), int(name[1]), name[2]) for name in found if name)


def snapshot(source: Path, also: Iterable[Path], outbox: Path) -> Path:
    """Hard links cost nothing, and outlast keep_best. `also` may still grow, and is copied."""

    def link(path: str, target: str) -> None:
        try:
            os.link(path, target)
        except OSError:
            shutil.copy(path, target)

    outbox.mkdir(exist_ok=True)
    folder = shutil.copytree(source, Path(tempfile.mkdtemp(dir=outbox)), copy_function=link, dirs_exist_ok=True)
    for path in filter(Path.exists, also):
        shutil.copy(path, folder)
    return folder


class Uploads:
    def __init__(self, shelf: Shelf, place: str, run: str, keep: int, outbox: Path, name: str | None = None) -> None:
        self.name = name or outbox.parent.resolve().name
        self.shelf, self.place, self.run, self.keep, self.outbox = shelf, place, run, keep, outbox
        self.waiting: dict[int, tuple[Path, list[int]]] = {}  # by step: its snapshot, and the best steps at the time
        self.best: list[int] = []  # the steps that may yet be exported
        self.change = threading.Condition()
        self.busy, self.given_up, self.failures, self.problem = False, False, 0, ""
        self.newest_sent = -1  # its step
        self.barred_until = -math.inf  # by time.monotonic(), as the store has asked
        self.is_finishing = False

    def add(self, newest: Path, best: list[Path]) -> None:
        with self.change:
            self.best = [int(path.name[5:]) for path in best]
            for step in self.waiting.keys() - self.best:  # a slow link skips to the newest
                shutil.rmtree(self.waiting.pop(step)[0])
            for path in (*best, newest):
                if (step := int(path.name[5:])) not in self.waiting:
                    self.waiting[step] = snapshot(path, [path.parents[1] / "metrics.jsonl"], self.outbox), self.best
            if not self.busy:
                self.busy = True
                threading.Thread(target=self.work, daemon=True).start()
            self.change.notify_all()

    def work(self) -> None:
        while True:
            with self.change:
                while self.waiting and not self.given_up and (seconds := self.seconds_to_wait()) > 0:
                    self.change.wait(min(seconds, 3600))
                if self.given_up or not self.waiting:
                    self.busy = False
                    return self.change.notify_all()
                folder, best = self.waiting.pop(step := max(self.waiting))
                self.problem = f"step {step} is not yet in {self.place}: the upload takes too long."
            try:
                self.upload(step, folder, best)
                self.failures, self.newest_sent = 0, max(step, self.newest_sent)
            except Exception as error:
                with self.change:
                    self.problem = f"step {step} is not yet in {self.place}: {cause(error)}."
                    if not self.failures:
                        warn(f"{self.problem} It is safe in the run folder, and is tried again.")
                    self.failures += 1
                    self.barred_until = time.monotonic() + asked_pause(error)
                    self.change.notify_all()
                    if step not in self.waiting and (step in self.best or step > max(self.waiting, default=-1)):
                        self.waiting[step] = folder, best
                        self.change.wait(PAUSES[min(self.failures, len(PAUSES)) - 1])  # a new save ends it
                        continue
            shutil.rmtree(folder, ignore_errors=True)

    def seconds_to_wait(self) -> float:
        """The store's own pace holds back neither the end of the run, nor a best checkpoint behind the newest."""
        is_paced = not self.is_finishing and max(self.waiting) > self.newest_sent
        until = max(self.barred_until, self.shelf.ready_at) if is_paced else self.barred_until
        return until - time.monotonic()

    def upload(self, step: int, folder: Path, best: list[int]) -> None:
        stored = stored_checkpoints(self.shelf)
        markers = {item: self.shelf.marker(str(item)) for item in stored if item.run == self.run}
        state = sha256(folder / "checkpoint.json")  # which has the other files' checksums
        if not any(marker and marker["files"]["checkpoint.json"] == state for marker in markers.values()):
            item = Stored(step, 1 + max((item.number for item in stored), default=0), self.run)
            self.shelf.upload(str(item), folder, self.run, best=best, folder_name=self.name)
            markers[item] = {"best": best}
        # Only this thread uploads for this run, so none of these is in flight. Other runs' are left alone.
        whole = {item.step: item for item in sorted(markers) if markers[item]}
        kept = (*sorted(whole)[-self.keep :], *self.best, *markers[whole[max(whole)]]["best"])
        try:
            for item in markers.keys() - {whole.get(step) for step in kept}:
                self.shelf.discard(str(item))
        except Exception as error:
            self.barred_until = time.monotonic() + asked_pause(error)
            warn(f"an old checkpoint stays in {self.place}: {cause(error)}.")

    def finish(self, tries: int, seconds: float, longest_pause: float = math.inf) -> bool:
        """Waits for all uploads. Returns False after so many more failures or seconds, or if asked to wait too long."""
        with self.change:
            limit, latest_try = self.failures + tries, time.monotonic() + min(seconds, longest_pause)

            def is_over() -> bool:
                return self.given_up or not self.busy or self.failures >= limit or self.barred_until > latest_try

            self.is_finishing = True
            self.change.notify_all()
            self.change.wait_for(is_over, seconds)
            self.given_up |= self.busy
            self.change.notify_all()
            return not self.given_up
