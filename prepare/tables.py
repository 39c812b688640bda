"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from loratrain import InputError
from loratrain.prepare.encoding import MAX_ROW_CHARACTERS, too_large
from loratrain.prepare.values import Entry, SemicolonRow, plain_name

ONE_COLUMN = "\x1f"  # as a delimiter, it leaves lines whole
DELIMITERS = (ONE_COLUMN, ",", "\t", ";", "|")
SAMPLE_RECORDS, MAX_TITLE_RECORDS = 200, 30

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


@dataclass
class Form:
    options: dict[str, Any]  # for csv.reader
    header: list[str]
    skipped_lines: int  # above the header
    title_lines: int  # those of them that say something
    known: int  # how many of the header's names mean something to us
    regular: float  # the share of the rows that fit the header

    def is_certain(self, suffix: str) -> bool:
        """Enough to overrule the file's name. A line of prose may well say just "Text"."""
        if len(self.header) == 1:
            return self.known == 1 and not self.skipped_lines and suffix not in (".txt", ".md", "")
        return (self.known > 0 and self.regular > 0.9) or (self.known > 1 and not self.title_lines)


def find_form(opening: str, known_columns: Collection[str], unquoted: bool = False) -> Form:
    """Tries each delimiter on the file's opening, and takes the one that makes the best table."""
    forms = [_form(opening, delimiter, known_columns, unquoted) for delimiter in (["\t"] if unquoted else DELIMITERS)]
    best = max(forms, key=lambda form: (form.known, form.known and form.regular, len(form.header) > 1, form.regular))
    if best.options["delimiter"] == "\t" and not unquoted:
        try:
            list(csv.reader(io.StringIO(opening), strict=True, **best.options))
        except csv.Error as error:
            if "expected after" in str(error):  # many TSV files know no quoting, and a quote is just text
                return find_form(opening, known_columns, unquoted=True)
    return best


def _form(opening: str, delimiter: str, known_columns: Collection[str], unquoted: bool) -> Form:
    options: dict[str, Any] = {"delimiter": delimiter, "quoting": csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL}
    reader = csv.reader(io.StringIO(opening), **options)
    records, first_line = [], 0
    for cells in itertools.islice(reader, SAMPLE_RECORDS):
        if _filled(cells) and not re.fullmatch(r"sep=.?", delimiter.join(cells)):  # Excel's hint
            records.append((first_line, cells))
        first_line = reader.line_num
    if not records:
        return Form(options, [], 0, 0, 0, 0)

    def known(cells: list[str]) -> int:
        return sum(plain_name(cell.strip(' "')[:200]) in known_columns for cell in cells)

    # The header is the first row that names columns we know, or else the first as wide as most.
    width = Counter(len(cells) for _, cells in records).most_common(1)[0][0]
    ranks = [
        (min(2, known(cells)), _filled(cells) >= max(min(2, width), width - 1))
        for _, cells in records[:MAX_TITLE_RECORDS]
    ]
    index = ranks.index(max(ranks))
    (line, header), body = records[index], [cells for _, cells in records[index + 1 :]]
    options["skipinitialspace"] = (
        len(header) > 1
        and all(cell.startswith(" ") for cell in header[1:])
        and (all(cell.startswith(" ") for cells in body for cell in cells[1:] if cell))
    )
    body = body[:-1] if body and len(body[-1]) < len(header) else body  # the opening may end inside a row
    fitting = sum(len(cells) >= len(_trimmed(header)) and not _filled(cells[len(header) :]) for cells in body)
    return Form(options, header, line, index, known(header), fitting / len(body) if body else 1)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)]


def read(lines: Iterable[str], form: Form, name: object, is_surely_quoted: bool = False) -> Iterator[Entry]:
    last_line = ""

    def remembered() -> Iterator[str]:
        nonlocal last_line
        for line in itertools.islice(lines, form.skipped_lines, None):
            last_line = line
            yield line

    reader = csv.reader(remembered(), strict=True, **form.options)
    kind = SemicolonRow if form.options["delimiter"] == ";" else dict
    may_swallow = form.options["delimiter"] == "\t" and not is_surely_quoted
    header: list[str] = []
    while True:
        place = f"line {form.skipped_lines + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise _broken(f"{name}, {place}", str(error), form) from None
        if not header:
            header = _trimmed([cell.strip() for cell in cells])
            columns = [cell or f"column {number}" for number, cell in enumerate(header, start=1)]
            for twice in [column for column, count in Counter(map(plain_name, columns)).items() if count > 1]:
                raise InputError(f"{name}, {place}: two columns are named {twice}. Rename one, or add a header.")
        elif not _filled(cells) or [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header:
            continue  # files joined with cat repeat their header
        elif may_swallow and any(_swallows_rows(cell, len(header)) for cell in cells):
            problem = "a quoted cell spans what look like whole rows. If quotes are just text in this file"
            raise InputError(f"{name}, {place}: {problem}, add --data.file-type unquoted_tsv; if not, csv.")
        elif len(cells) >= len(header) and not _filled(cells[len(header) :]):
            yield place, kind(zip(columns, cells, strict=False))
        elif len(cells) < len(header) and not last_line.endswith("\n"):
            raise InputError(f"{name}, {place}: the file ends inside a row. Fetch it again, or remove that line.")
        else:
            counts = f"the row has {len(cells)} cell(s), and the header {len(header)} ({', '.join(columns[:20])})"
            yield place, InputError(f"{counts}. Put quotes around a cell that holds the delimiter or a line break.")


def _swallows_rows(cell: str, width: int) -> bool:
    return width > 1 and cell.count("\n") > 1 and cell.count("\t") == cell.count("\n") * (width - 1)


def _broken(where: str, problem: str, form: Form) -> InputError:
    if "field limit" in problem:
        return too_large(where)
    if "end of data" in problem:
        return InputError(f"{where}: a quote is never closed. Close it; if the file is cut short, fetch it again.")
    other_way = ", or add --data.file-type unquoted_tsv" * (form.options["delimiter"] == "\t")
    return InputError(f'{where}: a quoted cell goes on after its closing quote. Write a quote inside as ""{other_way}.')
