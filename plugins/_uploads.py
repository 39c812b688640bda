"""Checkpoints on their way to a store, beside training, and the pruning of those that are there."""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from loratrain.plugins._services import cause, warn
from loratrain.plugins._shelf import Shelf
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
                if self.given_up or not self.waiting:
                    self.busy = False
                    return self.change.notify_all()
                folder, best = self.waiting.pop(step := max(self.waiting))
                self.problem = f"step {step} is not yet in {self.place}: the upload takes too long."
            try:
                self.upload(step, folder, best)
                self.failures = 0
            except Exception as error:
                with self.change:
                    self.problem = f"step {step} is not yet in {self.place}: {cause(error)}."
                    if not self.failures:
                        warn(f"{self.problem} It is safe in the run folder, and is tried again.")
                    self.failures += 1
                    self.change.notify_all()
                    if step not in self.waiting and (step in self.best or step > max(self.waiting, default=-1)):
                        self.waiting[step] = folder, best
                        self.change.wait(PAUSES[min(self.failures, len(PAUSES)) - 1])  # a new save ends it
                        continue
            shutil.rmtree(folder, ignore_errors=True)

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
            warn(f"an old checkpoint stays in {self.place}: {cause(error)}.")

    def finish(self, tries: int, seconds: float) -> bool:
        """Waits for all uploads. Gives up, and returns False, after so many more failures or seconds."""
        with self.change:
            limit = self.failures + tries
            self.change.notify_all()
            self.change.wait_for(lambda: self.given_up or not self.busy or self.failures >= limit, seconds)
            self.given_up |= self.busy
            self.change.notify_all()
            return not self.given_up
