"""Rows that a call from Python holds in memory. They become a JSONL file in the cache, named rows:DIGEST in settings.

So they are read as any file is, the same rows are the same run, and later commands find them.
pandas and datasets are never imported: whoever has one of their objects has imported them.
"""

import datetime
import decimal
import enum
import hashlib
import json
import math
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from loratrain import InputError
from loratrain.prepare import arrow_files, storage
from loratrain.prepare.values import MAX_DEPTH, Number, plain_value, too_deep

NAME = re.compile(r"rows:([0-9a-f]{16})")
FILE = "rows.jsonl"
HAVE_A_SPELLING = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, os.PathLike)


# --- In the cache ----------------------------------------------------------------------------------


def write(rows: Any, what: str, file: IO[bytes]) -> str:
    """Writes them as JSONL, and returns their name. `what` names them in messages."""
    digest = hashlib.sha256()
    for row in rows_in(rows, what):
        line = (_as_json(row) + "\n").encode()
        digest.update(line)
        file.write(line)
    if not file.tell():
        raise InputError(f"{what} has no rows. Check what made it.")
    return f"rows:{digest.hexdigest()[:16]}"


def store(name: str, written: IO[bytes], cache: Path) -> None:
    def fill(folder: Path) -> None:
        written.seek(0)
        with (folder / FILE).open("wb") as file:
            shutil.copyfileobj(written, file)

    storage.make_once(_folder(name, cache), fill, lambda folder: (folder / FILE).is_file())


def stored_file(name: str, flag: str, cache: Path) -> Path:
    file = _folder(name, cache) / FILE
    if not file.is_file() or not storage.sha256(file, cache).startswith(name.removeprefix("rows:")):
        raise InputError(
            f"{flag} {name}: these rows were given to loratrain.fit in memory, and the cache {cache} does not have "
            f"them whole. Make the same call again, which stores them, or give {flag} a file."
        )
    return file


def _folder(name: str, cache: Path) -> Path:
    return cache / "rows" / name.removeprefix("rows:")


def _as_json(row: Any) -> str:
    """A cell's number keeps its spelling."""
    if not isinstance(row, dict):
        return json.dumps(row)
    cells = {name: cell.spelling if isinstance(cell, Number) else json.dumps(cell) for name, cell in row.items()}
    return "{" + ", ".join(f"{json.dumps(name)}: {text}" for name, text in cells.items()) + "}"


# --- From each kind of container -------------------------------------------------------------------


def is_table(value: Any) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "datasets", "Dataset") or _is_arrow(value)


def is_a_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or value.keys() >= {"from", "value"})


def rows_in(rows: Any, what: str) -> Iterator[Any]:
    """Of a list or a table, with the values that JSON would give. A row is a dict, or a chat's list of messages."""
    for number, row in enumerate(_as_they_are(rows, what), start=1):
        try:
            if not isinstance(row, Mapping | list | tuple):
                raise InputError(f'it is a {type(row).__name__}. Give each row as a dict, like {{"text": "..."}}.')
            yield plain(row)
        except InputError as error:
            raise InputError(f"{what}, row {number}: {error}") from None


def _as_they_are(rows: Any, what: str) -> Iterable[Any]:
    if is_a(rows, "pandas", "DataFrame"):
        return _of_frame(rows, what)
    if is_a(rows, "datasets", "Dataset") and rows.format["type"] != "custom":  # a transform is applied row by row
        tables = rows.with_format("arrow").iter(batch_size=1000)  # this follows select, shuffle and filter
        batches = (batch for table in tables for batch in table.to_batches())
        return (row for _, row in arrow_files.entries(rows.features.arrow_schema, batches, what, 0))
    if _is_arrow(rows):
        reader = pa.RecordBatchReader.from_stream(rows)
        return (row for _, row in arrow_files.entries(reader.schema, reader, what, 0))
    return (row for row in rows)


def _of_frame(frame: Any, what: str) -> Iterator[dict[str, Any]]:
    """Column by column, so that each cell keeps its own type."""
    names = [str(name) for name in frame.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{what}: two columns are named {twice[0]}. Rename one.")
    columns = [column.array for _, column in frame.items()]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def is_a(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _is_arrow(value: Any) -> bool:
    """A table of Arrow's own, or of any library that speaks its interface. A single column has that too."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "schema")


# --- Values ----------------------------------------------------------------------------------------


def plain(value: Any, column: str = "it", depth: int = 0) -> Any:
    """Refuses what no file of rows could hold, where plain_value would take its repr for text."""
    if value is None or isinstance(value, str | int | float):
        return plain_value(value)
    if depth >= MAX_DEPTH:
        raise too_deep()
    if isinstance(value, Mapping):
        return {str(key): plain(item, column if depth else str(key), depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, column, depth + 1) for item in value]
    if _is_a_gap(value):
        return None
    if isinstance(value, np.floating):  # widened to a double, a float32's 0.1 would read 0.10000000149
        return plain_value(float(str(value)))
    if isinstance(value, np.datetime64):
        return plain_value(value.astype("datetime64[us]").item())
    if isinstance(value, HAVE_A_SPELLING):
        return plain_value(value)
    if isinstance(value, enum.Enum):
        return plain(value.value, column, depth + 1)
    if hasattr(value, "tolist"):  # from NumPy or torch
        return plain(value.tolist(), column, depth + 1)
    raise InputError(f"{column} holds a value of type {type(value).__name__}. Make it text, or leave the column out.")


def _is_a_gap(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_pandas_own = pandas is not None and (value is pandas.NA or value is pandas.NaT)
    return is_pandas_own or (isinstance(value, decimal.Decimal) and not math.isfinite(value))
