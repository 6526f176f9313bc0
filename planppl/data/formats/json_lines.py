"""Parses JSON Lines into tables. A line is an object with a key for each column, or a single cell."""

import copy
import itertools
import json
import unicodedata
from collections.abc import Sequence

import numpy as np
import orjson

from planppl.data.conversion import build_table_from_columns
from planppl.data.formats import limits
from planppl.data.formats.limits import make_file_error
from planppl.data.table import Table, concatenate_tables, make_empty_table


class JsonLinesParser:
    """An incremental parser for one file. A key that a line lacks is a missing cell."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._column_names: tuple[str, ...] = ()
        self._has_objects: bool | None = None  # None until the first line
        self._consumed_line_count = 0

    def copy_state(self) -> JsonLinesParser:
        """Return a parser that continues from the same line."""
        return copy.copy(self)

    def skip_line(self) -> None:
        """Advance past one line."""
        self._consumed_line_count += 1

    def parse_chunk(self, text: str) -> Table:
        """Return the rows of `text`, the next complete lines. Raise `bad-table` for an invalid line."""
        lines = text.split("\n")[:-1]
        line_numbers = [
            number for number, line in enumerate(lines, self._consumed_line_count + 1) if line.strip()
        ]
        self._consumed_line_count += len(lines)
        lines = list(filter(str.strip, lines))
        try:
            rows = list(map(orjson.loads, lines))
        except orjson.JSONDecodeError:
            rows = list(map(self._parse_line, lines, line_numbers, strict=True))
        if not rows:
            return self.finish_input()
        if self._has_objects is None:
            self._has_objects = type(rows[0]) is dict
        is_object = [type(row) is dict for row in rows]
        if (not self._has_objects) in is_object:
            message = "either every line must be a JSON object, or none"
            raise make_file_error(
                "bad-table", message, self._file_name, line_numbers[is_object.index(not self._has_objects)]
            )
        columns = [rows]
        if self._has_objects:
            self._column_names = tuple(dict.fromkeys(itertools.chain(self._column_names, *rows)))
            limits.check_cell_count(self._file_name, len(rows) * len(self._column_names))
            columns = [[row.get(name) for row in rows] for name in self._column_names] or [[None] * len(rows)]
        names = tuple(unicodedata.normalize("NFC", name.strip()) for name in self._column_names)
        table = build_table_from_columns(list(map(_normalize_texts, columns)), names, allows_lists=True)
        assert table is not None
        return copy.replace(table, file_name=self._file_name, line_numbers=np.array(line_numbers, np.int64))

    def finish_input(self) -> Table:
        """Return an empty table with the columns so far."""
        names = tuple(unicodedata.normalize("NFC", name.strip()) for name in self._column_names)
        return make_empty_table(self._file_name, names, max(1, len(names)))

    def _parse_line(self, line: str, line_number: int) -> object:
        """Parse `line` with the module `json`, which also accepts the `NaN` and `Infinity` that it writes."""
        try:
            return json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            message = f"in JSON Lines, each line must be one complete JSON value, but this is not: {reason}"
            raise make_file_error("bad-table", message, self._file_name, line_number) from None


def _normalize_texts(cells: list[object]) -> list[object]:
    """Return `cells` with each string as a delimited file gives it: stripped, composed, and None if empty."""
    if str not in set(map(type, cells)):
        return cells
    return [
        unicodedata.normalize("NFC", cell.strip()) or None if type(cell) is str else cell for cell in cells
    ]


def concatenate_chunks(tables: Sequence[Table]) -> Table:
    """Return the rows of `tables` from one parser. An earlier table may lack the last columns."""
    last = tables[-1]
    limits.check_cell_count(last.file_name, sum(map(len, tables)) * last.column_count)
    padded_tables = []
    for table in tables:
        if padding := last.column_count - table.column_count:
            values = np.pad(table.values, [(0, 0), (0, padding)], constant_values=np.nan)
            table = copy.replace(table, values=values, is_text=np.pad(table.is_text, [(0, 0), (0, padding)]))
        padded_tables.append(table)
    return copy.replace(concatenate_tables(padded_tables), column_names=last.column_names)
