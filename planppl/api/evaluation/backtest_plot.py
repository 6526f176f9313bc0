"""Plots a backtest: the forecasts from each origin over the observations, and their error by horizon."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from planppl.api.evaluation.forecast_scores import Forecast, summarize_forecasts
from planppl.api.results.plotting import figures, layers
from planppl.api.results.plotting.figures import FORECAST_COLOR, GUIDE_COLOR
from planppl.api.results.plotting.time_axis import TimeAxis
from planppl.inference.reporting.predictions import Predictions, PredictionSeries
lazy from planppl.data.time_index import TimeIndex

MAX_PLOTTED_NAMES = 12  # a caption reports the number of the rest
MAX_DRAWN_ORIGINS = 100  # of forecasts with several rows; more are thinned evenly
MIN_CONTEXT_ROWS = 24  # shown before the first origin, or else half as many as follow it
MAX_INTERVAL_BARS = 40  # one-row forecasts; more are joined into a band
MISS_COLOR = "#c1121f"
WIDTH_RATIOS = (3, 1)  # of the forecasts and of their error by horizon


def plot_backtest(
    forecasts: Mapping[str, Sequence[Forecast]],
    observations: Predictions,
    time_index: TimeIndex | None,
    path: str | None,
) -> Figure:
    """Return a figure with a row for each name of `forecasts`, and save it to `path` unless that is None."""
    return figures.render_figure(partial(_build_figure, forecasts, observations, time_index), path)


def _build_figure(
    forecasts: Mapping[str, Sequence[Forecast]], observations: Predictions, time_index: TimeIndex | None
) -> Figure:
    names = list(forecasts)[:MAX_PLOTTED_NAMES]
    time_axis = TimeAxis(time_index, 0 if time_index is None else len(time_index))
    has_horizons = any(item.row > item.origin for name in names for item in forecasts[name])
    figure = figures.create_figure(1.25 * len(names))
    grid = figure.add_gridspec(len(names), 2, width_ratios=WIDTH_RATIOS)
    for index, name in enumerate(names):
        axes = figures.add_axes(figure, grid[index, 0] if has_horizons else grid[index, :], name)
        _draw_forecasts(axes, forecasts[name], observations[name], time_axis, has_horizons)
        if has_horizons:
            _draw_errors(figures.add_axes(figure, grid[index, 1], "mean absolute error"), forecasts[name])
    if omitted_count := len(forecasts) - len(names):
        figure.supxlabel(f"{omitted_count:,} more are not shown", fontsize=9)
    return figure


def _draw_forecasts(
    axes: Axes,
    forecasts: Sequence[Forecast],
    series: PredictionSeries,
    time_axis: TimeAxis,
    has_horizons: bool,
) -> None:
    """Draw `forecasts` over the later observations of `series`, and mark those outside an interval."""
    first_origin, last_row = forecasts[0].origin, forecasts[-1].row
    is_shown = series.rows >= max(first_origin - max(MIN_CONTEXT_ROWS, (last_row - first_origin) // 2), 0)
    artists = {
        "observed": layers.draw_points(
            axes, time_axis.locate_rows(series.rows[is_shown]), series.observed[is_shown]
        )
    }
    groups = defaultdict[int, list[Forecast]](list)
    for item in forecasts:
        groups[item.origin if has_horizons else 0].append(item)
    drawn_groups = list(groups.values())[:: -(-len(groups) // MAX_DRAWN_ORIGINS)]
    for group in drawn_groups:
        rows, lower, medians, upper = np.array([(f.row, f.lower, f.median, f.upper) for f in group]).T
        positions = time_axis.locate_rows(rows)
        is_discrete = len(group) == 1 or (not has_horizons and len(group) <= MAX_INTERVAL_BARS)
        artists["median"] = layers.draw_line(axes, positions, medians, FORECAST_COLOR, is_discrete)
        artists["90% interval"] = layers.draw_band(axes, positions, lower, upper, FORECAST_COLOR, is_discrete)
    misses = {
        (item.row, item.observed)
        for group in drawn_groups
        for item in group
        if item.observed < item.lower or item.observed > item.upper
    }
    if misses:
        rows, values = np.array(sorted(misses)).T
        [artists["outside it"]] = axes.plot(
            time_axis.locate_rows(rows), layers.mask_extremes(values), "o", color=MISS_COLOR, ms=4, zorder=5
        )
    axes.axvline(
        time_axis.locate_rows([first_origin - 1])[0], color=GUIDE_COLOR, linewidth=0.8, linestyle=":"
    )
    time_axis.format_axes(axes)
    figures.add_legend(axes, artists)


def _draw_errors(axes: Axes, forecasts: Sequence[Forecast]) -> None:
    """Draw the mean absolute error of `forecasts` and of the naive forecast, by their distance in rows."""
    groups = defaultdict[int, list[Forecast]](list)
    for item in forecasts:
        groups[item.row - item.origin + 1].append(item)
    distances = sorted(groups)
    scores = [summarize_forecasts(groups[distance]) for distance in distances]
    artists = {}
    for label, key, color in (("model", "mae", FORECAST_COLOR), ("naive", "naive_mae", GUIDE_COLOR)):
        errors = np.array([score[key] for score in scores], float)
        artists[label] = layers.draw_line(
            axes, np.array(distances, float), errors, color, len(distances) == 1
        )
    axes.set(xlabel="rows ahead", ylim=(0, None))
    axes.locator_params("x", integer=True)
    figures.add_legend(axes, artists)
