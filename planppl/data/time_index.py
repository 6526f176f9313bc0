"""Defines `TimeIndex`, the label of each row of a series, and infers and continues its frequency."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.data.cell_kinds import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND
from planppl.data.date_literals import convert_datetime
from planppl.ir.prng import FloatArray

type LabelStyle = Literal["date", "timestamp", "number"]
# "elapsed" counts microseconds, or the units of a numeric index. The others count local calendar periods.
type PeriodUnit = Literal["elapsed", "day", "business day", "month"]
type MonthAnchor = Literal["day", "first business day", "last business day"]

NUMBER_DECIMALS = 9  # the differences of a numeric index are rounded to these, to remove rounding errors
MAX_LABEL_MICROSECONDS = 253_402_300_800e6  # the end of the year 9999
_LAST_DAY = 30  # as an offset from the first of a month; it is clipped to the month's length


@dataclass(frozen=True, eq=False)
class TimeIndex:
    """The time of each row: a date, a timestamp or a number. A row may have none."""

    name: str  # of its column
    style: LabelStyle
    times: FloatArray  # a times array as in `dates`; a numeric index has its numbers in place of instants
    zone: tzinfo | None = None  # if it is known, forecast rows follow its daylight saving

    def __len__(self) -> int:
        return len(self.times)

    @property
    def instants(self) -> FloatArray:
        """The sort key of each row, or NaN if it has no label."""
        return self.times[:, 0]

    @property
    def local_times(self) -> FloatArray:
        """The wall-clock time of each row in microseconds since 1970, or NaN."""
        offsets: FloatArray = np.nan_to_num(self.times[:, 1])
        return self.instants + offsets

    def select_rows(self, rows: NDArray[np.intp] | NDArray[np.bool_] | slice) -> TimeIndex:
        """Return the index of `rows`."""
        return TimeIndex(self.name, self.style, self.times[rows], self.zone)

    def to_array(self) -> NDArray[np.datetime64] | FloatArray:
        """Return the local times as `datetime64[us]`, or the numbers. A row with no label has NaT or NaN."""
        return self.instants if self.style == "number" else self.local_times.astype("datetime64[us]")

    def format_labels(self) -> list[str | None]:
        """Return the ISO 8601 label of each row, or its number as text, or None if it has no label."""
        has_label = ~np.isnan(self.instants)
        if not has_label.all():
            labels = iter(self.select_rows(has_label).format_labels())
            return [next(labels) if is_labeled else None for is_labeled in has_label.tolist()]
        if self.style == "number":
            return [repr(number).removesuffix(".0") for number in self.instants.tolist()]
        local_times = self.local_times
        unit: Literal["D", "s", "ms", "us"] = "D"
        if self.style == "timestamp":
            has_fraction = (local_times % MICROSECONDS_PER_SECOND).any()
            unit = "us" if (local_times % 1000).any() else "ms" if has_fraction else "s"
        texts = np.datetime_as_string(local_times.astype("datetime64[us]"), unit).tolist()
        offsets = self.times[:, 1]
        if np.isnan(offsets).all():
            return list(texts)
        distinct_offsets, codes = np.unique(offsets, return_inverse=True)
        suffixes = list(map(_format_offset, distinct_offsets.tolist()))
        return [text + suffixes[code] for text, code in zip(texts, codes.tolist(), strict=True)]

    def format_label(self, row_index: int) -> str | None:
        """Return the label of row `row_index`."""
        return self.select_rows(np.array([row_index])).format_labels()[0]


def _format_offset(microseconds: float) -> str:
    if microseconds != microseconds:
        return ""
    hours, minutes = divmod(round(abs(microseconds) / MICROSECONDS_PER_SECOND / 60), 60)
    return f"{'-' if microseconds < 0 else '+'}{hours:02}:{minutes:02}"


def concatenate_indices(indices: Sequence[TimeIndex]) -> TimeIndex:
    """Return the rows of all `indices`, under the name of the first."""
    style = "timestamp" if any(index.style == "timestamp" for index in indices) else indices[0].style
    return copy.replace(indices[0], style=style, times=np.concatenate([index.times for index in indices]))


class Frequency(NamedTuple):
    """The spacing of a regular index: `step` periods of `unit`."""

    unit: PeriodUnit
    step: float
    anchor: MonthAnchor = "day"
    day_offset: int = 0  # from the first of the month, for the anchor "day"

    def count_periods(self, index: TimeIndex) -> FloatArray:
        """Return the number of whole units from 1970 to each row of `index`, which must all have labels."""
        if self.unit == "elapsed":
            return index.instants
        days = _get_days(index)
        if self.unit == "business day":
            return np.asarray(np.busday_count(np.datetime64(0, "D"), days), float)
        return (days if self.unit == "day" else days.astype("datetime64[M]")).astype(float)

    def locate_periods(self, period_counts: FloatArray) -> NDArray[np.datetime64]:
        """Return the day of each of `period_counts`. This inverts `count_periods` for a calendar unit."""
        counts = period_counts.astype(np.int64)
        if self.unit == "day":
            return counts.astype("datetime64[D]")
        if self.unit == "business day":
            return np.busday_offset(np.datetime64(0, "D"), counts)
        first_days = counts.astype("datetime64[M]").astype("datetime64[D]")
        if self.anchor == "first business day":
            return np.busday_offset(first_days, 0, roll="forward")
        next_months = (counts + 1).astype("datetime64[M]").astype("datetime64[D]")
        last_days: NDArray[np.datetime64] = next_months - np.timedelta64(1, "D")
        if self.anchor == "last business day":
            return np.busday_offset(last_days, 0, roll="backward")
        day_offset = np.timedelta64(self.day_offset, "D")
        offset_days = first_days + day_offset
        days: NDArray[np.datetime64] = np.minimum(offset_days, last_days)
        return days

    def count_steps(self, index: TimeIndex) -> FloatArray:
        """Return the number of steps between consecutive rows of `index`, which must all have labels."""
        steps: FloatArray = np.diff(self.count_periods(index)) / self.step
        return steps.round(NUMBER_DECIMALS // 2)


def _get_days(index: TimeIndex) -> NDArray[np.datetime64]:
    day_counts: FloatArray = index.local_times // MICROSECONDS_PER_DAY
    return day_counts.astype(np.int64).astype("datetime64[D]")


def infer_frequency(index: TimeIndex) -> Frequency | None:
    """Return the frequency of `index`, whose rows may be in any order, or None if it is not regular.

    It is regular if at least half of its intervals equal the shortest, and the others are multiples of that.
    """
    _, rows = np.unique(index.instants, return_index=True)
    index = index.select_rows(rows[~np.isnan(index.instants[rows])])
    if len(index) < 2:
        return None
    for candidate in _list_candidate_frequencies(index):
        intervals = np.diff(candidate.count_periods(index))
        frequency = candidate._replace(step=round(float(intervals.min()), NUMBER_DECIMALS))
        if frequency.step > 0:
            steps = frequency.count_steps(index)
            if 2 * np.count_nonzero(steps == 1) >= len(steps) and not (steps % 1).any():
                return frequency
    return None


def _list_candidate_frequencies(index: TimeIndex) -> list[Frequency]:
    """Return the units on whose periods all the rows of the sorted `index` lie, the longest first."""
    elapsed = Frequency("elapsed", 1)
    if index.style == "number" or np.ptp(index.local_times % MICROSECONDS_PER_DAY):
        return [elapsed]
    days = _get_days(index)
    months = days.astype("datetime64[M]")
    latest_day_offset = int((days - months.astype("datetime64[D]")).astype(np.int64).max())
    monthly = [
        Frequency("month", 1, "day", _LAST_DAY),
        Frequency("month", 1, "day", latest_day_offset),
        Frequency("month", 1, "first business day"),
        Frequency("month", 1, "last business day"),
    ]
    month_counts = months.astype(float)
    candidates = [item for item in monthly if (item.locate_periods(month_counts) == days).all()]
    day_intervals = np.diff(days.astype(np.int64))
    if np.is_busday(days).all() and day_intervals.min() == 1 < day_intervals.max():
        candidates.append(Frequency("business day", 1))
    return [*candidates, Frequency("day", 1)]


def continue_index(index: TimeIndex, row_count: int) -> TimeIndex:
    """Return the labels of the `row_count` rows after `index`. They have none unless it is regular."""
    times = np.full((row_count, 2), np.nan)
    frequency = infer_frequency(index) if row_count else None
    if frequency is None:
        return copy.replace(index, times=times)
    last_row = int(np.flatnonzero(~np.isnan(index.instants))[-1])
    last = index.select_rows(slice(last_row, last_row + 1))
    # Rows with no label at the end of the data take their periods too.
    step_counts = np.arange(row_count) + float(len(index) - last_row)
    period_offsets = frequency.step * step_counts
    period_counts: FloatArray = frequency.count_periods(last) + period_offsets
    times[:, 1] = last.times[0, 1]
    if index.style == "number":
        times[:, 0] = period_counts.round(NUMBER_DECIMALS)
        return copy.replace(index, times=times)
    times[:, 0] = period_counts
    if frequency.unit != "elapsed":
        day_counts: FloatArray = frequency.locate_periods(period_counts).astype(float) - _get_days(
            last
        ).astype(float)
        times[:, 0] = last.instants[0] + day_counts * MICROSECONDS_PER_DAY
    times[times[:, 0] >= MAX_LABEL_MICROSECONDS - 2 * MICROSECONDS_PER_DAY] = np.nan
    if index.zone is not None:
        for row in times[: np.count_nonzero(~np.isnan(times[:, 0]))]:
            row[:] = _apply_zone(
                float(row[0]), float(row[1]), index.zone, keeps_local_time=frequency.unit != "elapsed"
            )
    return copy.replace(index, times=times)


def _apply_zone(instant: float, offset: float, zone: tzinfo, keeps_local_time: bool) -> tuple[float, float]:
    """Return the instant and the offset in `zone` of a time that was computed with the fixed `offset`."""
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    if keeps_local_time:
        return convert_datetime((epoch + timedelta(microseconds=instant + offset)).replace(tzinfo=zone))
    return convert_datetime((epoch + timedelta(microseconds=instant)).astimezone(zone))
