"""The horizontal axis of a series, which shows the dates of the rows if they have any."""

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib import dates
lazy from matplotlib.axes import Axes

from planppl.api.results.plotting.figures import escape_label
from planppl.ir.prng import FloatArray
lazy from planppl.data.time_index import TimeIndex

# Matplotlib cannot label a tick outside the years 1 to 9999, so dates stay clear of those limits.
DATE_RANGE = ("1000", "9000")


class TimeAxis:
    """Positions rows at their labels in `time_index`, which ends at `row_count`, or else at their numbers.

    Labels are used only if they are in order. Without them the axis is called `name`.
    """

    def __init__(self, time_index: TimeIndex | None = None, row_count: int = 0, name: str = "row") -> None:
        self._name = name
        self._labeled_rows = np.zeros(0, np.int64)
        self._positions: FloatArray | None = None  # of `_labeled_rows`
        self._has_dates = False
        self._has_unlabeled_rows = False  # among those that have been located
        if time_index is None:
            return
        offsets = np.flatnonzero(~np.isnan(time_index.instants))
        instants = np.asarray(time_index.instants[offsets], np.float64)
        if not (len(offsets) > 1 and (instants[1:] >= instants[:-1]).all() and instants[0] < instants[-1]):
            return
        self._labeled_rows = offsets + (row_count - len(time_index))
        if time_index.style == "number":
            self._name, self._positions = time_index.name, instants
            return
        labels = time_index.local_times[offsets].astype("datetime64[us]")
        if np.datetime64(DATE_RANGE[0]) < labels[0] and labels[-1] < np.datetime64(DATE_RANGE[1]):
            self._name, self._has_dates = time_index.name, True
            self._positions = np.asarray(dates.date2num(labels), np.float64)  # type: ignore[no-untyped-call]

    def locate_rows(self, rows: ArrayLike) -> FloatArray:
        """Return the position of each of `rows`. One with no label is placed by the spacing of the others."""
        indices = np.asarray(rows, np.int64)
        if self._positions is None:
            return indices.astype(float)
        self._has_unlabeled_rows |= not np.isin(indices[indices >= 0], self._labeled_rows).all()
        first_row, last_row = self._labeled_rows[[0, -1]].tolist()
        spacing = float(self._positions[-1] - self._positions[0]) / (last_row - first_row)
        overshoots = indices - np.clip(indices, first_row, last_row)
        positions: FloatArray = np.interp(indices, self._labeled_rows, self._positions) + spacing * overshoots
        return positions

    def format_axes(self, axes: Axes) -> None:
        """Give the horizontal axis of `axes` its name and its ticks."""
        axes.set_xlabel(
            escape_label(self._name) + " (estimated where a row has none)" * self._has_unlabeled_rows
        )
        axes.set_xmargin(0.01)
        if self._has_dates:
            locator = dates.AutoDateLocator(minticks=3, maxticks=11)  # type: ignore[no-untyped-call]
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
            return
        axes.ticklabel_format(axis="x", useOffset=False, scilimits=(-4, 9))
        if self._positions is None or not (self._positions % 1).any():
            axes.locator_params("x", integer=True, min_n_ticks=1)
