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
from typing import Any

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
    # From buffers, here and below: pyarrow's own conversions import pandas where it is installed.
    def flat(values: np.ndarray) -> Any:
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])

    def bounds(parts: Sequence[Any]) -> Any:
        return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int32))

    def lists(parts: list[Any], dtype: type) -> Any:
        values = flat(np.concatenate([np.empty(0, dtype), *parts], dtype=dtype))
        return pa.Array.from_buffers(pa.list_(values.type), len(parts), [None, bounds(parts)], children=[values])

    def strings(parts: Sequence[bytes]) -> Any:
        return pa.Array.from_buffers(pa.string(), len(parts), [None, bounds(parts), pa.py_buffer(b"".join(parts))])

    tokens = [np.ascontiguousarray(example.tokens, np.int32) for example in examples]
    marks = [np.ascontiguousarray(example.trained, np.uint8) for example in examples]  # Arrow's bits can't be mapped
    labels = [example.label.encode() for example in examples]
    more = [json.dumps([x.starts, x.row], default=str).encode() if x.starts or x.row else b"" for x in examples]
    columns = {
        "tokens": lists(tokens, np.int32),
        "trained": lists(marks, np.uint8),
        "digest": flat(np.array(list(map(digest, tokens)), np.uint64)),
        "label": strings(labels),
        "stratum": strings([stratum.encode() for stratum in strata or [""] * len(examples)]),
        "more": strings(more),
        "checksum": flat(np.array(list(map(row_checksum, tokens, marks, labels, more)), np.uint32)),
    }
    return pa.record_batch(columns)


def write_shards(folder: Path, batches: Iterable[Batch]) -> None:
    numbers = itertools.count()
    waiting: list[Batch] = []
    tokens = 0
    for batch in itertools.chain(batches, [None]):
        if batch is not None and len(batch):
            waiting.append(batch)
            tokens += len(batch["tokens"].values)
        if tokens >= SHARD_TOKENS or (batch is None and waiting):
            with pa.ipc.new_file(str(folder / f"shard-{next(numbers):05d}.arrow"), waiting[0].schema) as writer:
                writer.write_batch(pa.concat_batches(waiting))
            waiting, tokens = [], 0


class Shards:
    """Examples by number. Of mapped files, only the pages that are read come into memory, and are checked."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches, self.parts = batches, []
        for batch in batches:
            _, offsets, _, tokens = batch["tokens"].buffers()
            bounds = np.frombuffer(offsets, np.int32, len(batch) + 1)
            marks = np.frombuffer(batch["trained"].buffers()[-1], np.bool_, bounds[-1])
            self.parts.append((bounds, np.frombuffer(tokens, np.int32, bounds[-1]), marks))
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
        return np.concatenate([np.diff(bounds) for bounds, _, _ in self.parts])

    def trained_counts(self) -> np.ndarray:
        return np.concatenate([np.add.reduceat(marks, bounds[:-1], dtype=np.int32) for bounds, _, marks in self.parts])

    def digests(self) -> np.ndarray:
        return np.concatenate([np.frombuffer(b["digest"].buffers()[1], np.uint64, len(b)) for b in self.batches])

    def categories(self, column: str) -> tuple[list[str], np.ndarray]:
        """The distinct values of the label or stratum column, and each row's place among them."""
        places: dict[str, int] = {}
        texts = (text for batch in self.batches for text in batch[column].to_pylist())
        codes = np.fromiter((places.setdefault(text, len(places)) for text in texts), np.int64, len(self))
        return list(places), codes

    def content(self) -> str:
        """A digest of all that is trained, wherever it is stored and whichever version prepared it."""
        running = hashlib.sha256(self.digests().data)
        for _, _, marks in self.parts:
            running.update(marks.data)
        for batch in self.batches:
            running.update("".join(f"{label}\n" for label in batch["label"].to_pylist()).encode())
            running.update("".join(batch["more"].to_pylist() if "more" in batch.schema.names else ()).encode())
        return running.hexdigest()[:32]


def _string_at(column: Any, row: int) -> bytes:
    """Unlike Arrow's own look-up, it stays inside the buffer whatever the offsets say."""
    _, offsets, content = column.buffers()
    start, end = np.frombuffer(offsets, np.int32, 2, 4 * row)
    return bytes(memoryview(content)[start:end])


def blocks(tokens: np.ndarray, length: int) -> tuple[list[Example], np.ndarray]:
    """Joined text as full blocks, and the tokens that are left over."""
    end, trained = len(tokens) // length * length, np.arange(length) > 0
    return [Example(block, trained) for block in tokens[:end].reshape(-1, length)], tokens[end:]
