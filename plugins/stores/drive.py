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

NOT_FOUND = (3, 4)  # rclone's exit statuses for a folder and a file


@dataclass
class Drive(Store):
    """Calls rclone, which keeps the login. Make a remote with `rclone config`."""

    path: str = ""
    """REMOTE:FOLDER. Each run gets a folder there, by its run folder's name."""

    def connect(self, run_name: str) -> str:
        # A name only: rclone's longer forms hold credentials, and flags are saved.
        if not (path := re.fullmatch(r"(\w[\w.+@ -]*):(?:/?My ?Drive(?:/|$))?(.*)", self.path)):
            raise InputError(f"{self.flag('path')} must be given as REMOTE:FOLDER, with a remote from `rclone config`.")
        if not shutil.which("rclone"):
            raise InputError("The drive plugin needs the rclone program. Install it, and run `rclone config`.")
        self.root = f"{path[1]}:{Path(path[2], run_name)}"
        self.rclone("mkdir", self.root)
        return self.root

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):  # some remotes have no empty folders
            return [found["Name"] for found in json.loads(self.rclone("lsjson", "--dirs-only", self.root))]
        return []

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        listed = "\n".join(files)
        self.rclone(
            "copy", "--checksum", "--files-from-raw=-", str(folder.resolve()), f"{self.root}/{name}", text=listed
        )

    def get(self, name: str, file: str, target: Path) -> None:
        self.rclone("copyto", "--retries=1", f"{self.root}/{name}/{file}", str(target.resolve()))
        target.stat()  # some remotes take a missing file for an empty folder

    def holds(self, name: str, folder: Path, file: str, checksum: str) -> bool:
        found = json.loads(self.rclone("lsjson", "--hash", "--hash-type=sha256", f"{self.root}/{name}/{file}"))
        known = found and found[0].get("Hashes", {}).get("sha256")
        return bool(known == checksum) if known else super().holds(name, folder, file, checksum)

    def delete(self, name: str, file: str | None = None) -> None:
        if name in self.names():  # what lies in Drive's bin would still fill the quota
            only = [f"--include=/{file}"] if file else []
            self.rclone("delete" if file else "purge", "--drive-use-trash=false", *only, f"{self.root}/{name}")

    def rclone(self, *arguments: str, text: str = "") -> str:
        command = ["rclone", "--contimeout=20s", "--ask-password=false", *arguments]
        # In a session of its own, so that the signal that stops the run does not stop its last upload.
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", start_new_session=True)
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise (FileNotFoundError if done.returncode in NOT_FOUND else OSError)(
                f"rclone {arguments[0]}: {last_line}"
            )
        return done.stdout
