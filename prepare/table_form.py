"""Finds out from its opening how a table is written: its delimiter, its quoting, and where its header is."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from loratrain import InputError
from loratrain.prepare.encoding import MAX_ROW_CHARACTERS
from loratrain.prepare.values import FENCE, plain_name

ONE_COLUMN = "\x1f"  # as a delimiter, it leaves lines whole
DELIMITERS = (ONE_COLUMN, ",", "\t", ";", "|")
RAREST_FIRST = (ONE_COLUMN, "\t", "|", ";", ",")  # with no header to go by, the one that text is least likely to hold
NO_HEADER = "If the table has no header, add --data.no-header, and name its columns by number from 1."
ADD_QUOTE = 'add --data.quote "\'"'
SAMPLE_RECORDS = 200
MAX_TITLE_RECORDS = 30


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
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))

    def form_with(delimiter: str, quoting: int) -> Form:
        options = {"delimiter": delimiter, "quotechar": quote, "quoting": quoting}
        return _form(opening, options, known_columns, has_header)

    delimiters = DELIMITERS if has_header else RAREST_FIRST
    if unquoted:
        best = form_with("\t", csv.QUOTE_NONE)
    else:
        best = max((form_with(delimiter, csv.QUOTE_MINIMAL) for delimiter in delimiters), key=_merit)
        if best.options["delimiter"] == "\t" and _has_stray_quotes(opening, best):
            best = form_with("\t", csv.QUOTE_NONE)  # many TSV files know no quoting, and a quote is just text
    if quote != "'" and _has_single_quotes(opening, best.options["delimiter"]):
        best.remarks.append(f"has cells in single quotes, which were kept as text. If they only quote, {ADD_QUOTE}")
        best.advice += f" If the table's cells are in single quotes, {ADD_QUOTE}."
    return best


def _merit(form: Form) -> tuple[int, float, bool, float]:
    """Known names count most. Without any, several columns beat one, since every text is a regular table of one."""
    return form.known, form.regular if form.known else 0, len(form.header) > 1, form.regular


def _has_stray_quotes(opening: str, form: Form) -> bool:
    try:
        list(csv.reader(io.StringIO(opening), strict=True, **form.options))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _form(opening: str, options: dict[str, Any], known_columns: Collection[str], has_header: bool) -> Form:
    """The table that these options make of the opening."""
    records = _records(opening, options)
    if not records:
        return Form(options, header=[], skipped_lines=0, title_lines=0, known=0, regular=0)
    title_records = _header_index([cells for _, cells in records], known_columns) if has_header else 0
    lines_above = records[title_records][0]
    table = opening.split("\n", lines_above)[-1]
    spaces = _spaces(table, options, has_header)
    options = options | {"skipinitialspace": spaces.after}
    rows = [cells for _, cells in _records(table, options)] or [[]]

    if has_header:
        header, *body = rows
        known = _known_names(header, known_columns)
        form = Form(options, header, lines_above, title_records, len(known), _regular_share(body, header))
        if sum(not name.isdigit() for name in known) < min(2, len(header)):
            form.advice = f" {NO_HEADER}"
    else:
        header = [str(number) for number in range(1, _usual_width(rows) + 1)]
        skipped_lines = lines_above if opening.lstrip().startswith("sep=") else 0
        regular = _regular_share(rows, header)
        form = Form(options, header, skipped_lines, title_lines=0, known=0, regular=regular, has_header=False)
    form.is_padded = spaces.before
    form.is_fenced = form.title_lines > 0 and opening.lstrip().startswith(FENCE)
    if spaces.after or spaces.before:
        form.remarks.append("has spaces beside its delimiters, which were not read as text")
    if spaces.in_doubt:
        form.remarks.append("has cells that begin with a space, which was kept as text")
    return form


def _header_index(rows: list[list[str]], known_columns: Collection[str]) -> int:
    """The header is the first row that names columns we know, or else the first as wide as most."""
    width = _usual_width(rows)

    def likelihood(cells: list[str]) -> tuple[int, bool]:
        is_wide = count_filled(cells) >= max(min(2, width), width - 1)  # an index column may have no name
        return min(2, len(_known_names(cells, known_columns))), is_wide

    likelihoods = [likelihood(cells) for cells in rows[:MAX_TITLE_RECORDS]]
    return likelihoods.index(max(likelihoods))


def _known_names(cells: list[str], known_columns: Collection[str]) -> list[str]:
    names = (plain_name(cell.strip(" \"'")[:200]) for cell in cells)
    return [name for name in names if name in known_columns]


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def _regular_share(rows: list[list[str]], header: list[str]) -> float:
    if rows and len(rows[-1]) < len(header):
        rows = rows[:-1]  # the opening may end inside a row
    if not rows:
        return 1
    named_width = len(without_empty_tail(header))
    return sum(len(cells) >= named_width and not count_filled(cells[len(header) :]) for cells in rows) / len(rows)


def _records(text: str, options: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each with the number of lines above it."""
    reader = csv.reader(io.StringIO(text), **options)
    records = []
    lines_above = 0
    for cells in itertools.islice(reader, SAMPLE_RECORDS):
        is_excel_hint = re.fullmatch(r"sep=.?", options["delimiter"].join(cells))
        if count_filled(cells) and not is_excel_hint:
            records.append((lines_above, cells))
        lines_above = reader.line_num
    return records


@dataclass
class Spaces:
    """Whether spaces beside the delimiter belong to it, as in a table that was typed."""

    after: bool
    before: bool
    in_doubt: bool  # many cells begin with one that is kept


def _spaces(table: str, options: dict[str, Any], has_header: bool) -> Spaces:
    """The header decides, since a name never begins with a space, and a reply may. With none, most delimiters do."""
    delimiter = options["delimiter"]
    if options["quoting"] != csv.QUOTE_NONE:  # what is inside quotes says nothing
        table = _replace_quoted_cells(table, delimiter, options["quotechar"], "x")
    rows = [line.split(delimiter) for line in table.split("\n")[:SAMPLE_RECORDS]]
    # By row, for each cell beside a delimiter: whether it has a space on that side.
    after = [[cell.startswith(" ") for cell in cells[1:] if cell.strip()] for cells in rows]
    before = [[cell.endswith(" ") for cell in cells[:-1] if cell.strip()] for cells in rows]
    if not has_header:
        return Spaces(_mostly(after), _mostly(before), in_doubt=False)

    # One stray space in a header is no reason to take the indentation out of code.
    just_one_after = [[bool(re.match(r" \S", cell)) for cell in cells[1:] if cell.strip()] for cells in rows[1:]]
    is_spaced = any(after[0]) and (all(after[0]) or _mostly(just_one_after))
    is_padded = any(before[0]) and _mostly(before)
    return Spaces(is_spaced, is_padded, in_doubt=not is_spaced and _mostly(after[1:]))


def _mostly(rows: list[list[bool]]) -> bool:
    cells = list(itertools.chain(*rows))
    return any(cells) and sum(cells) >= len(cells) / 2


def _replace_quoted_cells(table: str, delimiter: str, quote: str, replacement: str) -> str:
    cell_start = rf"(?:^|{re.escape(delimiter)}) *+"
    quote = re.escape(quote)
    return re.sub(rf"(?m)({cell_start}){quote}(?:[^{quote}]|{quote}{quote})*+{quote}", rf"\1{replacement}", table)


def _has_single_quotes(opening: str, delimiter: str) -> bool:
    """Around a cell that is not in double quotes."""
    bare = _replace_quoted_cells(opening, delimiter, '"', "")
    edge = re.escape(delimiter)
    return re.search(rf"(?m)(?:^|{edge}) *+'(?:[^']|'')++'(?:{edge}|$)", bare) is not None


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def without_empty_tail(cells: list[str]) -> list[str]:
    width = max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
    return cells[:width]
