"""Token shards: Arrow files of one record batch each, read through a memory map without a copy.

A batch has a row for each example: its tokens, their marks, a digest of the tokens, its label, its stratum,
as JSON whatever more it has, and a checksum. The last two columns may be absent.
"""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from loratrain import InputError
from loratrain.prepare.examples import Example

SHARD_TOKENS = 2**23  # 40 MB a file, which bounds the memory that writing takes
Batch = Any  # a pyarrow.RecordBatch


class DamagedRow(InputError):
    """A stored row is no longer what was written."""


def row_checksum(tokens: np.ndarray, marks: np.ndarray, label: bytes, more: bytes) -> int:
    checksum = 1  # not 0, which a row would match after all of it was zeroed
    for part in (tokens.data, marks.data, label, more):
        checksum = zlib.crc32(part, checksum)
    return checksum


def digest(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(tokens, np.int32).data).digest()[:8], "little")


def to_batch(examples: Sequence[Example], strata: Sequence[str] = ()) -> Batch:
    tokens = [np.ascontiguousarray(example.tokens, np.int32) for example in examples]
    marks = [np.ascontiguousarray(example.trained, np.uint8) for example in examples]  # Arrow's bits can't be mapped
    labels = [example.label.encode() for example in examples]
    more = [_more_as_json(example) for example in examples]
    strata = strata or [""] * len(examples)
    digests = list(map(digest, tokens))
    checksums = list(map(row_checksum, tokens, marks, labels, more))
    columns = {
        "tokens": _list_column(tokens, np.int32),
        "trained": _list_column(marks, np.uint8),
        "digest": _number_column(np.array(digests, np.uint64)),
        "label": _string_column(labels),
        "stratum": _string_column([stratum.encode() for stratum in strata]),
        "more": _string_column(more),
        "checksum": _number_column(np.array(checksums, np.uint32)),
    }
    return pa.record_batch(columns)


def _more_as_json(example: Example) -> bytes:
    if not example.starts and not example.row:
        return b""
    return json.dumps([example.starts, example.row], default=str).encode()


def _number_column(values: np.ndarray) -> pa.Array:
    """From buffers, here and below: pyarrow's own conversions import pandas where it is installed."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _list_column(rows: list[Any], dtype: type) -> pa.Array:
    values = _number_column(np.concatenate([np.empty(0, dtype), *rows], dtype=dtype))
    return pa.Array.from_buffers(pa.list_(values.type), len(rows), [None, _offsets(rows)], children=[values])


def _string_column(rows: Sequence[bytes]) -> pa.Array:
    return pa.Array.from_buffers(pa.string(), len(rows), [None, _offsets(rows), pa.py_buffer(b"".join(rows))])


def _offsets(rows: Sequence[Any]) -> pa.Buffer:
    return pa.py_buffer(np.cumsum([0, *map(len, rows)], dtype=np.int32))


def write_shards(folder: Path, batches: Iterable[Batch]) -> None:
    for number, group in enumerate(_grouped_by_shard(batches)):
        with pa.ipc.new_file(str(folder / f"shard-{number:05d}.arrow"), group[0].schema) as writer:
            writer.write_batch(pa.concat_batches(group))
        group.clear()  # or it would be held while the next is gathered


def _grouped_by_shard(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    tokens = 0
    for batch in batches:
        if len(batch):
            group.append(batch)
            tokens += len(batch["tokens"].values)
        if tokens >= SHARD_TOKENS:
            yield group
            group = []
            tokens = 0
    if group:
        yield group


class Arrays(NamedTuple):
    """A batch's rows end to end, as views of its memory."""

    bounds: np.ndarray  # [rows + 1]: where each row begins
    tokens: np.ndarray
    marks: np.ndarray

    @classmethod
    def of(cls, batch: Batch) -> Self:
        _, offsets, _, tokens = batch["tokens"].buffers()
        marks = batch["trained"].buffers()[-1]
        bounds = np.frombuffer(offsets, np.int32, len(batch) + 1)
        return cls(bounds, np.frombuffer(tokens, np.int32, bounds[-1]), np.frombuffer(marks, np.bool_, bounds[-1]))


class Shards:
    """Examples by number. Of mapped files, only the pages that are read come into memory, and are checked."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches = batches
        self.parts = [Arrays.of(batch) for batch in batches]
        self.first_rows = np.cumsum([0, *map(len, batches)])

    @classmethod
    def mapped(cls, folder: Path) -> "Shards":
        files = sorted(folder.glob("shard-*.arrow"))
        return cls([pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0) for path in files])

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def __getitem__(self, number: int) -> Example:
        part = int(np.searchsorted(self.first_rows, number, side="right")) - 1
        bounds, tokens, trained = self.parts[part]
        row = int(number - self.first_rows[part])
        span = slice(bounds[row], bounds[row + 1])
        batch = self.batches[part]
        names = batch.schema.names
        label = _string_at(batch["label"], row)
        more = _string_at(batch["more"], row) if "more" in names else b""
        if "checksum" in names:
            found = row_checksum(tokens[span], trained[span], label, more)
            if found != batch["checksum"][row].as_py():
                raise DamagedRow(f"Row {number:,} of the token cache is damaged. Check the disk, and start again.")
        starts, columns = json.loads(more) if more else ((), None)
        return Example(tokens[span], trained[span], label.decode(), tuple(starts), columns)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(part.bounds) for part in self.parts])

    def trained_counts(self) -> np.ndarray:
        return np.concatenate([np.add.reduceat(part.marks, part.bounds[:-1], dtype=np.int32) for part in self.parts])

    def digests(self) -> np.ndarray:
        columns = [batch["digest"] for batch in self.batches]
        return np.concatenate([np.frombuffer(column.buffers()[1], np.uint64, len(column)) for column in columns])

    def categories(self, column: str) -> tuple[list[str], np.ndarray]:
        """The distinct values of the label or stratum column, and each row's place among them."""
        places: dict[str, int] = {}
        texts = itertools.chain.from_iterable(batch[column].to_pylist() for batch in self.batches)
        codes = np.fromiter((places.setdefault(text, len(places)) for text in texts), np.int64, len(self))
        return list(places), codes

    def content(self) -> str:
        """A digest of all that is trained, wherever it is stored and whichever version prepared it."""
        running = hashlib.sha256(self.digests().data)
        for part in self.parts:
            running.update(part.marks.data)
        for batch in self.batches:
            running.update("".join(f"{label}\n" for label in batch["label"].to_pylist()).encode())
            if "more" in batch.schema.names:
                running.update("".join(batch["more"].to_pylist()).encode())
        return running.hexdigest()[:32]


def _string_at(column: Any, row: int) -> bytes:
    """Unlike Arrow's own look-up, it stays inside the buffer whatever the offsets say."""
    _, offsets, content = column.buffers()
    start, end = np.frombuffer(offsets, np.int32, 2, 4 * row)
    return bytes(memoryview(content)[start:end])


def blocks(tokens: np.ndarray, length: int) -> tuple[list[Example], np.ndarray]:
    """Joined text as full blocks, and the tokens that are left over."""
    end = len(tokens) // length * length
    trained = np.arange(length) > 0
    return [Example(block, trained) for block in tokens[:end].reshape(-1, length)], tokens[end:]


def partial_block(tokens: np.ndarray) -> list[Example]:
    """Of the tokens that are left over. A single one makes none: nothing would predict it."""
    return [Example(tokens, np.arange(len(tokens)) > 0)] if len(tokens) > 1 else []
