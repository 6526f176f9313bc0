"""Draws the layers of a panel over time: lines, bands, points, fans and stacks. Long ones are binned."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib import colormaps
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes

from planppl.api.results.plotting.figures import FORECAST_COLOR, MAX_PLOTTED_MAGNITUDE, OBSERVATION_COLOR
from planppl.api.results.series import MAX_UNABRIDGED_LENGTH
from planppl.inference.reporting.predictions import FAN_LEVELS
from planppl.ir.prng import FloatArray

FAN_LABEL = "forecast: 50, 80, 95%"
MAX_SERIES_POINTS = 2000  # a longer series is binned, and its band spans the extremes of each bin
MAX_SCATTER_POINTS = 20_000  # more are thinned to the extremes of each bin, and a regular sample
MAX_VECTOR_POINTS = 2000  # more are an image within an SVG file, which would otherwise be large
BAND_OPACITY = 0.2
POINT_SIZE_RANGE = (2.0, 4.0)  # in typographic points, from many points to few


def mask_extremes(values: FloatArray) -> FloatArray:
    """Return `values` with NaN for each that is too large to plot."""
    return np.where(np.abs(values) < MAX_PLOTTED_MAGNITUDE, values, np.nan)


def _find_bin_starts(length: int) -> NDArray[np.int64]:
    return np.linspace(0, length, min(length, MAX_SERIES_POINTS), endpoint=False).astype(np.int64)


def _average_bins(values: FloatArray) -> FloatArray:
    """Return the mean of the numbers in each bin of `values`, or NaN if it has none."""
    starts, is_number = _find_bin_starts(len(values)), ~np.isnan(values)
    counts = np.add.reduceat(is_number.astype(float), starts)
    means: FloatArray = np.add.reduceat(np.where(is_number, values, 0.0), starts) / counts
    return means


def draw_line(axes: Axes, positions: FloatArray, values: FloatArray, color: str, is_discrete: bool) -> Artist:
    """Draw `values` at `positions`: as markers if `is_discrete`, and otherwise joined."""
    style = "o" if is_discrete else "-"
    values = _average_bins(mask_extremes(values))
    return axes.plot(_average_bins(positions), values, style, color=color, linewidth=1.3, zorder=3)[0]


def draw_band(
    axes: Axes, positions: FloatArray, lower: FloatArray, upper: FloatArray, color: str, is_discrete: bool
) -> Artist:
    """Draw the intervals from `lower` to `upper`: as bars if `is_discrete`, and otherwise joined."""
    starts = _find_bin_starts(len(positions))
    lower = np.fmin.reduceat(mask_extremes(lower), starts)
    upper = np.fmax.reduceat(mask_extremes(upper), starts)
    positions = _average_bins(positions)
    if is_discrete:
        return axes.vlines(positions, lower, upper, color=color, alpha=1.5 * BAND_OPACITY, linewidth=6)
    return axes.fill_between(positions, lower, upper, color=color, alpha=BAND_OPACITY, linewidth=0)


def draw_fan(axes: Axes, positions: FloatArray, quantiles: FloatArray, color: str = FORECAST_COLOR) -> Artist:
    """Draw a median in nested bands, and return a band. `quantiles` has a column for each of `FAN_LEVELS`."""
    middle, is_discrete = len(FAN_LEVELS) // 2, len(positions) == 1
    draw_line(axes, positions, quantiles[:, middle], color, is_discrete)
    bands = [
        draw_band(axes, positions, quantiles[:, index], quantiles[:, -1 - index], color, is_discrete)
        for index in range(middle)
    ]
    return bands[0]


def draw_points(
    axes: Axes, positions: FloatArray, values: FloatArray, color: str = OBSERVATION_COLOR
) -> Artist:
    """Draw a point for each of `values` that is a number. Of very many, the outliers are always drawn."""
    is_number = ~np.isnan(mask_extremes(values))
    positions, values = positions[is_number], values[is_number]
    if len(values) > MAX_SCATTER_POINTS:
        starts = _find_bin_starts(len(values))
        lengths = np.diff(starts, append=len(values))
        is_shown = values == np.repeat(np.minimum.reduceat(values, starts), lengths)
        is_shown |= values == np.repeat(np.maximum.reduceat(values, starts), lengths)
        indices = np.flatnonzero(is_shown)
        indices = indices[:: len(indices) // MAX_SCATTER_POINTS + 1]  # ties are many in discrete data
        indices = np.union1d(indices, np.arange(0, len(values), len(values) // MAX_SCATTER_POINTS + 1))
        positions, values = positions[indices], values[indices]
    size = float(np.clip(30 / np.sqrt(len(values) + 1), *POINT_SIZE_RANGE))
    is_dense = len(values) > MAX_VECTOR_POINTS
    return axes.plot(
        positions,
        values,
        "o",
        color=color,
        markersize=size,
        markeredgewidth=0,
        alpha=0.45 if is_dense else 0.8,
        rasterized=is_dense,
        zorder=2 if len(values) > MAX_UNABRIDGED_LENGTH else 4,
    )[0]


def draw_stack(
    axes: Axes, positions: FloatArray, probabilities: Mapping[str, FloatArray]
) -> dict[str, Artist]:
    """Draw `probabilities`, by outcome, one above another. Return the artist of each outcome."""
    centers = _average_bins(positions)
    half_width = float(centers[-1] - centers[0]) / max(len(centers) - 1, 1) / 2 or 0.5
    edges = np.r_[centers[0] - half_width, (centers[1:] + centers[:-1]) / 2, centers[-1] + half_width]
    bottoms = np.zeros(len(centers))
    artists: dict[str, Artist] = {}
    palette = colormaps["tab10"]
    for index, (outcome, values) in enumerate(probabilities.items()):
        tops = bottoms + np.nan_to_num(_average_bins(values))
        artists[outcome] = axes.stairs(
            tops, edges, baseline=bottoms, fill=True, color=palette(index), alpha=0.75, linewidth=0
        )
        bottoms = tops
    axes.set(ylim=(0, 1), ylabel="probability")
    return artists
