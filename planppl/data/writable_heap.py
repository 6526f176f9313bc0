"""Appends tables and nested data to the cell heap, with any forecast rows."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planppl.data import cell_kinds
from planppl.data.cell_kinds import DATE_KIND, MAX_DATA_NESTING_DEPTH, MISSING_KIND, NUMBER_KIND, TEXT_KIND
from planppl.data.conversion import (
    DataSequence,
    ScalarCell,
    align_column_order,
    build_table_from_columns,
    convert_outer_level,
    try_convert_to_table,
)
from planppl.data.heap import NO_COLUMN, CellHeap
from planppl.data.interpretation import find_word_kinds
from planppl.data.table import FORECAST_LINE, Table, describe_column
from planppl.diagnostics import make_error
lazy from planppl.data.date_literals import try_parse_iso_date
lazy from planppl.data.forecast import build_forecast_rows, check_forecast_length, make_missing_like

_ROW_NUMBER_MODULUS = 2**32  # row numbers are uint32, and wrap around in a long stream


class WritableHeap(CellHeap):
    """A cell heap that can store any data."""

    def add_data(self, data: object, forecast: int | Table = 0) -> int:
        """Append `data` and `forecast`, and return the root cell's index. All cells are then pinned.

        `forecast` is a number of missing rows or, if `data` is a table, the result of `build_forecast_rows`.
        """
        table = try_convert_to_table(data)
        contents = convert_outer_level(data) if table is None else table
        if isinstance(contents, DataSequence):
            contents = align_column_order(contents)
        root_index = self._allocate_cells(1)
        if isinstance(contents, Table | DataSequence):
            first_row, row_count = self._write_rows(contents, forecast, 0)
            if table is None:
                self._mark_boolean_words(first_row)
            self._cells[:, root_index] = row_count, first_row
            file_name = "" if table is None else table.file_name
            self._origins[0, root_index] = self._intern_location(file_name, NO_COLUMN)
        elif forecast:
            raise make_error("bad-data", "a forecast needs data that is a list of rows")
        else:
            self._cells[:, root_index] = self._encode_scalar(contents)
        self._pinned_count = self._survivor_count = self._cell_count
        return root_index

    def _write_rows(
        self, rows: Table | DataSequence, forecast: int | Table, row_offset: int
    ) -> tuple[int, int]:
        """Append `rows` and `forecast`, as in `add_data`, numbered from `row_offset + 1`.

        Return the cell index of the first row, and the number of rows.
        """
        if isinstance(rows, Table):
            if forecast and not isinstance(forecast, Table):
                forecast = build_forecast_rows(rows, None, forecast, False)
            tables = [rows, forecast] if isinstance(forecast, Table) else [rows]
            return self._write_tables(tables, row_offset), sum(map(len, tables))
        assert not isinstance(forecast, Table)
        check_forecast_length(forecast)
        if forecast and rows.names:
            raise make_error("bad-data", "a forecast needs data that is a list of rows, not a dict")
        data_row_count = len(rows.items)
        if forecast:
            missing_row = make_missing_like(DataSequence(rows.items[-1:] or [None])).items[0]
            rows = DataSequence([*rows.items, *[missing_row] * forecast])
        first_row = self._write_sequence(rows, row_offset)
        if forecast:
            self._mark_forecast_cells(first_row, row_offset + data_row_count)
        return first_row, len(rows.items)

    def _mark_forecast_cells(self, first_cell: int, data_row_count: int) -> None:
        """Flag the missing cells from `first_cell` on whose rows come after `data_row_count` others."""
        self.add_traits(cell_kinds.HAS_FORECAST_ROWS)
        cells = slice(first_cell, self._cell_count)
        is_forecast = self._origins[1, cells] > data_row_count % _ROW_NUMBER_MODULUS
        is_forecast &= self._cells[0, cells] == MISSING_KIND
        self._details[0, cells][is_forecast] = 1.0
        self._origins[2, cells][is_forecast & (self._origins[2, cells] == 0)] = FORECAST_LINE

    def _mark_boolean_words(self, first_cell: int) -> None:
        """Give the kinds of Boolean words to the text cells from `first_cell` on, column by column."""
        kinds = self._cells[0, first_cell : self._cell_count]
        columns: dict[int, list[int]] = {}
        if (kinds == TEXT_KIND).any():
            text_cells = np.flatnonzero(kinds == TEXT_KIND) + first_cell
            for cell_index, location_id in zip(
                text_cells.tolist(), self._origins[0, text_cells].tolist(), strict=True
            ):
                columns.setdefault(location_id, []).append(cell_index)
        for cells in columns.values():
            self._cells[0, cells] = find_word_kinds(list(map(self.get_text, self._cells[1, cells].tolist())))
        self._add_traits_of_kinds(kinds)

    def _write_tables(self, tables: Sequence[Table], row_offset: int) -> int:
        """Append the rows of a table and of any forecast, and return the cell index of the first row.

        With one column, each row is a scalar cell. With more, the cells of the rows are followed by the
        *body*: for each row, a header and a cell for each column.
        """
        column_count = tables[0].column_count
        row_count = sum(map(len, tables))
        first_row = self._allocate_cells(1 + row_count) + 1
        self._cells[:, first_row - 1] = NUMBER_KIND, 0
        body_start = first_row
        if column_count > 1:
            body_start = self._allocate_cells(row_count * (1 + column_count))
            self._cells[0, first_row:body_start] = column_count
            self._cells[1, first_row:body_start] = np.arange(
                body_start + 1, self._cell_count + 1, 1 + column_count
            )
        start_row = 0
        for table in tables:
            body_offset = start_row * (column_count + (column_count > 1))
            self._write_table(table, first_row + start_row, body_start + body_offset, row_offset + start_row)
            start_row += len(table)
        if len(tables) > 1:
            self._mark_forecast_cells(first_row, row_offset + len(tables[0]))
        return first_row

    def _write_table(self, table: Table, first_row: int, body_start: int, row_offset: int) -> None:
        """Store `table` in the cells that `_write_tables` has allocated, and append the lists in it."""
        row_count, column_count = table.values.shape
        stride = column_count + (column_count > 1)
        row_numbers = np.arange(row_offset + 1, row_offset + row_count + 1) % _ROW_NUMBER_MODULUS
        column_location_ids = [
            self._intern_location(table.file_name, describe_column(table.column_names, index, column_count))
            for index in range(column_count)
        ]
        if column_count > 1:
            row_cells = slice(first_row, first_row + row_count)
            self._origins[0, row_cells] = self._intern_location(table.file_name, NO_COLUMN)
            self._origins[1:, row_cells] = row_numbers, table.line_numbers

        body = slice(body_start, body_start + row_count * stride)
        kinds, values = (field[body].reshape(row_count, stride) for field in self._cells)
        location_ids, rows, lines = (field[body].reshape(row_count, stride) for field in self._origins)
        # These are the headers. With one column there are none, and the data overwrites them.
        kinds[:, 0] = NUMBER_KIND
        values[:, 0] = self._intern_layout(table.column_names)
        location_ids[:, 0] = 0
        location_ids[:, -column_count:] = column_location_ids
        rows[:] = row_numbers[:, None]
        lines[:] = table.line_numbers[:, None]
        is_missing = np.isnan(table.values)
        kinds[:, -column_count:] = np.where(is_missing, MISSING_KIND, NUMBER_KIND)
        values[:, -column_count:] = np.where(is_missing, 0.0, table.values)
        if is_missing.any():
            self.add_traits(cell_kinds.HAS_MISSING_CELLS)
        if table.texts:
            text_rows, text_columns = np.nonzero(table.is_text)
            self._write_texts(table, body_start + stride - column_count + text_rows * stride + text_columns)

    def _write_texts(self, table: Table, cell_indices: NDArray[np.intp], depth: int = 2) -> None:
        """Store the cells of `table` that have text or a list, in row-major order, at `cell_indices`."""
        text_indices = table.values[table.is_text].astype(np.intp)
        used_indices, positions = np.arange(len(table.texts)), text_indices
        entries = table.texts
        if len(text_indices) < len(entries):  # a part of a longer table shares its texts
            used_indices, positions = np.unique(text_indices, return_inverse=True)
            entries = list(map(entries.__getitem__, used_indices.tolist()))
        text_ids = np.full(len(entries), -1.0)  # which remains for a list
        is_string = [type(entry) is not DataSequence for entry in entries]
        text_ids[is_string] = self._intern_texts([entry for entry in entries if isinstance(entry, str)])
        self._cells[1, cell_indices] = text_ids[positions]
        self._cells[0, cell_indices] = (
            TEXT_KIND if table.meanings is None else table.meanings.kinds[text_indices]
        )
        if table.meanings is not None:
            self._add_traits_of_kinds(table.meanings.kinds[used_indices])
            if self._details.size:
                self._details[:, cell_indices] = table.meanings.times[text_indices].T
        is_list = text_ids[positions] < 0
        if table.meanings is None:
            self._mark_iso_dates(cell_indices[~is_list])
        if is_list.any():
            self._write_lists(
                cell_indices[is_list], list(map(entries.__getitem__, positions[is_list].tolist())), depth
            )

    def _write_lists(self, cell_indices: NDArray[np.intp], sequences: Sequence[object], depth: int) -> None:
        """Make each of `cell_indices` the corresponding one of `sequences`, and append their items.

        It handles one level of all the sequences at once. An item has the origin of its sequence.
        """
        _check_nesting_depth(depth)
        # A list is used as it is, since converting each of many short ones would take most of the time.
        levels = [item if type(item) is list else convert_outer_level(item) for item in sequences]
        item_lists: list[Sequence[object]] = [
            level if isinstance(level, list) else getattr(level, "items", ()) for level in levels
        ]
        lengths = np.fromiter(map(len, item_lists), np.intp)
        start = self._allocate_cells(len(lengths) + int(lengths.sum()))
        headers = start + np.cumsum(lengths + 1) - lengths - 1
        self._cells[:, cell_indices] = lengths, headers + 1
        self._origins[:, start : self._cell_count] = np.repeat(
            self._origins[:, cell_indices], lengths + 1, axis=1
        )
        self._cells[0, start : self._cell_count] = NUMBER_KIND
        self._cells[1, headers] = [self._intern_layout(getattr(level, "names", ())) for level in levels]
        item_cells = np.delete(np.arange(start, self._cell_count), headers - start)
        items = list(itertools.chain.from_iterable(item_lists))
        item_types = set(map(type, items))
        if item_types == {list}:
            self._write_lists(item_cells, items, depth + 1)
        elif items:
            column = build_table_from_columns([items], (), allows_lists=True)
            assert column is not None
            is_missing = np.isnan(column.values[:, 0])
            self._cells[0, item_cells[is_missing]] = MISSING_KIND
            self._cells[1, item_cells] = np.where(is_missing, 0.0, column.values[:, 0])
            self.add_traits(cell_kinds.HAS_MISSING_CELLS * bool(is_missing.any()))
            if column.texts:
                self._write_texts(column, item_cells[column.is_text[:, 0]], depth + 1)

    def _write_sequence(self, sequence: DataSequence, row_offset: int) -> int:
        """Append the items of `sequence` with all that they contain, and return the first item's index."""
        if len(sequence.items) == 1 and not sequence.names and type(sequence.items[0]) is float:
            return self._write_single_number(sequence.items[0], (row_offset + 1) % _ROW_NUMBER_MODULUS)
        new_cells: list[list[float]] = []
        first_item = self._flatten_sequence(sequence, new_cells, 0, row_offset, 0)
        start = self._allocate_cells(len(new_cells))
        fields = np.array(new_cells).T
        self._cells[:, start : self._cell_count] = fields[:2]
        self._origins[:, start : self._cell_count] = fields[2:]
        if self._texts:
            self._mark_iso_dates(start + np.flatnonzero(fields[0] == TEXT_KIND))
        return first_item

    def _mark_iso_dates(self, text_cells: NDArray[np.intp]) -> None:
        """Make a date of each of `text_cells` that is in ISO 8601. They are in no column of a table."""
        for cell_index in text_cells.tolist():
            if (time := try_parse_iso_date(self.get_text(self._cells[1, cell_index]))) is not None:
                self.add_traits(cell_kinds.HAS_DATES)
                self._cells[0, cell_index] = DATE_KIND
                self._details[:, cell_index] = time

    def _write_blank_rows(self, example_cell: int, row_count: int, row_offset: int) -> tuple[int, int, int]:
        """Append `row_count` rows of zeros with the layout and the columns of the flat row `example_cell`.

        Return the cell index of the first row, that of its first field, and the stride of the fields.
        """
        kind, value = self._cells[:, example_cell].tolist()
        stride = int(kind) + 1 if kind >= 0 else 0  # of the body
        first_row = self._allocate_cells(row_count * (1 + stride))
        body_start = first_row + row_count
        row_numbers = np.arange(row_offset + 1, row_offset + row_count + 1) % _ROW_NUMBER_MODULUS
        self._cells[:, first_row : self._cell_count] = [[NUMBER_KIND], [0.0]]
        self._origins[:, first_row:body_start] = self._origins[:, [example_cell]]
        self._origins[1, first_row:body_start] = row_numbers
        if not stride:
            return first_row, first_row, 1
        header, body = int(value) - 1, slice(body_start, self._cell_count)
        self._cells[0, first_row:body_start] = kind
        self._cells[1, first_row:body_start] = np.arange(body_start + 1, self._cell_count + 1, stride)
        self._cells[1, body_start : self._cell_count : stride] = self._cells[1, header]
        self._origins[:, body] = np.tile(self._origins[:, header : header + stride], row_count)
        self._origins[1, body] = row_numbers.repeat(stride)
        return first_row, body_start + 1, stride

    def try_overwrite_cell(
        self, cell_index: int, scalar: ScalarCell, kind: float, instant: float, utc_offset: float
    ) -> bool:
        """Store `scalar` as a cell of `kind` at `cell_index`. Return False if that needs a new trait.

        `instant` and `utc_offset` are those of a date.
        """
        if kind < TEXT_KIND:
            trait = cell_kinds.HAS_DATES if kind == DATE_KIND else cell_kinds.HAS_BOOLEAN_WORDS
            if not int(self._traits.item()) & trait:
                return False
        self._cells[0, cell_index] = kind
        self._cells[1, cell_index] = self._intern_text(scalar) if isinstance(scalar, str) else scalar
        if kind == DATE_KIND:
            self._details[0, cell_index] = instant
            self._details[1, cell_index] = utc_offset
        return True

    def _write_single_number(self, number: float, row_number: int) -> int:
        """Append a header and `number`, and return the index of `number`. This is a stream's fast path."""
        index = self._allocate_cells(2) + 1
        cells, origins = self._cells, self._origins
        cells[0, index - 1] = NUMBER_KIND
        cells[1, index - 1] = 0.0
        cells[0, index], cells[1, index] = self._encode_scalar(number)
        origins[0, index] = 0
        origins[1, index] = row_number
        origins[2, index] = 0
        return index

    def _flatten_sequence(
        self,
        sequence: DataSequence,
        new_cells: list[list[float]],
        location_id: int,
        row_number: int,
        depth: int,
    ) -> int:
        """Append the header, the items and the descendants of `sequence` to `new_cells`.

        Each new cell is [kind, value, location id, row number, line]. Return the index that the first item
        will have when `new_cells` is appended to the heap.
        """
        _check_nesting_depth(depth)
        items, names = sequence
        is_column = depth == 1 and not row_number  # it is a value of a dict
        new_cells.append([NUMBER_KIND, self._intern_layout(names), 0, 0, 0])
        offset = len(new_cells)
        new_cells.extend([[]] * len(items))  # placeholders, so that the items are consecutive
        for index, item in enumerate(items):
            if not names and (not depth or is_column):
                row_number = (row_number + 1) % _ROW_NUMBER_MODULUS
            elif names or depth == 1:
                # A nested row's item is described as a column even if it is the only one.
                location_id = self._intern_location("", describe_column(names, index, column_count=2))
            converted = convert_outer_level(item)
            if isinstance(converted, DataSequence):
                first_item = self._flatten_sequence(converted, new_cells, location_id, row_number, depth + 1)
                new_cells[offset + index] = [len(converted.items), first_item, location_id, row_number, 0]
            else:
                new_cells[offset + index] = [*self._encode_scalar(converted), location_id, row_number, 0]
        return self._cell_count + offset


def _check_nesting_depth(depth: int) -> None:
    if depth > MAX_DATA_NESTING_DEPTH:
        raise make_error("too-deep", f"data is limited to {MAX_DATA_NESTING_DEPTH} levels of nesting")
