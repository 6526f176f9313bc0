"""Relates the steps of a series to the rows of the data, and so to their dates and to the forecast."""

from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.series import Series
lazy from planppl.data.time_index import TimeIndex


def find_first_row(posterior: PosteriorView, series: Series, is_yield: bool) -> int | None:
    """Return the row of step 0 of `series`, or None unless it has a step for each row.

    An initial state has a negative row. The yields of a resumed stream start after the saved rows.
    """
    first_row = posterior.row_count - series.step_count
    is_resumed = is_yield and first_row > 0 and posterior.output_names.display.has_yield_per_row
    is_aligned = first_row in (0, -series.initial_count) or is_resumed
    return first_row if is_aligned and series.steps is not None else None


def get_first_forecast_row(posterior: PosteriorView) -> int:
    """Return the index of the first forecast row of `posterior`, which is its number of data rows."""
    return posterior.row_count - posterior.forecast_row_count


def format_row_label(index: TimeIndex | None, row_count: int, row: int) -> str | None:
    """Return the label of `row` in `index`, which ends at `row_count`: a stream keeps its latest rows."""
    if index is None:
        return None
    offset = row - (row_count - len(index))
    return index.format_label(offset) if 0 <= offset < len(index) else None
