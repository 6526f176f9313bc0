"""Draws a panel over time: a series of the model, with the observations that it fits and their forecast."""

from typing import NamedTuple

import numpy as np
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes

from planppl.api.results.plotting import layers
from planppl.api.results.plotting.figures import FORECAST_COLOR, GUIDE_COLOR, POSTERIOR_COLOR, add_legend
from planppl.api.results.plotting.plot_data import OutputSeries, PlotData, is_boolean
from planppl.api.results.series import MAX_UNABRIDGED_LENGTH
from planppl.inference.reporting.predictions import PredictionSeries
from planppl.ir.prng import FloatArray

# A vague prior makes the first intervals very wide. The vertical range covers the rest, with this margin.
VERTICAL_MARGIN = 0.06
MAX_RANGE_GROWTH = 1.0  # times the range of the rest, by which the first intervals may extend it each way
INITIAL_FRACTION = 0.15  # of a series, whose intervals may be cut off


class SeriesPanel(NamedTuple):
    """An output of `data`, the observations of one name, or both."""

    data: PlotData
    output: OutputSeries | None = None
    observation_name: str | None = None
    probabilities: dict[str, FloatArray] | None = None  # of `output` by outcome, if it is discrete

    @property
    def title(self) -> str:
        if self.output is None:
            return self.data.format_title(self.observation_name or "")
        return self.data.format_title(self.output.series.name + " (filtered)" * self.output.is_yield)


class _Band(NamedTuple):
    """The center and an interval at each step of a series, with their descriptions."""

    centers: FloatArray
    lower: FloatArray
    upper: FloatArray
    center_label: str
    label: str


def draw_series_panel(axes: Axes, panel: SeriesPanel) -> None:
    """Draw `panel` on `axes`, with its legend."""
    data, output, observation_name, probabilities = panel
    axis = data.row_axis if output is None else data.get_axis(output)
    artists: dict[str, Artist] = {}
    band, extent = None, []
    if output and probabilities:
        artists = layers.draw_stack(axes, axis.locate_rows(output.rows), probabilities)
    elif output:
        band = _compute_band(output)
        artists = _draw_output(axes, panel, output, band)
    if observation_name is not None:
        series = data.observations[observation_name]
        is_forecast = series.rows >= data.first_forecast_row
        positions = axis.locate_rows(series.rows)
        label = "observed" if output is None else f"observed {observation_name}"
        artists = {label: layers.draw_points(axes, positions, series.observed), **artists}
        extent = [series.observed]
        is_count = series.is_discrete and not (series.observed < 0).any()
        if output is None and (np.diff(series.rows) > 0).all() and not is_forecast[0]:
            band = _read_prediction_band(series.select_entries(np.flatnonzero(~is_forecast)), is_count)
            artists |= _draw_band(axes, positions[~is_forecast], band, slice(None), POSTERIOR_COLOR)
        if is_forecast.any() and (np.diff(series.rows[is_forecast]) > 0).all():
            forecast = series.select_entries(np.flatnonzero(is_forecast))
            if forecast.levels:
                artists[layers.FAN_LABEL] = layers.draw_fan(axes, positions[is_forecast], forecast.quantiles)
                extent.append(forecast.quantiles.ravel())
            else:
                forecast_band = _read_prediction_band(forecast, is_count)
                extent += [forecast_band.lower, forecast_band.upper]
                drawn = _draw_band(axes, positions[is_forecast], forecast_band, slice(None), FORECAST_COLOR)
                artists[f"forecast {forecast_band.label}"] = drawn[forecast_band.label]
    if band:
        _limit_vertical_range(axes, band, extent)
    if data.posterior.forecast_row_count and axis is data.row_axis:
        boundary = axis.locate_rows([data.first_forecast_row - 1, data.first_forecast_row]).mean()
        axes.axvline(
            float(boundary), color="black" if probabilities else GUIDE_COLOR, linewidth=0.8, linestyle=":"
        )
    axis.format_axes(axes)
    add_legend(axes, artists)


def _draw_output(axes: Axes, panel: SeriesPanel, output: OutputSeries, band: _Band) -> dict[str, Artist]:
    """Draw `band`. Its forecast has a color of its own, or is an outline over that of the observations."""
    rows = output.rows
    positions = panel.data.get_axis(output).locate_rows(rows)
    fitted_count = len(rows)
    if output.first_row is not None:
        fitted_count = int(np.searchsorted(rows, panel.data.first_forecast_row))
    artists = {}
    if fitted_count:
        artists = _draw_band(axes, positions, band, slice(fitted_count), POSTERIOR_COLOR)
    if fitted_count < len(rows):
        start = max(
            fitted_count - (len(rows) > MAX_UNABRIDGED_LENGTH or bool(panel.observation_name)), 0
        )  # so that the two lines join
        if panel.observation_name is None:
            forecast_artists = _draw_band(axes, positions, band, slice(start, None), FORECAST_COLOR)
            artists["forecast"] = forecast_artists[band.center_label]
        else:
            for bound in band.lower, band.upper:
                outline = layers.draw_line(axes, positions[start:], bound[start:], POSTERIOR_COLOR, False)
                outline.set(linestyle=":", linewidth=0.8)
    return artists


def _draw_band(axes: Axes, positions: FloatArray, band: _Band, steps: slice, color: str) -> dict[str, Artist]:
    is_discrete = len(positions) <= MAX_UNABRIDGED_LENGTH
    positions = positions[steps]
    return {
        band.center_label: layers.draw_line(axes, positions, band.centers[steps], color, is_discrete),
        band.label: layers.draw_band(
            axes, positions, band.lower[steps], band.upper[steps], color, is_discrete
        ),
    }


def _compute_band(output: OutputSeries) -> _Band:
    """Return the band between the outermost quantiles, or else of two standard deviations each way."""
    summaries = output.series.values
    medians = output.read_statistic("median")
    centers = np.where(np.isnan(medians), output.read_statistic("mean"), medians)
    center_label = "mean" if np.isnan(medians).all() else "median, where there is no sd"
    levels = sorted(summaries[0].get("quantiles", ()), key=float)
    if len(levels) < 2:
        half_widths = 2 * output.read_statistic("sd")
        return _Band(centers, centers - half_widths, centers + half_widths, center_label, "± 2 sd")
    lower = np.array([summary["quantiles"][levels[0]] for summary in summaries], float)
    upper = np.array([summary["quantiles"][levels[-1]] for summary in summaries], float)
    label = f"{100 * float(levels[0]):g}% to {100 * float(levels[-1]):g}%"
    return _Band(centers, lower, upper, center_label, label)


def _read_prediction_band(series: PredictionSeries, is_count: bool) -> _Band:
    """Return the band of two sds around the means of `series`. It stops at the limits of a count."""
    lower = np.maximum(series.mean - 2 * series.sd, 0 if is_count else -np.inf)
    upper = np.minimum(series.mean + 2 * series.sd, 1 if is_boolean(series.mean, series.sd**2) else np.inf)
    return _Band(series.mean, lower, upper, "predicted from the earlier rows", "± 2 sd")


def _limit_vertical_range(axes: Axes, band: _Band, extent: list[FloatArray]) -> None:
    """Limit `axes` to `band` and the values in `extent`, but cut off very wide intervals at the start."""
    start = int(INITIAL_FRACTION * len(band.centers)) if len(band.centers) > MAX_UNABRIDGED_LENGTH else 0
    values = layers.mask_extremes(np.concatenate([band.lower[start:], band.upper[start:], *extent]))
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    bottom, top = axes.get_ylim()
    growth, margin = MAX_RANGE_GROWTH * (high - low), VERTICAL_MARGIN * (high - low)
    if low < high and (bottom < low - growth or top > high + growth):
        is_near = np.abs(band.centers - (low + high) / 2) < growth + (high - low) / 2
        values = np.r_[low, high, band.centers[is_near]]
        axes.set_ylim(float(values.min() - margin), float(values.max() + margin))
