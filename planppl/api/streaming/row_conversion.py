"""Converts the rows of a stream to the columns that its program reads."""

import datetime
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.api.streaming.stream_warnings import StreamWarnings
from planppl.data.cell_kinds import DATE_KIND, MISSING_KIND, TEXT_KIND
from planppl.data.conversion import (
    DataSequence,
    align_column_order,
    apply_row_column_selection,
    build_table_from_columns,
    convert_outer_level,
)
from planppl.data.date_literals import try_parse_iso_date
from planppl.data.interpretation import get_column_key
from planppl.data.row_order import order_rows
from planppl.data.table import Table, make_empty_table
from planppl.diagnostics import make_error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.streaming.row_log import Rows, freeze_row

_SCALAR_TYPES = (float, str, int, datetime.date, type(None), np.number, np.bool_, np.datetime64)


class PlainRow(NamedTuple):
    """A row that needs no table: its `fields` mean the same in a sequence. `instant` is its label, or NaN."""

    fields: DataSequence
    instant: float


class RowConverter:
    """Converts rows for `inputs`, and adds any problem of their order to `warnings`."""

    def __init__(self, inputs: InputTables, warnings: StreamWarnings, header: Table | None) -> None:
        self.header = header  # an empty table with the columns of the first rows
        self._inputs = inputs
        self._warnings = warnings

    @property
    def is_sort_requested(self) -> bool:
        return self._inputs.loader.options.is_sort_requested

    def order_rows(self, table: Table, is_live: bool) -> Table:
        """Return `table` in the order of its index, unless it `is_live`: a part of a longer input."""
        table = table if is_live else order_rows(table, self.is_sort_requested, reports_problems=False)
        self._warnings.add_data_warnings(table.warnings)
        return table

    def select_row_columns(self, row: object) -> object:
        """Return a copy of `row` with the columns that the program reads."""
        columns = self._inputs.columns
        return freeze_row(apply_row_column_selection(row, columns) if columns else row)

    def try_read_plain_row(self, row: object) -> PlainRow | None:
        """Return `row` as a `PlainRow` if it has only numbers, known kinds of text and ISO 8601 dates."""
        if type(row) is dict:
            fields, names = list(row.values()), tuple(map(str, row))
        elif isinstance(row, tuple | list):
            fields, names = list(row), getattr(row, "_fields", ())
        else:
            return None
        columns, interpreter = self._inputs.columns or (), self._inputs.loader.interpreter
        names = names or (columns if len(columns) == len(fields) else ())
        index_key, instant = interpreter.find_index_key(names), math.nan
        has_index = False
        for position, field in enumerate(fields):
            key = get_column_key(names, position)
            if not isinstance(field, _SCALAR_TYPES):
                return None
            scalar = convert_outer_level(field)
            assert not isinstance(scalar, DataSequence)
            if (meaning := interpreter.try_interpret_cell(key, scalar)) is None:
                return None
            kind = meaning[0]
            iso_time = try_parse_iso_date(str(scalar)) if kind == DATE_KIND else None
            if kind < TEXT_KIND and not (iso_time and iso_time[0] == meaning[1]):
                return None
            fields[position] = math.nan if kind == MISSING_KIND else scalar
            if key == index_key:
                has_index, instant = True, meaning[1]
        lacks_label = math.isnan(instant) if has_index else self.is_sort_requested
        return None if lacks_label or len(fields) < 2 else PlainRow(DataSequence(fields, names), instant)

    def convert_plain_rows(self, records: Sequence[DataSequence]) -> Table:
        """Return the table that `convert_rows` would make of `records`, the fields of plain rows."""
        columns = list(zip(*(record.items for record in records), strict=True))
        table = build_table_from_columns(columns, records[0].names)
        assert table is not None
        converted = self.convert_rows(self._inputs.loader.interpreter.interpret_table(table), is_live=True)
        assert isinstance(converted, Table)
        return converted

    def convert_single_row(self, row: object) -> DataSequence:
        """Return the columns of `row` that the program reads, as a batch of one row, without a table."""
        return self.align_row_fields(DataSequence([self.select_row_columns(row)]))

    def convert_rows(self, rows: object, is_live: bool) -> Rows:
        """Return the columns of `rows` that the program reads, in the order of the stream's first rows.

        The order matters because a model may unpack or index a row. `is_live` is as in `order_rows`.
        """
        rows = self._inputs.load_main_rows(rows)
        if not isinstance(rows, Table):
            sequence = convert_outer_level(rows)
            if not isinstance(sequence, DataSequence) or sequence.names:
                raise make_error("bad-data", "a stream takes a list of rows, an array or a data frame")
            return self.align_row_fields(DataSequence(list(map(freeze_row, sequence.items))))
        table = self.order_rows(rows, is_live)
        if self.header is None:
            self.header = table.copy_without_rows()
        column_names = self.header.column_names
        if column_names and table.column_names not in (column_names, ()):
            return table.select_columns(column_names)
        return table

    def align_row_fields(self, rows: DataSequence) -> DataSequence:
        """Return `rows` with their fields in the header's order. The first named row defines the header."""
        if self.header is not None:
            return align_column_order(rows, self.header.column_names)
        aligned = align_column_order(rows, ())
        first_row = aligned.items[0] if aligned.items else None
        if isinstance(first_row, DataSequence) and first_row.names:
            self.header = make_empty_table("", first_row.names, len(first_row.names))
        return aligned
