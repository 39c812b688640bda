"""Stores checkpoints and the final model in Google Drive, or anywhere else that rclone reaches."""

import contextlib
import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError
from loratrain.plugins.stores._store import Store

NOT_FOUND = (3, 4)  # rclone's exit statuses for a missing folder and a missing file


@dataclass
class Drive(Store):
    """Calls rclone, which keeps the login. Make a remote with `rclone config`."""

    path: str = ""
    """REMOTE:FOLDER. Each run gets a folder there, by its run folder's name."""

    def connect(self, run_name: str) -> str:
        # A name only: rclone's longer forms hold credentials, and flags are saved.
        match = re.fullmatch(r"(?P<remote>\w[\w.+@ -]*):(?:/?My ?Drive(?:/|$))?(?P<folder>.*)", self.path)
        if not match:
            raise InputError(f"{self.flag('path')} must be given as REMOTE:FOLDER, with a remote from `rclone config`.")
        if not shutil.which("rclone"):
            raise InputError("The drive plugin needs the rclone program. Install it, and run `rclone config`.")
        self.root = f"{match['remote']}:{Path(match['folder'], run_name)}"
        self.rclone("mkdir", self.root)
        return self.root

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):  # some remotes have no empty folders
            return [found["Name"] for found in json.loads(self.rclone("lsjson", "--dirs-only", self.root))]
        return []

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        source = str(folder.resolve())
        self.rclone("copy", "--checksum", "--files-from-raw=-", source, f"{self.root}/{name}", text="\n".join(files))

    def get(self, name: str, file: str, target: Path) -> None:
        self.rclone("copyto", "--retries=1", f"{self.root}/{name}/{file}", str(target.resolve()))
        target.stat()  # raises FileNotFoundError: some remotes take a missing file for an empty folder

    def holds(self, name: str, folder: Path, file: str, checksum: str) -> bool:
        found = json.loads(self.rclone("lsjson", "--hash", "--hash-type=sha256", f"{self.root}/{name}/{file}"))
        stored_checksum = found[0].get("Hashes", {}).get("sha256") if found else None
        if stored_checksum:
            return bool(stored_checksum == checksum)
        return super().holds(name, folder, file, checksum)

    def delete(self, name: str, file: str | None = None) -> None:
        if name not in self.names():
            return
        for_good = "--drive-use-trash=false"  # what lies in Drive's bin would still fill the quota
        if file:
            self.rclone("delete", for_good, f"--include=/{file}", f"{self.root}/{name}")
        else:
            self.rclone("purge", for_good, f"{self.root}/{name}")

    def rclone(self, *arguments: str, text: str = "") -> str:
        command = ["rclone", "--contimeout=20s", "--ask-password=false", *arguments]
        # In a session of its own, so that the signal that stops the run does not stop its last upload.
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", start_new_session=True)
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            error_type = FileNotFoundError if done.returncode in NOT_FOUND else OSError
            raise error_type(f"rclone {arguments[0]}: {last_line}")
        return done.stdout
