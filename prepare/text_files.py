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


def json_lines(texts: Iterable[str], name: object, after: str = "") -> Iterator[Entry]:
    for number, line in enumerate(lines(texts, name), start=1):
        text = line.lstrip("\ufeff").strip()  # files joined with cat keep their marks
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
                pass  # the worker says why
        yield f"line {number}{after}", text


def wrapped_rows(value: Any) -> list[Any] | None:
    """The rows of {"data": [{...}, ...]}."""
    lists = [value.get(key) for key in WRAPPER_KEYS] if isinstance(value, dict) and not ROW_KEYS & value.keys() else []
    return next((rows for rows in lists if isinstance(rows, list) and {*map(type, rows)} == {dict}), None)


class _Scanner:
    """Takes JSON values one by one from the front of a text that arrives in pieces."""

    def __init__(self, texts: Iterable[str], name: object) -> None:
        self.texts, self.name = iter(texts), name
        self.text, self.at, self.line = "", 0, 1

    def read_more(self) -> bool:
        """Doubles what is waiting, so that a long value is not parsed over and over."""
        pieces, wanted = [], len(self.text) - self.at
        while wanted >= 0 and (piece := next(self.texts, None)) is not None:
            pieces.append(piece)
            wanted -= len(piece)
        self.text, self.at = "".join([self.text[self.at :], *pieces]), 0
        return bool(pieces)

    def move_to(self, end: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, end), end

    def peek(self) -> str:
        while True:
            space = SPACE.match(self.text, self.at)
            self.move_to(space.end() if space else self.at)
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = JSON.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                if len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise too_large(f"{self.name}, line {self.line}") from None
                at_the_end = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (at_the_end and self.read_more()):
                    raise self.broken(json_problem(error), line) from None
            except RecursionError:
                raise InputError(f"{self.name}, line {self.line}: {too_deep()}") from None
            except ValueError:
                raise self.broken("a huge number", self.line) from None
        text = self.text[self.at : end]
        self.move_to(end)
        return text, value

    def broken(self, problem: str, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: not valid JSON ({problem}). Mend it there; if it is cut short, fetch it again."
        )


def json_values(texts: Iterable[str], name: object) -> Iterator[Entry]:
    """Arrays of rows, rows spread over lines, or an object with its rows under a key such as "data"."""
    scanner = _Scanner(texts, name)
    for values_before in itertools.count():
        if not scanner.peek():
            return
        if not scanner.take("["):
            place, (text, value) = f"line {scanner.line}", scanner.value()
            if (rows := wrapped_rows(value)) and not values_before and not scanner.peek():
                yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
            else:
                yield place, text
            continue
        for number in itertools.count(1):
            if scanner.take("]"):
                break
            yield f"line {scanner.line} (row {number})", scanner.value()[0]
            if not scanner.take(",") and scanner.peek() != "]":
                raise scanner.broken("a comma is missing" if scanner.peek() else "the array never ends", scanner.line)


def text_lines(texts: Iterable[str], name: object, keep_blank: bool = False) -> Iterator[Entry]:
    for number, line in enumerate(lines(texts, name), start=1):
        if keep_blank or line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


def paragraphs(texts: Iterable[str], name: object) -> Iterator[Entry]:
    for filled, group in itertools.groupby(enumerate(lines(texts, name), start=1), lambda line: bool(line[1].strip())):
        waiting, size = [], 0
        for number, line in group if filled else ():
            waiting.append(line)
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_large(f"{name}, line {number}")
        if waiting:
            yield f"line {number - len(waiting) + 1}", {"text": "".join(waiting).removesuffix("\n")}


def pieces(texts: Iterable[str]) -> Iterator[Piece]:
    """Cuts before a space between two words, where tokenizers cut too."""
    waiting, opens = "", True
    for text in texts:
        waiting, start = waiting + text, 0
        while len(waiting) - start > 2 * PIECE_CHARACTERS:
            span = start + PIECE_CHARACTERS, start + 2 * PIECE_CHARACTERS
            gap = re.compile(r"(?<=\w) \w").search(waiting, *span) or re.compile(r"(?<=\n)\S").search(waiting, *span)
            end = gap.start() if gap else span[1]
            piece = Piece(waiting[start:end])
            piece.opens, opens, start = opens, False, end
            yield piece
        waiting = waiting[start:]
    piece = Piece(waiting)
    piece.opens, piece.closes = opens, True
    yield piece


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
