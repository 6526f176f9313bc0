"""Orders the rows of one series by its index, and reports what is irregular about that index."""

import copy

import numpy as np
from numpy.typing import NDArray

from planppl.data.table import Table
from planppl.diagnostics import Diagnostic, make_error
lazy from planppl.data.time_index import Frequency, TimeIndex, infer_frequency


def order_rows(table: Table, is_sort_requested: bool, reports_problems: bool = True) -> Table:
    """Return `table` sorted by its index if `is_sort_requested`, and otherwise reversed if it descends.

    It adds `reversed-index` to the table's warnings and, if `reports_problems`, `unsorted-index` and
    `irregular-index`.
    """
    if (index := table.index) is None:
        return table
    labeled_rows = np.flatnonzero(~np.isnan(index.instants))
    intervals = np.diff(index.instants[labeled_rows])
    warnings = []
    if (intervals < 0).any():
        if is_sort_requested:
            table = table.select_rows(_find_sorted_order(table, index))
        elif (intervals <= 0).all():
            message = f"the rows are newest first by {describe_index(index)}, so they were read oldest first"
            warnings.append(_make_warning("reversed-index", message, table, 0))
            table = table.select_rows(slice(None, None, -1))
        elif reports_problems:
            warnings.append(make_unsorted_warning(table, int(labeled_rows[1:][intervals < 0][0])))
    if reports_problems:
        assert table.index is not None
        warnings += find_irregularities(table, table.index, infer_frequency(table.index))
    return copy.replace(table, warnings=(*table.warnings, *warnings))


def describe_index(index: TimeIndex) -> str:
    """Return a noun phrase for `index` in messages."""
    return f"the index `{index.name}`" if index.name else "the index"


def _make_warning(code: str, message: str, table: Table, row_index: int) -> Diagnostic:
    return Diagnostic(code, message, table.get_row_span(row_index), "warning")


def make_unsorted_warning(table: Table, row_index: int) -> Diagnostic:
    """Return the warning for row `row_index` of `table`, whose label is before that of an earlier row."""
    assert table.index is not None
    message = (
        f"{describe_index(table.index)} is not in order at {table.index.format_label(row_index)}, and the "
        "rows were read as they are: `--index COLUMN` sorts a file, and `--index none` accepts its order"
    )
    return _make_warning("unsorted-index", message, table, row_index)


def _find_sorted_order(table: Table, index: TimeIndex) -> NDArray[np.intp]:
    """Return the stable order of the rows. One that is entirely missing stays after its predecessor."""
    is_unlabeled = np.isnan(index.instants)
    is_unsortable = is_unlabeled & ~np.isnan(table.values).all(1)
    if is_unsortable.any():
        row_index = int(is_unsortable.argmax())
        message = f"row {row_index + 1} has no value of {describe_index(index)}, so it cannot be sorted"
        raise make_error("bad-index", message, table.get_row_span(row_index))
    labeled_rows = np.maximum.accumulate(np.where(is_unlabeled, 0, np.arange(len(index))))
    return np.argsort(np.nan_to_num(index.instants[labeled_rows], nan=-np.inf), kind="stable")


def find_irregularities(table: Table, index: TimeIndex, frequency: Frequency | None) -> list[Diagnostic]:
    """Return `irregular-index` if `index` has unlabeled rows, or lacks or repeats a period of `frequency`.

    The last rows of `index` are those of `table`, which tells whether each has cells. A problem before
    those is not reported.
    """
    earlier_count = len(index) - len(table)
    problems: list[tuple[int, str]] = []  # each with its first row
    is_unlabeled = np.isnan(index.instants)
    undated_rows = np.flatnonzero(is_unlabeled[earlier_count:] & ~np.isnan(table.values).all(1))
    if len(undated_rows):
        problems.append(
            (earlier_count + int(undated_rows[0]), f"no valid value in {_count(len(undated_rows), 'row')}")
        )
    if frequency is not None:
        rows = np.flatnonzero(~is_unlabeled)
        rows = rows[np.argsort(index.instants[rows], kind="stable")]
        steps = frequency.count_steps(index.select_rows(rows))
        is_new = rows[1:] >= earlier_count
        # A row with no label between two others stands for one period.
        filled_counts = np.diff(np.cumsum(is_unlabeled)[rows]).clip(0)
        missing_counts = np.where(is_new, steps - 1 - filled_counts, 0).clip(0)
        if missing_counts.any():
            row = int(rows[1:][missing_counts > 0][0])
            periods = _count(int(missing_counts.sum()), "missing period")
            problems.append((row, f"{periods}, the first before {index.format_label(row)}"))
        if len(repeats := rows[1:][is_new & (steps == 0)].tolist()):
            duplicates = _count(len(repeats), "duplicate")
            problems.append((repeats[0], f"{duplicates}, the first at {index.format_label(repeats[0])}"))
    if not problems:
        return []
    message = (
        f"{describe_index(index)} has {', and '.join(text for _, text in problems)}: "
        "the model gets only the rows that are present, one at a time"
    )
    return [_make_warning("irregular-index", message, table, int(problems[0][0]) - earlier_count)]


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
