"""From what the user names (a path, a URL, a Hub data set, an id) to files."""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from loratrain import InputError, suggestion, user_path
from loratrain.config import Data
from loratrain.prepare import hub_data, storage
from loratrain.prepare.encoding import read_json, read_yaml
from loratrain.prepare.outputs import output_test
from loratrain.prepare.readers import SUFFIXES, File, suffix
from loratrain.prepare.remote import Remote, RemoteBytes


class Sources:
    """Finds the files of one of --data.path, --data.val-path and --data.test-path."""

    def __init__(self, data: Data, flag: str, split: str, stream: bool = False) -> None:
        self.data, self.flag, self.split, self.stream = data, flag, split, stream
        self.root = storage.cache_root(data)
        self.remarks: list[str] = []

    def find(self, names: Sequence[str]) -> list[File]:
        """All are on this disk, unless they are to be streamed."""
        files = [file for name in names for file in self._find(name)]
        return list({file.resolve() if isinstance(file, Path) else file: file for file in files}.values())

    def _find(self, name: str) -> Sequence[File]:
        if re.match(r"https?://", name):
            remote_file = self._remote(name)
            return [remote_file if self.stream else self._download(remote_file)]
        if local := self._local(name):
            return local
        catalogue = self._catalogue()
        could_be_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()
        if name in catalogue or (self.data.fetch_command and re.fullmatch(r"\w[\w.:@-]*", name)):
            return self._by_id(name, catalogue.get(name) or {})
        if name.startswith("hf://") or (could_be_hub_id and suffix(name) not in SUFFIXES):
            remote, remark = hub_data.find(name, self.flag, self.split, self.data)
            self.remarks.append(remark)
            return remote if self.stream else [hub_data.download(file) for file in remote]
        hint = f" It is no id in {self.data.catalogue} either.{suggestion(name, catalogue)}" * bool(catalogue)
        raise InputError(
            f"{self.flag} {name}: no such file.{hint} Check the path; relative ones start from {Path.cwd()}."
        )

    def _remote(self, url: str) -> Remote:
        try:
            urllib.parse.urlsplit(url)
        except ValueError:  # not quoted: in a URL that can't be taken apart, a secret can't be found
            raise InputError(f"{self.flag}: a URL's host is not valid. Check what follows its ://.") from None
        return Remote(url)

    def _local(self, name: str) -> list[Path]:
        path = user_path(name)
        if os.path.isdir(path):  # noqa: PTH112  unlike pathlib, it takes a name that is too long for a path
            return self._folder(path)
        if os.path.exists(path) and not path.is_file():  # noqa: PTH110
            raise InputError(f"{self.flag} {name} is a pipe or a device, which can't be read twice. Save it to a file.")
        if os.path.exists(path):  # noqa: PTH110
            return [path]
        return self._matches(path)

    def _matches(self, pattern: Path) -> list[Path]:
        """Brackets are part of a name where a folder has that name, or where they would match nothing."""
        top = next((folder for folder in pattern.parents if os.path.isdir(folder)), pattern)  # noqa: PTH112
        rest = str(pattern.relative_to(top))
        names = glob.glob(rest, root_dir=top, recursive=True)
        names = names or glob.glob(rest.replace("[", "[[]"), root_dir=top, recursive=True)
        found = sorted(top / name for name in names if not hub_data.NOT_DATA.search(Path(name).name))
        if "**" in rest:  # the files in a folder match too
            found = [item for item in found if item.is_file()]
        kept = self._without_outputs(found, top, pattern)
        files = [item for item in kept if item.is_file()]
        for folder in kept:
            if folder.is_dir():
                files += self._folder(folder)
        if found and not files:
            raise InputError(f"{self.flag} {pattern} matches no data, only what runs wrote. Name each file to read it.")
        return files

    def _without_outputs(self, files: list[Path], top: Path, named: Path) -> list[Path]:
        is_output = output_test(top, self.root)
        outputs = {file for file in files if is_output(file)}
        if outputs:
            shown = _some([str(file.relative_to(top)) for file in outputs])
            self.remarks.append(f"{self.flag} {named} leaves out {shown}, as part of a run, a model or the cache.")
        return [file for file in files if file not in outputs]

    def _folder(self, folder: Path) -> list[Path]:
        if (folder / "dataset_dict.json").exists():  # this and the next are what save_to_disk writes
            splits = read_json(folder / "dataset_dict.json").get("splits")
            if not isinstance(splits, list) or not all(isinstance(split, str) for split in splits):
                raise InputError(f"{folder / 'dataset_dict.json'} lists no splits. Save the data set again.")
            return self._folder(folder / hub_data.choose(self.split, splits, "split", f"{self.flag} {folder}"))
        if (folder / "state.json").exists() and (listed := read_json(folder / "state.json").get("_data_files")):
            try:
                return [folder / entry["filename"] for entry in listed]
            except (TypeError, KeyError):
                raise InputError(f"{folder / 'state.json'} lists no files. Save the data set again.") from None
        below = glob.glob("**", root_dir=folder, recursive=True)  # unlike rglob, it follows links
        files = self._without_outputs([folder / name for name in below if (folder / name).is_file()], folder, folder)
        present = hub_data.data_files([str(file.relative_to(folder)) for file in files], any_suffix=True)
        names = hub_data.data_files(present, any_suffix=bool(self.data.reader))
        if not names:
            raise InputError(
                f"{self.flag} {folder}: the folder has no data file ({' '.join(SUFFIXES)}). Check the path."
            )
        # Named for another split, as test.jsonl is: taking it in would spoil the test.
        kept = hub_data.of_split(names, self.split, f"{self.flag} {folder}", local=True)
        for others, kind in (({*names} - {*kept}, f"the {self.split} split"), ({*present} - {*names}, "data files")):
            if others:
                self.remarks.append(f"{self.flag} {folder} leaves out {_some(others)}, as not named like {kind}.")
        return [folder / name for name in kept]

    def _download(self, remote: Remote, checksum: str | None = None) -> Path:
        def fill(folder: Path) -> None:
            with RemoteBytes(remote) as source, (folder / remote.name).open("wb") as file:
                bar = tqdm.wrapattr(file, "write", max(0, source.size), desc=remote.name, delay=2, disable=None)
                with bar as counted:
                    shutil.copyfileobj(source, counted, 2**20)
            self._verify([folder / remote.name], checksum, str(remote))

        if not checksum:  # the server says whether it is the same file; if it can't, it is fetched anew
            with RemoteBytes(remote) as source:
                version = source.size, source.version or time.time_ns()
        name = storage.key(checksum or (remote.url, version))
        return next(storage.make_once(self.root / "downloads" / name, fill).iterdir())

    def _catalogue(self) -> dict[str, Any]:
        entries = read_yaml(user_path(self.data.catalogue)) if self.data.catalogue else {}
        if not isinstance(entries, dict):
            raise InputError(f"{self.data.catalogue} must give each id an entry: `ID: {{location: ..., sha256: ...}}`.")
        return {str(name): entry for name, entry in entries.items()}

    def _by_id(self, name: str, entry: Any) -> list[Path]:
        files = []
        for item in entry if isinstance(entry, list) else [entry]:
            understood = isinstance(item, dict) and item.keys() <= {"location", "sha256"}
            if not understood or not (item.get("sha256") if item.get("location") else self.data.fetch_command):
                raise InputError(
                    f"{self.data.catalogue}: {name} needs a location and a sha256, or else a --data.fetch-command."
                )
            location, checksum = str(item.get("location") or ""), item.get("sha256")
            if re.match(r"https?://", location):
                found = [self._download(self._remote(location), checksum)]
            elif location:
                found = [user_path(self.data.catalogue or "").parent / user_path(location)]
            else:
                found = self._fetch(name, checksum)
            self._verify(found, checksum, name)
            files += found
        return files

    def _fetch(self, name: str, checksum: str | None) -> list[Path]:
        """An id stands for fixed content, so the command runs once. No shell sees the id."""

        def fill(folder: Path) -> None:
            try:
                words = shlex.split(self.data.fetch_command or "")
                command = [word.replace("{folder}", str(folder.absolute())).replace("{id}", name) for word in words]
                to_folder = any("{folder}" in word for word in words)
                with open(os.devnull if to_folder else folder / "data.jsonl", "wb") as output:  # noqa: PTH123
                    shown = sys.__stderr__ if to_folder else output
                    status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=shown, check=False).returncode
            except (OSError, ValueError, IndexError) as error:
                raise InputError(f"--data.fetch-command does not start: {error}. Check it in a shell.") from None
            if status or not any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
                problem = f"ended with status {status}" if status else "wrote nothing into {folder} or to its output"
                raise InputError(f"{self.flag} {name}: no such file, and --data.fetch-command {problem}. Check the id.")
            self._verify(self._fetched(folder), checksum, name)

        place = self.root / "downloads" / storage.key(self.data.fetch_command, name, checksum)
        return self._fetched(storage.make_once(place, fill))

    def _fetched(self, folder: Path) -> list[Path]:
        files = [path for path in folder.rglob("*") if path.is_file()]
        return files if len(files) == 1 else self._folder(folder)

    def _verify(self, files: list[Path], checksum: str | None, name: str) -> None:
        found = " and ".join(storage.sha256(file, self.root) for file in files) if checksum else None
        if checksum and found != str(checksum).strip().lower():
            raise InputError(
                f"{name} has the sha256 {found}, but {self.data.catalogue} gives {checksum}. "
                "Restore the data, or correct the catalogue."
            )


def _some(names: Collection[str]) -> str:
    first = ", ".join(sorted(names)[:3])
    return f"{first} and {len(names) - 3:,} more" if len(names) > 3 else first
