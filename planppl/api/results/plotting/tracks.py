"""Draws two series against each other, as a track in the plane with 95% ellipses."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib import colormaps
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import to_hex
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Ellipse

from planppl.api.results.plotting import figures
from planppl.api.results.plotting.layers import draw_points, mask_extremes
from planppl.api.results.plotting.plot_data import OutputSeries, PlotData, add_caption
from planppl.api.results.series import extract_result_series
from planppl.diagnostics import make_error
from planppl.inference.reporting.covariance import list_covariance_paths, read_covariance
from planppl.ir.prng import FloatArray

ELLIPSE_RADIUS = math.sqrt(-2 * math.log(0.05))  # in sds; it holds 95% of a bivariate Gaussian
MAX_ELLIPSE_COUNT = 30  # on the data rows of one track; the forecast has a third as many
MAX_TRACK_COUNT = 10
MAX_TRACK_POINTS = 20_000  # a longer track is thinned
# A history has no covariance, so its correlations come from joint draws: at most this many numbers a series.
MAX_DRAWN_VALUES = 4_000_000
DRAW_COUNT_RANGE = (100, 4000)
MAX_EQUAL_ASPECT_RATIO = 10  # of the two ranges, up to which the axes have the same scale
FIGURE_ROW_COUNT = 2.4  # the height, in rows of other figures


class _Track(NamedTuple):
    """The coordinates `x` and `y` of one object of `data`. `prefix` is what their names share."""

    data: PlotData
    prefix: str
    x: OutputSeries
    y: OutputSeries

    @property
    def label(self) -> str:
        return ": ".join(filter(None, [self.data.group, self.prefix.removesuffix(".")]))


def build_track_figure(groups: Sequence[PlotData], group_count: int, names: tuple[str, str]) -> Figure:
    """Return the figure of the series `names` in `groups`, the first of `group_count`."""
    tracks = [track for data in groups for track in _find_tracks(data, *names)]
    if not tracks:
        known_names = {
            output.series.name: 0 for output in groups[0].outputs if output.series.steps is not None
        }
        listing = ", ".join(f"`{name}`" for name in list(known_names)[: 2 * MAX_TRACK_COUNT]) or "none"
        message = f"`plot_xy` needs two series with the same steps, got `{names[0]}` and `{names[1]}`"
        raise make_error("bad-option", f"{message}: the model has {listing}")
    figure = figures.create_figure(FIGURE_ROW_COUNT)
    title = f"{names[0]}, {names[1]}" + " (filtered)" * tracks[0].x.is_yield
    axes = figures.add_axes(figure, figure.add_gridspec()[0], title)
    artists: dict[str, Artist] = {}
    for index, track in enumerate(tracks[:MAX_TRACK_COUNT]):
        color = to_hex(colormaps["tab10"](index)) if len(tracks) > 1 else None
        artists |= _draw_track(axes, track, color)
    axes.set_xlabel(figures.escape_label(names[0]))
    axes.set_ylabel(figures.escape_label(names[1]))
    width, height = axes.dataLim.size
    if max(width, height) <= MAX_EQUAL_ASPECT_RATIO * min(width, height):
        axes.set_aspect("equal", "datalim")
    axes.ticklabel_format(useOffset=False, scilimits=(-4, 9))
    figures.add_legend(axes, artists)
    omitted_count = group_count - len(groups) + len(tracks[MAX_TRACK_COUNT:])
    notes = ["The ellipses need the option `covariance`."] * (tracks[0].x.is_yield and not axes.patches)
    add_caption(figure, groups, notes, omitted_count)
    return figure


def _find_tracks(data: PlotData, x_name: str, y_name: str) -> Iterator[_Track]:
    """Yield the pairs of series with those names, or with those fields. The result's replace the yields'."""
    for is_yield in False, True:
        outputs = {
            output.series.name: output
            for output in data.outputs
            if output.is_yield == is_yield and output.series.steps is not None
        }
        prefixes = [name.removesuffix(x_name) for name in outputs if f".{name}".endswith(f".{x_name}")]
        tracks = [
            _Track(data, prefix, x, y)
            for prefix in prefixes
            if (x := outputs[prefix + x_name]) and (y := outputs.get(prefix + y_name))
            if np.array_equal(x.rows, y.rows)
        ]
        if tracks:
            yield from tracks
            return


def _draw_track(axes: Axes, track: _Track, color: str | None) -> dict[str, Artist]:
    """Draw `track`, in `color` if it is one of several, and return the entries of its legend."""
    data, _, x, y = track
    means = mask_extremes(np.column_stack([x.read_statistic("mean"), y.read_statistic("mean")]))
    fitted_count = (
        len(means) if x.first_row is None else int(np.searchsorted(x.rows, data.first_forecast_row))
    )
    fitted_steps = _select_steps(0, fitted_count, MAX_ELLIPSE_COUNT)
    forecast_steps = _select_steps(fitted_count, len(means), MAX_ELLIPSE_COUNT // 3)
    steps = np.r_[fitted_steps, forecast_steps]
    fitted_color, forecast_color = color or figures.POSTERIOR_COLOR, color or figures.FORECAST_COLOR

    artists = _draw_observations(axes, track)
    points = means[_select_steps(0, fitted_count, MAX_TRACK_POINTS)]
    artists[track.label if color else "mean"] = axes.plot(*points.T, color=fitted_color, linewidth=1.3)[0]
    start_marker = axes.plot(*means[:1].T, "s", color=fitted_color, markersize=5)[0]
    if len(forecast_steps):
        points = means[_select_steps(max(fitted_count - 1, 0), len(means), MAX_TRACK_POINTS)]
        forecast_line = axes.plot(*points.T, "--", color=forecast_color, linewidth=1.3)[0]
        artists |= {} if color else {"forecast": forecast_line}
    for step, covariance in zip(steps, _compute_covariances(track, steps), strict=True):
        if not np.isnan(mask_extremes(covariance).sum() + means[step].sum()):
            ellipse = _make_ellipse(
                means[step], covariance, fitted_color if step < fitted_count else forecast_color
            )
            axes.add_patch(ellipse)
            if not color:
                artists.setdefault("95% ellipse", ellipse)
    axes.autoscale_view()
    return artists if color else artists | {"start": start_marker}


def _draw_observations(axes: Axes, track: _Track) -> dict[str, Artist]:
    """Draw the observations that the two coordinates of `track` fit, if both have some."""
    data, _, *coordinates = track
    x_name, y_name = map(data.find_fitted_observations, coordinates)
    if x_name is None or y_name is None or x_name == y_name:
        return {}
    x, y = data.observations[x_name], data.observations[y_name]
    _, x_entries, y_entries = np.intersect1d(x.rows, y.rows, return_indices=True)
    return {"observed": draw_points(axes, x.observed[x_entries], y.observed[y_entries])}


def _select_steps(start: int, stop: int, max_count: int) -> NDArray[np.int64]:
    """Return at most `max_count` steps with equal spacing, from `start` up to and including `stop - 1`."""
    return np.arange(stop - 1, start - 1, -max(math.ceil((stop - start) / max_count), 1))[::-1]


def _compute_covariances(track: _Track, indices: NDArray[np.int64]) -> FloatArray:
    """Return the covariance of the two coordinates for each of their values at `indices`, or NaN."""
    posterior, x, y = track.data.posterior, track.x.series, track.y.series
    covariances = np.full((len(indices), 2, 2), np.nan)
    if track.x.is_yield:
        _, yields = posterior.compute_summaries(covariance=True)
        for covariance, step in zip(covariances, np.asarray(x.steps)[indices], strict=True):
            paths: list[object] = [*list_covariance_paths(yields[step])]
            matrix = read_covariance(yields[step])
            if matrix and x.path in paths and y.path in paths:
                entries = [paths.index(x.path), paths.index(y.path)]
                covariance[:] = np.array(matrix, float)[np.ix_(entries, entries)]
        return covariances
    draws = posterior.draws(int(np.clip(MAX_DRAWN_VALUES // x.step_count, *DRAW_COUNT_RANGE)))
    drawn_series = extract_result_series(draws, posterior.output_names.display.result)
    values_by_path = {series.path: series.values for series in drawn_series}
    for covariance, index in zip(covariances, indices, strict=True):
        sds = np.array([x.values[index]["sd"], y.values[index]["sd"]], float)
        correlation = np.corrcoef(values_by_path[x.path][index], values_by_path[y.path][index])[0, 1]
        covariance[:] = np.outer(sds, sds) * np.where(np.eye(2), 1.0, np.nan_to_num(correlation))
    return covariances


def _make_ellipse(mean: FloatArray, covariance: FloatArray, color: str) -> Ellipse:
    variances, directions = np.linalg.eigh(covariance)
    height, width = 2 * ELLIPSE_RADIUS * np.sqrt(np.maximum(variances, 0.0))
    angle = math.degrees(math.atan2(directions[1, 1], directions[0, 1]))
    return Ellipse(
        (mean[0], mean[1]),
        width,
        height,
        angle=angle,
        facecolor=(color, 0.1),
        edgecolor=(color, 0.6),
        linewidth=0.7,
    )
