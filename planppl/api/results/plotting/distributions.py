"""Draws the distribution of a scalar, as a histogram or as bars."""

import numpy as np
lazy from matplotlib.axes import Axes

from planppl.api.results.plotting.figures import MAX_PLOTTED_MAGNITUDE, POSTERIOR_COLOR
from planppl.ir.prng import FloatArray

MIN_BIN_COUNT = 10  # of a histogram
MAX_BIN_COUNT = 40  # of a histogram; integers with a wider range get a histogram instead of bars
BINS_PER_CUBE_ROOT = 2.5  # the bin count is this times the cube root of the number of distinct draws
DISPLAYED_QUANTILES = (0.002, 0.998)  # the horizontal range of a distribution
MAX_TAIL_IQRS = 8  # interquartile ranges shown beyond each quartile; a heavy tail would leave one bin
TICK_INTERVAL_COUNT = 4  # at most; with more, long labels overlap in a narrow panel
POINT_MASS_TOLERANCE = 1e-12  # the relative range up to which draws count as one value


def draw_distribution(axes: Axes, draws: FloatArray) -> None:
    """Draw the distribution of `draws` on `axes`: as bars for integers, a point mass, or a histogram."""
    axes.locator_params("x", nbins=TICK_INTERVAL_COUNT)
    draws = draws[np.abs(draws) < MAX_PLOTTED_MAGNITUDE]
    values, counts = np.unique(draws, return_counts=True)
    lower, upper = np.quantile(draws, DISPLAYED_QUANTILES) if len(draws) else (0.0, 0.0)
    is_integral = (values == np.floor(values)).all()
    if is_integral and upper - lower <= MAX_BIN_COUNT:
        is_shown = (lower - 1 <= values) & (values <= upper + 1)
        axes.bar(values[is_shown], counts[is_shown] / len(draws), color=POSTERIOR_COLOR, alpha=0.6)
        axes.locator_params("x", integer=True, nbins=2 * TICK_INTERVAL_COUNT, min_n_ticks=1)
        axes.set_ylabel("probability")
        return
    if upper - lower <= POINT_MASS_TOLERANCE * abs(upper):
        axes.vlines(lower, 0, 1, color=POSTERIOR_COLOR)
        axes.set_ylabel("probability")
        return

    first_quartile, third_quartile = np.quantile(draws, [0.25, 0.75])
    if third_quartile > first_quartile:
        tail_width = MAX_TAIL_IQRS * (third_quartile - first_quartile)
        lower = max(lower, first_quartile - tail_width)
        upper = min(upper, third_quartile + tail_width)
    if is_integral:  # each bin holds equally many integers
        bin_count = MAX_BIN_COUNT
        bin_width = np.ceil((upper - lower) / bin_count)
        first_edge = np.floor(lower) - 0.5
    else:
        distinct_count = len(draws) ** 2 / np.square(counts).sum()  # copies of one particle count as one
        bin_count = int(np.clip(BINS_PER_CUBE_ROOT * np.cbrt(distinct_count), MIN_BIN_COUNT, MAX_BIN_COUNT))
        bin_width = (upper - lower) / bin_count
        first_edge = lower
    edges = first_edge + bin_width * np.arange(bin_count + 1)
    densities = np.histogram(draws, edges)[0] / len(draws) / bin_width
    axes.stairs(densities, edges, fill=True, color=POSTERIOR_COLOR, alpha=0.6)
    axes.set_ylabel("density")
