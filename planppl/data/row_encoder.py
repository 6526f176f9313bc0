"""Writes single rows of a stream straight into cells of the heap that were laid out in advance.

It accepts only a row that changes no decision about its columns. Such rows are converted to a table later,
all at once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Self

from planppl.data import cell_kinds
from planppl.data.cell_kinds import MISSING_KIND
from planppl.data.conversion import DataSequence, build_table_from_columns, convert_outer_level
from planppl.data.interpretation import ColumnInterpreter, ColumnKey, get_column_key
from planppl.data.stream_heap import RowBlock, StreamHeap
from planppl.data.table import Table, resolve_column_indices
from planppl.ir.prng import FloatArray

type _FieldNames = tuple[object, ...] | None  # None for a scalar row, and empty for an unnamed sequence

MAX_BLOCK_CELLS = 2**15  # it bounds the memory of a block of wide rows
_UNSELECTED = -1  # the offset of a field that the program does not read


def _view_floats(array: FloatArray) -> memoryview[float]:
    """Return a view of `array`, which sets one entry faster than NumPy does."""
    return array.data.cast("B").cast("d")


def _split_row(row: object) -> tuple[Sequence[object], _FieldNames]:
    """Return a copy of the fields of `row`, and their names. An iterator is left unconsumed, as a scalar."""
    if type(row) is float:
        return (row,), None
    if type(row) is dict:
        return tuple(row.values()), tuple(row)
    if type(row) is tuple:
        return row, ()
    converted = row if type(row) is int or isinstance(row, Iterator) else convert_outer_level(row)
    if isinstance(converted, DataSequence):
        return tuple(converted.items), converted.names
    return (converted,), None


class RowEncoder:
    """Appends rows with the fields `names` to `block`. Its cells hold the fields at `positions`.

    `column_names` are the names by which `interpreter` knows the `field_count` fields. A row's label must be
    at least `min_instant`, which is NaN if no label is acceptable.
    """

    def __init__(
        self,
        heap: StreamHeap,
        block: RowBlock,
        interpreter: ColumnInterpreter,
        names: _FieldNames,
        column_names: tuple[str, ...],
        field_count: int,
        positions: Sequence[int],
        min_instant: float,
    ) -> None:
        self._heap = heap
        self._block = block
        self._interpreter = interpreter
        self._names = names
        self._column_names = column_names
        self._field_count = field_count
        self._positions = positions
        self._min_instant = min_instant
        self._index_key = interpreter.find_index_key(column_names)
        self._number_fields: list[
            tuple[int, int]
        ] = []  # each is a position in a row, and an offset in a cell
        self._interpreted_fields: list[tuple[int, int, ColumnKey]] = []
        for position in range(field_count):
            key = get_column_key(column_names, position)
            offset = positions.index(position) if position in positions else _UNSELECTED
            if interpreter.is_plain_number_column(key):
                self._number_fields.append((position, offset))
            else:
                self._interpreted_fields.append((position, offset, key))
        self._kinds = _view_floats(heap.get_table("kind"))
        self._values = _view_floats(heap.get_table("value"))
        self._descriptor = _view_floats(block.descriptor)
        self._next_cell = block.first_field_cell
        self._stop_cell = block.first_field_cell + block.row_count * block.stride
        self._rows: list[Sequence[object]] = []

    @classmethod
    def try_create(
        cls,
        heap: StreamHeap,
        stream_index: int,
        interpreter: ColumnInterpreter,
        example_row: object,
        columns: tuple[str, ...] | None,
        capacity: int,
        min_instant: float,
    ) -> Self | None:
        """Return an encoder for up to `capacity` rows like `example_row`, or None unless that row is flat.

        It must be the latest row of stream `stream_index`, whose program selects `columns`.
        """
        fields, names = _split_row(example_row)
        column_names = tuple(map(str, names or ()))
        if not column_names and len(columns or ()) == len(fields):
            column_names = columns or ()
        selected_names = heap.find_latest_row_names(stream_index)
        if selected_names is None or not fields or isinstance(example_row, Iterator):
            return None
        positions = list(range(len(fields)))
        if column_names and (selection := selected_names or columns):
            positions = resolve_column_indices("", column_names, len(fields), selection)
        is_single_field = len(fields) == 1 and names is not None  # no table has such a row
        if len(set(positions)) < len(positions) or (
            is_single_field and not interpreter.is_plain_number_column(get_column_key(column_names, 0))
        ):
            return None
        block = heap.reserve_row_block(stream_index, min(capacity, MAX_BLOCK_CELLS // len(positions) + 1))
        return cls(heap, block, interpreter, names, column_names, len(fields), positions, min_instant)

    def try_append_row(self, row: object) -> bool:
        """Make `row` available to the stream's filter, and return True, or else return False.

        After False, or the exception of an invalid `row`, this encoder must get no more rows.
        """
        fields, names = _split_row(row)
        first_cell, values = self._next_cell, self._values
        if names != self._names or len(fields) != self._field_count or first_cell == self._stop_cell:
            return False
        for position, offset in self._number_fields:
            field = fields[position]
            if type(field) is not float:
                field = float(field) if type(field) is int else _convert_field(field)
                if type(field) is not float:
                    return False
            if offset == _UNSELECTED:
                continue
            if field == field:
                values[first_cell + offset] = field
            else:
                self._write_missing_cell(first_cell + offset)
        if self._interpreted_fields:
            fields = list(fields)
            if not self._try_write_interpreted_fields(fields):
                return False
        self._rows.append(fields)
        self._next_cell = first_cell + self._block.stride
        self._descriptor[1] += 1
        return True

    def _write_missing_cell(self, cell_index: int) -> None:
        self._kinds[cell_index] = MISSING_KIND
        self._heap.add_traits(cell_kinds.HAS_MISSING_CELLS)

    def _try_write_interpreted_fields(self, fields: list[object]) -> bool:
        """Write those of `fields` whose meaning depends on their column, and replace them by scalars."""
        for position, offset, key in self._interpreted_fields:
            field = fields[position]
            scalar = field if type(field) is str or type(field) is float else _convert_field(field)
            if scalar is None or (meaning := self._interpreter.try_interpret_cell(key, scalar)) is None:
                return False
            fields[position] = scalar
            kind, instant, utc_offset = meaning
            if key == self._index_key:
                if not instant >= self._min_instant:
                    return False
                self._min_instant = instant
            if offset == _UNSELECTED:
                continue
            cell_index = self._next_cell + offset
            if kind == MISSING_KIND:
                self._write_missing_cell(cell_index)
            elif not self._heap.try_overwrite_cell(cell_index, scalar, kind, instant, utc_offset):
                return False
        return True

    def release_rows(self, row_count: int) -> tuple[Table, Table | DataSequence] | None:
        """End the stream's pending batch after `row_count` rows, and return their selected columns, if any.

        They are returned twice: as a table, and as the filter must read them.
        """
        descriptor = self._block.descriptor
        if not row_count:
            descriptor[:] = self._block.previous_descriptor
            return None
        descriptor[1] = descriptor[0] + row_count
        columns = list(zip(*self._rows[:row_count], strict=True))
        table = build_table_from_columns(columns, self._column_names)
        assert table is not None
        if self._interpreted_fields:
            table = self._interpreter.interpret_table(table)
        table = table.select_columns(self._positions)
        if table.column_count > 1 or self._block.stride == 1:
            return table, table
        # A table of one column would be read as scalars.
        records = [DataSequence([number], table.column_names) for number in table.values[:, 0].tolist()]
        return table, DataSequence(records)


def _convert_field(field: object) -> float | str | None:
    """Return `field` as a scalar cell, or None if it is a sequence."""
    if field is None:
        return math.nan
    if isinstance(field, float):
        return float(field)
    converted = None if isinstance(field, Iterator) else convert_outer_level(field)
    return None if isinstance(converted, DataSequence) else converted
