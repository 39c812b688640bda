"""The base of the stores: when checkpoints and the final model go to one, and when they come back."""

import contextlib
import datetime
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loratrain import InputError, RunError, limits
from loratrain.config_keys import flag
from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import SUCCESSES, Result, cause, run_id, warn, within
from loratrain.plugins.ranking._ranked import chosen_for_export
from loratrain.plugins.report._page import Shown, page
from loratrain.plugins.stores import _uploads
from loratrain.plugins.stores._shelf import Shelf
from loratrain.prepare.objects import file_of
from loratrain.prepare.retries import asked_pause
from loratrain.prepare.storage import key, sha256, write_json
from loratrain.redaction import hidden

# A version's name, which must not look like any other item of a store.
VERSION = re.compile(r"(?!checkpoint-|probe-|main$|.*-merged$)[A-Za-z0-9]+([._-][A-Za-z0-9]+)*")
PAUSE_AT_A_STOP = 60  # the most seconds that a run which is stopping early waits, where the store asks for a pause


@dataclass
class Store(Plugin, Shelf):
    keep: int = limits(2, 0)
    """How many of the newest checkpoints stay in the store. With 0, only the final model goes there."""
    version: str | None = None
    """The final model's name in the store. Default: the next of v1, v2, ..."""
    wait_minutes: float = limits(60.0, 1e-3)
    """How long the end of the run waits for an upload."""
    run_name: str | None = field(default=None, kw_only=True)
    """Of the run's place in the store. Default: the run folder's name."""
    final: bool = field(default=True, kw_only=True)
    """Store the final model, and not only checkpoints."""

    def __post_init__(self) -> None:
        self.plugin = file_of(type(self)).stem
        self.uploads: _uploads.Uploads | None = None
        self.place = ""  # for messages; empty until it is connected
        self.id = ""  # the first digits of the run's
        self.has_published = False

    def published(self, name: str, folder: Path) -> None:
        """Called when a version has become whole. A subclass may act on it."""

    def on_setup(self, run: Run) -> None:
        from loratrain.plugins.stores._fetch import fetch  # which imports torch

        if self.version and not VERSION.fullmatch(self.version):
            raise InputError(f"{self.flag('version')} {self.version} is no usable name. Give one like v1.2.0.")
        name = self.run_name or run.folder.resolve().name
        with self.refusing():
            place = self.with_asked_pauses(lambda: self.connect(name))
            self.probe()
            if self.keep:
                self.with_asked_pauses(lambda: fetch(self, run, place, name))
        self.place = place
        self.outbox = run.folder / f".{self.plugin}-uploads"

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Turns a client's error into one message."""
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            raise InputError(
                f"The {self.plugin} store can't be used: {cause(error)}. Check its settings and credentials."
            ) from None

    def probe(self) -> None:
        """Writes and deletes a file. Credentials that can only read would otherwise be found out at the first save."""
        name = f"probe-{uuid.uuid4().hex[:8]}"
        with tempfile.TemporaryDirectory() as scratch:
            content = {"purpose": "loratrain checks that it can write here"}
            self.with_asked_pauses(lambda: self.put_json(name, Path(scratch, "probe.json"), content))
        self.with_asked_pauses(lambda: self.delete(name))

    def with_asked_pauses(self, action: Callable[[], Result]) -> Result:
        """Waits out the pauses that the store asks for, up to wait_minutes in all. Any other error is raised."""
        deadline = time.monotonic() + 60 * self.wait_minutes
        while True:
            try:
                return action()
            except Exception as error:
                seconds = asked_pause(error)
                if not seconds:
                    raise
                asks = f"{self.plugin} store asks for a pause of {seconds:,.0f} seconds"
                if time.monotonic() + seconds > deadline:
                    remedy = f"Run the same command after that, or raise {self.flag('wait_minutes')}."
                    raise RunError(f"The {asks}. Nothing is lost. {remedy}") from None
                warn(f"the {asks}. Waiting.")
                time.sleep(seconds)

    def on_plan(self, run: Run) -> None:
        self.id = run_id(run)[:8]
        if run.rank != 0:
            run.cleanup.callback(self.wait_for_rank_0, run)
        elif self.version:
            self._refuse_if_taken(self.version, run.total_steps)

    def _refuse_if_taken(self, version: str, total_steps: int) -> None:
        """Unless it is this very run's result."""
        if self.persist("ask", lambda: self.is_free(version, self.id)):
            return
        marker = self.persist("ask", lambda: self.marker(version))
        if marker.get("run") != self.id or marker.get("total_steps") != total_steps:
            raise self.taken(version)

    def on_start(self, run: Run) -> None:
        from loratrain.checkpoint.format import path_of

        shutil.rmtree(self.outbox, ignore_errors=True)
        self.uploads = _uploads.Uploads(self, self.place, self.id, self.keep, self.outbox, self.run_name)
        resumed = path_of(run.folder, run.step)
        if resumed.is_dir():
            self.on_save(run, resumed)  # its upload may have been cut short

    def on_save(self, run: Run, path: Path) -> None:
        if self.uploads and self.keep:
            self.uploads.add(path, chosen_for_export(run))

    def on_export(self, run: Run, path: Path) -> None:
        """Here, so that a model that can't be stored fails the run, and the same command tries again."""
        if self.uploads and not self.uploads.finish(tries=len(_uploads.PAUSES), seconds=60 * self.wait_minutes):
            raise RunError(f"Training is done, but {self.uploads.problem} The same command tries again.")
        status = run.wants_stop or "finished"
        if status in SUCCESSES and self.final:
            self.publish(run, status)

    def on_end(self, run: Run, status: str) -> None:
        try:
            self._finish_uploads()
            # A run that had ended before this start exports nothing, and may not be stored yet.
            if self.place and self.final and status in SUCCESSES and not self.has_published:
                self.publish(run, status)
        finally:
            if self.id and self.place:
                shutil.rmtree(self.outbox, ignore_errors=True)
            with contextlib.suppress(RuntimeError):
                run.store.set(f"{self.plugin} is done", "")

    def _finish_uploads(self) -> None:
        if not self.uploads or self.uploads.given_up:
            return
        if not self.uploads.finish(tries=2, seconds=60 * self.wait_minutes, longest_pause=PAUSE_AT_A_STOP):
            warn(f"{self.uploads.problem} It is in the run folder, and goes up at the next start.")

    def wait_for_rank_0(self, run: Run) -> None:
        """Once a rank has left as preempted, torchrun gives the others 30 seconds, which may not do for an upload."""
        if run.wants_stop == "preempted" and not sys.exception():
            with contextlib.suppress(RuntimeError):
                run.store.wait([f"{self.plugin} is done"], datetime.timedelta(minutes=self.wait_minutes, seconds=1))

    def publish(self, run: Run, status: str) -> None:
        """Stores the run's adapter/ or model/ as a version. If it has both, model/ becomes VERSION-merged."""
        from loratrain.plugins.stores._fetch import newest_here

        self.has_published = True
        if not self.id:  # the run had ended before this start, so on_plan was not called
            _, saved_id = newest_here(run)
            self.id = saved_id or uuid.uuid4().hex[:8]
        result = run.summary(status)
        wanted_name = self.version
        for kind in ("adapter", "model"):
            if not (run.folder / kind).is_dir():
                continue
            name = self._publish_export(run, kind, wanted_name, result)
            stored = run.result.setdefault("stored", {}).setdefault(self.plugin, {"place": hidden(self.place)})
            stored[kind] = name
            run.log(f"The {kind} is {name} in {self.place}.")
            wanted_name = f"{name}-merged"

    def _publish_export(self, run: Run, kind: str, name: str | None, result: dict[str, Any]) -> str:
        """With the run's curves, settings, result and report. Returns the version's name."""
        beside = [run.folder / "metrics.jsonl", run.folder / "config.yaml"]
        folder = _uploads.snapshot(run.folder / kind, beside, self.outbox)
        write_json(folder / "result.json", result)
        shown = Shown.read(run.folder, result).without_rows()  # a store may be public
        (folder / "report.html").write_text(page([shown]), encoding="utf-8")
        checksums = [sha256(path) for path in sorted(folder.glob("*.safetensors"))]
        details = {
            "weights": key(*checksums),
            "is_adapter": kind == "adapter",
            "step": run.step,
            "total_steps": result["total_steps"],
        }
        return self.persist("publish the model in", lambda: self.add_version(name, folder, details))

    def automatic_version(self, weights: str) -> str:
        """The next of v1, v2, ... Weights that are there already get no second version."""
        numbers = sorted(int(name.removeprefix("v")) for name in self.names() if re.fullmatch(r"v[1-9]\d*", name))
        for number in reversed(numbers):
            if self.marker(f"v{number}").get("weights") == weights:
                return f"v{number}"
        last = max(numbers, default=1)
        return f"v{last}" if self.is_free(f"v{last}", self.id) else f"v{last + 1}"

    def add_version(self, name: str | None, folder: Path, details: dict[str, Any]) -> str:
        name = name or self.automatic_version(details["weights"])
        is_new = self.is_free(name, self.id)
        if is_new:
            self.upload(name, folder, self.id, **details)
        elif self.marker(name).get("weights") != details["weights"]:
            raise self.taken(name)
        # A run that had ended before this start must not put its old version in front of a later one.
        if is_new or self.uploads:
            self.published(name, folder)
        return name

    def persist(self, purpose: str, action: Callable[[], Result]) -> Result:
        """The action's result, with retries. `purpose` is for the message: "Could not {purpose} {place}"."""
        late = RunError(f"{self.place} is too slow. Raise {self.flag('wait_minutes')}, and run the same command again.")
        for pause in (*_uploads.PAUSES, 0):
            try:
                return self.with_asked_pauses(lambda: within(60 * self.wait_minutes, action, late))
            except RunError:
                raise
            except Exception as error:
                problem = cause(error)
                time.sleep(pause)
        raise RunError(f"Could not {purpose} {self.place}: {problem}. Nothing is lost: the same command tries again.")

    def taken(self, name: str) -> InputError:
        return InputError(
            f"{self.place} has another {name}, which is never overwritten. Change {self.flag('version')}."
        )

    def flag(self, name: str) -> str:
        return flag(f"{self.plugin}.{name}")
