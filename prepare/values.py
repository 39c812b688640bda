"""Rows and their values, which stay as they were typed whatever format they came in."""

import datetime
import decimal
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from loratrain import InputError

Row = dict[str, Any]
# What a reader yields: a row, its JSON text (which the workers parse), or why it is bad.
Raw = Row | str | InputError
Entry = tuple[str, Raw]  # with its place in the file, such as "line 3"
MAX_DEPTH = 100
FENCE = "```"
DECIMAL_COMMA = re.compile(r"[+-]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][+-]?\d+)?")
DECIMAL_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Number(float):
    """A number that remembers its spelling: as text, 1.50 stays 1.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class TableRow(dict[str, Any]):
    """From CSV or TSV."""

    advice = ""  # how else its table might be read, for the message if the row is refused


class SemicolonRow(TableRow):
    """From a table with semicolons between its cells, where a comma in a number is the decimal mark."""


class Piece(str):
    """Part of a document that is too long to hold whole."""

    opens = False  # it is the document's first piece
    closes = False  # or its last


JSON = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None)  # pandas writes a gap as NaN


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def parse_json(text: str) -> Any:
    try:
        value = JSON.decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH:
            plain_value(value)  # raises if it is nested too deep
        if re.search(r"\\u[dD][89a-fA-F]", text):
            json.dumps(value, ensure_ascii=False).encode()  # raises for half of a surrogate pair
    except UnicodeError:
        raise InputError("the text holds half of a \\u surrogate pair. Remove or complete it.") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        problem = "a huge number"
        if isinstance(error, json.JSONDecodeError):
            problem = f"{json_problem(error)}, column {error.colno}"
        raise InputError(f"not valid JSON ({problem}). Mend it there.") from None
    return value


def json_problem(error: json.JSONDecodeError) -> str:
    """The parser says what it expected. For the usual slips, this says what it found."""
    before = error.doc[: error.pos].rstrip()
    found = error.doc[error.pos : error.pos + 3]
    if found == FENCE:
        return "a Markdown fence"
    if found.startswith(("//", "/*", "#")):
        return "a comment, which JSON does not have"
    if found.startswith("'"):
        return "single quotes, where JSON needs double ones"
    if before.endswith(",") and found.startswith(("}", "]")):
        return "a comma before a closing bracket"
    return error.msg


def to_row(raw: Raw) -> Row:
    if isinstance(raw, InputError):
        raise raw
    row = parse_json(raw) if isinstance(raw, str) else raw
    if isinstance(row, list) and row and all(isinstance(item, dict) for item in row):
        return {"messages": row}
    if not isinstance(row, dict):
        raise InputError('the row is not a JSON object. Write each row like {"text": "..."}.')
    return row


def problem_with(raw: Raw, error: Exception) -> str:
    """Why a row is refused."""
    return f"{error}{raw.advice}" if isinstance(raw, TableRow) else str(error)


def too_deep() -> InputError:
    return InputError(f"the row is nested too deep (over {MAX_DEPTH} levels). Flatten it.")


def plain_value(value: Any, depth: int = 0, drop_nulls: bool = False) -> Any:
    """A value from Arrow or from a user's reader, as JSON would have given it."""
    if isinstance(value, int) and value.bit_length() > 10_000:  # Python refuses to print much more
        raise InputError("the row has a number of over 3,000 digits. Write it as a string.")
    if value is None or isinstance(value, str | int | bytes):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if depth >= MAX_DEPTH:
        raise too_deep()
    if isinstance(value, Mapping):
        if drop_nulls and depth > 0:  # the row's own nulls stay
            value = {key: item for key, item in value.items() if item is not None}
        return {str(key): plain_value(item, depth + 1, drop_nulls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item, depth + 1, drop_nulls) for item in value]
    if isinstance(value, decimal.Decimal):
        return Number(str(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and not value.tzinfo:
        return str(value.date())  # Arrow's readers turn a date into midnight
    if hasattr(value, "tolist"):  # from NumPy
        return plain_value(value.tolist(), depth + 1)
    return str(value)


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, int | float):
        return json.dumps(value)
    kinds = {type(None): "null", list: "a list", bytes: "binary"}
    raise InputError(f"{field} is {kinds.get(type(value), 'an object')}, where text is needed. Write it as a string.")


def with_decimal_point(text: str, field: str, decimal_mark: str) -> str:
    """3,5 and 1.234,5 as 3.5 and 1234.5. Other text is returned as it is."""
    if decimal_mark == "point" or not DECIMAL_COMMA.fullmatch(text):
        return text
    if decimal_mark == "auto" and DECIMAL_OR_THOUSANDS.fullmatch(text):
        raise InputError(
            f"{field} is {text}, whose comma may mark decimals or thousands. Give --data.decimal comma or point."
        )
    return re.sub(r"[. \xa0\u202f]", "", text).replace(",", ".")
