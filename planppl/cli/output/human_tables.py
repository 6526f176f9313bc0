"""Builds the tables of the human format: a model's outputs, their probabilities and their covariance."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.series import (
    EDGE_ITEM_COUNT,
    MAX_UNABRIDGED_LENGTH,
    OPTIONAL_STATISTICS,
    Series,
    is_numeric_leaf,
)
from planppl.api.results.types import ResultTree
from planppl.cli.output.rendering import TextTable, format_value
from planppl.inference.reporting.covariance import list_covariance_paths, read_covariance
lazy from planppl.api.results.row_alignment import find_first_row, format_row_label, get_first_forecast_row

MAX_SERIES_COUNT = 60  # series and scalars in one table; a row counts the rest
MAX_DETAILED_SERIES_COUNT = 4  # with more long series than this, each shows only its last steps
MAX_PROBABILITY_COLUMNS = 6  # distinct values; with more, the probabilities have a table of their own
MAX_PROBABILITY_ROWS = 12  # values of one number; the less probable ones are summed
MAX_COVARIANCE_SIZE = 8  # rows and columns


class Entry(NamedTuple):
    """A row of a table of outputs: the `value` of a number or a string, with its time's `label`."""

    name: str
    value: ResultTree = None
    label: str | None = None
    mode: ResultTree = None
    is_gap: bool = False  # whether it stands for omitted rows, which `name` counts


def make_gap(count: int) -> Entry:
    """Return the entry that stands for `count` omitted rows."""
    return Entry(f"... {count:,} more", is_gap=True)


def is_displayed_leaf(tree: ResultTree) -> bool:
    """Return whether `tree` is a number, a string or None."""
    return is_numeric_leaf(tree) or not isinstance(tree, list | dict)


def abridge_range(steps: range, head_count: int, tail_count: int) -> list[int]:
    """Return `steps`, or the first `head_count` and the last `tail_count` of them if they are many."""
    if len(steps) <= MAX_UNABRIDGED_LENGTH:
        return list(steps)
    return [*steps[:head_count], *steps[len(steps) - tail_count :]]


def select_candidate_steps(step_count: int, forecast_count: int) -> list[int]:
    """Return each step that a table may show, of `step_count` that may end in `forecast_count`."""
    boundary = max(step_count - forecast_count, 0)
    middle = range(
        max(boundary - MAX_UNABRIDGED_LENGTH, 0), min(boundary + MAX_UNABRIDGED_LENGTH, step_count)
    )
    return sorted({*abridge_range(range(step_count), EDGE_ITEM_COUNT, EDGE_ITEM_COUNT), *middle})


def list_entries(
    posterior: PosteriorView, all_series: Sequence[Series], is_yield: bool
) -> tuple[list[Entry], list[Entry]]:
    """Return the entries of `all_series` for the data rows, and those for the forecast."""
    long_count = sum(series.step_count > MAX_UNABRIDGED_LENGTH for series in all_series)
    is_detailed = long_count <= MAX_DETAILED_SERIES_COUNT
    edge_count = EDGE_ITEM_COUNT if is_detailed else 1
    entries: list[Entry] = []
    forecast_entries: list[Entry] = []
    for series in all_series[:MAX_SERIES_COUNT]:
        if series.steps is None:
            entries.append(Entry(series.name, series.values[0]))
            continue
        first_row = find_first_row(posterior, series, is_yield)
        boundary = series.step_count if first_row is None else get_first_forecast_row(posterior) - first_row
        data_steps, forecast_steps = range(boundary), range(max(boundary, 0), series.step_count)
        head_count = edge_count if is_detailed and not forecast_steps else 0
        shown_steps = abridge_range(data_steps, head_count, edge_count)
        entries += _iterate_steps(posterior, series, shown_steps, first_row)
        shown_steps = abridge_range(forecast_steps, edge_count, edge_count)
        forecast_entries += _iterate_steps(posterior, series, shown_steps, first_row)
    if len(all_series) > MAX_SERIES_COUNT:
        entries.append(make_gap(len(all_series) - MAX_SERIES_COUNT))
    return entries, forecast_entries


def _iterate_steps(
    posterior: PosteriorView, series: Series, steps: Sequence[int], first_row: int | None
) -> Iterator[Entry]:
    """Yield the entries of `series` at `steps`, with a gap between those that are not adjacent."""
    indices = {step: index for index, step in enumerate(series.steps or ())}
    steps = [step for step in steps if step in indices]
    for previous_step, step in pairwise([*steps[:1], *steps]):
        if step > previous_step + 1 and series.step_count > MAX_UNABRIDGED_LENGTH:
            yield make_gap(step - previous_step - 1)
        label = series.labels[indices[step]] if series.labels else None
        if label is None and first_row is not None:
            label = format_row_label(posterior.time_index, posterior.row_count, first_row + step)
        yield Entry(_format_step_name(series, step), series.values[indices[step]], label)


def _format_step_name(series: Series, step: int) -> str:
    """Return the name of `series` at `step`: as the program would index it, if that is unambiguous."""
    inner_path = series.path[series.path.index(None) + 1 :] if None in series.path else ()
    suffix = "".join(f"[{key}]" for key in inner_path)
    stem = series.name.removesuffix(suffix)
    if stem.replace(".", "_").isidentifier():
        return f"{stem}[{step}]{series.name.removeprefix(stem)}"
    return f"{series.name} at {step}"


def build_output_table(
    title: str, entries: Sequence[Entry], index_name: str, levels: Sequence[float]
) -> TextTable:
    """Return the table of `entries`, with the quantiles at `levels` and each statistic that occurs."""
    summaries = [entry.value for entry in entries if is_numeric_leaf(entry.value)]
    keys = [key for key in OPTIONAL_STATISTICS if any(key in summary for summary in summaries)]
    outcomes = _list_outcomes(entries)
    outcomes = outcomes if len(outcomes) <= MAX_PROBABILITY_COLUMNS else []
    has_labels = any(entry.label for entry in entries)
    has_modes = any(entry.mode is not None for entry in entries)
    header = [title, *[index_name] * has_labels, "mean", "sd", *map(format_level, levels)]
    header += [key.replace("_", " ") for key in keys] + ["mode"] * has_modes
    header += [f"P({outcome})" for outcome in outcomes]
    rows = []
    for name, value, label, mode, is_gap in entries:
        cells = [] if is_gap else [value]
        if is_numeric_leaf(value):
            quantiles = [value.get("quantiles", {}).get(str(level)) for level in levels]
            cells = [value["mean"], value["sd"], *quantiles, *(value.get(key, "") for key in keys)]
            cells += ["" if mode is None else mode] * has_modes
            probabilities = _get_probabilities(value)
            cells += [probabilities.get(outcome, 0.0) for outcome in outcomes if probabilities]
        rows.append([name, *[label or ""] * has_labels, *map(format_value, cells)])
    return TextTable(header, rows)


def format_level(level: float) -> str:
    """Return the heading of the quantile at `level`."""
    return f"{100 * level:g}%"


def _get_probabilities(value: ResultTree) -> dict[str, float]:
    """Return the probabilities of the entry `value` by outcome, or none if it is constant."""
    probabilities: dict[str, float] = value.get("probabilities", {}) if is_numeric_leaf(value) else {}
    return probabilities if len(probabilities) > 1 else {}


def _list_outcomes(entries: Sequence[Entry]) -> list[str]:
    return sorted({*_get_probabilities(entry.value) for entry in entries}, key=int)


def build_probability_table(entries: Sequence[Entry]) -> TextTable:
    """Return the probabilities of `entries`. It has no rows if they fit in the table of the outputs."""
    rows = []
    for entry in entries if len(_list_outcomes(entries)) > MAX_PROBABILITY_COLUMNS else ():
        probabilities = _get_probabilities(entry.value)
        ranked = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
        shown, others = ranked[:MAX_PROBABILITY_ROWS], ranked[MAX_PROBABILITY_ROWS:]
        rows += [[entry.name, key, format_value(probabilities[key])] for key in sorted(shown, key=int)]
        if others:
            rows.append(
                [
                    entry.name,
                    f"{len(others)} others",
                    format_value(sum(map(probabilities.__getitem__, others))),
                ]
            )
    return TextTable(["probabilities", "value", "probability"], rows)


def build_covariance_table(title: str, tree: ResultTree, all_series: Sequence[Series]) -> TextTable:
    """Return the covariance of `tree`, a result or a yield, whose numbers are in `all_series`."""
    names_by_path = {}
    for series in all_series:
        if None not in series.path:
            names_by_path[series.path] = series.name
            continue
        for step in series.steps or ():
            path = tuple(step if key is None else key for key in series.path)
            names_by_path[path] = _format_step_name(series, step)
    matrix = read_covariance(tree) or []
    paths = list_covariance_paths(tree)[:MAX_COVARIANCE_SIZE] if matrix else []
    names = [names_by_path.get(path, "".join(f"[{key}]" for key in path)) for path in paths]
    rows = [[name, *map(format_value, row[: len(names)])] for name, row in zip(names, matrix, strict=False)]
    if len(matrix) > len(names):
        rows.append([make_gap(len(matrix) - len(names)).name])
    return TextTable([title, *names], rows)
