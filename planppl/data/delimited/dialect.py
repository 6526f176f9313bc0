"""Detects a file's *dialect* from its first lines: its delimiter, its header and its columns."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
lazy from _csv import Reader

from planppl.data.delimited.number_format import MISSING_MARKERS, SPECIAL_CELL_VALUES, is_numeral
from planppl.data.table import flatten_column_levels
from planppl.diagnostics import Source, Span, make_error
lazy from planppl.data.dates import looks_like_date

DELIMITERS = "\t;|,"  # a tie goes to the earlier one, which is less likely to occur inside a cell
NO_DELIMITER = "\n"  # the delimiter of a table with one column, so that no cell is split
SAMPLE_LINE_COUNT = 100  # the lines that detection reads; more tolerate a longer preamble, and cost more
MAX_PREAMBLE_LINES = 2000  # the lines that are searched for the end of the leading comments
MAX_SUBHEADER_ROWS = 3  # of units or of further names, between the header and the data
MAX_HEADER_INTEGER_DIGITS = 9  # a longer numeral is not an integer column name
MAX_TEXT_ONLY_PREAMBLE_ROWS = 3  # a stream with more rows and no value yet is taken to be a table of text

_DATE_OR_TIME = re.compile(r"[0-9][-+0-9.,:/ TZ]*")
_EXCEL_SEPARATOR_LINE = re.compile(r"sep=.\n")
_FRACTION = re.compile(r"[-+]?[0-9]*[.,][0-9]+")
_YEAR = re.compile(r"(1[89]|2[01])[0-9]{2}")


class Dialect(NamedTuple):
    """How to split the lines of a file into the columns of a table."""

    delimiter: str  # one of `DELIMITERS`, a space, or `NO_DELIMITER`
    field_count: int  # in each line
    column_indices: tuple[int, ...]  # the fields that are columns: a spreadsheet may add empty ones
    column_names: tuple[str, ...]  # empty if there is no header
    preamble_line_count: int  # the lines before the first row of data, including the header


class _Row(NamedTuple):
    """A row of the sample under one candidate delimiter. It spans the lines `range(start, end)`, from 0."""

    start: int
    end: int
    cells: list[str]

    @property
    def nonempty_cells(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def has_value(self) -> bool:
        return any(map(_is_value, self.nonempty_cells))

    @property
    def is_data(self) -> bool:
        """Whether the row cannot be a title or a header: it has only values, or has a fractional number."""
        return all(map(_is_value, self.nonempty_cells)) or any(map(_FRACTION.fullmatch, self.nonempty_cells))

    @property
    def could_be_header(self) -> bool:
        """Whether the cells can be column names. Some, not all, may be dates, years or rising integers."""
        if self.is_data:
            return False
        numerals = list(filter(is_numeral, self.nonempty_cells))
        integers = [
            int(cell) for cell in numerals if cell.isdigit() and len(cell) <= MAX_HEADER_INTEGER_DIGITS
        ]
        is_increasing = len(integers) == len(numerals) and integers == sorted(set(integers))
        is_numbering = is_increasing and (len(integers) > 2 or integers in ([0, 1], [1, 2]))
        return is_numbering or all(map(_YEAR.fullmatch, numerals))


def _is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a Boolean, a missing marker, a date or a time."""
    return cell in SPECIAL_CELL_VALUES or is_numeral(cell) or bool(_DATE_OR_TIME.fullmatch(cell))


def make_csv_reader(lines: Sequence[str], delimiter: str, strict: bool = True) -> Reader:
    """Return a reader that splits `lines` at `delimiter`. With `strict`, bad quoting raises `csv.Error`."""
    if delimiter == " ":  # spaces also indent lines, and follow the `#` before NumPy's header
        lines = [line.removeprefix("# ").strip() + "\n" for line in lines]
    elif delimiter == NO_DELIMITER:
        delimiter = "\0"  # the decoded text has no NUL
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split_rows(lines: Sequence[str], delimiter: str) -> list[_Row]:
    """Return the rows of `lines` under `delimiter`, without blank rows and Excel's `sep=` line."""
    reader = make_csv_reader(lines, delimiter, strict=False)
    rows = []
    start = 0
    try:
        for cells in reader:
            row = _Row(start, reader.line_num, [cell.strip() for cell in cells])
            if row.nonempty_cells and not _EXCEL_SEPARATOR_LINE.fullmatch(lines[start]):
                rows.append(row)
            start = reader.line_num
    except csv.Error:
        pass  # the parser encounters the same error, and reports its line
    return rows


def can_detect_dialect(lines: Sequence[str]) -> bool:
    """Return whether `lines`, the start of a stream, suffice to distinguish a title from the header."""
    comment_count = _count_comment_lines(lines)
    if len(lines) >= min(comment_count + SAMPLE_LINE_COUNT, MAX_PREAMBLE_LINES):
        return True
    if comment_count == len(lines):
        return False
    if comment_count and _is_value(lines[comment_count].strip()):  # spaces may delimit it, so any width fits
        return True
    lines = lines[max(0, comment_count - 1) :]
    candidates = [rows for delimiter in DELIMITERS if len(rows := _split_rows(lines, delimiter)) > 1]
    if not candidates:
        return False
    rows = max(candidates, key=lambda rows: len(rows[-2].cells))
    if len(rows[-1].cells) < len(rows[-2].cells):
        return False
    return any(row.has_value for row in rows[1:]) or len(rows) > MAX_TEXT_ONLY_PREAMBLE_ROWS


def _count_comment_lines(lines: Sequence[str]) -> int:
    """Return the number of leading `lines` that are comments or blank, or 0 if none is a comment."""
    preamble = list(itertools.takewhile(lambda line: line.isspace() or line.lstrip().startswith("#"), lines))
    return 0 if all(map(str.isspace, preamble)) else len(preamble)


def detect_dialect(
    file_name: str, lines: Sequence[str], expects_header: bool, delimiters: str | None = None
) -> Dialect:
    """Return the dialect of the file `file_name`, which starts with `lines`, under one of `delimiters`.

    Raise `bad-table` if they are blank. With `expects_header`, raise `no-header` if the first row is data,
    unless comments precede it or the table holds only bits.
    """
    comment_count = _count_comment_lines(lines)
    lines = lines[: comment_count + SAMPLE_LINE_COUNT]
    if comment_count:
        # Only the last comment can be the header.
        last_comment = max(
            index for index in range(comment_count) if lines[index].strip(" \t#\n") or not index
        )
        lines = ["\n"] * last_comment + list(lines[last_comment:])
        body = ["\n"] * comment_count + list(lines[comment_count:])
        if any(line.strip() for line in body):
            delimiter, rows = _detect_delimiter(file_name, body, False, delimiters)
            if rows[0].has_value and not rows[0].could_be_header:
                comment = _split_rows(lines[:comment_count], delimiter)[:1]
                has_header = any(
                    len(row.cells) == len(rows[0].cells) and row.could_be_header for row in comment
                )
                return _build_dialect(delimiter, comment + rows if has_header else rows, has_header)
    delimiter, rows = _detect_delimiter(file_name, lines, expects_header, delimiters)
    if expects_header:
        rows = rows[_count_title_rows(rows) :]
    first_row = rows[0]
    has_header = expects_header and first_row.could_be_header
    if expects_header and not has_header and not _is_bit_table(rows):
        message = "this line holds values, but a table starts with its columns' names: add a header line"
        raise make_error("no-header", message, Span(Source(file_name), first_row.start + 1))
    return _build_dialect(delimiter, rows, has_header)


def _build_dialect(delimiter: str, rows: list[_Row], has_header: bool) -> Dialect:
    """Return the dialect of the table whose first `rows` these are."""
    first_row = rows[0]
    field_count = len(first_row.cells)
    column_indices = tuple(range(field_count))
    if rows[1:] and all(row.cells[field_count:] == [""] for row in rows[1:]):
        field_count += 1  # every row but the first ends with a delimiter
    if not has_header:
        return Dialect(delimiter, field_count, column_indices, (), first_row.start)
    column_indices = tuple(
        index for index in column_indices if any(index < len(row.cells) and row.cells[index] for row in rows)
    )
    names = first_row.cells
    header_rows = rows[: 1 + _count_subheader_rows(rows)]
    *levels, index_row = header_rows
    if len(levels) > 1 and len(index_row.nonempty_cells) == 1 and index_row.cells[0]:
        # pandas writes a line for each level of the columns' names, and then the name of the index.
        names = [index_row.cells[0], *flatten_column_levels([row.cells[1:] for row in levels])]
    column_names = tuple(names[index] for index in column_indices)
    return Dialect(delimiter, field_count, column_indices, column_names, header_rows[-1].end)


def _count_subheader_rows(rows: list[_Row]) -> int:
    """Return the number of `rows` after the first that hold only units or names, above rows with dates."""
    width = len(rows[0].cells)
    text_rows = list(
        itertools.takewhile(
            lambda row: (
                len(row.cells) == width and not row.has_value and not any(map(looks_like_date, row.cells))
            ),
            rows[1:],
        )
    )
    count = len(text_rows)
    if not 0 < count <= MAX_SUBHEADER_ROWS or width < 2 or count + 1 == len(rows):
        return 0
    names_index = count > 1 and all(text_rows[0].cells[1:]) and not any(text_rows[-1].cells[1:])
    return count if names_index or any(map(looks_like_date, rows[count + 1].cells)) else 0


def _detect_delimiter(
    file_name: str, lines: Sequence[str], expects_header: bool, delimiters: str | None
) -> tuple[str, list[_Row]]:
    """Return the delimiter under which `lines` have the most rows of one width, and the table's rows.

    Without `delimiters`, it is one of `DELIMITERS` or a space.
    """
    marks = delimiters or DELIMITERS
    rows_by_delimiter = {delimiter: _split_rows(lines, delimiter) for delimiter in marks + NO_DELIMITER}
    if not all(rows_by_delimiter.values()):
        raise make_error("bad-table", "the file holds no table", Span(Source(file_name), 0))
    candidates = [
        (delimiter, table_rows)
        for delimiter in marks
        if (table_rows := _find_table_rows(rows_by_delimiter[delimiter], expects_header))
    ]
    if candidates:
        return max(candidates, key=lambda candidate: len(candidate[1]))
    delimiter = max(NO_DELIMITER + marks, key=lambda mark: len(rows_by_delimiter[mark][0].cells))
    if (
        delimiter == NO_DELIMITER
        and not delimiters
        and (table_rows := _find_space_delimited_rows(lines, expects_header))
    ):
        return " ", table_rows
    return delimiter, rows_by_delimiter[delimiter]


def _find_table_rows(rows: list[_Row], expects_header: bool) -> list[_Row] | None:
    """Return the `rows` of the most common width, or None unless they form a table of several columns."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    if width < 2:
        return None
    table_rows = [row for row in rows if len(row.cells) == width]
    first_row = table_rows[0]
    # The skipped rows must be a title above a header, not a header above malformed rows.
    skipped_rows = rows[: rows.index(first_row)]
    if any(row.is_data for row in (skipped_rows[1:] if expects_header else skipped_rows)):
        return None
    if (
        expects_header
        and skipped_rows
        and first_row.has_value
        and (first_row.is_data or len(skipped_rows[-1].cells) > 1)
    ):
        return None
    return table_rows


def _find_space_delimited_rows(lines: Sequence[str], expects_header: bool) -> list[_Row] | None:
    """Return the rows of `lines` split at spaces, if each is as wide as the header and has a value."""
    rows = _split_rows(lines, " ")
    table_rows = _find_table_rows(rows, expects_header) if rows else None
    if not table_rows or len(table_rows) < 1 + expects_header or table_rows != rows[-len(table_rows) :]:
        return None
    return table_rows if all(row.has_value for row in table_rows[1:]) else None


def _count_title_rows(rows: list[_Row]) -> int:
    """Return how many of `rows` precede the header, for titles that are as wide as the table."""
    for index, (row, next_row) in enumerate(itertools.pairwise(rows)):
        is_header_candidate = (
            not row.has_value
            and next_row.has_value
            and len(row.nonempty_cells) >= len(next_row.nonempty_cells) - 1
        )
        if is_header_candidate:
            follows_gap = index > 0 and rows[index - 1].end < row.start and not rows[0].is_data
            if follows_gap or all(_is_title(earlier_row, row) for earlier_row in rows[:index]):
                return index
    return 0


def _is_title(row: _Row, header: _Row) -> bool:
    """Return whether `row` has fewer cells than `header`, is a comment, or has at least two more words."""
    # An empty first cell does not count, because the header of an index column has no name.
    is_sparse = len(row.nonempty_cells) < len(header.nonempty_cells) and bool(row.cells[0])
    return is_sparse or row.cells[0].startswith("#") or _count_words(row) >= _count_words(header) + 2


def _count_words(row: _Row) -> int:
    return len(" ".join(row.cells).split())


def _is_bit_table(rows: list[_Row]) -> bool:
    return all(cell in ("0", "1", *MISSING_MARKERS) for row in rows for cell in row.cells)
