"""Converts posteriors to data frames, and to HTML for notebooks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import repeat
from operator import contains, itemgetter

import numpy as np
lazy import narwhals

from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.series import EDGE_ITEM_COUNT, MAX_UNABRIDGED_LENGTH, OPTIONAL_STATISTICS, Series
from planppl.api.results.types import DataFrame, FrameBackend, ResultTree
from planppl.support.option_validation import require_choice
from planppl.support.optional_packages import require_package

FRAME_BACKENDS = ("pandas", "polars")
MAX_HTML_SERIES = 30  # series and scalars in a notebook's table; it reports the number of the rest


def build_data_frame(
    posteriors: Mapping[str, PosteriorView], backend: FrameBackend, is_grouped: bool
) -> DataFrame:
    """Return a frame with a row for each number of `posteriors`. If `is_grouped`, their keys are a column."""
    require_choice("backend", backend, FRAME_BACKENDS)
    require_package(backend, "`to_frame`")
    key_columns: dict[str, list[str | int]] = {"group": [], "part": [], "name": [], "step": []}
    summaries: list[ResultTree] = []
    labels: list[str | None] = []
    for group, posterior in posteriors.items():
        for output, series_list in posterior.extract_series().items():
            for series in series_list:
                row_count = len(series.values)
                key_columns["group"] += [group] * row_count
                key_columns["part"] += [output] * row_count
                key_columns["name"] += [series.name] * row_count
                key_columns["step"] += series.steps or [0]
                summaries += series.values
                labels += series.labels or [None] * row_count
    if not is_grouped:
        del key_columns["group"]

    statistics = {name: list(map(itemgetter(name), summaries)) for name in ("mean", "sd")}
    quantile_levels = summaries[0].get("quantiles", ()) if summaries else ()
    for level in quantile_levels:
        statistics[f"q{level}"] = [summary["quantiles"][level] for summary in summaries]
    for name in OPTIONAL_STATISTICS:
        if any(map(contains, summaries, repeat(name))):
            statistics[name] = [summary.get(name) for summary in summaries]
    columns = key_columns | {name: np.array(values, float) for name, values in statistics.items()}
    frame = narwhals.from_dict(columns, backend=backend)
    if any(posterior.time_index is not None for posterior in posteriors.values()):
        frame = frame.with_columns(narwhals.from_dict({"index": labels}, backend=backend)["index"])
    return frame.to_native()


def render_html(posterior: PosteriorView, fields: Iterable[tuple[str, object]]) -> str:
    """Return an HTML table of the numbers of `posterior`, then one of the names and values in `fields`."""
    all_series = [
        (output, series)
        for output, series_list in posterior.extract_series().items()
        for series in series_list
    ]
    quantile_levels = all_series[0][1].values[0].get("quantiles", ()) if all_series else ()
    keys = {*summary for _, series in all_series for summary in series.values}
    optional_names = [name for name in OPTIONAL_STATISTICS if name in keys]
    header = ["", "", "step", "mean", "sd", *(f"q{level}" for level in quantile_levels), *optional_names]
    rows = [_render_row(header, "th")]
    for output, series in all_series[:MAX_HTML_SERIES]:
        rows += _render_series_rows(output, series, optional_names)
    if len(all_series) > MAX_HTML_SERIES:
        rows.append(_render_row([f"{len(all_series) - MAX_HTML_SERIES:,} more"]))
    return f"<table>{''.join(rows)}</table><table>{''.join(map(_render_row, fields))}</table>"


def _render_series_rows(output: str, series: Series, optional_names: Sequence[str]) -> Iterator[str]:
    """Yield a row for each step of `series`, or for the steps at its ends if it is long."""

    def render_step(index: int) -> str:
        summary = series.values[index]
        step = (series.labels and series.labels[index]) or (series.steps[index] if series.steps else None)
        statistics = [summary["mean"], summary["sd"], *summary.get("quantiles", {}).values()]
        return _render_row([output, series.name, step, *statistics, *map(summary.get, optional_names)])

    length = len(series.values)
    if length <= MAX_UNABRIDGED_LENGTH:
        yield from map(render_step, range(length))
    else:
        yield from map(render_step, range(EDGE_ITEM_COUNT))
        yield _render_row([output, series.name, f"{length - 2 * EDGE_ITEM_COUNT:,} more"])
        yield from map(render_step, range(length - EDGE_ITEM_COUNT, length))


def _render_row(cells: Iterable[object], tag: str = "td") -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(_format_cell(cell))}</{tag}>" for cell in cells) + "</tr>"


def _format_cell(cell: object) -> str:
    if cell is None:
        return ""
    return f"{cell:.6g}" if isinstance(cell, float) else str(cell)
