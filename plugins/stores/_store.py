"""The base of the stores: when checkpoints and the final model go to one, and when they come back."""

import contextlib
import datetime
import functools
import inspect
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
from loratrain.config import flag
from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import SUCCESSES, Result, cause, run_id, warn, within
from loratrain.plugins.ranking._ranked import chosen_for_export
from loratrain.plugins.report._page import Shown, page
from loratrain.plugins.stores import _uploads
from loratrain.plugins.stores._shelf import Shelf
from loratrain.prepare.retries import asked_pause
from loratrain.prepare.storage import key, sha256, write_json
from loratrain.redaction import hidden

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
        self.plugin = Path(inspect.getfile(type(self))).stem
        self.uploads: _uploads.Uploads | None = None
        self.place, self.id, self.has_published = "", "", False

    def published(self, name: str, folder: Path) -> None:
        """A version has become whole."""

    def on_setup(self, run: Run) -> None:
        from loratrain.plugins.stores._fetch import fetch

        if self.version and not VERSION.fullmatch(self.version):
            raise InputError(f"{self.flag('version')} {self.version} is no usable name. Give one like v1.2.0.")
        name = self.run_name or run.folder.resolve().name
        with self.refusing():
            place = self.patiently(lambda: self.connect(name))
            self.probe()
            if self.keep:
                self.patiently(lambda: fetch(self, run, place, name))
        self.place, self.outbox = place, run.folder / f".{self.plugin}-uploads"

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            raise InputError(
                f"The {self.plugin} store can't be used: {cause(error)}. Check its settings and credentials."
            ) from None

    def probe(self) -> None:
        """Credentials that can only read would otherwise be found out at the first save."""
        name = f"probe-{uuid.uuid4().hex[:8]}"
        with tempfile.TemporaryDirectory() as scratch:
            content = {"purpose": "loratrain checks that it can write here"}
            self.patiently(lambda: self.put_json(name, Path(scratch, "probe.json"), content))
        self.patiently(lambda: self.delete(name))

    def patiently(self, action: Callable[[], Result]) -> Result:
        """Waits out the pauses that the store asks for, up to wait_minutes in all. Any other error is raised."""
        deadline = time.monotonic() + 60 * self.wait_minutes
        while True:
            try:
                return action()
            except Exception as error:
                if not (seconds := asked_pause(error)):
                    raise
                asks = f"{self.plugin} store asks for a pause of {seconds:,.0f} seconds"
                if time.monotonic() + seconds > deadline:
                    remedy = f"Run the same command after that, or raise {self.flag('wait_minutes')}."
                    raise RunError(f"The {asks}. Nothing is lost. {remedy}") from None
                warn(f"the {asks}. Waiting.")
                time.sleep(seconds)

    def on_plan(self, run: Run) -> None:
        self.id = run_id(run)[:8]
        if run.rank:
            run.cleanup.callback(self.wait_for_rank_0, run)
        elif (name := self.version or "") and not self.persist("ask", lambda: self.is_free(name, self.id)):
            marker = self.persist("ask", lambda: self.marker(name))
            if (marker.get("run"), marker.get("total_steps")) != (self.id, run.total_steps):
                raise self.taken(name)

    def on_start(self, run: Run) -> None:
        from loratrain.checkpoint.format import path_of

        shutil.rmtree(self.outbox, ignore_errors=True)
        self.uploads = _uploads.Uploads(self, self.place, self.id, self.keep, self.outbox, self.run_name)
        if (resumed := path_of(run.folder, run.step)).is_dir():
            self.on_save(run, resumed)  # its upload may have been cut short

    def on_save(self, run: Run, path: Path) -> None:
        if self.uploads and self.keep:
            self.uploads.add(path, chosen_for_export(run))

    def on_export(self, run: Run, path: Path) -> None:
        """Here, so that a model that can't be stored fails the run, and the same command tries again."""
        if self.uploads and not self.uploads.finish(len(_uploads.PAUSES), 60 * self.wait_minutes):
            raise RunError(f"Training is done, but {self.uploads.problem} The same command tries again.")
        if (status := run.wants_stop or "finished") in SUCCESSES and self.final:
            self.publish(run, status)

    def on_end(self, run: Run, status: str) -> None:
        try:
            uploads = self.uploads
            if uploads and not uploads.given_up and not uploads.finish(2, 60 * self.wait_minutes, PAUSE_AT_A_STOP):
                warn(f"{uploads.problem} It is in the run folder, and goes up at the next start.")
            if self.place and self.final and status in SUCCESSES and not self.has_published:  # it had ended without one
                self.publish(run, status)
        finally:
            if self.id and self.place:
                shutil.rmtree(self.outbox, ignore_errors=True)
            with contextlib.suppress(RuntimeError):
                run.store.set(f"{self.plugin} is done", "")

    def wait_for_rank_0(self, run: Run) -> None:
        """Once a rank has left as preempted, torchrun gives the others 30 seconds."""
        if run.wants_stop == "preempted" and not sys.exception():
            with contextlib.suppress(RuntimeError):
                run.store.wait([f"{self.plugin} is done"], datetime.timedelta(minutes=self.wait_minutes, seconds=1))

    def publish(self, run: Run, status: str) -> None:
        """The result, with its curves and its report."""
        from loratrain.plugins.stores._fetch import newest_here

        self.has_published, self.id, name = True, self.id or newest_here(run)[1] or uuid.uuid4().hex[:8], ""
        result = run.summary(status)
        for path in filter(Path.is_dir, (run.folder / "adapter", run.folder / "model")):
            folder = _uploads.snapshot(path, [run.folder / "metrics.jsonl", run.folder / "config.yaml"], self.outbox)
            write_json(folder / "result.json", result)
            (folder / "report.html").write_text(page([Shown.read(run.folder, result)]), encoding="utf-8")
            details: dict[str, Any] = {"weights": key(*map(sha256, sorted(folder.glob("*.safetensors"))))}
            details |= {"is_adapter": path.name == "adapter", "step": run.step, "total_steps": result["total_steps"]}
            wanted = f"{name}-merged" if name else self.version
            name = self.persist("publish the model in", functools.partial(self.add_version, wanted, folder, details))
            run.result.setdefault("stored", {}).setdefault(self.plugin, {"place": hidden(self.place)})[path.name] = name
            run.log(f"The {path.name} is {name} in {self.place}.")

    def automatic_version(self, weights: str) -> str:
        """Weights that are there already get no second version."""
        numbers = sorted(int(name[1:]) for name in self.names() if re.fullmatch(r"v[1-9]\d*", name))
        for number in reversed(numbers):
            if self.marker(f"v{number}").get("weights") == weights:
                return f"v{number}"
        last = max(numbers, default=1)
        return f"v{last}" if self.is_free(f"v{last}", self.id) else f"v{last + 1}"

    def add_version(self, name: str | None, folder: Path, details: dict[str, Any]) -> str:
        name = name or self.automatic_version(details["weights"])
        if is_new := self.is_free(name, self.id):
            self.upload(name, folder, self.id, **details)
        elif self.marker(name).get("weights") != details["weights"]:
            raise self.taken(name)
        if is_new or self.uploads:  # a run that had ended leaves a later one's version in front
            self.published(name, folder)
        return name

    def persist(self, purpose: str, action: Callable[[], Result]) -> Result:
        late = RunError(f"{self.place} is too slow. Raise {self.flag('wait_minutes')}, and run the same command again.")
        for pause in (*_uploads.PAUSES, 0):
            try:
                return self.patiently(lambda: within(60 * self.wait_minutes, action, late))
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
