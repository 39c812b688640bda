"""Reads the rows of one file. Its content says what it is; its name only settles doubts."""

import bz2
import csv
import gzip
import itertools
import lzma
import os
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
from loratrain.prepare.encoding import MAX_ROW_CHARACTERS, decode, lines, wide_encoding
from loratrain.prepare.functions import UserFunction
from loratrain.prepare.remote import Remote
from loratrain.prepare.table_form import Form, find_form
from loratrain.prepare.values import JSON, Entry, plain_value

File = Path | Remote
BLOCK_BYTES = 2**17
# These two are by a file's first bytes.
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
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *ARROW_SUFFIXES, ".txt", ".md")
ARRAY_OF_OBJECTS = re.compile(r"\[\s*[{\]]")
CHAT_ON_ONE_LINE = re.compile(r'\[ *\{ *"(role|from)".*\} *\] *(\n|\Z)')
COMMENT_ABOVE_JSON = re.compile(r"(```|//|/\*|#).*\n\s*(\[|\{ *\n)")
OBJECT = re.compile(r'\{\s*["}]')


def suffix(name: str) -> str:
    """That of the content: .jsonl for rows.jsonl.gz."""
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
        self.file = file
        self.data = data
        self.custom = custom  # --data.reader
        self.known_columns = known_columns
        self.joined = joined  # plain text is one document, not a row a line
        self.part = part  # which part to read, and of how many
        self.keeps_blank_rows = False  # of tables and of text by line, for output that must line up with the file
        self.remarks: list[str] = []  # about the file as a whole
        self.divisible = False  # known, like the size, once reading has begun
        self.size = 0  # in bytes, as stored
        self.position = 0

    def __iter__(self) -> Iterator[Entry]:
        if self.custom:
            yield from self._custom(self.custom)
            return
        try:
            with self.file.open("rb") as stored:
                self.size = stored.seek(0, os.SEEK_END)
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
        head, file = _decompressed(stored)
        for magic, problem in NOT_DATA.items():
            if head.startswith(magic):
                raise InputError(f"{self.file} {problem}.")
        if head.startswith(arrow_files.MAGIC):
            return self._arrow(head, file, compressed=file is not stored)
        return self._text(head, file, compressed=file is not stored)

    def _text(self, head: bytes, file: IO[bytes], compressed: bool) -> Iterator[Entry]:
        blocks = itertools.chain([head], iter(lambda: file.read(BLOCK_BYTES), b""))
        texts = decode(blocks, self.file, self.data.encoding, self.remarks.append)
        opening = next(texts)
        kind = self._kind(opening)
        texts = itertools.chain([opening], texts)
        self.divisible = kind == "jsonl" and not compressed and not wide_encoding(head) and b"\n" in head
        part, parts = self.part
        if self.divisible and parts > 1:
            return self._part_of_json_lines(file)
        if part > 0:
            return iter(())
        if kind == "table":
            return self._table(opening, texts)
        if kind == "lines":
            return text_files.text_lines(texts, self.file, self.keeps_blank_rows)
        return text_files.READERS[kind](texts, self.file)

    def _part_of_json_lines(self, file: IO[bytes]) -> Iterator[Entry]:
        part, parts = self.part
        start = self.size * part // parts
        end = self.size * (part + 1) // parts
        texts = decode(_whole_lines(file, start, end), self.file, self.data.encoding)
        return text_files.json_lines(texts, self.file, f" after byte {start}" if start else "")

    def _form(self, opening: str) -> Form:
        unquoted = self.data.file_type == "unquoted_tsv"
        return find_form(opening, self.known_columns, unquoted, self.data.quote, self.data.header)

    def _table(self, opening: str, texts: Iterable[str]) -> Iterator[Entry]:
        form = self._form(opening)
        if form.title_lines:
            self.remarks.append(f"has {form.title_lines} line(s) above its header, which were not read")
        if form.options["quoting"] == csv.QUOTE_NONE and self.data.file_type != "unquoted_tsv":
            self.remarks.append("has quotes that don't pair up, so all its quotes were read as text")
        self.remarks += form.remarks
        is_surely_quoted = self.data.file_type == "csv"
        rows = lines(texts, self.file)
        return tables.read(rows, form, self.file, is_surely_quoted, self.keeps_blank_rows, self.remarks.append)

    def _kind(self, opening: str) -> str:
        """Either "table", or one of text_files.READERS."""
        file_type = self.data.file_type
        if file_type in ("csv", "unquoted_tsv"):
            return "table"
        if file_type not in ("auto", "json"):
            return file_type

        named = suffix(self.file.name)
        start = opening.lstrip("\ufeff \t\n")
        expects_json = file_type == "json" or named in JSON_SUFFIXES
        if kind := _json_kind(start, expects_json):
            return kind
        if file_type == "json" or (not start and not self.keeps_blank_rows):
            return "jsonl"
        if named in TABLE_SUFFIXES or (self.data.header and self._form(opening).is_certain(named)):
            return "table"
        if named in ARROW_SUFFIXES:
            raise InputError(f"{self.file} is damaged: it does not begin as a {named} file does. Fetch it again.")
        if expects_json:
            return "jsonl"
        if not self.data.header:
            return "table"
        return "document" if self.joined else "lines"

    def _arrow(self, head: bytes, file: IO[bytes], compressed: bool) -> Iterator[Entry]:
        self.divisible = head.startswith(b"PAR1") and not compressed
        whole = (0, 1)
        if self.divisible:
            yield from arrow_files.read(file, self.part, self.file)
        elif self.part[0] > 0:
            return
        elif compressed:
            with tempfile.TemporaryFile() as unpacked:  # these formats are read from their end
                unpacked.write(head)
                shutil.copyfileobj(file, unpacked)
                yield from arrow_files.read(unpacked, whole, self.file)
        elif isinstance(self.file, Path):
            with pa.memory_map(str(self.file)) as mapped:  # or each of its batches, however large, would be copied
                yield from arrow_files.read(mapped, whole, self.file)
        else:
            yield from arrow_files.read(file, whole, self.file)

    def _custom(self, read: UserFunction) -> Iterator[Entry]:
        if not isinstance(self.file, Path):
            raise InputError(f"--data.reader needs files on this disk, and {self.file} is streamed. Download it first.")
        with read.blamed(f"{self.file}: "):
            rows: Iterable[Any] = read.function(self.file)
            for number, row in enumerate(rows, start=1):
                row = {"text": row} if isinstance(row, str) else plain_value(row)
                if not isinstance(row, dict):
                    row = InputError(f"--data.reader gave a {type(row).__name__}. Yield a dict for each row.")
                yield f"row {number}", row


def _decompressed(stored: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The content's first block, and a file that gives the rest."""
    head = stored.read(BLOCK_BYTES)
    for magic, decompress in DECOMPRESSORS.items():
        if head.startswith(magic):
            stored.seek(0)
            file = decompress(stored)
            return file.read(BLOCK_BYTES), file
    return head, stored


def _json_kind(start: str, expects_json: bool) -> str | None:
    """Returns "json" or "jsonl" for a text that begins as either does."""
    if CHAT_ON_ONE_LINE.match(start):
        return "jsonl"
    if ARRAY_OF_OBJECTS.match(start) or (expects_json and start.startswith("[")):
        return "json"
    if expects_json and COMMENT_ABOVE_JSON.match(start):
        return "json"  # whose reader stops at this first line, and says why
    if OBJECT.match(start):
        return "json" if _spans_lines(start) else "jsonl"
    return None


def _spans_lines(start: str) -> bool:
    """Whether the first object is spread over lines or wraps all rows, as against being a line of JSONL."""
    first_line = start.partition("\n")[0].rstrip()
    try:
        value, end = JSON.raw_decode(start)
    except (ValueError, RecursionError):  # it is broken, or longer than the file's opening
        return first_line.endswith(("{", "[")) or bool(text_files.WRAPPER.match(start))
    wraps_all_rows = text_files.wrapped_rows(value) is not None and not start[end:].strip()
    return end > len(first_line) or wraps_all_rows


def _whole_lines(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """The lines that begin in [start, end)."""
    file.seek(max(0, start - 1))
    if start:
        file.readline()  # it belongs to the part before
    while file.tell() < end:
        block = file.read(min(BLOCK_BYTES, end - file.tell()))
        if not block:
            return
        if file.tell() == end and not block.endswith(b"\n"):
            block += file.readline(4 * MAX_ROW_CHARACTERS)  # a character has up to 4 bytes
        yield block
