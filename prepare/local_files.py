"""The data files that a path, a glob or a folder on this disk stands for."""

import glob
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError, user_path
from loratrain.prepare import hub_data
from loratrain.prepare.encoding import read_json
from loratrain.prepare.outputs import output_test
from loratrain.prepare.readers import SUFFIXES


@dataclass
class LocalFiles:
    flag: str  # that named them, for messages
    split: str
    any_suffix: bool  # there is a --data.reader, which may read any file
    cache: Path
    remarks: list[str]  # is told what was left out

    def find(self, name: str) -> list[Path]:
        """Empty if nothing has that name."""
        path = user_path(name)
        if os.path.isdir(path):  # noqa: PTH112  unlike pathlib, it takes a name that is too long for a path
            return self.in_folder(path)
        if not os.path.exists(path):  # noqa: PTH110
            return self._matching(path)
        if not path.is_file():
            raise InputError(f"{self.flag} {name} is a pipe or a device, which can't be read twice. Save it to a file.")
        return [path]

    def in_folder(self, folder: Path) -> list[Path]:
        saved = self._saved_by_datasets(folder)
        if saved is not None:
            return saved
        where = f"{self.flag} {folder}"
        below = glob.glob("**", root_dir=folder, recursive=True)  # unlike rglob, it follows links
        files = self._without_outputs([folder / name for name in below if (folder / name).is_file()], folder, folder)
        present = hub_data.data_files([str(file.relative_to(folder)) for file in files], any_suffix=True)
        readable = hub_data.data_files(present, self.any_suffix)
        if not readable:
            raise InputError(f"{where}: the folder has no data file ({' '.join(SUFFIXES)}). Check the path.")
        kept = hub_data.of_split(readable, self.split, where, local=True)  # taking test.jsonl in would spoil the test
        if others := set(readable) - set(kept):
            self.remarks.append(f"{where} leaves out {_some(others)}, as not named like the {self.split} split.")
        if others := set(present) - set(readable):
            self.remarks.append(f"{where} leaves out {_some(others)}, as not named like data files.")
        return [folder / name for name in kept]

    def _saved_by_datasets(self, folder: Path) -> list[Path] | None:
        """None unless `save_to_disk` wrote the folder."""
        index = folder / "dataset_dict.json"
        if index.exists():
            splits = read_json(index).get("splits")
            if not isinstance(splits, list) or not all(isinstance(split, str) for split in splits):
                raise InputError(f"{index} lists no splits. Save the data set again.")
            return self.in_folder(folder / hub_data.choose(self.split, splits, "split", f"{self.flag} {folder}"))

        state = folder / "state.json"
        listed = read_json(state).get("_data_files") if state.exists() else None
        if not listed:
            return None
        try:
            return [folder / entry["filename"] for entry in listed]
        except (TypeError, KeyError):
            raise InputError(f"{state} lists no files. Save the data set again.") from None

    def _matching(self, pattern: Path) -> list[Path]:
        """Brackets are part of a name where a folder has that name, or where they would match nothing."""
        top = next((folder for folder in pattern.parents if os.path.isdir(folder)), pattern)  # noqa: PTH112
        rest = str(pattern.relative_to(top))
        names = glob.glob(rest, root_dir=top, recursive=True)
        if not names:
            names = glob.glob(rest.replace("[", "[[]"), root_dir=top, recursive=True)
        found = sorted(top / name for name in names if not hub_data.NOT_DATA.search(Path(name).name))
        if "**" in rest:  # the files in a folder match too
            found = [item for item in found if item.is_file()]
        kept = self._without_outputs(found, top, pattern)
        files = [item for item in kept if item.is_file()]
        for folder in kept:
            if folder.is_dir():
                files += self.in_folder(folder)
        if found and not files:
            raise InputError(f"{self.flag} {pattern} matches no data, only what runs wrote. Name each file to read it.")
        return files

    def _without_outputs(self, files: list[Path], top: Path, named: Path) -> list[Path]:
        is_output = output_test(top, self.cache)
        outputs = {file for file in files if is_output(file)}
        if outputs:
            shown = _some([str(file.relative_to(top)) for file in outputs])
            self.remarks.append(f"{self.flag} {named} leaves out {shown}, as part of a run, a model or the cache.")
        return [file for file in files if file not in outputs]


def _some(names: Collection[str]) -> str:
    first = ", ".join(sorted(names)[:3])
    return f"{first} and {len(names) - 3:,} more" if len(names) > 3 else first
