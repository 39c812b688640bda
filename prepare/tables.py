"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loratrain import InputError
from loratrain.prepare.encoding import MAX_ROW_CHARACTERS, too_large
from loratrain.prepare.values import FENCE, Entry, SemicolonRow, TableRow, plain_name

ONE_COLUMN = "\x1f"  # as a delimiter, it leaves lines whole
DELIMITERS = (ONE_COLUMN, ",", "\t", ";", "|")
RAREST_FIRST = (ONE_COLUMN, "\t", "|", ";", ",")  # with no header to go by, the one that text is least likely to hold
NO_HEADER = "If the table has no header, add --data.no-header, and name its columns by number from 1."
ADD_QUOTE = 'add --data.quote "\'"'
TOTAL = re.compile(r"(?i)((grand|sub) ?)?total:?|sum:?")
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
    has_header: bool = True  # if not, `header` has the columns' numbers
    is_padded: bool = False  # spaces before a delimiter belong to it
    is_fenced: bool = False  # as Markdown's code is, so its last line is no row
    remarks: list[str] = field(default_factory=list)
    advice: str = ""  # the flags that would read it in another way, for the message about a bad row

    def is_certain(self, suffix: str) -> bool:
        """Enough to overrule the file's name. A line of prose may well say just "Text"."""
        if len(self.header) == 1:
            return self.known == 1 and not self.skipped_lines and suffix not in (".txt", ".md", "")
        return (self.known > 0 and self.regular > 0.9) or (self.known > 1 and not self.title_lines)


def find_form(
    opening: str, known_columns: Collection[str], unquoted: bool = False, quote: str = '"', has_header: bool = True
) -> Form:
    """Tries each delimiter on the file's opening, and takes the one that makes the best table."""
    if len(quote) != 1 or quote.isspace() or quote.isalnum() or quote in DELIMITERS:
        raise InputError("""--data.quote takes one character, as in --data.quote "'", and no letter or delimiter.""")
    delimiters = DELIMITERS if has_header else RAREST_FIRST
    forms = []
    for delimiter in ["\t"] if unquoted else delimiters:
        options = {"delimiter": delimiter, "quotechar": quote, "quoting": csv.QUOTE_MINIMAL}
        if unquoted:
            options["quoting"] = csv.QUOTE_NONE
        forms.append(_form(opening, options, known_columns, has_header))
    best = max(forms, key=lambda form: (form.known, form.known and form.regular, len(form.header) > 1, form.regular))
    if best.options["delimiter"] == "\t" and not unquoted:
        try:
            list(csv.reader(io.StringIO(opening), strict=True, **best.options))
        except csv.Error as error:
            if "expected after" in str(error):  # many TSV files know no quoting, and a quote is just text
                return find_form(opening, known_columns, True, quote, has_header)
    if quote != "'" and _has_single_quotes(opening, best.options["delimiter"]):
        best.remarks.append(f"has cells in single quotes, which were kept as text. If they only quote, {ADD_QUOTE}")
        best.advice += f" If the table's cells are in single quotes, {ADD_QUOTE}."
    return best


def _form(opening: str, options: dict[str, Any], known_columns: Collection[str], has_header: bool) -> Form:
    records = _records(opening, options)
    if not records:
        return Form(options, [], 0, 0, 0, 0)

    def known(cells: list[str]) -> list[str]:
        names = (plain_name(cell.strip(" \"'")[:200]) for cell in cells)
        return [name for name in names if name in known_columns]

    # The header is the first row that names columns we know, or else the first as wide as most.
    width = Counter(len(cells) for _, cells in records).most_common(1)[0][0]
    ranks = [
        (min(2, len(known(cells))), _filled(cells) >= max(min(2, width), width - 1))
        for _, cells in records[:MAX_TITLE_RECORDS]
    ]
    index = ranks.index(max(ranks)) if has_header else 0
    line = records[index][0]
    table = opening.split("\n", line)[-1]
    spaces = _spaces(table, options, has_header)
    options = options | {"skipinitialspace": spaces.after}
    rows = [cells for _, cells in _records(table, options)] or [[]]

    if has_header:
        header, body = rows[0], rows[1:]
        form = Form(options, header, line, index, len(known(header)), 1)
        named = [name for name in known(header) if not name.isdigit()]
        if len(named) < min(2, len(header)):
            form.advice = f" {NO_HEADER}"
    else:
        width = Counter(map(len, rows)).most_common(1)[0][0]
        header, body = [str(number) for number in range(1, width + 1)], rows
        has_hint = opening.lstrip().startswith("sep=")
        form = Form(options, header, line if has_hint else 0, 0, 0, 1, has_header=False)
    if body and len(body[-1]) < len(header):
        body = body[:-1]  # the opening may end inside a row
    if body:
        fitting = sum(len(cells) >= len(_trimmed(header)) and not _filled(cells[len(header) :]) for cells in body)
        form.regular = fitting / len(body)
    form.is_padded = spaces.before
    form.is_fenced = form.title_lines > 0 and opening.lstrip().startswith(FENCE)
    if spaces.after or spaces.before:
        form.remarks.append("has spaces beside its delimiters, which were not read as text")
    if spaces.in_doubt:
        form.remarks.append("has cells that begin with a space, which was kept as text")
    return form


def _records(text: str, options: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """The first rows that say something, each with the number of lines above it."""
    reader = csv.reader(io.StringIO(text), **options)
    records, first_line = [], 0
    for cells in itertools.islice(reader, SAMPLE_RECORDS):
        if _filled(cells) and not re.fullmatch(r"sep=.?", options["delimiter"].join(cells)):  # Excel's hint
            records.append((first_line, cells))
        first_line = reader.line_num
    return records


@dataclass
class Spaces:
    """Whether spaces beside the delimiter belong to it, as in a table that was typed."""

    after: bool
    before: bool
    in_doubt: bool  # many cells begin with one that is kept


def _spaces(table: str, options: dict[str, Any], has_header: bool) -> Spaces:
    """The header decides, since a name never begins with a space, and a reply may. With none, most delimiters do."""
    delimiter, quote = re.escape(options["delimiter"]), re.escape(options["quotechar"])
    if options["quoting"] != csv.QUOTE_NONE:  # what is inside quotes says nothing
        table = re.sub(rf"(?m)((?:^|{delimiter}) *+){quote}(?:[^{quote}]|{quote}{quote})*+{quote}", r"\1x", table)
    rows = [line.split(options["delimiter"]) for line in table.split("\n")[:SAMPLE_RECORDS]]
    after = [[cell.startswith(" ") for cell in cells[1:] if cell.strip()] for cells in rows]
    before = [[cell.endswith(" ") for cell in cells[:-1] if cell.strip()] for cells in rows]

    def is_usual(found: list[list[bool]]) -> bool:
        spaced = list(itertools.chain(*found))
        return any(spaced) and sum(spaced) >= len(spaced) / 2

    if not has_header:
        return Spaces(is_usual(after), is_usual(before), in_doubt=False)
    # One stray space in a header is no reason to take the indentation out of code.
    single = [[bool(re.match(r" \S", cell)) for cell in cells[1:] if cell.strip()] for cells in rows[1:]]
    is_spaced = any(after[0]) and (all(after[0]) or is_usual(single))
    return Spaces(is_spaced, any(before[0]) and is_usual(before), in_doubt=not is_spaced and is_usual(after[1:]))


def _has_single_quotes(opening: str, delimiter: str) -> bool:
    """Around a cell that is not in double quotes."""
    edge = re.escape(delimiter)
    bare = re.sub(rf'(?m)((?:^|{edge}) *+)"(?:[^"]|"")*+"', r"\1", opening)
    return re.search(rf"(?m)(?:^|{edge}) *+'(?:[^']|'')++'(?:{edge}|$)", bare) is not None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)]


def read(
    lines: Iterable[str],
    form: Form,
    name: object,
    is_surely_quoted: bool = False,
    keep_blank: bool = False,
    remark: Callable[[str], Any] = str,
) -> Iterator[Entry]:
    last_line = ""

    def remembered() -> Iterator[str]:
        nonlocal last_line
        for line in itertools.islice(lines, form.skipped_lines, None):
            last_line = line
            yield line

    def row_of(cells: list[str]) -> TableRow:
        kind = SemicolonRow if form.options["delimiter"] == ";" else TableRow
        row = kind(zip(columns, cells, strict=False))
        if form.advice:
            row.advice = form.advice
        return row

    reader = csv.reader(remembered(), strict=True, **form.options)
    may_swallow = form.options["delimiter"] == "\t" and not is_surely_quoted
    header = columns = [] if form.has_header else form.header
    repeated_headers = 0
    last_row: list[str] = []
    while True:
        place = f"line {form.skipped_lines + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            if repeated_headers:
                remark(f"repeats its header in {repeated_headers:,} row(s), which were not read")
            if last_row and TOTAL.fullmatch(last_row[0].strip()):
                remark(f"ends in a row named {last_row[0].strip()}, which was read like the others")
            return
        except csv.Error as error:
            raise _broken(f"{name}, {place}", str(error), form) from None
        if form.is_padded:
            cells = [cell.rstrip(" ") for cell in cells]
        if not header:
            header = _trimmed([cell.strip() for cell in cells])
            columns = _column_names(header, f"{name}, {place}")
        elif not _filled(cells):
            if keep_blank:
                yield place, row_of([""] * len(header))
        elif form.has_header and not keep_blank and [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header:
            repeated_headers += 1  # as in files joined with cat
        elif form.is_fenced and cells == [FENCE]:
            continue
        elif may_swallow and any(_swallows_rows(cell, len(header)) for cell in cells):
            problem = "a quoted cell spans what look like whole rows. If quotes are just text in this file"
            raise InputError(f"{name}, {place}: {problem}, add --data.file-type unquoted_tsv; if not, csv.")
        elif len(cells) >= len(header) and not _filled(cells[len(header) :]):
            last_row = cells
            yield place, row_of(cells)
        elif len(cells) < len(header) and not last_line.endswith("\n"):
            raise InputError(f"{name}, {place}: the file ends inside a row. Fetch it again, or remove that line.")
        else:
            others = "the header" if form.has_header else "most rows"
            counts = f"the row has {len(cells)} cell(s), and {others} {len(header)} ({', '.join(columns[:20])})"
            remedy = "Put quotes around a cell that holds the delimiter or a line break."
            yield place, InputError(f"{counts}. {remedy}{form.advice}")


def _column_names(header: list[str], where: str) -> list[str]:
    columns = [cell or f"column {number}" for number, cell in enumerate(header, start=1)]
    twice = [column for column, count in Counter(map(plain_name, columns)).items() if count > 1]
    if twice:
        raise InputError(f"{where}: two columns are named {twice[0]}. Rename one. {NO_HEADER}")
    return columns


def _swallows_rows(cell: str, width: int) -> bool:
    return width > 1 and cell.count("\n") > 1 and cell.count("\t") == cell.count("\n") * (width - 1)


def _broken(where: str, problem: str, form: Form) -> InputError:
    if "field limit" in problem:
        return too_large(where)
    if "end of data" in problem:
        remedy = "Close it; if the file is cut short, fetch it again"
        return InputError(f"{where}: a quote is never closed. {remedy}.{form.advice}")
    remedy = "Write a quote inside a cell twice"
    if form.options["delimiter"] == "\t":
        remedy += ", or add --data.file-type unquoted_tsv"
    return InputError(f"{where}: a quoted cell goes on after its closing quote. {remedy}.{form.advice}")
