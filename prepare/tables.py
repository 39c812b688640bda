"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from loratrain import InputError
from loratrain.prepare.encoding import too_large
from loratrain.prepare.table_form import NO_HEADER, Form, count_filled, without_empty_tail
from loratrain.prepare.values import FENCE, Entry, SemicolonRow, TableRow, plain_name

TOTAL = re.compile(r"(?i)((grand|sub) ?)?total:?|sum:?")


def read(
    lines: Iterable[str],
    form: Form,
    name: object,
    is_surely_quoted: bool = False,
    keep_blank: bool = False,
    remark: Callable[[str], object] = str,
) -> Iterator[Entry]:
    records = _records(lines, form, name)
    header = [] if form.has_header else form.header  # if it has one, the first record gives it
    columns = header
    quotes_may_be_text = form.options["delimiter"] == "\t" and not is_surely_quoted
    repeated_headers = 0
    last_row_name = ""
    for place, cells, has_line_break in records:
        if not header:
            header = without_empty_tail([cell.strip() for cell in cells])
            columns = _column_names(header, f"{name}, {place}")
        elif not count_filled(cells):
            if keep_blank:
                yield place, _row(columns, [""] * len(columns), form)
        elif form.has_header and not keep_blank and _repeats(header, cells):
            repeated_headers += 1
        elif form.is_fenced and cells == [FENCE]:
            continue
        elif quotes_may_be_text and any(_holds_whole_rows(cell, len(columns)) for cell in cells):
            problem = "a quoted cell spans what look like whole rows. If quotes are just text in this file"
            raise InputError(f"{name}, {place}: {problem}, add --data.file-type unquoted_tsv; if not, csv.")
        elif len(cells) >= len(columns) and not count_filled(cells[len(columns) :]):  # empty cells may follow
            last_row_name = cells[0].strip()
            yield place, _row(columns, cells, form)
        elif len(cells) < len(columns) and not has_line_break:
            raise InputError(f"{name}, {place}: the file ends inside a row. Fetch it again, or remove that line.")
        else:
            yield place, _wrong_width(columns, cells, form)

    if repeated_headers:
        remark(f"repeats its header in {repeated_headers:,} row(s), which were not read")
    if TOTAL.fullmatch(last_row_name):
        remark(f"ends in a row named {last_row_name}, which was read like the others")


def _records(lines: Iterable[str], form: Form, name: object) -> Iterator[tuple[str, list[str], bool]]:
    """Each record's place, its cells, and whether a line break ends it."""
    last_line = ""

    def table_lines() -> Iterator[str]:
        nonlocal last_line
        for line in itertools.islice(lines, form.skipped_lines, None):
            last_line = line
            yield line

    reader = csv.reader(table_lines(), strict=True, **form.options)
    while True:
        place = f"line {form.skipped_lines + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise _quoting_error(f"{name}, {place}", str(error), form) from None
        if cells is None:
            return
        if form.is_padded:
            cells = [cell.rstrip(" ") for cell in cells]
        yield place, cells, last_line.endswith("\n")


def _row(columns: list[str], cells: list[str], form: Form) -> TableRow:
    kind = SemicolonRow if form.options["delimiter"] == ";" else TableRow
    row = kind(zip(columns, cells, strict=False))
    if form.advice:
        row.advice = form.advice
    return row


def _column_names(header: list[str], where: str) -> list[str]:
    columns = [cell or f"column {number}" for number, cell in enumerate(header, start=1)]
    twice = [column for column, count in Counter(map(plain_name, columns)).items() if count > 1]
    if twice:
        raise InputError(f"{where}: two columns are named {twice[0]}. Rename one. {NO_HEADER}")
    return columns


def _repeats(header: list[str], cells: list[str]) -> bool:
    """As in files that were joined with cat, which keep their byte-order marks too."""
    return [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header


def _holds_whole_rows(cell: str, width: int) -> bool:
    """In a TSV without quoting, two stray quotes would make one cell of all the rows between them."""
    line_breaks = cell.count("\n")
    return width > 1 and line_breaks > 1 and cell.count("\t") == line_breaks * (width - 1)


def _wrong_width(columns: list[str], cells: list[str], form: Form) -> InputError:
    others = "the header" if form.has_header else "most rows"
    counts = f"the row has {len(cells)} cell(s), and {others} {len(columns)} ({', '.join(columns[:20])})"
    remedy = "Put quotes around a cell that holds the delimiter or a line break."
    return InputError(f"{counts}. {remedy}{form.advice}")


def _quoting_error(where: str, problem: str, form: Form) -> InputError:
    if "field limit" in problem:
        return too_large(where)
    if "end of data" in problem:
        remedy = "Close it; if the file is cut short, fetch it again"
        return InputError(f"{where}: a quote is never closed. {remedy}.{form.advice}")
    remedy = "Write a quote inside a cell twice"
    if form.options["delimiter"] == "\t":
        remedy += ", or add --data.file-type unquoted_tsv"
    return InputError(f"{where}: a quoted cell goes on after its closing quote. {remedy}.{form.advice}")
