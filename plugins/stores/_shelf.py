"""What a store must be able to do, and how a folder gets into one, and out again, whole or not at all."""

import contextlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.prepare.storage import sha256

CLAIM = "loratrain-claim.json"  # an item's first file: which run is writing it
MARKER = "loratrain-manifest.json"  # its last, with the checksum of each of the others
FORMAT_VERSION = 1


class Damaged(Exception):
    """A stored file is missing, or is not what was sent."""


class Shelf:
    """A store holds items, each a folder of files under a name. A subclass writes the first five methods."""

    ready_at = -math.inf  # by time.monotonic(). A store that limits writes moves it, and the next checkpoint waits

    def connect(self, run_name: str) -> str:
        """Finds this run's place, and returns it for messages. Raises InputError for a wrong setting."""
        raise NotImplementedError

    def names(self) -> list[str]:
        """Of all items, whole or not."""
        raise NotImplementedError

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        """Adds these files of the folder to the item. A file may lie in a subfolder."""
        raise NotImplementedError

    def get(self, name: str, file: str, target: Path) -> None:
        """Raises FileNotFoundError if the store answers that it has no such file, and only then."""
        raise NotImplementedError

    def delete(self, name: str, file: str | None = None) -> None:
        """One file, or the whole item. Neither need exist."""
        raise NotImplementedError

    def holds(self, name: str, folder: Path, file: str, checksum: str) -> bool:
        """Whether the stored file is the folder's. Reads it back, unless the store can tell in a cheaper way."""
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            copy = Path(scratch, "copy")
            self.get(name, file, copy)
            return sha256(copy) == checksum

    def marker(self, name: str, file: str = MARKER) -> dict[str, Any]:
        """The content of the item's marker, or of its claim. The marker is empty unless the item is whole."""
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, file)
            with contextlib.suppress(FileNotFoundError):
                self.get(name, file, copy)
            try:
                marker = json.loads(copy.read_bytes())
            except (FileNotFoundError, ValueError):
                return {}
        if not isinstance(marker, dict) or marker.get("name") != name:
            return {}
        if marker["format_version"] > FORMAT_VERSION:
            raise InputError(f"The stored {name} is from a newer loratrain. Upgrade this one.")
        return marker

    def is_free(self, name: str, run: str) -> bool:
        """Unused, or left unfinished by this run."""
        if name not in self.names():
            return True
        return not self.marker(name) and self.marker(name, CLAIM).get("run") == run

    def upload(self, name: str, folder: Path, run: str, **details: Any) -> None:
        """The marker goes last, once every file is verified. What another wrote, or is whole, is never changed."""
        if not self.is_free(name, run):
            raise FileExistsError(f"{name} is there already")
        for own in (CLAIM, MARKER):
            (folder / own).unlink(missing_ok=True)
        files = {path.relative_to(folder).as_posix(): sha256(path) for path in folder.rglob("*") if path.is_file()}
        claim = {"format_version": FORMAT_VERSION, "name": name, "run": run}
        self.delete(name)  # what an earlier try left
        self.put_json(name, folder / CLAIM, claim)
        self.put(name, folder, sorted(files))
        for file, checksum in files.items():
            if not self.holds(name, folder, file, checksum):
                raise Damaged(f"{name}/{file} arrived altered")
        marker = claim | details | {"files": files}
        self.put_json(name, folder / MARKER, marker)
        if self.marker(name) != marker:
            raise Damaged(f"{name}/{MARKER} arrived altered")

    def put_json(self, name: str, path: Path, content: dict[str, Any]) -> None:
        path.write_text(json.dumps(content, indent=2) + "\n")
        self.put(name, path.parent, [path.name])

    def download(self, marker: dict[str, Any], folder: Path) -> None:
        """Every file that the marker lists, verified."""
        for file, checksum in marker["files"].items():
            target = folder / file
            is_inside = target.resolve().is_relative_to(folder.resolve())  # the marker's paths are not to be trusted
            if not is_inside or not self._get_verified(marker["name"], file, target, checksum):
                raise Damaged(f"{marker['name']}/{file} is missing or altered")

    def _get_verified(self, name: str, file: str, target: Path, checksum: str) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.get(name, file, target)
            return sha256(target) == checksum
        except FileNotFoundError:
            return False

    def discard(self, name: str) -> None:
        self.delete(name, MARKER)  # first, so that half of it never counts
        self.delete(name)
