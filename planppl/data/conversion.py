"""Converts a caller's Python objects to the data model: scalars, sequences and tables.

Nested data is converted one level at a time. Rectangular data is converted to a `Table` column by column,
which is much faster.
"""

import copy
import dataclasses
import datetime
import io
import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, SupportsFloat, TypeGuard

import numpy as np
from numpy.typing import NDArray

from planppl.data.table import DataSequence as DataSequence  # exported, with the functions that return it
from planppl.data.table import Table, resolve_column_indices
from planppl.diagnostics import Error, make_error
lazy from planppl.data.frames import Column, EncodedColumn, read_frame_columns

type ScalarCell = float | str  # NaN is a missing cell

MIN_TABLE_CONVERSION_ROWS = 32  # from this many rows, converting a list by columns repays its fixed cost

# NumPy converts a list of these types to float64 directly, with NaN for None.
_NUMERIC_TYPES = frozenset(
    {float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32, np.bool_}
)
_NUMERIC_DTYPE_KINDS = "biuf"


class ConvertedFrame(NamedTuple):
    """A frame as a `table`, which ends with a column for each of `level_count` levels of a pandas index."""

    table: Table
    level_count: int


class _LabeledRow(Protocol):
    """A row of a pandas frame."""

    def items(self) -> Iterable[tuple[object, object]]: ...


def convert_outer_level(data: object) -> ScalarCell | DataSequence:
    """Return `data` as a scalar, or as a sequence of unconverted items. Raise `bad-data` if it is neither."""
    if type(data) is float or isinstance(data, DataSequence):
        return data
    if isinstance(data, list | tuple):
        return DataSequence(data, getattr(data, "_fields", ()))
    if type(data) is dict:
        return DataSequence(list(data.values()), tuple(map(str, data)))
    if isinstance(data, np.ndarray | np.generic):
        return _convert_numpy_value(data)
    if isinstance(data, str):
        return str(data)
    # Types of pandas and decimal are recognized by name, which avoids importing those modules.
    if data is None or type(data).__name__ in ("NAType", "NaTType"):
        return math.nan
    if isinstance(data, numbers.Real):
        try:
            return float(data)
        except OverflowError:
            return -math.inf if data < 0 else math.inf
    if type(data).__name__ == "Decimal" and isinstance(data, SupportsFloat):
        return float(data)
    if type(data).__name__ == "Period":
        return convert_outer_level(getattr(data, "start_time", None))
    if isinstance(data, datetime.datetime):
        return str(data).removesuffix(" 00:00:00")
    if isinstance(data, datetime.date | datetime.time):
        return str(data)
    if isinstance(data, datetime.timedelta):
        return data.total_seconds()
    if isinstance(data, Mapping) or _is_labeled_row(data):
        return DataSequence([value for _, value in data.items()], tuple(str(key) for key, _ in data.items()))
    if (table := _try_convert_frame(data)) is not None:
        if table.column_count == 1:
            return DataSequence([row[0] for row in table.to_rows()])
        return DataSequence([DataSequence(row, table.column_names) for row in table.to_rows()])
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        fields = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
        return convert_outer_level(fields)
    if _is_array_like(data):
        return convert_outer_level(np.asarray(data))
    if isinstance(data, Iterable) and not isinstance(data, bytes | set | frozenset | io.IOBase):
        return DataSequence(list(data))
    message = (
        f"data cannot contain a `{type(data).__name__}`: the supported types are numbers, strings, None, "
        "lists, tuples, dicts, arrays and data frames"
    )
    raise make_error("bad-data", message)


def _convert_numpy_value(value: NDArray[np.generic] | np.generic) -> ScalarCell | DataSequence:
    if value.dtype.kind in "Mm":  # at a finer resolution, `tolist` returns integers instead of datetimes
        value = value.astype(f"{value.dtype.kind}8[us]")
    if value.dtype.names:
        if isinstance(value, np.ndarray) and value.ndim:
            return DataSequence(list(value))
        return DataSequence(value.tolist(), value.dtype.names)
    return convert_outer_level(value.astype(float).tolist() if value.dtype.kind == "f" else value.tolist())


def _is_labeled_row(data: object) -> TypeGuard[_LabeledRow]:
    """Return whether `data` is a series indexed by strings, as a row of a pandas frame is."""
    return getattr(data, "ndim", 0) == 1 and hasattr(data, "keys") and set(map(type, data.keys())) == {str}


def _is_array_like(data: object) -> bool:
    return hasattr(data, "__array__") and not isinstance(data, np.generic)


def try_convert_to_table(data: object, include_short_lists: bool = False) -> Table | None:
    """Return `data` as a table if it is a frame, a series, a numeric array or a list of similar rows.

    Otherwise return None, as for a list below `MIN_TABLE_CONVERSION_ROWS` without `include_short_lists`.
    A model reads each row of a one-column table as a scalar.
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, DataSequence):
        return None
    if isinstance(data, np.ndarray):
        if data.dtype.names and data.ndim == 1:
            return build_table_from_columns([data[name] for name in data.dtype.names], data.dtype.names)
        return _try_convert_numeric_array(data)
    if isinstance(data, list | tuple):
        min_row_count = 1 if include_short_lists else MIN_TABLE_CONVERSION_ROWS
        has_text = bool(data) and has_text_cell(data[0])  # the meaning of text depends on its column
        return _try_convert_rows(data, has_text) if has_text or len(data) >= min_row_count else None
    table = _try_convert_frame(data)
    if table is None and _is_array_like(data):
        return try_convert_to_table(np.asarray(data))
    return table


def has_text_cell(row: object) -> bool:
    """Return whether `row` is, or has as a cell, a string or a date."""
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        row = [getattr(row, field.name) for field in dataclasses.fields(row)]
    cells = row.values() if type(row) is dict else row if isinstance(row, list | tuple) else [row]
    return any(isinstance(cell, str | datetime.date | np.datetime64) for cell in cells)


def _try_convert_numeric_array(array: NDArray[np.generic]) -> Table | None:
    """Convert a numeric vector or matrix. Return None for any other `array`."""
    if array.dtype.kind not in _NUMERIC_DTYPE_KINDS or array.ndim not in (1, 2) or array.shape[1:] == (0,):
        return None
    if hasattr(array, "mask"):
        array = np.ma.filled(array.astype(float), np.nan)
    values = np.asarray(array, float).reshape(len(array), math.prod(array.shape[1:]))
    return Table("", (), values, np.zeros(values.shape, bool), (), np.zeros(len(array), np.int64))


def _try_convert_rows(rows: Sequence[object], has_text: bool) -> Table | None:
    """Convert a list of scalars, or of rows with the same two or more columns. Otherwise return None.

    `has_text` is whether the first row has a string or a date. A cell may then be a list.
    """
    if hasattr(rows, "_fields"):  # a named tuple is one record
        return None
    row_types = set(map(type, rows))
    if row_types <= _NUMERIC_TYPES or isinstance(rows[0], str | datetime.date | np.datetime64):
        return build_table_from_columns([rows], ())
    if has_text and len(row_types) == 1 and dataclasses.is_dataclass(rows[0]):
        names = [field.name for field in dataclasses.fields(rows[0])]
        return _try_convert_rows([{name: getattr(row, name) for name in names} for row in rows], has_text)
    column_names: tuple[str, ...] = ()
    tuples: Sequence[Sequence[object]]
    if row_types == {dict}:
        records = [row for row in rows if type(row) is dict]
        keys = records[0].keys()
        if len(keys) < 2 or any(record.keys() != keys for record in records):
            return None
        column_names = tuple(map(str, keys))
        tuples = list(map(operator.itemgetter(*keys), records))
    elif len(row_types) == 1 and isinstance(rows[0], Sequence) and hasattr(rows[0], "_fields"):
        column_names = tuple(rows[0]._fields)
        tuples = [row for row in rows if isinstance(row, (tuple, Sequence))]
    elif row_types <= {tuple, list}:
        tuples = [row for row in rows if isinstance(row, (tuple, list))]
        if len(set(map(len, tuples))) != 1:
            return None
    else:
        return None
    column_count = len(tuples[0])
    if column_count < 2:
        return None
    cells = list(itertools.chain.from_iterable(tuples))
    columns = [cells[index::column_count] for index in range(column_count)]
    return build_table_from_columns(columns, column_names, allows_lists=has_text)


def _try_convert_frame(data: object) -> Table | None:
    """Convert a data frame or a series that Narwhals supports. Return None for any other `data`."""
    converted = convert_frame_with_index(data, includes_index=False)
    return None if converted is None else converted.table


def convert_frame_with_index(data: object, includes_index: bool = True) -> ConvertedFrame | None:
    """Convert a data frame or a series, and if `includes_index` its pandas index. Otherwise return None."""
    frame = read_frame_columns(data, includes_index)
    if frame is None:
        return None
    table = build_table_from_columns(frame.columns, frame.names, allows_lists=True)
    assert table is not None
    return ConvertedFrame(copy.replace(table, zone_name=frame.zone_name), frame.level_count)


def build_table_from_columns(
    columns: Sequence[Column], column_names: tuple[str, ...], allows_lists: bool = False
) -> Table | None:
    """Return a table of `columns`, which have equal lengths, or None if a cell is itself a sequence.

    With `allows_lists`, a cell may be a sequence. One of an unsupported type then becomes text that names
    the type, so that it is an error only if the model uses it.
    """
    first_column = columns[0].codes if isinstance(columns[0], EncodedColumn) else columns[0]
    values = np.empty((len(first_column), len(columns)))
    is_text = np.zeros(values.shape, bool)
    texts: list[str | DataSequence] = []
    for index, column in enumerate(columns):
        if isinstance(column, EncodedColumn):
            values[:, index], is_text[:, index] = column.codes + len(texts), ~np.isnan(column.codes)
            texts += column.texts
            continue
        is_numeric_vector = (
            isinstance(column, np.ndarray) and column.dtype.kind in _NUMERIC_DTYPE_KINDS and column.ndim == 1
        )
        if is_numeric_vector or set(map(type, column)) <= _NUMERIC_TYPES:
            try:
                values[:, index] = np.asarray(column, float)
                continue
            except OverflowError:
                pass  # the conversion below turns a huge integer into infinity
        convert_cell = _convert_any_cell if allows_lists else convert_outer_level
        cells = [cell if type(cell) is str else convert_cell(cell) for cell in column]
        strings = dict.fromkeys(cell for cell in cells if type(cell) is str)
        text_indices = dict(zip(strings, itertools.count(len(texts))))
        texts += strings
        is_list = np.array([type(cell) is DataSequence for cell in cells], bool)
        if is_list.any() and not allows_lists:
            return None
        is_text[:, index] = [type(cell) is not float for cell in cells]
        values[:, index] = [
            text_indices[cell] if type(cell) is str else cell if type(cell) is float else 0.0
            for cell in cells
        ]
        values[is_list, index] = len(texts) + np.arange(np.count_nonzero(is_list))
        texts += [cell for cell in cells if isinstance(cell, DataSequence)]
    return Table("", column_names, values, is_text, texts, np.zeros(len(values), np.int64))


def _convert_any_cell(cell: object) -> ScalarCell | DataSequence:
    try:
        return convert_outer_level(cell)
    except Error:
        return f"<{type(cell).__name__}>"


def align_column_order(rows: DataSequence, column_names: tuple[str, ...] = ()) -> DataSequence:
    """Reorder the fields of each record in `rows` as `column_names`, by default those of the first record.

    A model may unpack a row by position. A record with another set of names is left unchanged.
    """
    if rows.names:
        return rows
    aligned_rows = []
    for row in map(convert_outer_level, rows.items):
        if isinstance(row, DataSequence) and row.names:
            column_names = column_names or row.names
            if row.names != column_names and set(row.names) == set(column_names):
                aligned_rows.append(apply_row_column_selection(row, column_names))
                continue
        aligned_rows.append(row)
    return DataSequence(aligned_rows)


def apply_column_selection(rows: object, columns: tuple[str, ...]) -> Table | DataSequence | ScalarCell:
    """Return `rows` with only `columns`. Unnamed rows that are as wide as `columns` take those names."""
    if (table := try_convert_to_table(rows)) is not None:
        if table.column_names:
            return table.select_columns(columns)
        return copy.replace(table, column_names=columns) if table.column_count == len(columns) else table
    converted = convert_outer_level(rows)
    if not isinstance(converted, DataSequence) or converted.names:
        return converted
    return DataSequence([apply_row_column_selection(row, columns) for row in converted.items])


def apply_row_column_selection(row: object, columns: tuple[str, ...]) -> object:
    """Apply `apply_column_selection` to one `row`. With one column, return that cell instead of a record."""
    converted = convert_outer_level(row)
    if not isinstance(converted, DataSequence):
        return converted
    items, names = converted
    if not names and len(items) != len(columns):
        return converted
    if names and names != columns:
        items = [items[index] for index in resolve_column_indices("", names, len(items), columns)]
    return DataSequence(items, columns) if len(columns) > 1 else items[0]


def format_group_key(value: object) -> str:
    """Return the key of the group whose rows have `value` in the grouping column."""
    converted = convert_outer_level(value)
    return converted if isinstance(converted, str) else repr(converted).removesuffix(".0")
