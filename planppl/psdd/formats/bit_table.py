"""Tables of bits from a file, a Python object or the data heap, with errors that name the row."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from planppl.data.cell_kinds import MISSING_KIND, NUMBER_KIND
from planppl.data.conversion import (
    DataSequence,
    build_table_from_columns,
    convert_outer_level,
    try_convert_to_table,
)
from planppl.data.reading import read_cells
from planppl.data.stream_heap import StreamHeap
from planppl.data.table import Table, find_column_index
from planppl.diagnostics import Error, Source, Span, make_error
from planppl.psdd.circuits.circuit import MISSING_BIT, BitArray, IndexArray


class BitTable(NamedTuple):
    """Validated rows of bits, with the information that locates an error in their source."""

    bits: BitArray  # (rows, variables)
    column_names: tuple[str, ...] | None
    # Maps the index of a source row to its span, and None to the span of the entire table.
    get_span: Callable[[int | None], Span | None] = lambda row_index: None
    source_row_indices: IndexArray | None = None  # each row's index in the source, if rows were removed

    def format_column_label(self, column_index: int) -> str:
        """Return the quoted name of column `column_index`, or else its index starting at 1."""
        return f"`{self.column_names[column_index]}`" if self.column_names else str(column_index + 1)

    def make_row_error(self, code: str, row_index: int, description: str) -> Error:
        """Return the error "row N `description`", located at the source of row `row_index` of `bits`."""
        if self.source_row_indices is not None:
            row_index = int(self.source_row_indices[row_index])
        return make_error(code, f"row {row_index + 1} {description}", self.get_span(row_index))


def find_unique_rows(bits: BitArray) -> tuple[BitArray, IndexArray]:
    """Return the distinct rows of `bits`, which has no missing bit, and each row's index among them."""
    packed = np.ascontiguousarray(np.packbits(bits.view(np.uint8), axis=1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    return bits[first_indices], inverse_indices


def read_bit_table(
    data: object, variable_count: int | None = None, variable_names: tuple[str, ...] | None = None
) -> BitTable:
    """Return the bits in `data`: a path, a list of rows, an array, a data frame or a `BitTable`.

    The rows must have `variable_count` columns, if that is given. A table that has any of `variable_names`
    is matched by name, and any other table by position.
    """
    if isinstance(data, BitTable):
        return data
    if isinstance(data, np.ndarray) and type(data) is np.ndarray and data.dtype.kind in "biu":
        has_valid_shape = data.ndim == 2 and data.size and variable_count in (None, data.shape[1])
        if has_valid_shape and data.min() >= 0 and data.max() <= 1:  # avoids a conversion to floats
            return BitTable(data.astype(np.int8), None)
    table = _select_named_columns(_convert_to_table(data, variable_count), variable_names)

    def get_span(row_index: int | None) -> Span | None:
        if not table.file_name:
            return None
        return Span(Source(table.file_name), 0 if row_index is None else int(table.line_numbers[row_index]))

    if variable_count not in (None, table.column_count):
        message = f"the rows have {table.column_count} columns, but the PSDD has {variable_count} variables"
        raise make_error("wrong-width", message, get_span(0 if len(table) else None))
    # A data frame that was made from an array has the column names 0, 1, and so on.
    has_default_names = table.column_names == tuple(map(str, range(table.column_count)))
    column_names = table.column_names if table.column_names and not has_default_names else None
    bits = (table.values == 1).astype(np.int8)
    bit_table = BitTable(bits, column_names, get_span)
    is_missing = np.isnan(table.values)
    is_invalid = table.is_text | ~(is_missing | (table.values == bits))
    if is_invalid.any():
        row_index, column_index = divmod(int(is_invalid.argmax()), table.column_count)
        cell = table.get_cell(row_index, column_index)
        cell_text = repr(cell[:40]) if isinstance(cell, str) else f"{cell:g}"
        column_label = bit_table.format_column_label(column_index)
        description = f"has {cell_text} in column {column_label}, but a bit is 0 or 1"
        raise bit_table.make_row_error("not-a-bit", row_index, description)
    bits[is_missing] = MISSING_BIT
    return bit_table


def _convert_to_table(data: object, variable_count: int | None) -> Table:
    if isinstance(data, str | os.PathLike):
        return _strip_labels(_read_file(data), variable_count)
    table = try_convert_to_table(data)
    return _convert_nested_sequence(data, variable_count) if table is None else table


def _read_file(path: str | os.PathLike[str]) -> Table:
    """Return the table at `path`. The first row is data if at least half of its cells are 0 or 1.

    An invalid cell in that row is then reported, and does not turn the row into a header.
    """
    try:
        table = read_cells(path)
        if 2 * sum(name in ("0", "1") for name in table.column_names) < table.column_count:
            return table
    except Error as error:
        if error.diagnostics[0].code != "no-header":
            raise
    return read_cells(path, header=False)


def _strip_labels(table: Table, variable_count: int | None) -> Table:
    """Return `table` without the non-data that other tools write.

    That is a column of row labels from pandas or R, a header of column indices, and a trailing delimiter.
    """
    if table.column_names or not len(table):
        has_row_labels = table.column_count > 1 and table.column_names[:1] == ("",)
        return table.select_columns(range(int(has_row_labels), table.column_count))
    if table.column_count not in (1, variable_count) and np.isnan(table.values[:, -1]).all():
        table = table.select_columns(range(table.column_count - 1))
    first_column = 1 if np.isnan(table.values[0, 0]) else 0  # row labels have an empty header cell
    first_row = table.values[0, first_column:]
    is_index_sequence = (
        max(first_row, default=0) > 1 and first_row[0] in (0, 1) and (np.diff(first_row) == 1).all()
    )
    if is_index_sequence and not table.is_text[0].any():
        return table.select_rows(slice(1, None)).select_columns(range(first_column, table.column_count))
    return table


def _convert_nested_sequence(data: object, variable_count: int | None) -> Table:
    """Return the table of `data`, a sequence of rows. A row is a sequence, a mapping or a single cell."""
    sequence = convert_outer_level(data)
    if not isinstance(sequence, DataSequence) or sequence.names:
        raise make_error("bad-data", "expected a path, a list of rows of bits, an array or a data frame")
    rows = [
        row if isinstance(row, DataSequence) else DataSequence([row])
        for row in map(convert_outer_level, sequence.items)
    ]
    for row_number, row in enumerate(rows, 1):
        if not row.items:
            raise make_error("wrong-width", f"row {row_number} has 0 cells")
        if len(row.items) != len(rows[0].items) or set(row.names) != set(rows[0].names):
            message = (
                f"row {row_number} has {len(row.items)} cells, "
                f"which do not match the {len(rows[0].items)} columns of row 1"
            )
            raise make_error("wrong-width", message)
    names = rows[0].names if rows else ()
    cells = [[row.items[row.names.index(name)] for name in names] if names else row.items for row in rows]
    columns = list(zip(*cells, strict=True)) if rows else [()] * (variable_count or 1)
    table = build_table_from_columns(columns, names)
    if table is None:
        raise make_error("bad-data", "a cell must be a bit, not a list")
    return table


def _select_named_columns(table: Table, names: tuple[str, ...] | None) -> Table:
    """Return the columns `names` of `table` if it has any of them, and otherwise `table` unchanged."""
    if not names or names == table.column_names:
        return table
    has_any_name = any(find_column_index(table.column_names, name) >= 0 for name in names)
    return table.select_columns(names) if has_any_name else table


def read_bit_table_from_heap(heap: StreamHeap, cell_indices: IndexArray) -> BitTable:
    """Return the bits of the rows at `cell_indices` in `heap`. A scalar cell is a row with one column."""
    # A list cell's kind is its length, and its value is the index of its first item. Other kinds are < 0.
    cell_kinds, cell_values = heap.get_table("kind"), heap.get_table("value")
    is_scalar = cell_kinds[cell_indices] < 0
    row_lengths = np.where(is_scalar, 1, cell_kinds[cell_indices])
    row_starts = np.where(is_scalar, cell_indices, cell_values[cell_indices]).astype(np.intp)
    column_count, column_names = 1, None
    if len(cell_indices):
        column_count = int(row_lengths[0])
        column_names = heap.get_item_names(int(cell_indices[0])) or None

    def get_span(row_index: int | None) -> Span | None:
        return None if row_index is None else heap.describe_cell(int(cell_indices[row_index]))[0]

    bit_table = BitTable(np.empty((len(cell_indices), column_count), np.int8), column_names, get_span)
    has_wrong_length = (row_lengths != column_count) | (row_lengths == 0)
    if has_wrong_length.any():
        row_index = int(has_wrong_length.argmax())
        description = f"has {row_lengths[row_index]:g} cells, expected {column_count or 'at least 1'}"
        raise bit_table.make_row_error("wrong-width", row_index, description)
    for column_index in range(column_count):
        kinds, values = cell_kinds[row_starts + column_index], cell_values[row_starts + column_index]
        is_missing = kinds == MISSING_KIND
        is_invalid = ((kinds != NUMBER_KIND) | ((values != 0) & (values != 1))) & ~is_missing
        if is_invalid.any():
            description = f"must have 0 or 1 in column {column_index + 1}"
            raise bit_table.make_row_error("not-a-bit", int(is_invalid.argmax()), description)
        bit_table.bits[:, column_index] = np.where(is_missing, MISSING_BIT, values)
    return bit_table
