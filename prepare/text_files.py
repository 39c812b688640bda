"""Rows from JSON Lines, JSON arrays and plain text, without holding the file in memory."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from loratrain import InputError
from loratrain.prepare.encoding import MAX_ROW_CHARACTERS, lines, too_large
from loratrain.prepare.values import JSON, Entry, Piece, json_problem, too_deep

PIECE_CHARACTERS = 2**14
WRAPPER_KEYS = ("data", "rows", "examples", "records", "items", "train")
ROW_KEYS = {"messages", "conversations", "prompt", "instruction", "question", "text"}
WRAPPER = re.compile(rf'\{{\s*"({"|".join(WRAPPER_KEYS)})"\s*:\s*\[\s*\{{')
SPACE = re.compile(r"[\s\ufeff]*")
SPACE_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")
LINE_START = re.compile(r"(?<=\n)\S")


def json_lines(texts: Iterable[str], name: object, after: str = "") -> Iterator[Entry]:
    for number, line in enumerate(lines(texts, name), start=1):
        text = line.lstrip("\ufeff").strip()  # files joined with cat keep their byte-order marks
        if not text:
            continue
        if not line.endswith("\n"):
            try:
                JSON.decode(text)
            except json.JSONDecodeError as error:  # never a row to skip: the rest of the file may be missing
                raise InputError(
                    f"{name}, line {number}{after}: not valid JSON ({json_problem(error)}), and the file ends there, "
                    "so it may be cut short. Fetch it again, or remove that line."
                ) from None
            except (ValueError, RecursionError):
                pass  # a bad row like any other, which is refused when it is parsed
        yield f"line {number}{after}", text


def wrapped_rows(value: Any) -> list[Any] | None:
    """The rows of {"data": [{...}, ...]}."""
    if not isinstance(value, dict) or ROW_KEYS & value.keys():
        return None
    for key in WRAPPER_KEYS:
        rows = value.get(key)
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
            return rows
    return None


class _Scanner:
    """Takes JSON values one by one from the front of a text that arrives in pieces. The json module parses them.

    Not ijson: it refuses the NaN that Python writes, respells 0.0000001 as 1E-7, and gives no line numbers.
    """

    def __init__(self, texts: Iterable[str], name: object) -> None:
        self.texts = iter(texts)
        self.name = name
        self.text = ""
        self.position = 0  # in `text`
        self.line = 1  # of that position, in the file

    def read_more(self) -> bool:
        """Doubles the unread text, so that a long value is not parsed over and over. False at the file's end."""
        unread = self.text[self.position :]
        pieces = []
        added = 0
        for piece in self.texts:
            pieces.append(piece)
            added += len(piece)
            if added > len(unread):
                break
        self.text = "".join([unread, *pieces])
        self.position = 0
        return bool(pieces)

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The next character that is no space. Empty at the file's end."""
        while True:
            if space := SPACE.match(self.text, self.position):
                self.move_to(space.end())
            if self.position < len(self.text):
                return self.text[self.position]
            if not self.read_more():
                return ""

    def take(self, character: str) -> bool:
        """Steps over the character, if it comes next."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def value(self) -> tuple[str, Any]:
        """The next value, as written and as parsed."""
        while True:
            try:
                value, end = JSON.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                if len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise too_large(f"{self.name}, line {self.line}") from None
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not may_go_on or not self.read_more():
                    raise self.invalid(json_problem(error), line) from None
            except RecursionError:
                raise InputError(f"{self.name}, line {self.line}: {too_deep()}") from None
            except ValueError:
                raise self.invalid("a huge number", self.line) from None
        text = self.text[self.position : end]
        self.move_to(end)
        return text, value

    def invalid(self, problem: str, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: not valid JSON ({problem}). Mend it there; if it is cut short, fetch it again."
        )


def json_values(texts: Iterable[str], name: object) -> Iterator[Entry]:
    """Arrays of rows, rows spread over lines, or an object with its rows under a key such as "data"."""
    scanner = _Scanner(texts, name)
    is_first = True
    while scanner.peek():
        if scanner.take("["):
            yield from _array_rows(scanner)
        else:
            place = f"line {scanner.line}"
            text, value = scanner.value()
            rows = wrapped_rows(value)
            if rows and is_first and not scanner.peek():  # the object is the whole file
                for number, row in enumerate(rows, start=1):
                    yield f"row {number}", row
            else:
                yield place, text
        is_first = False


def _array_rows(scanner: _Scanner) -> Iterator[Entry]:
    """From after an array's opening bracket to after its closing one."""
    number = 0
    while not scanner.take("]"):
        number += 1
        place = f"line {scanner.line} (row {number})"
        text, _ = scanner.value()
        yield place, text
        if not scanner.take(",") and scanner.peek() != "]":
            problem = "a comma is missing" if scanner.peek() else "the array never ends"
            raise scanner.invalid(problem, scanner.line)


def text_lines(texts: Iterable[str], name: object, keep_blank: bool = False) -> Iterator[Entry]:
    for number, line in enumerate(lines(texts, name), start=1):
        if keep_blank or line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


def paragraphs(texts: Iterable[str], name: object) -> Iterator[Entry]:
    paragraph: list[str] = []
    size = 0
    closed_lines = itertools.chain(lines(texts, name), [""])  # a blank line ends the last paragraph too
    for number, line in enumerate(closed_lines, start=1):
        if line.strip():
            paragraph.append(line)
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_large(f"{name}, line {number}")
        elif paragraph:
            yield f"line {number - len(paragraph)}", {"text": "".join(paragraph).removesuffix("\n")}
            paragraph = []
            size = 0


def pieces(texts: Iterable[str]) -> Iterator[Piece]:
    """A document in pieces that can be tokenised one by one."""
    waiting = ""
    is_first = True
    for text in texts:
        waiting += text
        start = 0
        while len(waiting) - start > 2 * PIECE_CHARACTERS:
            end = _place_to_cut(waiting, start + PIECE_CHARACTERS, start + 2 * PIECE_CHARACTERS)
            piece = Piece(waiting[start:end])
            piece.opens = is_first
            yield piece
            is_first = False
            start = end
        waiting = waiting[start:]
    piece = Piece(waiting)
    piece.opens = is_first
    piece.closes = True
    yield piece


def _place_to_cut(text: str, earliest: int, latest: int) -> int:
    """Where tokenizers cut too."""
    gap = SPACE_BETWEEN_WORDS.search(text, earliest, latest) or LINE_START.search(text, earliest, latest)
    return gap.start() if gap else latest


def document(texts: Iterable[str], name: object) -> Iterator[Entry]:
    line = 1
    for piece in pieces(texts):
        yield f"line {line}", {"text": piece}
        line += piece.count("\n")


READERS: dict[str, Callable[[Iterable[str], object], Iterator[Entry]]] = {
    "jsonl": json_lines,
    "json": json_values,
    "lines": text_lines,
    "paragraphs": paragraphs,
    "document": document,
}
