"""Runs consecutive calls of `Stream.step` on an exact model, and defers their bookkeeping."""

from typing import Self

from planppl.api.streaming.state_guard import StateGuard
from planppl.data.conversion import DataSequence
from planppl.data.row_encoder import RowEncoder
from planppl.inference.streaming.resident_filter import ResidentFilter
from planppl.inference.streaming.series_filter import SeriesFilter

MIN_RUN_ROWS = 16  # the capacity of a first run
MAX_RUN_ROWS = 1024  # it trades the fixed cost of a run against the latency of the row that ends it
RUN_GROWTH_FACTOR = 4  # from the length of one run to the capacity of the next
MIN_USEFUL_RUN_ROWS = 3  # a shorter run costs more than it saves
SHORT_RUNS_PER_BACKOFF_ROW = 6  # a few consecutive ones are normal, while steps are traced and compiled
MAX_BACKOFF_ROWS = 64  # that are filtered in the general way between short runs


class RunSchedule:
    """Chooses when a stream starts a run, and its `capacity` in rows, from the lengths of earlier runs."""

    def __init__(self) -> None:
        self.capacity = MIN_RUN_ROWS
        self._short_run_count = 0  # since the last useful one
        self._remaining_row_count = 0

    def count_row(self) -> bool:
        """Record a row that was filtered in the general way, and return whether a run is due."""
        self._remaining_row_count -= 1
        return self._remaining_row_count < 0

    def record_run(self, row_count: int) -> None:
        """Record that a run has ended after `row_count` rows."""
        self.capacity = min(max(RUN_GROWTH_FACTOR * row_count, MIN_RUN_ROWS), MAX_RUN_ROWS)
        self._short_run_count = 0 if row_count >= MIN_USEFUL_RUN_ROWS else self._short_run_count + 1
        self._remaining_row_count = min(self._short_run_count // SHORT_RUNS_PER_BACKOFF_ROW, MAX_BACKOFF_ROWS)


class ResidentRun:
    """Rows of which `series` and `state_guard` learn only at `commit_rows`."""

    def __init__(
        self,
        series: SeriesFilter,
        state_guard: StateGuard,
        encoder: RowEncoder,
        resident_filter: ResidentFilter,
    ) -> None:
        self._series = series
        self._state_guard = state_guard
        self._encoder = encoder
        self._is_open = True
        self.resident_filter = resident_filter

    @classmethod
    def try_start(
        cls, series: SeriesFilter, state_guard: StateGuard, latest_row: object, max_row_count: int
    ) -> Self | None:
        """Return a run of rows like `latest_row`, which `series` has just filtered, or None."""
        inputs = series.settings.inputs
        capacity = state_guard.count_acceptable_rows(max_row_count)
        if not (capacity and ResidentFilter.is_applicable(series)):
            return None
        encoder = RowEncoder.try_create(
            inputs.cells,
            series.stream_index,
            inputs.loader.interpreter,
            latest_row,
            inputs.columns,
            capacity,
            series.index.min_ordered_instant,
        )
        if encoder is None:
            return None
        if (resident_filter := ResidentFilter.try_create(series)) is None:
            encoder.release_rows(0)
            return None
        return cls(series, state_guard, encoder, resident_filter)

    def try_filter_row(self, row: object) -> bool:
        """Filter `row` and return True, or else return False, after which the run must end."""
        if not self._is_open:
            return False
        self._is_open = False  # so that an interrupt ends the run
        try:
            self._is_open = self._encoder.try_append_row(row) and self.resident_filter.try_filter_row()
        except Exception:  # the general way raises it again, as an error of the stream
            return False
        return self._is_open

    def commit_rows(self) -> None:
        """End the run, and give its rows to the series, its index and the state guard."""
        released = self._encoder.release_rows(self.resident_filter.row_count)
        self.resident_filter.commit_rows(released[1] if released else DataSequence([]))
        if released:
            self._series.index.add_rows(released[0])
            self._state_guard.add_rows(released[0])
