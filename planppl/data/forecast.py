"""Builds the forecast rows that follow a table: from a count, or from a table of future covariates."""

import copy

import numpy as np

from planppl.data.cell_kinds import DATE_KIND, MAX_DATA_NESTING_DEPTH
from planppl.data.conversion import convert_outer_level
from planppl.data.row_order import describe_index
from planppl.data.table import (
    FORECAST_LINE,
    DataSequence,
    Table,
    TextMeanings,
    concatenate_tables,
    find_column_index,
    format_column_names,
    make_plain_meanings,
)
from planppl.diagnostics import make_error
lazy from planppl.data.time_index import TimeIndex, continue_index

MAX_FORECAST_ROWS = 10_000_000  # it bounds the memory that one option can request

type Forecast = int | Table  # a number of rows of missing cells, or the rows of the option `future`


def check_forecast_length(row_count: int) -> None:
    """Raise `data-too-large` unless `row_count` is between 0 and `MAX_FORECAST_ROWS`."""
    if not 0 <= row_count <= MAX_FORECAST_ROWS:
        message = f"a forecast is limited to {MAX_FORECAST_ROWS:,} rows, got {row_count:,}"
        raise make_error("data-too-large", message)


def build_forecast_rows(
    data: Table, index: TimeIndex | None, forecast: Forecast, is_selection: bool
) -> Table:
    """Return the rows of `forecast` with the columns of `data`, and with labels that continue `index`.

    `is_selection` tells that the source of `data` may have further columns, which `forecast` may have too.
    """
    row_count = len(forecast) if isinstance(forecast, Table) else forecast
    check_forecast_length(row_count)
    shape = (row_count, data.column_count)
    rows = Table(
        data.file_name,
        data.column_names,
        np.full(shape, np.nan),
        np.zeros(shape, bool),
        (),
        np.full(row_count, FORECAST_LINE),
        meanings=make_plain_meanings(0),
        index_column=data.index_column,
    )
    if isinstance(forecast, Table):
        rows = _copy_future_cells(forecast, rows, index, is_selection)
    if index is not None and rows.index is None:
        rows = _fill_index_column(copy.replace(rows, index=continue_index(index, row_count)))
    return _fill_list_columns(rows, data)


def repeat_rows(table: Table, row_count: int) -> Table:
    """Return `row_count` rows that cycle through `table`, with no index. A regular index column continues."""
    rows = table.select_rows(np.arange(row_count) % len(table))
    if table.index is not None and row_count > len(table):
        later_index = continue_index(table.index, row_count - len(table))
        if not np.isnan(later_index.instants).any():
            later_rows = copy.replace(rows.select_rows(slice(len(table), None)), index=later_index)
            rows = concatenate_tables([table, _fill_index_column(later_rows)])
    meanings = rows.meanings or make_plain_meanings(len(rows.texts))
    return copy.replace(rows, meanings=meanings, index=None, index_column=None)


def _copy_future_cells(future: Table, rows: Table, index: TimeIndex | None, is_selection: bool) -> Table:
    """Return the missing `rows` with the cells of `future`, matched by name or else by position."""
    columns = list(range(future.column_count))
    future_index = None
    if future.column_names or future.column_count != rows.column_count:
        columns = [find_column_index(rows.column_names, name) for name in future.column_names]
    if index is not None and future.index is not None:
        is_same_column = not index.name or find_column_index([index.name], future.index.name) == 0
        future_index = future.index if is_same_column or future.index_column is None else None
    unknown_names = [
        name
        for position, (name, column) in enumerate(zip(future.column_names, columns, strict=False))
        if column < 0 and not (future_index is not None and position == future.index_column)
    ]
    if (unknown_names and not is_selection) or (future_index is None and max(columns, default=-1) < 0):
        message = (
            f"the columns of `future` must be among the data's ({format_column_names(rows.column_names)}), "
            f"but it has {format_column_names(unknown_names) or 'no column names'}"
        )
        raise make_error("unknown-column", message, future.get_row_span(0) if len(future) else None)
    for position, column in enumerate(columns):
        if column >= 0:
            rows.values[:, column] = future.values[:, position]
            rows.is_text[:, column] = future.is_text[:, position]
    if index is not None and future_index is not None:
        _require_later_labels(future, future_index, index)
    return copy.replace(
        rows,
        file_name=future.file_name,
        texts=future.texts,
        line_numbers=future.line_numbers if future.file_name else rows.line_numbers,
        meanings=future.meanings or make_plain_meanings(len(future.texts)),
        index=future_index,
        warnings=future.warnings,
    )


def _require_later_labels(future: Table, future_index: TimeIndex, index: TimeIndex) -> None:
    latest_instant = np.fmax.reduce(index.instants, initial=-np.inf)
    early_rows = np.flatnonzero(future_index.instants <= latest_instant)
    if len(early_rows):
        message = (
            f"the rows of `future` must come after the data's by {describe_index(index)}, but "
            f"{future_index.format_label(int(early_rows[0]))} does not"
        )
        raise make_error("bad-index", message, future.get_row_span(int(early_rows[0])))


def _fill_index_column(rows: Table) -> Table:
    """Return `rows` with their labels in the index column, so that a model can compute with them."""
    index, column = rows.index, rows.index_column
    if index is None or column is None:
        return rows
    if index.style == "number":
        rows.values[:, column] = index.instants
        return rows
    labeled_rows = np.flatnonzero(~np.isnan(index.instants))
    labeled_index = index.select_rows(labeled_rows)
    rows.values[labeled_rows, column] = len(rows.texts) + np.arange(len(labeled_rows))
    rows.is_text[labeled_rows, column] = True
    meanings = TextMeanings(np.full(len(labeled_rows), DATE_KIND), labeled_index.times)
    return _append_texts(rows, list(map(str, labeled_index.format_labels())), meanings)


def _fill_list_columns(rows: Table, data: Table) -> Table:
    """Return `rows` with a list of missing cells where they are missing and the last of `data` has a list."""
    for column in range(data.column_count) if len(data) else ():
        if isinstance(cell := data.get_cell(len(data) - 1, column), DataSequence):
            is_missing = np.isnan(rows.values[:, column])
            rows.values[is_missing, column] = len(rows.texts)
            rows.is_text[is_missing, column] = True
            rows = _append_texts(rows, [make_missing_like(cell)], make_plain_meanings(1))
    return rows


def _append_texts(rows: Table, texts: list[str | DataSequence], meanings: TextMeanings) -> Table:
    assert rows.meanings is not None
    fields = (np.concatenate(pair) for pair in zip(rows.meanings, meanings, strict=True))
    return copy.replace(rows, texts=[*rows.texts, *texts], meanings=TextMeanings(*fields))


def make_missing_like(sequence: DataSequence, depth: int = 0) -> DataSequence:
    """Return a sequence with the structure of `sequence`, in which every scalar is missing."""
    items = [
        make_missing_like(item, depth + 1)
        if isinstance(item, DataSequence) and depth < MAX_DATA_NESTING_DEPTH
        else None
        for item in map(convert_outer_level, sequence.items)
    ]
    return DataSequence(items, sequence.names)
