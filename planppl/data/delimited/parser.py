"""Parses the lines below a header into tables, one chunk of complete lines at a time."""

import contextlib
import copy
import csv
import io
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.data.delimited.dialect import NO_DELIMITER, Dialect, make_csv_reader
from planppl.data.delimited.number_format import MISSING_MARKERS, NumberFormat, is_all_text
from planppl.data.table import Table, resolve_column_indices
from planppl.diagnostics import Error, Source, Span, make_error
from planppl.ir.prng import FloatArray

MIN_NUMPY_READER_LINES = 100  # in a chunk; below this, the fixed cost of `np.loadtxt` outweighs its speed

# For `np.loadtxt`, None means whitespace, and `|` does not occur in a numeric chunk with one column.
_NUMPY_DELIMITERS = frozendict({NO_DELIMITER: "|", " ": None})
_MISSING_MARKERS_AS_NAN = frozendict.fromkeys(MISSING_MARKERS, "nan")


class _SplitRows(NamedTuple):
    """The unparsed cells of each row, and the line on which each row starts."""

    rows: list[list[str]]
    line_numbers: list[int]


def _has_only_numeral_characters(text: str, extra_characters: str) -> bool:
    """Return whether `text` has only digits, exponents, signs, spaces, line feeds and `extra_characters`."""
    return not text.encode(errors="replace").translate(None, f"0123456789eE+- \n{extra_characters}".encode())


class TableParser:
    """An incremental parser for one file. It takes group keys from `group_column`."""

    def __init__(self, file_name: str, dialect: Dialect, group_column: str | None) -> None:
        self._file_name = file_name
        self._dialect = dialect
        self._number_format = NumberFormat()

        names, column_count = dialect.column_names, len(dialect.column_indices)
        self._column_names = names
        # The next three hold indices of fields in a line, which count the empty padding fields too.
        self._column_fields = list(dialect.column_indices)
        self._padding_fields = sorted(set(range(dialect.field_count)) - set(dialect.column_indices))
        self._group_field: int | None = None
        if group_column is not None:
            [group_index] = resolve_column_indices(file_name, names, column_count, group_column)
            self._group_field = dialect.column_indices[group_index]

        self._consumed_line_count = dialect.preamble_line_count
        self._last_row_end_line = 0  # the line on which the latest row ended, or 0
        self._incomplete_row_text = ""  # the lines of a row whose quoted cell is still open

    def copy_state(self) -> TableParser:
        """Return a parser that continues from the same line."""
        parser = copy.copy(self)
        parser._number_format = self._number_format.copy_state()
        return parser

    def skip_line(self) -> None:
        """Advance past one line, and any earlier lines of its row."""
        self._consume_single_line_rows(1 + self._incomplete_row_text.count("\n"))
        self._incomplete_row_text = ""

    def parse_chunk(self, text: str) -> Table:
        """Return the rows that end in `text`, the next complete lines. Raise `bad-table` for a bad row."""
        text = self._incomplete_row_text + text
        self._incomplete_row_text = ""
        number_format = self._number_format
        had_assumed_point = number_format.has_ambiguous_point and not number_format.decimal_separators
        table = self._try_parse_numeric_chunk(text)
        if table is None:
            table = self._build_table(self._try_split_single_line_rows(text) or self._split_rows(text))
        if had_assumed_point and number_format.decimal_separator == ",":
            message = (
                "decimal commas begin by this line, but a number such as `1.234` above it was read as a "
                "fraction: save the numbers with no thousands separator"
            )
            raise self._make_error(message, self._consumed_line_count)
        return table

    def finish_input(self) -> Table:
        """Return an empty table with the file's columns. Raise `bad-table` if the last row is incomplete."""
        if self._incomplete_row_text:
            raise self._make_error("a quote in this row is never closed", self._consumed_line_count + 1)
        return self._build_table(_SplitRows([], []))

    def _make_error(self, message: str, line: int) -> Error:
        return make_error("bad-table", message, Span(Source(self._file_name), line))

    def _consume_single_line_rows(self, row_count: int) -> int:
        """Advance past `row_count` rows of one line each, and return the line number of the first."""
        first_line = self._consumed_line_count + 1
        self._consumed_line_count += row_count
        self._last_row_end_line = self._consumed_line_count
        return first_line

    def _try_parse_numeric_chunk(self, text: str) -> Table | None:
        """Parse `text` with NumPy's much faster reader. Return None unless every cell is a plain number."""
        delimiter = self._dialect.delimiter
        line_count = text.count("\n")
        follows_blank_line = 0 < self._last_row_end_line < self._consumed_line_count
        if (
            line_count < MIN_NUMPY_READER_LINES
            or self._padding_fields
            or self._group_field is not None
            or follows_blank_line
            or text.isspace()
            or not _has_only_numeral_characters(text, ".," + delimiter)
        ):
            return None
        self._number_format.infer_separators(text.replace(delimiter, "\n"))
        if delimiter == ";" and "." in text and not self._number_format.decimal_separators:
            return None  # `infer_decimal_comma` must see each column
        if self._number_format.decimal_separator == ",":
            if "." in text or delimiter == ",":
                return None
            text = text.replace(",", ".")
        try:
            numpy_delimiter = _NUMPY_DELIMITERS.get(delimiter, delimiter)
            values = np.loadtxt(io.StringIO(text), delimiter=numpy_delimiter, ndmin=2)
        except ValueError:
            return None
        if values.shape != (line_count, self._dialect.field_count):
            return None
        first_line = self._consume_single_line_rows(line_count)
        line_numbers = np.arange(first_line, first_line + line_count)
        values = values[:, self._column_fields]
        is_text = np.zeros(values.shape, bool)
        return Table(self._file_name, self._column_names, values, is_text, (), line_numbers)

    def _try_split_single_line_rows(self, text: str) -> _SplitRows | None:
        """Split `text` faster than `_split_rows`. Return None unless each line is one complete row."""
        lines = list(io.StringIO(text))
        try:
            rows = list(make_csv_reader(lines, self._dialect.delimiter))
        except csv.Error:
            return None
        field_count = self._dialect.field_count
        if field_count < 2 or len(rows) != len(lines) or set(map(len, rows)) != {field_count}:
            return None
        first_line = self._consume_single_line_rows(len(rows))
        return _SplitRows(rows, list(range(first_line, first_line + len(rows))))

    def _split_rows(self, text: str) -> _SplitRows:
        """Split `text` into rows, and keep an incomplete last row for the next chunk."""
        lines = list(io.StringIO(text))
        reader = make_csv_reader(lines, self._dialect.delimiter)
        field_count = self._dialect.field_count
        rows: list[list[str]] = []
        line_numbers: list[int] = []
        line_offset = self._consumed_line_count
        last_row_end = self._last_row_end_line
        row_start = 0  # the index in `lines` at which the current row starts
        try:
            for cells in reader:
                line = line_offset + row_start + 1
                # A blank line is no row, unless its whitespace is a full set of delimiters.
                if len(cells) == field_count > 1 or not lines[row_start].isspace():
                    if len(cells) != field_count:
                        cells = self._pad_row(cells, line)
                    if field_count == 1 and 0 < last_row_end < line - 1:
                        # In one column, a blank line between two values is a missing cell.
                        rows += [[""]] * (line - 1 - last_row_end)
                        line_numbers += range(last_row_end + 1, line)
                    rows.append(cells)
                    line_numbers.append(line)
                    last_row_end = line_offset + reader.line_num
                row_start = reader.line_num
        except csv.Error as error:
            if "end of data" not in str(error):
                raise self._make_error(_describe_csv_error(error), line_offset + row_start + 1) from None
            self._incomplete_row_text = "".join(lines[row_start:])
        self._consumed_line_count = line_offset + row_start
        self._last_row_end_line = last_row_end
        return _SplitRows(rows, line_numbers)

    def _pad_row(self, cells: list[str], line: int) -> list[str]:
        """Return `cells` with the trailing padding fields that they lack. Raise for another width."""
        required_count = self._dialect.column_indices[-1] + 1
        if required_count <= len(cells) < self._dialect.field_count:
            return cells + [""] * (self._dialect.field_count - len(cells))
        noun = "cell" if len(cells) == 1 else "cells"
        message = f"this row has {len(cells)} {noun}, but the table has {required_count} columns"
        if len(cells) > required_count and self._dialect.delimiter == ",":
            message += ": write decimals with a point, and put text that holds a comma in quotes"
        raise self._make_error(message, line)

    def _build_table(self, split_rows: _SplitRows) -> Table:
        """Parse the cells of `split_rows`, column by column."""
        rows, line_numbers = split_rows
        field_count = self._dialect.field_count
        cells = list(itertools.chain.from_iterable(rows))
        for field in self._padding_fields:
            for cell, line in zip(cells[field::field_count], line_numbers, strict=True):
                if cell.strip():
                    message = f"cell {field + 1} of this row is in a column that has no name"
                    raise self._make_error(message, line)

        self._number_format.infer_separators("\n".join(cells))
        if self._dialect.delimiter == ";":
            for field in self._column_fields:
                self._number_format.infer_decimal_comma("\n".join(cells[field::field_count]))

        values = np.empty((len(rows), len(self._column_fields)))
        is_text = np.zeros(values.shape, bool)
        texts: list[str] = []
        for index, field in enumerate(self._column_fields):
            values[:, index], is_text[:, index] = self._parse_column(cells[field::field_count], texts)
        group_keys = None
        if self._group_field is not None:
            group_keys = np.array(list(map(str.strip, cells[self._group_field :: field_count])), object)
        lines = np.array(line_numbers, np.int64)
        return Table(self._file_name, self._column_names, values, is_text, texts, lines, group_keys)

    def _parse_column(self, cells: Sequence[str], texts: list[str]) -> tuple[FloatArray, list[bool] | bool]:
        """Return the value of each of `cells` and whether it is text, or one answer for all.

        A text is appended to `texts`, and its value is its index there.
        """
        separator = self._number_format.decimal_separator
        numerals = list(map(_MISSING_MARKERS_AS_NAN.get, cells, cells, strict=True))
        if _has_only_numeral_characters("".join(numerals), separator + "nan"):
            if separator != ".":
                numerals = [numeral.replace(",", ".") for numeral in numerals]
            with contextlib.suppress(ValueError):
                return np.array(numerals, float), False
        distinct_cells = dict.fromkeys(cells)
        stripped_cells = list(map(str.strip, distinct_cells))
        if is_all_text(stripped_cells):  # such as a column of dates
            text_indices = dict(zip(distinct_cells, itertools.count(len(texts))))
            texts += stripped_cells
            return np.array(list(map(text_indices.get, cells)), float), True
        values_by_cell: dict[str, float] = {}
        text_cells = set()
        for cell in distinct_cells:
            value = self._number_format.parse_number(text := cell.strip())
            if value is None:
                value = len(texts)
                texts.append(text)
                text_cells.add(cell)
            values_by_cell[cell] = value
        values = np.array([values_by_cell[cell] for cell in cells], float)
        return values, [cell in text_cells for cell in cells]


def _describe_csv_error(error: csv.Error) -> str:
    if "limit" in str(error):
        return f"a cell is limited to {csv.field_size_limit():,} characters: is a quote left open?"
    return 'text follows a closing quote: write a quote inside a quoted cell as ""'
