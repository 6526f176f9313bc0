"""Defines `Table`, a rectangular array of numbers, text and missing cells, and looks up columns by name."""

import copy
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.data.cell_kinds import TEXT_KIND
from planppl.diagnostics import Diagnostic, Source, Span, make_error
from planppl.ir.prng import FloatArray
lazy from planppl.data.time_index import TimeIndex, concatenate_indices

type ColumnSelection = Sequence[str | int] | str | None  # names or indices; None selects every column
type TableCell = float | str | DataSequence | None  # None is a missing cell

# A class evaluates the annotations of its fields. This alias keeps that from importing `time_index`.
type OptionalIndex = TimeIndex | None

MAX_EXACT_INTEGER = 2**53  # a float64 represents every integer up to this magnitude
MAX_LISTED_COLUMN_NAMES = 30  # in one error message
FORECAST_LINE = 2**32 - 1  # the line number of a generated forecast row


class DataSequence(NamedTuple):
    """One level of nested data: its unconverted items, and their names if it is a record."""

    items: Sequence[object]
    names: tuple[str, ...] = ()


class TextMeanings(NamedTuple):
    """What each of a table's `texts` denotes."""

    kinds: FloatArray  # (texts,): `TEXT_KIND` or a lower kind
    times: FloatArray  # (texts, 2): a times array as in `dates`


def make_plain_meanings(text_count: int) -> TextMeanings:
    """Return the meanings of `text_count` texts that denote only themselves."""
    return TextMeanings(np.full(text_count, TEXT_KIND), np.full((text_count, 2), np.nan))


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of cells, with the file and the line that each row was read from."""

    file_name: str  # empty for data from Python
    column_names: tuple[str, ...]  # empty if there is no header
    values: FloatArray  # (rows, columns): a number, NaN if missing, or an index into `texts`
    is_text: NDArray[np.bool_]  # (rows, columns)
    texts: Sequence[str | DataSequence]  # a cell may also hold a list; no entry is used by two columns
    line_numbers: NDArray[np.int64]  # (rows,): each row's line in the file, or 0
    group_keys: NDArray[np.object_] | None = None  # (rows,): as spelled in the file, so that 007 is not 7
    zone_name: str = ""  # of a data frame's timestamps, if they have a time zone
    # `ColumnInterpreter` sets the next four fields.
    meanings: TextMeanings | None = None
    index: OptionalIndex = None
    index_column: int | None = None  # the column whose cells are the index, if the table has it
    warnings: tuple[Diagnostic, ...] = ()
    future: Table | None = None  # the rows of the option `future`, which follow these

    def __len__(self) -> int:
        return len(self.values)

    @property
    def column_count(self) -> int:
        return int(self.values.shape[1])

    def has_column(self, name: str) -> bool:
        """Return whether `name` identifies one of the columns."""
        return find_column_index(self.column_names, name) >= 0

    def get_row_span(self, row_index: int) -> Span | None:
        """Return the file and the line of row `row_index`, or None for data from Python."""
        if not self.file_name:
            return None
        line = int(self.line_numbers[row_index])
        return Span(Source(self.file_name), 0 if line == FORECAST_LINE else line)

    def get_cell(self, row_index: int, column_index: int) -> TableCell:
        """Return the cell at `row_index` and `column_index`, or None if it is missing."""
        value = float(self.values[row_index, column_index])
        if self.is_text[row_index, column_index]:
            return self.texts[int(value)]
        return None if value != value else value

    def to_rows(self) -> list[tuple[TableCell, ...]]:
        """Return a tuple of cells for each row."""
        return [
            tuple(self.get_cell(row_index, column_index) for column_index in range(self.column_count))
            for row_index in range(len(self))
        ]

    def get_column(self, column_index: int) -> list[TableCell]:
        """Return the cells of column `column_index`, with each integer-valued number as an `int`."""
        values = self.values[:, column_index]
        is_text = self.is_text[:, column_index]
        is_integer = (values == np.floor(values)) & (abs(values) < MAX_EXACT_INTEGER)
        cells = values.astype(object)
        cells[is_integer] = values[is_integer].astype(np.int64)
        cells[np.isnan(values)] = None
        cells[is_text] = [self.texts[text_index] for text_index in cells[is_text]]
        return list(cells.tolist())

    def select_rows(self, row_indices: NDArray[np.intp] | slice) -> Table:
        """Return a table of the rows at `row_indices`, which shares `texts` with this one."""
        return Table(
            self.file_name,
            self.column_names,
            self.values[row_indices],
            self.is_text[row_indices],
            self.texts,
            self.line_numbers[row_indices],
            None if self.group_keys is None else self.group_keys[row_indices],
            self.zone_name,
            self.meanings,
            None if self.index is None else self.index.select_rows(row_indices),
            self.index_column,
            self.warnings,
            self.future,
        )

    def copy_without_rows(self) -> Table:
        """Return an empty table with the same file name and columns."""
        return make_empty_table(self.file_name, self.column_names, self.column_count)

    def select_columns(self, columns: ColumnSelection) -> Table:
        """Return a table of `columns`, in that order. Raise `unknown-column` if one does not exist."""
        if columns is None:
            return self
        indices = resolve_column_indices(self.file_name, self.column_names, self.column_count, columns)
        names = tuple(self.column_names[index] for index in indices) if self.column_names else ()
        return copy.replace(
            self,
            column_names=names,
            values=self.values[:, indices],
            is_text=self.is_text[:, indices],
            index_column=indices.index(self.index_column) if self.index_column in indices else None,
        )

    def split_by_column(self, column: str) -> dict[str, Table]:
        """Return a table for each value of `column`, in order of first appearance. Each keeps `column`."""
        keys = self.compute_group_keys(column) if self.group_keys is None else self.group_keys.tolist()
        group_ids = {key: group_id for group_id, key in enumerate(dict.fromkeys(keys))}
        if "" in group_ids:
            row_index = keys.index("")
            message = f"`{column}` in row {row_index + 1} is missing, so the row is in no group"
            raise make_error("bad-group", message, self.get_row_span(row_index))
        row_group_ids = np.fromiter(map(group_ids.__getitem__, keys), np.intp)
        group_ends = np.cumsum(np.bincount(row_group_ids))
        group_rows = np.split(np.argsort(row_group_ids, kind="stable"), group_ends[:-1])
        tables = {
            key: self.select_rows(row_indices).drop_unused_texts()
            for key, row_indices in zip(group_ids, group_rows, strict=False)  # an empty table has no key
        }
        if self.future is None:
            return tables
        futures = split_future(self.future, column, tables)
        return {key: copy.replace(table, future=futures[key]) for key, table in tables.items()}

    def compute_group_keys(self, column: str) -> list[str]:
        """Return each row's cell in `column` as a string, which is empty if the cell is missing."""
        [index] = resolve_column_indices(self.file_name, self.column_names, self.column_count, [column])
        if (abs(self.values[:, index]) >= MAX_EXACT_INTEGER).any():
            message = f"`{column}` has too many digits to distinguish groups as numbers: convert it to text"
            raise make_error("bad-group", message)
        return ["" if cell is None else str(cell) for cell in self.get_column(index)]

    def drop_unused_texts(self) -> Table:
        """Return a copy without unused `texts` or `group_keys`, so that it is small to send or to store."""
        used_indices, new_indices = np.unique(self.values[self.is_text], return_inverse=True)
        values = self.values.copy()
        values[self.is_text] = new_indices
        text_indices = used_indices.astype(np.intp)
        texts = list(map(self.texts.__getitem__, text_indices.tolist()))
        meanings = self.meanings and TextMeanings(*(field[text_indices] for field in self.meanings))
        return copy.replace(self, values=values, texts=texts, group_keys=None, meanings=meanings)


def split_future(future: Table, column: str, groups: Collection[str]) -> dict[str, Table]:
    """Return the rows of `future` for each of `groups`: those with its value of `column`, if there is one."""
    if future.group_keys is None:
        return dict.fromkeys(groups, future)
    tables = future.split_by_column(column)
    for key, table in tables.items():
        if key not in groups:
            message = f"`future` has the group `{key}`, which the data lacks"
            raise make_error("bad-group", message, table.get_row_span(0))
    return dict.fromkeys(groups, future.select_rows(slice(0)).drop_unused_texts()) | tables


def make_empty_table(file_name: str, column_names: tuple[str, ...], column_count: int) -> Table:
    """Return a table with `column_count` columns and no rows."""
    shape = (0, column_count)
    return Table(file_name, column_names, np.zeros(shape), np.zeros(shape, bool), (), np.zeros(0, np.int64))


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return the rows of all `tables`, under the file name and the column names of the first."""
    value_blocks = []
    texts: list[str | DataSequence] = []
    for table in tables:
        value_blocks.append(np.where(table.is_text, table.values + len(texts), table.values))
        texts += table.texts
    key_blocks = [table.group_keys for table in tables if table.group_keys is not None]
    meanings = None
    if any(table.meanings for table in tables):
        blocks = [table.meanings or make_plain_meanings(len(table.texts)) for table in tables]
        meanings = TextMeanings(*map(np.concatenate, zip(*blocks, strict=True)))
    indices = [table.index for table in tables if table.index is not None]
    return copy.replace(
        tables[0],
        meanings=meanings,
        index=concatenate_indices(indices) if len(indices) == len(tables) else None,
        values=np.concatenate(value_blocks),
        is_text=np.concatenate([table.is_text for table in tables]),
        texts=texts,
        line_numbers=np.concatenate([table.line_numbers for table in tables]),
        group_keys=np.concatenate(key_blocks) if key_blocks else None,
    )


def flatten_column_levels(levels: Sequence[Sequence[str]]) -> list[str]:
    """Return one name for each column, from its name at each of `levels`, joined by `_`.

    A level that has one name for all columns, such as the ticker of a single stock, is left out.
    """
    varying_levels = [level for level in levels if len(set(filter(None, level))) > 1] or levels[:1]
    return ["_".join(filter(None, names)) for names in zip(*varying_levels, strict=True)]


def find_column_index(column_names: Sequence[str], name: str) -> int:
    """Return the index of `name` in `column_names`, or -1 unless exactly one column matches.

    If no name matches exactly, the comparison ignores case and treats a space as `_`.
    """
    matches = [index for index, candidate in enumerate(column_names) if candidate == name]
    matches = matches or _find_inexact_matches(column_names, name)
    return matches[0] if len(matches) == 1 else -1


def _find_inexact_matches(column_names: Sequence[str], name: str) -> list[int]:
    normalized_name = _normalize_column_name(name)
    return [
        index
        for index, candidate in enumerate(column_names)
        if _normalize_column_name(candidate) == normalized_name
    ]


def _normalize_column_name(name: str) -> str:
    # A program's identifiers are in NFKC form, and NumPy writes "# " before its header.
    return unicodedata.normalize("NFKC", name.removeprefix("# ")).casefold().replace(" ", "_")


def resolve_column_indices(
    file_name: str, column_names: Sequence[str], column_count: int, columns: Sequence[str | int] | str
) -> list[int]:
    """Return the index of each of `columns`. Raise `unknown-column`, at `file_name`, if one has none."""
    span = Span(Source(file_name), 0) if file_name else None
    indices = []
    for column in [columns] if isinstance(columns, str) else columns:
        index = find_column_index(column_names, column) if isinstance(column, str) else column
        if not isinstance(index, int) or not 0 <= index < column_count:
            raise make_error("unknown-column", _describe_unknown_column(column_names, str(column)), span)
        indices.append(index)
    if not indices:
        raise make_error("unknown-column", "`columns` is empty: name at least one column", span)
    return indices


def describe_column(column_names: Sequence[str], index: int, column_count: int) -> str:
    """Return the phrase for column `index` in messages. Saved states contain these phrases."""
    if column_names and column_names[index]:
        return f"column `{column_names[index]}`"
    return f"column {index + 1}" if column_count > 1 else ""


def format_column_names(column_names: Sequence[str]) -> str:
    """Return `column_names` as a comma-separated list for a message, abridged if it is long."""
    listing = ", ".join(f"`{name}`" for name in column_names[:MAX_LISTED_COLUMN_NAMES])
    return listing + ", ..." if len(column_names) > MAX_LISTED_COLUMN_NAMES else listing


def _describe_unknown_column(column_names: Sequence[str], name: str) -> str:
    """Return the reason why `name` does not identify one of `column_names`."""
    if len(_find_inexact_matches(column_names, name)) > 1:
        return f"several columns are named `{name}`: give each a unique name"
    if not column_names:
        return f"there is no column `{name}`: the columns have no names"
    return f"there is no column `{name}`: the columns are {format_column_names(column_names)}"
