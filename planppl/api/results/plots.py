"""Plots posteriors: selects the panels of a figure, and lays them out."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
lazy from matplotlib.figure import Figure

from planppl.api.results.plot_options import PlotOptions
from planppl.api.results.plotting.distributions import draw_distribution
from planppl.api.results.plotting.figures import add_axes, create_figure, render_figure
from planppl.api.results.plotting.plot_data import OutputSeries, PlotData, add_caption
from planppl.api.results.plotting.series_panels import SeriesPanel, draw_series_panel
from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.series import extract_result_series
from planppl.api.results.types import ResultTree
from planppl.diagnostics import make_error
lazy from planppl.api.results.plotting.residuals import build_diagnostics_figure
lazy from planppl.api.results.plotting.tracks import build_track_figure

MAX_PANELS = 12  # for series, and again for scalars; a caption reports the number of the rest
MAX_OBSERVATION_PANELS = 4  # of one group, for observations that no series fits
MAX_PANEL_COLUMNS = 3  # scalar panels in one row; a series takes a full row
SCALAR_ROW_HEIGHT = 0.75  # relative to that of a series
DENSITY_DRAW_COUNT = 20_000  # draws per histogram; more are smoother and slower


def plot_posteriors(
    posteriors: Mapping[str, PosteriorView], path: str | None, xy: tuple[str, str] | None = None
) -> Figure:
    """Return a figure of `posteriors`, by group, and save it to `path` unless that is None.

    The key of an ungrouped posterior is the empty string. `xy` names the coordinates of a track.
    """
    return _plot_outputs(_select_groups(posteriors, needs_fans=not xy), len(posteriors), path, xy)


def plot_diagnostics(posteriors: Mapping[str, PosteriorView], path: str | None) -> Figure:
    """Return a figure of the one-step errors of `posteriors`. The arguments are as in `plot_posteriors`."""
    groups = _select_groups(posteriors, needs_fans=False)
    return render_figure(lambda: build_diagnostics_figure(groups, len(posteriors)), path)


def save_plots(posteriors: Mapping[str, PosteriorView], options: PlotOptions) -> None:
    """Write the files of `options` for `posteriors`, by group. The figures share one run of predictions."""
    if not posteriors:
        return
    groups = _select_groups(posteriors, needs_fans=options.path is not None and not options.xy)
    if options.path is not None:
        _plot_outputs(groups, len(posteriors), options.path, options.xy)
    if options.diagnostics_path is not None:
        render_figure(lambda: build_diagnostics_figure(groups, len(posteriors)), options.diagnostics_path)


def _select_groups(posteriors: Mapping[str, PosteriorView], needs_fans: bool) -> list[PlotData]:
    """Return the data of as many of `posteriors` as any figure shows."""
    if not posteriors:
        raise make_error("nothing-to-plot", "there is nothing to plot: every group failed")
    return [PlotData(*item, needs_fans) for item in islice(posteriors.items(), MAX_PANELS)]


def _plot_outputs(
    groups: Sequence[PlotData], group_count: int, path: str | None, xy: tuple[str, str] | None
) -> Figure:
    """Return the figure of `groups`, the first of `group_count`, and save it to any `path`."""
    if xy:
        return render_figure(lambda: build_track_figure(groups, group_count, xy), path)
    return render_figure(lambda: _build_figure(groups, group_count - len(groups)), path)


def _select_series_panels(data: PlotData) -> tuple[list[SeriesPanel], int]:
    """Return the panels of the observations and the series of `data`, and the number that it omits."""
    outputs = [output for output in data.outputs if output.series.steps is not None]
    panels = []
    for output in outputs[:MAX_PANELS]:
        probabilities = data.find_probabilities(output)
        observation_name = None if probabilities else data.find_fitted_observations(output)
        panels.append(SeriesPanel(data, output, observation_name, probabilities))
    fitted_names = {panel.observation_name for panel in panels}
    other_names = [name for name in data.available_observations if name not in fitted_names]
    other_count = min(MAX_OBSERVATION_PANELS, max(MAX_PANELS - len(panels), 1))
    panels[:0] = [SeriesPanel(data, None, name) for name in other_names[:other_count]]
    return panels, len(outputs[MAX_PANELS:]) + len(other_names[other_count:])


def _build_figure(groups: Sequence[PlotData], omitted_count: int) -> Figure:
    """Return a figure with a row for each series, above a grid of the scalars. It omits `omitted_count`."""
    panels: list[SeriesPanel] = []
    scalars: list[tuple[PlotData, OutputSeries]] = []
    for index, data in enumerate(groups):
        if len(panels) + len(panels) // max(index, 1) > MAX_PANELS:  # a group is shown whole or not at all
            omitted_count += len(groups) - index
            break
        group_panels, group_omitted_count = _select_series_panels(data)
        panels += group_panels
        scalars += [(data, output) for output in data.outputs if output.series.steps is None]
        omitted_count += group_omitted_count
    omitted_count += len(panels[MAX_PANELS:]) + len(scalars[MAX_PANELS:])
    del panels[MAX_PANELS:], scalars[MAX_PANELS:]
    if not panels and not scalars:
        message = "there is nothing to plot: the model observes, returns and yields no number"
        raise make_error("nothing-to-plot", message)

    column_count = min(len(scalars), MAX_PANEL_COLUMNS) or 1
    heights = [1.0] * len(panels) + [SCALAR_ROW_HEIGHT] * math.ceil(len(scalars) / column_count)
    figure = create_figure(max(sum(heights), 1.2))
    grid = figure.add_gridspec(len(heights), column_count, height_ratios=heights)
    for row, panel in enumerate(panels):
        draw_series_panel(add_axes(figure, grid[row, :], panel.title), panel)
    draws_by_group: dict[str, dict[str, ResultTree]] = {}
    for index, (data, output) in enumerate(scalars):
        if data.group not in draws_by_group:
            draws_by_group[data.group] = _sample_scalars(data.posterior)
        row, column = divmod(index, column_count)
        title = data.format_title(output.series.name)
        axes = add_axes(figure, grid[len(panels) + row, column], title)
        axes.set_xlabel(_describe_scalar(output.series.values[0]))
        draw_distribution(
            axes, draws_by_group[data.group].get(output.series.name, output.read_statistic("mean"))
        )
    add_caption(figure, groups, [], omitted_count)
    return figure


def _describe_scalar(summary: ResultTree) -> str:
    """Return the mean and the sd in `summary`, or what it has in their place."""
    mean, sd = np.array([summary["mean"], summary["sd"]], float)  # None becomes NaN
    text = "" if math.isnan(mean) else f"mean {mean:.4g}"
    if "median" in summary:
        text = f"median {summary['median']:.4g}"
    return text if math.isnan(sd) else f"{text}, sd {sd:.2g}"


def _sample_scalars(posterior: PosteriorView) -> dict[str, ResultTree]:
    """Return an array of draws for each scalar of the result, by name."""
    draws = posterior.draws(DENSITY_DRAW_COUNT, histories=False)
    series_list = extract_result_series(draws, posterior.output_names.display.result)
    return {series.name: series.values[0] for series in series_list}
