"""An exported folder's list of its files: by it, damage is noticed, and a user's own files there are kept."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors

from loratrain.checkpoint.ownership import unused
from loratrain.prepare.origin import RECORD
from loratrain.prepare.storage import remove, sha256, whole_folder, write_json

USUAL_NAMES = re.compile(  # of an export from before there was a list
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|tokenizer\.json|README\.md|chat_template\.jinja|additional_chat_templates/.*\.jinja"
)
EDITABLE = re.compile(r".*(config|template)\.json|.*\.jinja|.*\.py|Modelfile")  # people adapt these before they share


def checksums(folder: Path) -> dict[str, dict[str, Any]]:
    return {name: {"bytes": (folder / name).stat().st_size, "sha256": sha256(folder / name)} for name in _names(folder)}


def record_in(folder: Path) -> dict[str, Any]:
    """Empty if there is none, or it is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        record = dict(json.loads((folder / RECORD).read_bytes()))
        if all(entry.keys() >= {"bytes", "sha256"} for entry in record.get("files", {}).values()):
            return record
    return {}


def write_format_record(folder: Path, name: str, record: dict[str, Any], **more: Any) -> None:
    """For an export beside adapter/ and model/. By its `format`, a run knows the folder for one of its own."""
    kept = {key: record[key] for key in ("format_version", "fingerprints", "metrics") if key in record}
    write_json(folder / RECORD, kept | more | {"format": name, "files": checksums(folder)})


def is_of_same_step(one: dict[str, Any], other: dict[str, Any]) -> bool:
    steps = {record.get("metrics", {}).get("step") for record in (one, other)}
    return len(steps) == 1 and one.get("fingerprints") == other.get("fingerprints")


def carry_over(folder: Path, new: Path) -> None:
    """Gives `new` those files of an export that it lacks, if they are as they were written."""
    present = _names(folder)
    for name, entry in record_in(folder).get("files", {}).items():
        if name in present and not (new / name).exists() and sha256(folder / name) == entry["sha256"]:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(folder / name, new / name)


def damage(folder: Path, cache: Path) -> str | None:
    """What is wrong with an export, if anything. A large file that is untouched is read only once."""
    if not folder.is_dir():
        return f"{folder} is missing"
    record = record_in(folder)
    if not record:
        return f"{folder / RECORD} is missing or damaged"
    listed = record.get("files", {})
    for name in listed or _needed(folder):
        path = folder / name
        if name == "README.md":  # the model works without its card
            continue
        if not path.is_file():
            return f"{path} is missing"
        if listed and not EDITABLE.fullmatch(name):
            is_sound = sha256(path, cache) == listed[name]["sha256"]
        elif listed and path.suffix == ".jinja":  # nothing else tells one that is cut from one that is edited
            is_sound = path.stat().st_size >= listed[name]["bytes"]
        else:
            is_sound = _opens(path)
        if not is_sound:
            return f"{path} is cut short or altered"
    return None


@contextlib.contextmanager
def replacing(folder: Path, log: Callable[[str], None]) -> Iterator[Path]:
    """As `whole_folder`. Files that a user added stay, and a folder with files that were changed moves aside."""
    with whole_folder(folder) as new:
        yield new
        added = _added(folder)
        kept = [name for name in added if not USUAL_NAMES.fullmatch(name) and not (new / name).exists()]
        for name in kept:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(folder / name, new / name)
        if added != kept or _is_changed(folder):
            _set_aside(folder, log)


def discard(folder: Path, log: Callable[[str], None]) -> None:
    """Removes an export, or moves it aside if it has a user's work. A folder that is no export is left alone."""
    if not (folder / RECORD).exists():
        return
    if _added(folder) or _is_changed(folder):
        _set_aside(folder, log)
    else:
        remove(folder)


def _names(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(str(path.relative_to(folder)) for path in paths if path != folder / RECORD)


def _added(folder: Path) -> list[str]:
    if listed := record_in(folder).get("files"):
        return [name for name in _names(folder) if name not in listed]
    return [name for name in _names(folder) if not USUAL_NAMES.fullmatch(name)]


def _is_changed(folder: Path) -> bool:
    """True also of what is in an export's place and is none, and of one with no list to tell by."""
    if folder.is_symlink() or folder.is_file():
        return True
    record = record_in(folder)
    if "files" not in record:
        return bool(_names(folder))
    present = {name: entry for name, entry in record["files"].items() if (folder / name).is_file()}
    return any(sha256(folder / name) != entry["sha256"] for name, entry in present.items())


def _needed(folder: Path) -> Iterator[str]:
    """The files of an export that has no list."""
    yield from ("tokenizer.json", "tokenizer_config.json")
    if folder.name == "adapter":
        yield from ("adapter_config.json", "adapter_model.safetensors")
    elif (folder / "model.safetensors.index.json").exists():
        yield from ("config.json", "model.safetensors.index.json")
        yield from set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
    else:
        yield from ("config.json", "model.safetensors")


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safetensors.safe_open(path, "numpy")
    except (OSError, ValueError, safetensors.SafetensorError):
        return False
    return path.stat().st_size > 0


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, target, follow_symlinks=False)


def _set_aside(folder: Path, log: Callable[[str], None]) -> None:
    aside = unused(folder.parent, "earlier")
    aside.mkdir()
    folder.rename(aside / folder.name)
    log(f"notice: {folder} was not as loratrain wrote it, so it is kept in {aside}.")
