"""From what the user names (a path, a URL, a Hub data set, an id, rows from Python) to files."""

import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from loratrain import InputError, suggestion, user_path
from loratrain.config import Data
from loratrain.prepare import hub_data, in_memory, storage
from loratrain.prepare.encoding import read_yaml
from loratrain.prepare.local_files import LocalFiles
from loratrain.prepare.readers import SUFFIXES, File, suffix
from loratrain.prepare.remote import Remote, RemoteBytes

URL = re.compile(r"https?://")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
FETCHABLE_ID = re.compile(r"\w[\w.:@-]*")


class Sources:
    """Finds the files of one of --data.path, --data.val-path and --data.test-path."""

    def __init__(self, data: Data, flag: str, split: str, stream: bool = False) -> None:
        self.data = data
        self.flag = flag
        self.split = split
        self.stream = stream
        self.root = storage.cache_root(data)
        self.remarks: list[str] = []
        self.local = LocalFiles(flag, split, bool(data.reader), self.root, self.remarks)

    def find(self, names: Sequence[str]) -> list[File]:
        """Each file once. All are on this disk, unless they are to be streamed."""
        files: dict[File, File] = {}
        for name in names:
            for file in self._find(name):
                identity = file.resolve() if isinstance(file, Path) else file
                files[identity] = file
        return list(files.values())

    def _find(self, name: str) -> Sequence[File]:
        if in_memory.NAME.fullmatch(name):
            return [in_memory.stored_file(name, self.flag, self.root)]
        if URL.match(name):
            remote = self._remote(name)
            return [remote if self.stream else self._download(remote)]
        if files := self.local.find(name):
            return files
        catalogue = self._catalogue()
        if name in catalogue or (self.data.fetch_command and FETCHABLE_ID.fullmatch(name)):
            return self._by_id(name, catalogue.get(name) or {})
        if _names_hub_data(name):
            remotes, remark = hub_data.find(name, self.flag, self.split, self.data)
            self.remarks.append(remark)
            return remotes if self.stream else [hub_data.download(remote) for remote in remotes]
        hint = f" It is no id in {self.data.catalogue} either.{suggestion(name, catalogue)}" if catalogue else ""
        raise InputError(
            f"{self.flag} {name}: no such file.{hint} Check the path; relative ones start from {Path.cwd()}."
        )

    def _remote(self, url: str) -> Remote:
        try:
            urllib.parse.urlsplit(url)
        except ValueError:  # not quoted: in a URL that can't be taken apart, a secret can't be found
            raise InputError(f"{self.flag}: a URL's host is not valid. Check what follows its ://.") from None
        return Remote(url)

    def _download(self, remote: Remote, checksum: str | None = None) -> Path:
        def fill(folder: Path) -> None:
            with RemoteBytes(remote) as source, (folder / remote.name).open("wb") as file:
                bar = tqdm.wrapattr(file, "write", max(0, source.size), desc=remote.name, delay=2, disable=None)
                with bar as counted:
                    shutil.copyfileobj(source, counted, 2**20)
            self._verify([folder / remote.name], checksum, str(remote))

        if checksum:
            key = storage.key(checksum)
        else:  # the server says whether it is the same file; if it can't, it is fetched anew
            with RemoteBytes(remote) as source:
                version = source.size, source.version or time.time_ns()
            key = storage.key((remote.url, version))
        folder = storage.make_once(self.root / "downloads" / key, fill)
        return next(folder.iterdir())

    def _catalogue(self) -> dict[str, Any]:
        entries = read_yaml(user_path(self.data.catalogue)) if self.data.catalogue else {}
        if not isinstance(entries, dict):
            raise InputError(f"{self.data.catalogue} must give each id an entry: `ID: {{location: ..., sha256: ...}}`.")
        return {str(name): entry for name, entry in entries.items()}

    def _by_id(self, name: str, entry: Any) -> list[Path]:
        items = entry if isinstance(entry, list) else [entry]
        files = []
        for item in items:
            if not self._is_complete(item):
                raise InputError(
                    f"{self.data.catalogue}: {name} needs a location and a sha256, or else a --data.fetch-command."
                )
            location = str(item.get("location") or "")
            checksum = item.get("sha256")
            if URL.match(location):
                found = [self._download(self._remote(location), checksum)]
            elif location:
                found = [user_path(self.data.catalogue or "").parent / user_path(location)]
            else:
                found = self._fetch(name, checksum)
            self._verify(found, checksum, name)
            files += found
        return files

    def _is_complete(self, item: Any) -> bool:
        if not isinstance(item, dict) or item.keys() - {"location", "sha256"}:
            return False
        return bool(item.get("sha256") if item.get("location") else self.data.fetch_command)

    def _fetch(self, name: str, checksum: str | None) -> list[Path]:
        """An id stands for fixed content, so the command runs once."""

        def fill(folder: Path) -> None:
            status = _run_fetch_command(self.data.fetch_command or "", name, folder)
            wrote_something = any(path.is_file() and path.stat().st_size for path in folder.rglob("*"))
            if status or not wrote_something:
                problem = f"ended with status {status}" if status else "wrote nothing into {folder} or to its output"
                raise InputError(f"{self.flag} {name}: no such file, and --data.fetch-command {problem}. Check the id.")
            self._verify(self._fetched(folder), checksum, name)

        place = self.root / "downloads" / storage.key(self.data.fetch_command, name, checksum)
        return self._fetched(storage.make_once(place, fill))

    def _fetched(self, folder: Path) -> list[Path]:
        files = [path for path in folder.rglob("*") if path.is_file()]
        return files if len(files) == 1 else self.local.in_folder(folder)

    def _verify(self, files: list[Path], checksum: str | None, name: str) -> None:
        if not checksum:
            return
        found = " and ".join(storage.sha256(file, self.root) for file in files)
        if found != str(checksum).strip().lower():
            raise InputError(
                f"{name} has the sha256 {found}, but {self.data.catalogue} gives {checksum}. "
                "Restore the data, or correct the catalogue."
            )


def _names_hub_data(name: str) -> bool:
    """As against a mistyped path, such as data/chats.jsonl."""
    if name.startswith("hf://"):
        return True
    return bool(HUB_ID.fullmatch(name)) and not Path(name).parent.exists() and suffix(name) not in SUFFIXES


def _run_fetch_command(template: str, name: str, folder: Path) -> int:
    """Returns its exit status. No shell sees the id."""
    try:
        words = shlex.split(template)
        command = [word.replace("{folder}", str(folder.absolute())).replace("{id}", name) for word in words]
        if any("{folder}" in word for word in words):
            return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__)
        with (folder / "data.jsonl").open("wb") as output:
            return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output)
    except (OSError, ValueError, IndexError) as error:
        raise InputError(f"--data.fetch-command does not start: {error}. Check it in a shell.") from None
