"""Loads a source of data: a file, a data frame or Python objects."""

import copy
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from planppl.data.cell_kinds import TEXT_KIND
from planppl.data.conversion import (
    ConvertedFrame,
    DataSequence,
    apply_column_selection,
    build_table_from_columns,
    convert_frame_with_index,
    convert_outer_level,
    has_text_cell,
    try_convert_to_table,
)
from planppl.data.interpretation import ColumnInterpreter
from planppl.data.options import ReadOptions
from planppl.data.reading import read_cells, read_table
from planppl.data.table import Table
from planppl.data.totals import reject_total_rows
from planppl.diagnostics import make_error

MAX_PLAIN_PATTERNS = 1024  # it bounds the memory of a stream whose every row has new text


class SourceLoader:
    """Loads one source, or its successive batches, under `options`.

    If `is_index_optional`, data that lacks the column of the option `index` has the automatic index.
    """

    def __init__(self, options: ReadOptions, is_index_optional: bool = False) -> None:
        self.options = options
        self.interpreter = ColumnInterpreter(options, is_index_optional)
        needs_named_index = options.is_sort_requested and not is_index_optional
        self.has_column_option = needs_named_index or bool(options.missing or options.date_format)
        self._plain_patterns: set[Hashable] = set()  # of single rows whose texts denote only themselves

    def needs_table(self, row: object) -> bool:
        """Return whether the meaning of a cell of `row` depends on its column."""
        if self.has_column_option:
            return True
        return has_text_cell(row) and _get_text_pattern(row) not in self._plain_patterns

    def load_rows(
        self,
        data: object,
        columns: tuple[str, ...] | None = None,
        by: str | None = None,
        needs_table: bool = False,
    ) -> object:
        """Return `columns` of `data`, as an interpreted table if it is one, in its own order.

        The table has group keys from the column `by`. Unless it has text, `needs_table` or an option that
        concerns columns, a short list remains a list.
        """
        if isinstance(data, str | os.PathLike):
            return read_table(data, columns, by, self.options, self.interpreter)
        if isinstance(data, Iterator):
            data = list(data)
        converted = _convert_data(data, columns, needs_table or self.has_column_option)
        if converted is None:
            if self.has_column_option and not (isinstance(data, list) and not data):
                message = (
                    "`index`, `missing` and `date_format` need a table: rows that all have the same columns"
                )
                raise make_error("bad-data", message)
            return data if columns is None else apply_column_selection(data, columns)
        table = converted.table
        if table.meanings is None:
            table = self._interpret_frame(converted, by)
            if isinstance(data, list) and len(data) == 1:
                self._record_plain_pattern(data[0], table)
            if table.texts and table.column_names and len(table) > 1:
                reject_total_rows(table)
        return table if columns is None or not table.column_names else table.select_columns(columns)

    def _record_plain_pattern(self, row: object, table: Table) -> None:
        """Make `needs_table` false for rows with the texts of `row`, if they are plain text in `table`."""
        pattern = _get_text_pattern(row)
        if pattern is None or table.meanings is None or len(self._plain_patterns) >= MAX_PLAIN_PATTERNS:
            return
        has_no_marker = np.count_nonzero(table.is_text) == len(table.texts)
        if table.index is None and has_no_marker and (table.meanings.kinds == TEXT_KIND).all():
            self._plain_patterns.add(pattern)

    def _interpret_frame(self, converted: ConvertedFrame, by: str | None) -> Table:
        """Return the interpreted table of `converted`, without the columns of its pandas index."""
        table, level_count = converted
        column_count = table.column_count - level_count
        table = self.interpreter.interpret_table(table, first_index_candidate=column_count)
        if not level_count:
            return table
        if by is not None:
            table = copy.replace(table, group_keys=np.array(table.compute_group_keys(by), object))
        table = table.select_columns(range(column_count))
        return table if any(table.column_names) else copy.replace(table, column_names=())

    def load_future(self, future: object, by: str | None = None) -> Table:
        """Return the table of the option `future`. Its columns follow the decisions about the data's."""
        loader = copy.copy(self)
        loader.interpreter = self.interpreter.copy_for_future()
        converted: ConvertedFrame | None
        if isinstance(future, str | os.PathLike):
            options = self.options._replace(input_format=None)
            converted = ConvertedFrame(read_cells(future, options=options), 0)
            if by is not None and converted.table.has_column(by):
                converted = ConvertedFrame(read_cells(future, by=by, options=options), 0)
        else:
            converted = _convert_data(future, None, True) or _convert_columns(future)
        has_groups = by is not None and converted.table.has_column(by)
        return loader._interpret_frame(converted, by if has_groups else None)


def _get_text_pattern(row: object) -> Hashable:
    """Return the strings of `row` with their keys, or None unless its other cells are plain numbers."""
    if not isinstance(row, dict | list | tuple):
        return None
    cells = list(row.items() if isinstance(row, dict) else enumerate(row))
    if not all(cell is None or isinstance(cell, str | float | int) for _, cell in cells):
        return None
    return tuple((key, cell) for key, cell in cells if isinstance(cell, str))


def _convert_data(
    data: object, columns: tuple[str, ...] | None, include_short_lists: bool
) -> ConvertedFrame | None:
    """Return `data` as a table, or None. Unnamed rows that are as wide as `columns` take those names."""
    converted = convert_frame_with_index(data)
    if converted is None:
        table = try_convert_to_table(data, include_short_lists)
        if table is None:
            return None
        converted = ConvertedFrame(table, 0)
    table, level_count = converted
    column_count = table.column_count - level_count
    if columns is not None and not any(table.column_names[:column_count]) and len(columns) == column_count:
        level_names = table.column_names[column_count:] or ("",) * level_count
        return ConvertedFrame(copy.replace(table, column_names=(*columns, *level_names)), level_count)
    return converted


def _convert_columns(future: object) -> ConvertedFrame:
    """Convert a dict of columns, or a list of dicts whose keys may differ."""
    columns: Mapping[object, object] = {}
    if isinstance(future, Mapping):
        columns = future
    elif isinstance(future, Sequence) and all(isinstance(row, Mapping) for row in future):
        columns = {name: [row.get(name) for row in future] for row in future for name in row}
    cells = [
        column.items
        for column in map(convert_outer_level, columns.values())
        if isinstance(column, DataSequence)
    ]
    if len(cells) != len(columns) or len(set(map(len, cells))) != 1:
        message = "`future` must be a file, a data frame, a list of rows or a dict of columns of one length"
        raise make_error("bad-option", message)
    table = build_table_from_columns(cells, tuple(map(str, columns)), allows_lists=True)
    assert table is not None
    return ConvertedFrame(table, 0)
