"""Rejects a row that summarizes the other rows, since it is not an observation."""

import re

import numpy as np
from numpy.typing import NDArray

from planppl.data.cell_kinds import DATE_KIND
from planppl.data.table import Table
from planppl.diagnostics import Error, make_error
from planppl.ir.prng import FloatArray

FOOTER_ROW_COUNT = 5  # the rows at the end of a batch that are searched for a labeled total or mean
LABELED_TOLERANCE = 1e-3  # relative; within it, a cell of a labeled row equals its statistic
UNLABELED_TOLERANCE = 1e-4  # relative; it allows for rounding, in a column that has fractions
MIN_ROW_COUNT = 6  # of a table in which a row is a total by its values alone
MIN_SUM_COLUMNS = 2  # that hold the sums in such a row
MAX_COLUMNS_PER_SUM = 10  # in a wide table, two columns match by coincidence, so more must

_FOOTER_LABEL = r"(?i)\W*(?:(?P<total>(grand )?(total|sum))|average|mean)s?\b"


class TotalsChecker:
    """Checks the successive batches of one interpreted table."""

    def __init__(self) -> None:
        self._row_count = 0
        self._first_row: Table | None = None
        self._last_row: Table | None = None  # the latest that is not entirely missing
        # For each column: the sum of its numbers, and the counts of its numbers, nonzeros and fractions.
        self._statistics: FloatArray = np.zeros((4, 0))

    def add_rows(self, table: Table) -> None:
        """Record `table`. Raise `bad-table` if one of its last rows is labeled as a statistic, and is one."""
        if not len(table):
            return
        if self._statistics.shape[1] != table.column_count:  # later lines of JSON may have more keys
            self._statistics = np.zeros((4, table.column_count))
            self._first_row = table.select_rows(slice(1))
            self._row_count = 0
        for row_index in range(max(0, len(table) - FOOTER_ROW_COUNT), len(table)) if table.texts else ():
            self._reject_labeled_row(table, row_index)
        self._statistics += _compute_statistics(table)
        self._row_count += len(table)
        occupied_rows = np.flatnonzero(~np.isnan(table.values).all(1))
        if len(occupied_rows):
            self._last_row = table.select_rows(occupied_rows[-1:])

    def ends_with_total(self) -> bool:
        """Return whether the last row so far that is not entirely missing holds the sums of the others."""
        return self._is_total(self._last_row)

    def finish_input(self) -> None:
        """Raise `bad-table` if the first or the last row holds the sums of the others."""
        for row, others in (self._first_row, "below"), (self._last_row, "above"):
            if row is not None and self._is_total(row):
                raise _make_summary_error(row, 0, f"total of the rows {others} it")

    def _is_total(self, row: Table | None) -> bool:
        if row is None or self._row_count < MIN_ROW_COUNT:
            return False
        own_statistics = _compute_statistics(row)
        sums, _, nonzero_counts, fraction_counts = self._statistics - own_statistics
        numbers = own_statistics[0]
        tolerances: FloatArray = np.where(fraction_counts > 0, UNLABELED_TOLERANCE, 0.0) * abs(numbers)
        with np.errstate(all="ignore"):
            is_close: NDArray[np.bool_] = abs(numbers - sums) <= tolerances
        sum_count = np.count_nonzero(is_close[(numbers != 0) & (nonzero_counts > 1)])
        required_count = max(MIN_SUM_COLUMNS, own_statistics[1].sum() // MAX_COLUMNS_PER_SUM)
        return bool(sum_count >= required_count) and not _has_date(row)

    def _reject_labeled_row(self, table: Table, row_index: int) -> None:
        first_column = int(np.isnan(table.values[row_index]).argmin())
        first_cell = table.get_cell(row_index, first_column)
        label = re.match(_FOOTER_LABEL, first_cell) if isinstance(first_cell, str) else None
        if label is None:
            return
        sums, counts, _, _ = self._statistics + _compute_statistics(table.select_rows(slice(row_index)))
        numbers, is_number, _, _ = _compute_statistics(table.select_rows(slice(row_index, row_index + 1)))
        with np.errstate(all="ignore"):
            errors: FloatArray = abs(numbers - (sums if label["total"] else sums / counts))
        is_close: NDArray[np.bool_] = errors < LABELED_TOLERANCE * abs(numbers)
        matches = (is_close & (counts > 1))[is_number > 0]
        if matches.any() and (label["total"] or matches.all()):
            statistic = "total" if label["total"] else "mean"
            raise _make_summary_error(table, row_index, f"{statistic} of the rows above it")


def reject_total_rows(table: Table) -> None:
    """Raise `bad-table` if the complete, interpreted `table` has a row that summarizes the others."""
    checker = TotalsChecker()
    checker.add_rows(table)
    checker.finish_input()


def _compute_statistics(table: Table) -> FloatArray:
    """Return the rows of `TotalsChecker._statistics` for `table`. An infinite cell counts as no number."""
    is_number = np.isfinite(table.values) & ~table.is_text
    numbers = np.where(is_number, table.values, 0.0).T.copy()  # so that each column is contiguous
    with np.errstate(over="ignore", invalid="ignore"):
        sums = numbers.sum(1)
    counts = [np.count_nonzero(mask, axis=1) for mask in (is_number.T, numbers, np.floor(numbers) != numbers)]
    return np.array([sums, *counts], float)


def _has_date(row: Table) -> bool:
    text_indices = row.values[row.is_text].astype(np.intp)
    return row.meanings is not None and bool((row.meanings.kinds[text_indices] <= DATE_KIND).any())


def _make_summary_error(table: Table, row_index: int, statistic: str) -> Error:
    subject = "this row" if table.file_name else "a row at one end of the data"
    return make_error(
        "bad-table", f"{subject} holds the {statistic}: delete it", table.get_row_span(row_index)
    )
