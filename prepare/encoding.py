"""Bytes to text, however it was saved: UTF-8, UTF-16 or Windows-1252, with any line ending.

No library guesses here, since a wrong guess would be trained on. charset-normalizer and chardet both misread ordinary
Windows-1252 ("Perché è così"). Held to these encodings, the first refuses some that is rich in quotes and signs.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.prepare.json_types import check_types
from loratrain.prepare.yaml_text import parse_yaml

MAX_SETTINGS_BYTES = 2**25
MAX_ROW_CHARACTERS = 2**25
# What Western European text in Windows-1252 doesn't hold: UTF-8's accents and quotes, or a word of another script.
NOT_WESTERN = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]|(?!(.)\1)[\xa1-\xff]{5}")


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file's first bytes show either."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[:2].count(0) == 1:  # UTF-16 with no mark, opening with an ASCII character
        return "utf-16-le" if head[0] else "utf-16-be"
    return None


def decode(
    blocks: Iterable[bytes], name: object, encoding: str | None = None, remark: Callable[[str], Any] = str
) -> Iterator[str]:
    """Pieces of text in which every line ends in \\n.

    The first bytes beyond ASCII decide the encoding. A bad byte after good UTF-8 is then an error, not a guess.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder = None
    is_guess = False
    line = 1
    for number, (block, following) in enumerate(itertools.pairwise(itertools.chain(blocks, [b""]))):
        is_last = not following
        if not encoding and number == 0:
            encoding = wide_encoding(block)
        if not encoding and not block.isascii():
            is_guess = not _begins_as_utf8(block + following[:3])
            encoding = "cp1252" if is_guess else "utf-8"
            if is_guess:
                remark("is not UTF-8, and was read as Windows-1252")
        try:
            if encoding and not decoder:
                decoder = codecs.getincrementaldecoder(encoding)()
            if is_guess and (odd := NOT_WESTERN.search(block)):
                raise UnicodeDecodeError("cp1252", block, odd.start(), odd.end(), "")
            text = decoder.decode(block, is_last) if decoder else block.decode("ascii")
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(
                f"{name}, line {line}: the file is cut short, mixes encodings, or has one other than {encoding}. "
                "Save it again as UTF-8, or name a data file's encoding with --data.encoding."
            ) from None
        text = newlines.decode(text, is_last)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{name}, line {line}: zero bytes. The file is damaged, or not text. Save it again.")
        line += text.count("\n")
        yield text.removeprefix("\ufeff") if number == 0 else text


def _begins_as_utf8(content: bytes) -> bool:
    """Whether the first character beyond ASCII is valid UTF-8."""
    first = next(index for index, byte in enumerate(content) if byte > 127)
    try:
        content[first : first + 4].decode("utf-8")
    except UnicodeDecodeError as error:
        return error.start > 0
    return True


def lines(texts: Iterable[str], name: object) -> Iterator[str]:
    """Each with its \\n, which the last may lack."""
    unfinished: list[str] = []  # the pieces of a line whose end has not come yet
    unfinished_size = 0
    lines_done = 0
    for text in texts:
        *finished, rest = text.split("\n")
        continuation = finished[0] if finished else rest
        if unfinished_size + len(continuation) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {lines_done + 1}")
        if finished:
            finished[0] = "".join([*unfinished, continuation])
            unfinished = []
            unfinished_size = 0
        for line in finished:
            yield line + "\n"
        lines_done += len(finished)
        unfinished.append(rest)
        unfinished_size += len(rest)
    if unfinished_size:
        yield "".join(unfinished)


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over 32 MB. Split it, or look for a quote or bracket that is never closed.")


def read_text(path: Path) -> str:
    """The whole of a YAML, .env, JSON or template file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_SETTINGS_BYTES:
        raise InputError(f"{path} is too large for a settings file (over 32 MB). Check the path.")
    return "".join(decode([content], path))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object.")
    check_types(path, content)
    return content


def read_yaml(path: Path, typed: bool = False) -> Any:
    return parse_yaml(read_text(path), path, typed)
