"""Stores checkpoints and the final model in a folder, such as a network drive."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError, user_path
from loratrain.plugins.stores._store import Store
from loratrain.prepare.storage import flush


@dataclass
class FolderStore(Store):
    """Each run gets PATH/NAME, by its run folder's name."""

    path: str = ""
    """A folder that exists, so that a drive that is not mounted is noticed."""

    def connect(self, run_name: str) -> str:
        top = user_path(self.path)
        if not self.path or not top.is_dir():
            given = f"The store's path, {self.path}," if self.path else self.flag("path")
            raise InputError(f"{given} must name a folder that exists. Make or mount it first.")
        self.root = top / run_name
        self.root.mkdir(exist_ok=True)
        return str(self.root)

    def names(self) -> list[str]:
        return [path.name for path in self.root.iterdir() if path.is_dir()]

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        self.root.stat()  # raises if the drive has gone, whose folders must not be made anew
        for file in files:
            target = self.root / name / file
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / file, target)
            for path in (target, target.parent, self.root):
                flush(path)

    def get(self, name: str, file: str, target: Path) -> None:
        shutil.copyfile(self.root / name / file, target)

    def delete(self, name: str, file: str | None = None) -> None:
        if file:
            (self.root / name / file).unlink(missing_ok=True)
        elif (self.root / name).exists():
            shutil.rmtree(self.root / name)
