"""Tracks the index of one series of a stream: its order, its frequency and the labels of its rows."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from planppl.data.forecast import Forecast, build_forecast_rows
from planppl.data.row_order import describe_index, find_irregularities, make_unsorted_warning
from planppl.data.table import DataSequence, Table
from planppl.data.time_index import TimeIndex, concatenate_indices, infer_frequency
from planppl.diagnostics import Diagnostic, make_error

CONTEXT_LABEL_COUNT = 256  # the latest distinct labels, from which the frequency is inferred
CHECK_INTERVAL_ROWS = 256  # between the searches for missing periods, which cost too much for every row
MIN_REVERSED_LABELS = 3  # the first distinct labels of a stream that, if they descend, stop it
MAX_ROWS_AT_LAST_LABEL = 10_000  # whose digests a saved state keeps

type RecordConverter = Callable[[Sequence[DataSequence]], Table]


class SavedIndex(NamedTuple):
    """What a saved state keeps of the index of one series."""

    context: TimeIndex  # the latest labels
    index_column: int | None
    last_row_digests: Sequence[str]  # of the rows that have the last label


def _digest_rows(table: Table) -> list[str]:
    return [hashlib.sha256(ascii(row).encode()).hexdigest()[:16] for row in table.to_rows()]


def _find_last_instant(index: TimeIndex) -> float:
    """Return the instant of the last row of `index` that has one, or NaN."""
    instants = index.instants
    if len(instants) and instants[-1] == instants[-1]:
        return float(instants[-1])
    labeled_instants = instants[~np.isnan(instants)]
    return float(labeled_instants[-1]) if len(labeled_instants) else np.nan


class StreamIndex:
    """The index of the rows that one series has consumed, after those of the state `saved`."""

    def __init__(self, saved: SavedIndex | None = None) -> None:
        self._saved = saved
        self._context = saved.context if saved else None  # the labels before `_unchecked_rows`
        self._index_column = saved.index_column if saved else None
        self._unchecked_rows: list[Table] = []
        self._unchecked_count = 0
        self._deferred_records: list[DataSequence] = []  # the latest rows, which are in no table yet
        self._convert_records: RecordConverter | None = None
        self._label_blocks: list[TimeIndex] = []  # of the latest checked rows of this run
        self._last_instant = _find_last_instant(saved.context) if saved else np.nan
        self._saved_instant = self._last_instant
        self._last_row_digests = list(saved.last_row_digests) if saved else []
        self._last_row: Table | None = None
        self._descent_count: int | None = None if saved else 0  # None once the labels have risen
        self._warnings: dict[str, Diagnostic] = {}  # the first of each code
        self.row_count = 0  # of this run
        self.max_label_count: int | None = None  # beyond it, the labels of the oldest rows are discarded

    @property
    def has_index(self) -> bool:
        return self._context is not None

    @property
    def min_ordered_instant(self) -> float:
        """The least instant of a next row that passes every check of order and repetition, or else NaN."""
        if self._descent_count is not None:
            return np.nan
        is_at_saved_label = self._last_instant <= self._saved_instant
        return math.nextafter(self._saved_instant, math.inf) if is_at_saved_label else self._last_instant

    def count_repeated_rows(self, table: Table) -> tuple[int, int]:
        """Return how many rows of `table` the resumed state has already passed, and the first of them."""
        if self._saved is None or table.index is None:
            return 0, 0
        is_repeated = table.index.instants < self._saved_instant
        if len(tied_rows := np.flatnonzero(table.index.instants == self._saved_instant)):
            saved_digests = set(self._saved.last_row_digests)
            is_repeated[tied_rows] = [
                digest in saved_digests for digest in _digest_rows(table.select_rows(tied_rows))
            ]
        return int(is_repeated.sum()), int(is_repeated.argmax()) if len(table) else 0

    def check_order(self, table: Table, is_sort_requested: bool) -> list[Diagnostic]:
        """Return any new warning about the order of `table`, the next rows.

        Raise an `Error` if only sorting, which a stream cannot do, would give the right order.
        """
        if table.index is None or not len(table):
            return []
        if (
            len(table) == 1
            and self._descent_count is None
            and not table.index.instants[0] < self._last_instant
        ):
            return []
        rows = np.flatnonzero(~np.isnan(table.index.instants))
        intervals = np.diff(table.index.instants[rows], prepend=self._last_instant)
        descents = rows[intervals < 0]
        if self._descent_count is not None:
            ascents = rows[intervals > 0]
            leading_descents = descents[descents < ascents[0]] if len(ascents) else descents
            descent_count = self._descent_count + len(leading_descents)
            is_reversed = descent_count + 1 >= MIN_REVERSED_LABELS
            self._descent_count = None if len(ascents) else descent_count
            if is_reversed:
                message = (
                    f"the rows are newest first by {describe_index(table.index)}, and a stream cannot "
                    "reverse them: pass the file with `--data FILE`, or keep this order with `--index none`"
                )
                raise make_error("reversed-index", message, table.get_row_span(int(descents[0])))
        if not len(descents):
            return []
        if is_sort_requested:
            message = (
                f"{describe_index(table.index)} goes back to {table.index.format_label(int(descents[0]))}, "
                "after later rows that the stream has already filtered"
            )
            raise make_error("bad-index", message, table.get_row_span(int(descents[0])))
        if "unsorted-index" in self._warnings:
            return []
        return [self._warnings.setdefault("unsorted-index", make_unsorted_warning(table, int(descents[0])))]

    def defer_row(self, record: DataSequence, instant: float, convert_records: RecordConverter) -> None:
        """Do as `add_rows` for `record`, whose label `instant` is at least `min_ordered_instant`.

        `convert_records` makes a table of such rows later, many at once.
        """
        records = self._deferred_records
        is_alike = not records or (records[0].names, len(records[0].items)) == (
            record.names,
            len(record.items),
        )
        if not is_alike or len(records) >= CHECK_INTERVAL_ROWS:
            self._add_deferred_rows()
        self._deferred_records.append(record)
        self._convert_records, self._last_instant = convert_records, instant
        self.row_count += 1

    def _add_deferred_rows(self) -> None:
        if (records := self._deferred_records) and self._convert_records:
            self._deferred_records = []
            self.row_count -= len(records)
            self.add_rows(self._convert_records(records))

    def add_rows(self, rows: Table | int) -> None:
        """Record the next `rows`, which the series has consumed: a table, or a number of other rows."""
        self._add_deferred_rows()
        if isinstance(rows, Table) and rows.index is not None and self._context is None:
            self._context = rows.index.select_rows(slice(0))
            self._label_blocks = [self._make_unlabeled(min(self.row_count, CONTEXT_LABEL_COUNT))]
        count = rows if isinstance(rows, int) else len(rows)
        self.row_count += count
        if self._context is None or not count:
            return
        if not isinstance(rows, Table) or rows.index is None:
            self._check_rows()
            self._label_blocks.append(self._make_unlabeled(count))
            self._discard_old_labels()
            return
        self._unchecked_rows.append(rows)
        self._unchecked_count += count
        if (instant := _find_last_instant(rows.index)) == instant:
            self._last_instant = instant
        if self._unchecked_count >= CHECK_INTERVAL_ROWS:
            self._check_rows()

    def _make_unlabeled(self, row_count: int) -> TimeIndex:
        assert self._context is not None
        return copy.replace(self._context, times=np.full((row_count, 2), np.nan))

    def _check_rows(self) -> None:
        """Search the unchecked rows for irregularities, and move their labels to the context."""
        self._add_deferred_rows()
        tables = self._unchecked_rows
        if not tables or self._context is None:
            return
        labels = concatenate_indices([table.index for table in tables if table.index is not None])
        index = concatenate_indices([self._context, labels])
        if "irregular-index" not in self._warnings:
            rows = copy.replace(
                tables[0],
                values=np.concatenate(
                    [np.fmax.reduce(table.values, axis=1, keepdims=True) for table in tables]
                ),
                line_numbers=np.concatenate([table.line_numbers for table in tables]),
            )
            for warning in find_irregularities(rows, index, infer_frequency(index)):
                self._warnings[warning.code] = warning
        if _find_last_instant(self._context) != self._last_instant:
            self._last_row_digests = []
        for table in tables:
            assert table.index is not None
            if len(last_rows := np.flatnonzero(table.index.instants == self._last_instant)):
                self._last_row_digests += _digest_rows(table.select_rows(last_rows[-MAX_ROWS_AT_LAST_LABEL:]))
        del self._last_row_digests[:-MAX_ROWS_AT_LAST_LABEL]
        distinct_rows = np.flatnonzero(np.diff(index.instants, append=np.nan) != 0)
        self._context = index.select_rows(distinct_rows[-CONTEXT_LABEL_COUNT:])
        self._index_column = tables[-1].index_column
        self._last_row = tables[-1].select_rows(np.array([len(tables[-1]) - 1])).drop_unused_texts()
        self._unchecked_rows, self._unchecked_count = [], 0
        self._label_blocks.append(labels)
        self._discard_old_labels(len(labels))

    def _discard_old_labels(self, min_count: int = 0) -> None:
        """Apply `max_label_count`, but keep `min_count` labels. It lets twice as many accumulate."""
        if self.max_label_count is not None:
            count = max(self.max_label_count, min_count)
            if sum(map(len, self._label_blocks)) > 2 * count:
                labels = concatenate_indices(self._label_blocks)
                self._label_blocks = [labels.select_rows(np.arange(len(labels) - count, len(labels)))]

    def get_latest_labels(self, count: int) -> TimeIndex | None:
        """Return the labels of the latest `count` rows of this run, or None if it lacks some."""
        self._add_deferred_rows()
        blocks: list[TimeIndex] = []
        label_count = 0
        candidates = [
            *self._label_blocks,
            *(table.index for table in self._unchecked_rows if table.index is not None),
        ]
        while candidates and (label_count < count or not blocks):
            blocks.append(candidates.pop())
            label_count += len(blocks[-1])
        if self._context is None or label_count < count:
            return None
        labels = concatenate_indices([self._context.select_rows(slice(0)), *reversed(blocks)])
        return labels.select_rows(slice(label_count - count, None))

    def list_warnings(self) -> list[Diagnostic]:
        """Return the warnings about the rows so far."""
        self._check_rows()
        warnings = list(self._warnings.values())
        last_row = self._last_row
        if warnings or last_row is None or last_row.index is None:
            return warnings
        if np.isnan(last_row.values).all() and np.isnan(last_row.index.instants).all():
            message = "the last row has no date and no other cell: a stream does not take that as padding"
            warnings.append(Diagnostic("irregular-index", message, last_row.get_row_span(0), "warning"))
        return warnings

    def add_forecast(self, template: Table, forecast: Forecast, is_selection: bool) -> Table:
        """Return `build_forecast_rows` for data that ends as `template` does, and add their labels."""
        self._check_rows()
        data = copy.replace(template, index_column=self._index_column)
        rows = build_forecast_rows(data, self._context, forecast, is_selection)
        self.row_count += len(rows)
        if rows.index is not None:
            self._label_blocks.append(rows.index)
        return rows

    def export_state(self) -> SavedIndex | None:
        """Return what a resumed run needs, or None if the series has no index."""
        self._check_rows()
        if self._context is None:
            return None
        return SavedIndex(self._context, self._index_column, self._last_row_digests)
