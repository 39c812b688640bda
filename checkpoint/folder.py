"""The run folder: its lock, its settings and result, and making way for a run without losing an earlier one."""

import contextlib
import fcntl
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import yaml

from loratrain import InputError, RunError
from loratrain.checkpoint import ownership
from loratrain.checkpoint.format import Checkpoint, State, listed
from loratrain.checkpoint.identity import FINGERPRINTS
from loratrain.plugins import Plugin, Run
from loratrain.prepare.storage import NO_ROOM, write_json, write_text

RESULTS = ("result.json", "adapter", "model")
RUN_FILES = ("config.yaml", "metrics.jsonl", "report.html", "checkpoints", "profile", *RESULTS)
COMPLETE = ("finished", "early_stopped", "approved", "rejected")


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise RunError(
            f"The disk is full: cannot write to {folder} ({error.strerror}). Earlier checkpoints are intact. Make "
            "room and run the same command again; --plugins keep_best removes old checkpoints as it goes."
        ) from None


class RunFolder:
    """Only rank 0 writes anything."""

    def __init__(self, run: Run) -> None:
        self.run, self.path = run, run.folder
        self.lock: IO[str] | None = None
        self.begun = False

    def close(self) -> None:
        if self.lock:
            self.lock.close()

    def names(self) -> list[str]:
        """What this run may write, move or remove."""
        has_profile = "profile" in self.run.config.sections(Plugin) or ownership.is_ours(self.path / "profile")
        return [name for name in RUN_FILES if name != "profile" or has_profile]

    def claim(self) -> None:
        if self.run.rank:
            return
        if not self.lock:
            ownership.refuse_foreign(self.path, self.names())
        for tries_left in reversed(range(20)):  # a run that was just killed may take a moment to let go
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock = self.lock or (self.path / ".lock").open("a")
                return fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not tries_left:
                    raise InputError(
                        f"Another run is using {self.path}. Wait, or choose another --output-dir."
                    ) from None
                time.sleep(0.1)
            except OSError as error:
                raise InputError(
                    f"Cannot write to {self.path}: {error.strerror}. Choose another --output-dir."
                ) from None

    def outcome(self) -> State | None:
        """The result and the settings of a run that has ended here."""
        with contextlib.suppress(OSError, ValueError, KeyError, yaml.YAMLError):
            result = json.loads((self.path / "result.json").read_text(encoding="utf-8"))
            is_whole = all(ownership.is_ours(self.path / name) for name in ("result.json", "config.yaml"))
            if is_whole and "exporting_as" in result:  # it was stopped, or failed, while it exported again
                result["status"] = result["exporting_as"]
            if is_whole and result["status"] in COMPLETE and result["fingerprints"].keys() >= FINGERPRINTS.keys():
                return dict(result, settings=yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8")))
        return None

    def begin(self, resumed: Checkpoint | None) -> None:
        """Writes config.yaml. What this run would overwrite, and does not continue, moves to earlier-N/."""
        if self.run.rank:
            return
        origin, replaced = self.run.origin, [(self.path / name).resolve() for name in self.names()]
        for source in (origin.base, origin.adapter):
            if source and any(map(source.folder.resolve().is_relative_to, replaced)):
                raise InputError(
                    f"{source.flag} {source.name} lies where this run writes. Choose another --output-dir."
                )
        settings = ownership.settings_text(self.run.config.saved())
        present = [self.path / name for name in self.names() if (self.path / name).exists()]
        if resumed and resumed.is_own:  # going back leaves what came after
            earlier = [path for step, path in listed(self.path).items() if step > resumed.state["step"]]
            earlier += [path for path in present if path.name in RESULTS and earlier]
        elif listed(self.path) or any(path.name in RESULTS[1:] for path in present):
            earlier = present
        else:  # a start that saved nothing is worth keeping only if it was of something else
            same = self.path / "config.yaml" in present and present[0].read_bytes() == settings.encode()
            earlier = present if self.path / "metrics.jsonl" in present and not same and not resumed else []
        if earlier or any(map(ownership.is_edited, present)):
            aside = ownership.unused(self.path, "earlier")
            (aside / "checkpoints").mkdir(parents=True)
            for path in present:
                if path.is_file() and path not in earlier:
                    shutil.copy(path, aside)
            for path in earlier:
                path.rename(aside / path.relative_to(self.path))
            self.run.log(f"notice: what this run would overwrite is now in {aside}.")
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        (self.path / "result.json").unlink(missing_ok=True)  # or a run that is killed would seem to have ended so
        write_text(self.path / "config.yaml", settings)
        self.begun = True

    def write_result(self, status: str) -> None:
        if self.begun:  # a start that is refused leaves an earlier run's result alone
            run, packages = self.run, ("loratrain", "torch", "tokenizers", "bitsandbytes", "deepspeed")
            versions = {name: sys.modules[name].__version__ for name in packages if name in sys.modules}
            versions["python"] = sys.version.split()[0]
            write_json(self.path / "result.json", run.summary(status) | {"versions": versions})
