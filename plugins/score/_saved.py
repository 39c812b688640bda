"""The folder answers/: a file of JSON lines for each scoring, and an index that marks the folder as ours."""

import contextlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.prepare.outputs import ANSWERS, ANSWERS_INDEX
from loratrain.prepare.storage import write_json, write_text
from loratrain.redaction import hidden, in_each_text

Record = dict[str, Any]  # a line: row, prompt, expected, answer, cut_off, scores; and the last three with base_


def refuse_foreign(run_folder: Path) -> None:
    folder = run_folder / ANSWERS
    is_ours = (folder / ANSWERS_INDEX).is_file() or (folder.is_dir() and not any(folder.iterdir()))
    if os.path.lexists(folder) and not is_ours:
        raise InputError(
            f"{folder} is where the answers would be saved, and loratrain did not write it. "
            "Move it away, or choose another --output-dir."
        )


def make_folder(run_folder: Path) -> Path:
    folder = run_folder / ANSWERS
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ANSWERS_INDEX).exists():
        write_json(folder / ANSWERS_INDEX, {})
    return folder


def write(run_folder: Path, stem: str, records: Sequence[Record]) -> Path:
    """Replaces no file: where STEM.jsonl holds something else, it writes STEM-2.jsonl."""
    folder = make_folder(run_folder)
    text = "".join(json.dumps(in_each_text(hidden, record), ensure_ascii=False) + "\n" for record in records)
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (folder / f"{name}.jsonl" for name in stems)
    path = next(path for path in paths if not os.path.lexists(path) or _holds(path, text))
    write_text(path, text)
    return path


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def read(run_folder: Path, name: str) -> list[Record]:
    """Empty if the file is gone, or no longer JSON."""
    with contextlib.suppress(OSError, ValueError):
        return [json.loads(line) for line in (run_folder / ANSWERS / Path(name).name).read_bytes().splitlines()]
    return []


def note_comparison(run_folder: Path, summary: dict[str, Any]) -> None:
    """The newest against the base, for the report."""
    write_json(make_folder(run_folder) / ANSWERS_INDEX, {"comparison": summary})


def noted_comparison(run_folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((run_folder / ANSWERS / ANSWERS_INDEX).read_bytes())["comparison"])
    return {}
