"""Reads the rows of one file. Its content says what it is; its name only settles doubts."""

import bz2
import gzip
import itertools
import json
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from loratrain import InputError
from loratrain.config import Data
from loratrain.prepare import arrow_files, tables, text_files
from loratrain.prepare.encoding import decode, lines, wide_encoding
from loratrain.prepare.functions import UserFunction
from loratrain.prepare.remote import Remote
from loratrain.prepare.values import JSON, Entry, plain_value

File = Path | Remote
BLOCK_BYTES = 2**17
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    b"\x50\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),  # as pzstd begins
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
NOT_DATA = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is an Office file. Save it as CSV",
    b"%PDF-": "is a PDF. Extract its text, or give a --data.reader",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run git lfs pull",
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *ARROW_SUFFIXES, ".txt", ".md")


def suffix(name: str) -> str:
    """Less that of its compression."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


class Reader:
    """Yields a file's entries, or those of one of its equal parts.

    Only plain JSONL and Parquet can be entered in the middle. Any other file is all in its first part.
    """

    def __init__(
        self,
        file: File,
        data: Data,
        custom: UserFunction | None,
        known_columns: Collection[str],
        joined: bool,
        part: tuple[int, int],
    ) -> None:
        self.file, self.data, self.custom, self.part = file, data, custom, part
        self.known_columns, self.joined = known_columns, joined
        self.keeps_blank_rows = False  # of tables and of text by line, for output that must line up with the file
        self.remarks: list[str] = []  # about the file as a whole
        self.divisible = False  # known, like the size, once reading has begun
        self.size = self.position = 0  # in bytes, as stored

    def __iter__(self) -> Iterator[Entry]:
        if self.custom:
            yield from self._custom(self.custom)
            return
        try:
            with self.file.open("rb") as stored:
                self.size = stored.seek(0, 2)
                stored.seek(0)
                for count, entry in enumerate(self._entries(stored)):
                    if count % 256 == 0 and not stored.closed:
                        self.position = stored.tell()
                    yield entry
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            if reason := getattr(error, "strerror", None):
                raise InputError(f"Cannot read {self.file}: {reason}.") from None
            problem = str(error).partition("\n")[0].rstrip(".")
            raise InputError(f"{self.file} is damaged or cut short ({problem}). Fetch or save it again.") from None

    def _entries(self, stored: IO[bytes]) -> Iterator[Entry]:
        head, file = stored.read(BLOCK_BYTES), stored
        for magic, decompress in DECOMPRESSORS.items():
            if file is stored and head.startswith(magic):
                stored.seek(0)
                file = decompress(stored)
                head = file.read(BLOCK_BYTES)
        for magic, problem in NOT_DATA.items():
            if head.startswith(magic):
                raise InputError(f"{self.file} {problem}.")
        if head.startswith(arrow_files.MAGIC):
            yield from self._arrow(head, file, compressed=file is not stored)
            return

        blocks = itertools.chain([head], iter(lambda: file.read(BLOCK_BYTES), b""))
        texts = decode(blocks, self.file, self.data.encoding, self.remarks.append)
        opening = next(texts)
        kind = self._kind(opening)
        texts = itertools.chain([opening], texts)
        self.divisible = kind == "jsonl" and file is stored and not wide_encoding(head) and head.count(b"\n") > 0
        if self.divisible and self.part[1] > 1:
            start, end = (self.size * index // self.part[1] for index in (self.part[0], self.part[0] + 1))
            texts = decode(_whole_lines(stored, start, end), self.file, self.data.encoding)
            yield from text_files.json_lines(texts, self.file, f" after byte {start}" * bool(start))
        elif self.part[0] > 0:
            return
        elif kind == "table":
            yield from self._table(opening, texts)
        elif kind == "lines":
            yield from text_files.text_lines(texts, self.file, self.keeps_blank_rows)
        else:
            yield from text_files.READERS[kind](texts, self.file)

    def _form(self, opening: str) -> tables.Form:
        unquoted = self.data.file_type == "unquoted_tsv"
        return tables.find_form(opening, self.known_columns, unquoted, self.data.quote, self.data.header)

    def _table(self, opening: str, texts: Iterable[str]) -> Iterator[Entry]:
        form = self._form(opening)
        if form.title_lines:
            self.remarks.append(f"has {form.title_lines} line(s) above its header, which were not read")
        if form.options["quoting"] and self.data.file_type != "unquoted_tsv":
            self.remarks.append("has quotes that don't pair up, so all its quotes were read as text")
        self.remarks += form.remarks
        is_surely_quoted = self.data.file_type == "csv"
        rows = lines(texts, self.file)
        return tables.read(rows, form, self.file, is_surely_quoted, self.keeps_blank_rows, self.remarks.append)

    def _kind(self, opening: str) -> str:
        wanted, named, start = self.data.file_type, suffix(self.file.name), opening.lstrip("\ufeff \t\n")
        if wanted not in ("auto", "json"):
            return "table" if wanted in ("csv", "unquoted_tsv") else wanted
        must_be_json = wanted == "json" or named in JSON_SUFFIXES
        if re.match(r"\[\s*[{\]]", start) or (must_be_json and start.startswith("[")):
            return "jsonl" if re.match(r'\[ *\{ *"(role|from)".*\} *\] *(\n|\Z)', start) else "json"  # a chat a line
        if must_be_json and re.match(r"(```|//|/\*|#).*\n\s*(\[|\{ *\n)", start):
            return "json"  # whose reader stops at this first line, and says why
        if re.match(r'\{\s*["}]', start):
            return "json" if _spans_lines(start) else "jsonl"
        if wanted == "json" or (not start and not self.keeps_blank_rows):
            return "jsonl"
        if named in TABLE_SUFFIXES or (self.data.header and self._form(opening).is_certain(named)):
            return "table"
        if named in ARROW_SUFFIXES:
            raise InputError(f"{self.file} is damaged: it does not begin as a {named} file does. Fetch it again.")
        if not self.data.header and not must_be_json:
            return "table"
        return "jsonl" if must_be_json else "document" if self.joined else "lines"

    def _arrow(self, head: bytes, file: IO[bytes], compressed: bool) -> Iterator[Entry]:
        self.divisible = head.startswith(b"PAR1") and not compressed
        if not self.divisible and self.part[0] > 0:
            return
        if not compressed and not self.divisible and isinstance(self.file, Path):
            with pa.memory_map(str(self.file)) as mapped:  # or each of its batches, however large, would be copied
                yield from arrow_files.read(mapped, (0, 1), self.file)
            return
        if not compressed:
            yield from arrow_files.read(file, self.part if self.divisible else (0, 1), self.file)
            return
        with tempfile.TemporaryFile() as unpacked:  # these formats are read from their end
            unpacked.write(head)
            shutil.copyfileobj(file, unpacked)
            yield from arrow_files.read(unpacked, (0, 1), self.file)

    def _custom(self, read: UserFunction) -> Iterator[Entry]:
        if not isinstance(self.file, Path):
            raise InputError(f"--data.reader needs files on this disk, and {self.file} is streamed. Download it first.")
        with read.blamed(f"{self.file}: "):
            rows: Iterable[Any] = read.function(self.file)
            for number, row in enumerate(rows, start=1):
                row = {"text": row} if isinstance(row, str) else plain_value(row)
                bad = InputError(f"--data.reader gave a {type(row).__name__}. Yield a dict for each row.")
                yield f"row {number}", row if isinstance(row, dict) else bad


def _spans_lines(start: str) -> bool:
    """Whether the first object is spread over lines, as against being a broken line of JSONL."""
    first_line = start.partition("\n")[0].rstrip()
    try:
        value, end = JSON.raw_decode(start)
        return end > len(first_line) or (text_files.wrapped_rows(value) is not None and not start[end:].strip())
    except (json.JSONDecodeError, RecursionError, ValueError):
        return first_line.endswith(("{", "[")) or bool(text_files.WRAPPER.match(start))


def _whole_lines(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """The lines that begin in [start, end)."""
    file.seek(max(0, start - 1))
    if start:
        file.readline()
    while file.tell() < end and (block := file.read(min(BLOCK_BYTES, end - file.tell()))):
        yield block if file.tell() < end or block.endswith(b"\n") else block + file.readline(2**27)
