"""The run folder: its lock, its settings and result, and making way for a run without losing an earlier one."""

import contextlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock
import yaml

from loratrain import InputError, RunError
from loratrain.backends.ranks import Ranks
from loratrain.checkpoint import ownership
from loratrain.checkpoint.format import Checkpoint, State, listed
from loratrain.checkpoint.identity import FINGERPRINTS
from loratrain.config import Config
from loratrain.prepare.hub import Repository
from loratrain.prepare.outputs import ANSWERS, ANSWERS_INDEX, SYSTEM_PROMPT
from loratrain.prepare.storage import NO_ROOM, write_json, write_text

RESULTS = ("result.json", "adapter", "model", SYSTEM_PROMPT)
RUN_FILES = ("config.yaml", "metrics.jsonl", "report.html", "checkpoints", "profile", *RESULTS)
COMPLETE = ("finished", "early_stopped", "approved", "rejected")
LOCK_SECONDS = 2  # a run that was just killed may take a moment to let go
PACKAGES = ("loratrain", "torch", "tokenizers", "bitsandbytes", "deepspeed")  # result.json has their versions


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

    def __init__(
        self, path: Path, config: Config, ranks: Ranks, result_of: Callable[[str], State], writes_profile: bool
    ) -> None:
        self.path = path
        self.config = config
        self.ranks = ranks
        self.result_of = result_of  # what result.json holds for a status
        self.writes_profile = writes_profile
        self.lock: filelock.BaseFileLock | None = None
        self.begun = False

    def names(self) -> list[str]:
        """What this run may write, move or remove."""
        has_profile = self.writes_profile or ownership.is_ours(self.path / "profile")
        usual = [name for name in RUN_FILES if name != "profile" or has_profile]
        if (self.path / ANSWERS / ANSWERS_INDEX).is_file():
            usual.append(ANSWERS)
        return usual + ownership.format_folders(self.path)

    def claim(self) -> None:
        """Makes the folder, and keeps other runs out of it until `close`."""
        if self.ranks.rank != 0 or self.lock:
            return
        ownership.refuse_foreign(self.path, self.names())
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", thread_local=False)
            lock.acquire(timeout=LOCK_SECONDS)
        except filelock.Timeout:
            raise InputError(f"Another run is using {self.path}. Wait, or choose another --output-dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output-dir.") from None
        self.lock = lock

    def close(self) -> None:
        if self.lock:
            self.lock.release()
            self.lock = None

    def outcome(self) -> State | None:
        """The result and the settings of a run that has ended here."""
        result_file = self.path / "result.json"
        settings_file = self.path / "config.yaml"
        with contextlib.suppress(OSError, ValueError, KeyError, yaml.YAMLError):
            if ownership.is_ours(result_file) and ownership.is_ours(settings_file):
                result = json.loads(result_file.read_text(encoding="utf-8"))
                if "exporting_as" in result:  # it was stopped, or failed, while it exported again
                    result["status"] = result["exporting_as"]
                if result["status"] in COMPLETE and result["fingerprints"].keys() >= FINGERPRINTS.keys():
                    return dict(result, settings=yaml.safe_load(settings_file.read_text(encoding="utf-8")))
        return None

    def begin(self, resumed: Checkpoint | None, sources: Sequence[Repository] = ()) -> None:
        """Writes config.yaml. What this run would overwrite, and does not continue, moves to earlier-N/.

        `sources` are the base and the adapter that the run reads.
        """
        if self.ranks.rank != 0:
            return
        self._refuse_to_overwrite(sources)
        settings = ownership.settings_text(self.config.saved())
        present = [self.path / name for name in self.names() if (self.path / name).exists()]
        superseded = self._superseded(present, resumed, settings)
        if superseded or any(map(ownership.is_edited, present)):
            self._set_aside(superseded, present)
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        (self.path / "result.json").unlink(missing_ok=True)  # or a run that is killed would seem to have ended so
        write_text(self.path / "config.yaml", settings)
        self.begun = True

    def _refuse_to_overwrite(self, sources: Sequence[Repository]) -> None:
        written = [(self.path / name).resolve() for name in self.names()]
        for source in sources:
            if any(source.folder.resolve().is_relative_to(path) for path in written):
                raise InputError(
                    f"{source.flag} {source.name} lies where this run writes. Choose another --output-dir."
                )

    def _superseded(self, present: list[Path], resumed: Checkpoint | None, settings: str) -> list[Path]:
        """What is here that this run does not continue."""
        checkpoints = listed(self.path)
        if resumed and resumed.is_own:
            later = [path for step, path in checkpoints.items() if step > resumed.state["step"]]
            if not later:
                return []
            results = (*RESULTS, *ownership.format_folders(self.path))
            return later + [path for path in present if path.name in results]
        if checkpoints or any(path.name in ownership.EXPORTS for path in present):
            return present
        # A start that saved nothing is worth keeping only if it made steps, and with other settings.
        if resumed or self.path / "metrics.jsonl" not in present:
            return []
        settings_file = self.path / "config.yaml"
        same_settings = settings_file in present and settings_file.read_bytes() == settings.encode()
        return [] if same_settings else present

    def _set_aside(self, superseded: list[Path], present: list[Path]) -> None:
        """The files that stay are copied, so that earlier-N/ is a whole run folder."""
        aside = ownership.unused(self.path, "earlier")
        (aside / "checkpoints").mkdir(parents=True)
        for path in present:
            if path.is_file() and path not in superseded:
                shutil.copy(path, aside)
        for path in superseded:
            path.rename(aside / path.relative_to(self.path))
        self.ranks.log(f"notice: what this run would overwrite is now in {aside}.")

    def write_result(self, status: str) -> None:
        if not self.begun:  # a start that is refused leaves an earlier run's result alone
            return
        versions = {name: sys.modules[name].__version__ for name in PACKAGES if name in sys.modules}
        versions["python"] = sys.version.split()[0]
        write_json(self.path / "result.json", self.result_of(status) | {"versions": versions})
