"""Draws the diagnostics of the one-step predictions: their errors, autocorrelation and calibration."""

import math
from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from scipy.special import ndtri

from planppl.api.results.plotting import figures
from planppl.api.results.plotting.layers import draw_points, mask_extremes
from planppl.api.results.plotting.plot_data import PlotData, add_caption
from planppl.diagnostics import make_error
from planppl.inference.reporting.predictions import PredictionSeries
from planppl.ir.prng import FloatArray

MAX_DIAGNOSED_SERIES = 4  # each takes two rows; a caption reports the number of the rest
MAX_LAG = 30  # observations
PIT_BIN_COUNT = 10
BOUND_SDS = 1.96  # the guides hold 95% of a statistic if the model is right
OUTLIER_SDS = 4  # a larger error is highlighted
ROWS_PER_SERIES = 1.8  # the height, in rows of other figures


def build_diagnostics_figure(groups: Sequence[PlotData], group_count: int) -> Figure:
    """Return three panels for each observed name in `groups`, the first of `group_count`."""
    groups = groups[:MAX_DIAGNOSED_SERIES]
    items = [
        (data, name, series.select_entries(np.flatnonzero(series.rows < data.first_forecast_row)))
        for data in groups
        for name, series in data.observations.items()
        if not np.isnan(series.pit).all()
    ]
    if not items:
        raise make_error("nothing-to-plot", "there are no diagnostics to plot: the model observes no number")
    shown_items = items[:MAX_DIAGNOSED_SERIES]
    figure = figures.create_figure(ROWS_PER_SERIES * len(shown_items))
    grid = figure.add_gridspec(2 * len(shown_items), 2)
    for index, (data, name, series) in enumerate(shown_items):
        errors = standardize_errors(series)
        axes = figures.add_axes(
            figure, grid[2 * index, :], data.format_title(f"{name}: standardised one-step errors")
        )
        positions, is_outlier = data.row_axis.locate_rows(series.rows), np.abs(errors) > OUTLIER_SDS
        draw_points(axes, positions, errors, figures.POSTERIOR_COLOR)
        draw_points(axes, positions[is_outlier], errors[is_outlier], figures.FORECAST_COLOR)
        _draw_guides(axes, 0.0, BOUND_SDS)
        data.row_axis.format_axes(axes)
        _draw_autocorrelation(figures.add_axes(figure, grid[2 * index + 1, 0], "autocorrelation"), errors)
        title = "histogram of pit" + " (midpoints)" * series.is_discrete
        _draw_pit_histogram(figures.add_axes(figure, grid[2 * index + 1, 1], title), series.pit)
    caption = "If the model is right, about 95% of the values lie between the dashed lines."
    add_caption(figure, groups, [caption], group_count - len(groups) + len(items) - len(shown_items))
    return figure


def standardize_errors(series: PredictionSeries) -> FloatArray:
    """Return each error in sds. Where there is no sd, return the Gaussian quantile of its `pit`."""
    errors = (series.observed - series.mean) / series.sd
    return mask_extremes(np.where(np.isfinite(series.sd), errors, ndtri(series.pit)))


def compute_autocorrelation(errors: FloatArray, max_lag: int) -> FloatArray:
    """Return the autocorrelation of `errors` at the lags from 1 to `max_lag`. NaN is a gap in time."""
    is_number = ~np.isnan(errors)
    deviations = np.where(is_number, errors - errors[is_number].sum() / is_number.sum(), 0.0)
    products = np.array([deviations[lag:] @ deviations[: len(errors) - lag] for lag in range(max_lag + 1)])
    correlations: FloatArray = products[1:] / products[0]
    return correlations


def _draw_guides(axes: Axes, center: float, half_width: float) -> None:
    axes.axhline(center, color=figures.GUIDE_COLOR, linewidth=0.8)
    for bound in center - half_width, center + half_width:
        axes.axhline(bound, color=figures.GUIDE_COLOR, linewidth=0.8, linestyle="--")


def _draw_autocorrelation(axes: Axes, errors: FloatArray) -> None:
    max_lag = min(MAX_LAG, len(errors) // 2)
    axes.bar(
        range(1, max_lag + 1), compute_autocorrelation(errors, max_lag), 0.6, color=figures.POSTERIOR_COLOR
    )
    error_count = int(np.count_nonzero(~np.isnan(errors)))
    _draw_guides(axes, 0.0, BOUND_SDS / math.sqrt(max(error_count, 1)))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_xlabel("lag")


def _draw_pit_histogram(axes: Axes, pit: FloatArray) -> None:
    counts, edges = np.histogram(np.clip(pit[~np.isnan(pit)], 0, 1), PIT_BIN_COUNT, (0, 1))
    total_count = int(counts.sum())
    axes.stairs(
        PIT_BIN_COUNT * counts / total_count, edges, fill=True, color=figures.POSTERIOR_COLOR, alpha=0.6
    )
    _draw_guides(axes, 1.0, BOUND_SDS * math.sqrt((PIT_BIN_COUNT - 1) / total_count))
    axes.set(xlim=(0, 1), xlabel="predictive probability of a smaller value", ylabel="density")
    axes.set_ylim(bottom=0)
