"""Tells what loratrain wrote in a run folder from what a user keeps there under the same name.

By content, since folders of earlier versions, copies and those that come from a store carry no other mark.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from loratrain import InputError
from loratrain.prepare.origin import RECORD
from loratrain.prepare.outputs import ANSWERS_INDEX, SETTINGS, SYSTEM_PROMPT, first_bytes

EXPORTS = ("adapter", "model")
OPENINGS = {  # what is left to know a damaged file by
    "config.yaml": b"backend: ",
    "result.json": b'{\n  "status": ',
    "metrics.jsonl": b'{"step": ',
    "report.html": b'<!doctype html>\n<html lang="en"><head>',
}
NAMES = (*OPENINGS, "checkpoints", *EXPORTS)
HEAD_BYTES = 2**20


def refuse_foreign(folder: Path, names: Iterable[str] = NAMES) -> None:
    """Before anything is written: none of `names` in the folder may be someone else's."""
    present = [folder / name for name in names if os.path.lexists(folder / name)]
    foreign = [path for path in present if not is_ours(path)]
    settings = folder / "config.yaml"
    if _holds_a_run(folder):
        foreign = [path for path in foreign if not _may_be_damaged(path)]
    elif settings in present and is_ours(settings):  # a copy, to be edited and used
        foreign.append(settings)
    if foreign:
        listed = ", ".join(path.name for path in foreign)
        raise InputError(
            f"{folder} has {listed}, which no run wrote there, and which this one would replace. "
            "Choose another --output-dir, or move that away."
        )


def format_folders(folder: Path) -> list[str]:
    """The exports in a run folder that are of a plugin's format. Each names itself in its record."""
    names = []
    for record in sorted(folder.glob(f"[!.]*/{RECORD}")):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if json.loads(record.read_bytes()).get("format") == record.parent.name:
                names.append(record.parent.name)
    return names


def is_ours(path: Path) -> bool:
    """For one of NAMES, SYSTEM_PROMPT, profile/, or a format's folder."""
    if path.name in OPENINGS:
        return _is_our_file(path)
    if not path.is_dir():
        return path.name == SYSTEM_PROMPT
    if (path / RECORD).is_file() and path.name in (*EXPORTS, *format_folders(path.parent)):
        return True
    if (path / ANSWERS_INDEX).is_file():
        return True
    if path.name == "checkpoints" and _has_a_checkpoint(path):
        return True
    if path.name == "profile":
        return all(re.fullmatch(r"step-\d+-rank-\d+\.(json|txt)", file.name) for file in path.iterdir())
    return all(file.name.startswith(".step-") for file in path.iterdir())  # empty, but for a save that was cut off


def is_report(path: Path) -> bool:
    return bool(re.search(rb"<title>[^<]* - loratrain</title>", _head(path)))


def is_edited(path: Path) -> bool:
    """Whether a file of a run folder is no longer as we write one: damaged, or with a user's comments."""
    if path.name not in OPENINGS:
        return False
    if not is_ours(path):
        return True
    if path.name != "config.yaml":
        return False
    content = path.read_bytes()
    return content != settings_text(yaml.safe_load(content)).encode()


def settings_text(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def unused(folder: Path, prefix: str) -> Path:
    """The first of PREFIX-1, PREFIX-2, ... that is not there."""
    paths = (folder / f"{prefix}-{number}" for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _is_our_file(path: Path) -> bool:
    if path.name == "report.html":
        return is_report(path)
    if path.name == "metrics.jsonl":
        return path.is_file() and _are_our_metrics(_head(path).splitlines())
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        if path.name == "config.yaml":
            return _keys(yaml.safe_load(path.read_bytes())) >= SETTINGS
        return _keys(json.loads(path.read_bytes())) >= {"status", "step", "total_steps", "ranks"}
    return False


def _are_our_metrics(lines: list[bytes]) -> bool:
    if any(b'"grad_norm": ' in line and b'"tokens_per_s": ' in line for line in lines):
        return True
    return all(line.startswith(b'{"step": 0, "val_') for line in lines)  # no step was made


def _holds_a_run(folder: Path) -> bool:
    if _has_a_checkpoint(folder / "checkpoints") or is_ours(folder / "result.json"):
        return True
    has_begun = (folder / ".lock").exists() or any(is_ours(folder / name) for name in ("metrics.jsonl", *EXPORTS))
    return has_begun and is_ours(folder / "config.yaml")


def _has_a_checkpoint(checkpoints: Path) -> bool:
    return any(b'"fingerprints": ' in _head(path) for path in checkpoints.glob("step-*/checkpoint.json"))


def _may_be_damaged(path: Path) -> bool:
    """What a run then moves aside before it writes in its place."""
    if path.name not in OPENINGS:
        return path.name != "profile" and path.is_dir()
    opening = OPENINGS[path.name]
    return path.is_file() and opening.startswith(_head(path)[: len(opening)].rstrip(b"\0"))


def _head(path: Path) -> bytes:
    return first_bytes(path, HEAD_BYTES)


def _keys(content: Any) -> set[str]:
    return set(content) if isinstance(content, dict) else set()
