"""Stores all the data that a model reads as a heap of cells, in flat tables that a kernel can index.

A *cell* has a kind (see `cell_kinds`) and a value. The kind of a sequence is its length, and its value is the
index of its first item. The items are consecutive and come after the sequence's own cell. The cell just
before them is their *header*, whose value is the id of their *layout*: the tuple of their names.

Steps load from these float64 tables, by name:

    kind, value   one entry for each cell
    detail        for each cell: the instant of a date, or 1 for a missing cell of a forecast row
    utc_offset    for each cell: that of a date, as in a times array of `dates`
    traits        one entry, with the bits of `cell_kinds` for the cells that any data has had
    text:TEXT     one entry, the id of TEXT
    field:NAME    one entry for each layout: the index of NAME in it, or -1
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planppl.data import cell_kinds
from planppl.data.cell_kinds import DATE_KIND, MISSING_KIND, NUMBER_KIND, TEXT_KIND
from planppl.data.conversion import (
    ScalarCell,
)
from planppl.data.delimited.number_format import explain_ambiguous_numeral
from planppl.data.table import FORECAST_LINE, find_column_index, format_column_names
from planppl.diagnostics import Source, Span
from planppl.ir.prng import FloatArray

type PythonData = float | str | list[PythonData] | dict[str, PythonData] | None
type CellLocation = tuple[str, str]  # a file name, and a description of the column, such as "column `y`"

SPARE_CELL_COUNT = 256  # the initial capacity, and the minimum that is free after the heap grows

_CELL_TABLE_NAMES = ("kind", "value", "detail", "utc_offset")
_KIND_HINTS = frozendict(
    {
        cell_kinds.AMBIGUOUS_DATE_KIND: "the order of its day and month is ambiguous: pass `--date-format`",
        cell_kinds.MIXED_WORD_KIND: "its column has other cells besides one pair of words such as yes and no",
        DATE_KIND: "subtract two dates for seconds, or use an attribute such as `.year`",
    }
)
NO_COLUMN = ""  # the column description of a cell that is an entire row


class CellHeap:
    """An append-only heap of cells, with each cell's origin for error messages. Cell 0 is a missing cell."""

    def __init__(self) -> None:
        self._cells = np.zeros((2, SPARE_CELL_COUNT))  # rows: kind, value
        self._origins = np.zeros((3, SPARE_CELL_COUNT), np.uint32)  # rows: location id, row from 1, line
        self._details = np.zeros((2, 0))  # rows: detail, utc_offset; it is empty until a cell needs one
        self._cells[0, 0] = MISSING_KIND
        self._cell_count = 1
        self._pinned_count = 1  # compaction never moves a cell with a lower index
        self._survivor_count = 1  # the cell count after the latest compaction or `add_data`
        self._layout_ids: dict[tuple[str, ...], int] = {(): 0}
        self._location_ids: dict[CellLocation, int] = {("", NO_COLUMN): 0}
        self._text_ids: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._next_text_id = 0
        self._literal_texts: set[str] = set()  # the texts that are literals of the program
        self._traits = np.zeros(1)
        self.observed_columns: set[str] = set()  # the descriptions of those that the model has observed
        self._lookup_tables: dict[str, FloatArray] = {}  # the `text:` and `field:` tables
        self._padded_tables: dict[str, FloatArray] = {}

    # Reading

    def get_table(self, name: str) -> FloatArray:
        """Return the table `name`, as a view that is valid until the heap next changes."""
        if name in ("kind", "value"):
            return self._cells[int(name == "value"), : self._cell_count]
        if name in ("detail", "utc_offset"):
            return self._details[int(name == "utc_offset"), : self._cell_count]
        if name == "traits":
            return self._traits
        prefix, _, argument = name.partition(":")
        if prefix == "text" and name not in self._lookup_tables:
            self._literal_texts.add(argument)
            self._lookup_tables[name] = np.array([self._intern_text(argument)], float)
        if prefix == "field" and len(self._lookup_tables.get(name, ())) != len(self._layout_ids):
            indices = [find_column_index(names, argument) for names in self._layout_ids]
            self._lookup_tables[name] = np.array(indices, float)
        return self._lookup_tables[name]

    def get_padded_table(self, name: str) -> FloatArray:
        """Return the table `name`, possibly followed by unused entries.

        For a table with an entry for each cell, it returns the same object until the heap is reallocated.
        """
        if not self._padded_tables:
            self._padded_tables = dict(zip(_CELL_TABLE_NAMES, [*self._cells, *self._details], strict=True))
        return self._padded_tables[name] if name in _CELL_TABLE_NAMES else self.get_table(name)

    def get_text(self, text_id: float) -> str:
        """Return the text of a cell whose value is `text_id`."""
        return self._texts[int(text_id)]

    def get_item_names(self, cell_index: int) -> tuple[str, ...]:
        """Return the names of the items of cell `cell_index`, or () unless it is a record."""
        kind, first_item = self._cells[:, cell_index]
        if kind < 0:
            return ()
        layout_id = int(self._cells[1, int(first_item) - 1])
        return list(self._layout_ids)[layout_id]

    def to_python(self, cell_index: int) -> PythonData:
        """Return the contents of cell `cell_index`. A sequence is a dict if it has names, else a list."""
        kind, value = map(float, self._cells[:, cell_index].tolist())
        if kind == NUMBER_KIND:
            return value
        if kind == MISSING_KIND:
            return None
        if kind <= TEXT_KIND:
            return self.get_text(value)
        items = [self.to_python(item_index) for item_index in range(int(value), int(value + kind))]
        names = self.get_item_names(cell_index)
        return dict(zip(names, items, strict=True)) if names else items

    def describe_cell(self, cell_index: int) -> tuple[Span | None, str]:
        """Return the span of cell `cell_index` in its file, if any, and its description for messages."""
        location_id, row_number, line = self._origins[:, cell_index].tolist()
        file_name, column = list(self._location_ids)[location_id]
        span = Span(Source(file_name), 0 if line == FORECAST_LINE else line) if file_name else None
        if not row_number:
            return span, f"the cell in {column}" if column else "the data"
        return span, f"the cell in {column} of row {row_number}" if column else f"row {row_number}"

    def get_error_hint(self, cell_index: int) -> str:
        """Return a likely reason why cell `cell_index` is not what the program expects, if any."""
        kind, value = self._cells[:, cell_index].tolist()
        if kind == MISSING_KIND and self._origins[2, cell_index] == FORECAST_LINE:
            return "it is in a forecast row: to give future inputs, pass their rows with `--future FILE`"
        if names := self.get_item_names(cell_index):
            return f"its columns are {format_column_names(names)}"
        if kind == TEXT_KIND and self.describe_cell(cell_index)[0]:
            return explain_ambiguous_numeral(self.get_text(value))
        return _KIND_HINTS.get(kind, "")

    def get_column_description(self, cell_index: int) -> str:
        """Return the phrase for the column of cell `cell_index`, which identifies that column."""
        return list(self._location_ids)[int(self._origins[0, cell_index])][1]

    def get_column_name(self, cell_index: int) -> str:
        """Return the name of the column of cell `cell_index`, or "" if there is none."""
        description = self.get_column_description(cell_index if 0 < cell_index < self._cell_count else 0)
        return description.partition("`")[2][:-1]

    def get_row_index(self, cell_index: int) -> int:
        """Return the row of cell `cell_index` in its source, from 0, or -1 as in `locate_cells`."""
        return self._origins.item(1, cell_index) - 1 if 0 < cell_index < self._cell_count else -1

    def locate_cells(self, cell_indices: FloatArray) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Return an id of the column of each of `cell_indices`, and its row from 0.

        The row is -1 for a cell that is in none, and for an invalid index.
        """
        is_valid = (cell_indices > 0) & (cell_indices < self._cell_count)
        indices = np.where(is_valid, cell_indices, 0).astype(np.intp)
        return self._origins[0].take(indices), self._origins[1].take(indices).astype(np.int64) - 1

    def get_cell_indices(self, root_index: int) -> NDArray[np.intp]:
        """Return the cell indices, with shape (rows, columns), of the table whose root is `root_index`."""
        row_count, first_row = map(int, self._cells[:, root_index])
        row_cells = np.arange(first_row, first_row + row_count)
        if not row_count or self._cells[0, first_row] < 0:
            return row_cells[:, None]
        column_count = int(self._cells[0, first_row])
        return self._cells[1, row_cells, None].astype(np.intp) + np.arange(column_count)

    # Writing

    def set_number(self, cell_index: int, number: float) -> None:
        """Store `number` in cell `cell_index`, unless that is cell 0 or a sequence."""
        if cell_index > 0 and self._cells[0, cell_index] < 0:
            self._cells[:, cell_index] = self._encode_scalar(number)

    def add_observed_columns(self, cell_indices: FloatArray) -> None:
        """Add the columns of those of `cell_indices` that are valid to `observed_columns`."""
        for cell_index in set(cell_indices.tolist()):
            if 0 < cell_index < self._cell_count:
                self.observed_columns.add(self.get_column_description(int(cell_index)))

    def clear_forecast_flags(self, column_description: str) -> None:
        """Make the missing forecast cells of a column ordinary missing cells."""
        location_ids = [
            index for index, (_, column) in enumerate(self._location_ids) if column == column_description
        ]
        is_in_column = np.isin(self._origins[0, : self._cell_count], location_ids)
        self.get_table("detail")[is_in_column & (self.get_table("kind") == MISSING_KIND)] = 0.0

    def _allocate_cells(self, count: int) -> int:
        """Append `count` uninitialized cells, and return the index of the first."""
        start = self._cell_count
        self._cell_count += count
        if self._cell_count > self._cells.shape[1]:
            capacity = max(self._cell_count + SPARE_CELL_COUNT, 2 * start)
            self._cells = _grow_array(self._cells, start, capacity)
            self._origins = _grow_array(self._origins, start, capacity)
            if self._details.size:
                self._details = _grow_array(self._details, start, capacity)
            self._padded_tables = {}
        if self._details.size:
            self._details[0, start : self._cell_count] = 0.0
        return start

    def add_traits(self, traits: int) -> None:
        """Set the bits `traits`, and allocate the details if a cell with one of them has any."""
        self._traits[0] = int(self._traits[0]) | traits
        if traits & (cell_kinds.HAS_DATES | cell_kinds.HAS_FORECAST_ROWS) and not self._details.size:
            self._details = np.zeros(self._cells.shape)
            self._padded_tables = {}

    def _add_traits_of_kinds(self, kinds: FloatArray) -> None:
        """Set the traits of the text cells among `kinds`."""
        text_kinds = kinds[kinds < TEXT_KIND]
        if (text_kinds > DATE_KIND).any():
            self.add_traits(cell_kinds.HAS_BOOLEAN_WORDS)
        if (text_kinds <= DATE_KIND).any():
            self.add_traits(cell_kinds.HAS_DATES)

    def _intern_text(self, text: str) -> int:
        text_id = self._text_ids.setdefault(text, self._next_text_id)
        if text_id == self._next_text_id:
            self._texts[text_id] = text
            self._next_text_id += 1
        return text_id

    def _intern_texts(self, texts: Sequence[str]) -> list[int]:
        """Return the id of each of `texts`, much faster than `_intern_text`. It leaves some ids unused."""
        text_ids = list(map(self._text_ids.setdefault, texts, itertools.count(self._next_text_id)))
        self._texts.update(zip(text_ids, texts, strict=True))
        self._next_text_id = max(self._next_text_id, max(text_ids, default=-1) + 1)
        return text_ids

    def _intern_layout(self, names: tuple[str, ...]) -> int:
        return self._layout_ids.setdefault(names, len(self._layout_ids))

    def _intern_location(self, file_name: str, column: str) -> int:
        return self._location_ids.setdefault((file_name, column), len(self._location_ids))

    def _encode_scalar(self, scalar: ScalarCell) -> tuple[float, float]:
        """Return the kind and the value of a cell for `scalar`. A NaN also sets a trait."""
        if isinstance(scalar, str):
            return TEXT_KIND, self._intern_text(scalar)
        if scalar == scalar:
            return NUMBER_KIND, scalar
        self.add_traits(cell_kinds.HAS_MISSING_CELLS)
        return MISSING_KIND, 0.0


def _grow_array[T: np.generic](array: NDArray[T], used_count: int, capacity: int) -> NDArray[T]:
    """Return an array with `capacity` columns that starts with the first `used_count` columns of `array`."""
    larger = np.zeros((len(array), capacity), array.dtype)
    larger[:, :used_count] = array[:, :used_count]
    return larger
