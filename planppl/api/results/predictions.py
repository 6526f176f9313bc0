"""Converts the predictions of a run to JSON objects and to data frames."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import narwhals

from planppl.api.results.types import DataFrame, FrameBackend, PredictionSummary
from planppl.inference.reporting.predictions import Predictions, PredictionSeries
from planppl.ir.prng import FloatArray
from planppl.support.option_validation import require_choice
from planppl.support.optional_packages import require_package
lazy from planppl.api.results.exports import FRAME_BACKENDS
lazy from planppl.data.time_index import TimeIndex

ENTRIES_PER_BATCH = 1024  # whose objects are built at once, so that they stay in the CPU caches


class LabeledPredictions(NamedTuple):
    """Holds `predictions`, and any `time_index`, whose labels end at row `row_count`."""

    predictions: Predictions
    time_index: TimeIndex | None = None
    row_count: int = 0

    def format_row_labels(self) -> dict[str, NDArray[np.object_]]:
        """Return, by name, the ISO 8601 label of each entry, or None where it has none."""
        labels = np.array([*(self.time_index.format_labels() if self.time_index else ()), None], object)
        labels_by_name = {}
        for name, series in self.predictions.items():
            offsets = series.rows - (self.row_count - len(labels) + 1)
            labels_by_name[name] = labels[np.where((offsets >= 0) & (offsets < len(labels)), offsets, -1)]
        return labels_by_name


def _list_numbers(array: FloatArray) -> list[float | None]:
    """Return the entries of `array`, with None for those that are not finite."""
    numbers: list[float | None] = array.tolist()
    for index in np.flatnonzero(~np.isfinite(array)).tolist():
        numbers[index] = None
    return numbers


def list_rows(series: PredictionSeries) -> list[int | None]:
    """Return the row of each entry of `series`, or None if it has none."""
    rows: list[int | None] = series.rows.tolist()
    for index in np.flatnonzero(series.rows < 0).tolist():
        rows[index] = None
    return rows


def summarize_series(series: PredictionSeries) -> list[PredictionSummary]:
    """Return the JSON object of each entry of `series`."""
    arrays = series.observed, series.mean, series.sd, series.pit, series.log_likelihood
    entries = zip(list_rows(series), *map(_list_numbers, arrays), strict=True)
    if not series.levels:
        return [
            {"row": row, "observed": value, "mean": mean, "sd": sd, "pit": pit, "log_likelihood": score}
            for row, value, mean, sd, pit, score in entries
        ]
    keys = list(map(str, series.levels))
    quantile_rows = zip(*map(_list_numbers, series.quantiles.T), strict=True)
    return [
        {
            "row": row,
            "observed": value,
            "mean": mean,
            "sd": sd,
            "quantiles": dict(zip(keys, quantiles, strict=True)),
            "pit": pit,
            "log_likelihood": score,
        }
        for (row, value, mean, sd, pit, score), quantiles in zip(entries, quantile_rows, strict=True)
    ]


def summarize_predictions(predictions: Predictions) -> dict[str, list[PredictionSummary]]:
    """Return the JSON object `predictive`."""
    return {name: summarize_series(series) for name, series in predictions.items()}


def iterate_batches(series: PredictionSeries) -> Iterator[PredictionSeries]:
    """Yield the consecutive parts of `series` with at most `ENTRIES_PER_BATCH` entries."""
    for start in range(0, len(series.rows), ENTRIES_PER_BATCH):
        yield series.select_entries(slice(start, start + ENTRIES_PER_BATCH))


def build_prediction_frame(
    groups: Mapping[str, LabeledPredictions], backend: FrameBackend, is_grouped: bool
) -> DataFrame:
    """Return a frame with a row for each prediction of `groups`. If `is_grouped`, their keys are a column."""
    require_choice("backend", backend, FRAME_BACKENDS)
    require_package(backend, "`predictive`")
    keys = [(group, name) for group, labeled in groups.items() for name in labeled.predictions]
    all_series = [*labeled.predictions.values() for labeled in groups.values()]
    counts = [len(series.rows) for series in all_series]

    def concatenate_arrays(arrays: Sequence[FloatArray]) -> FloatArray:
        numbers = np.concatenate([np.zeros(0), *arrays])
        return np.where(np.isfinite(numbers), numbers, math.nan)

    columns: dict[str, object] = {
        column: np.repeat(np.array([key[index] for key in keys], object), counts).tolist()
        for index, column in enumerate(("group", "name"))
        if is_grouped or index
    }
    columns["row"] = np.concatenate([np.zeros(0, np.int64), *(series.rows for series in all_series)])
    for name in ("observed", "mean", "sd"):
        columns[name] = concatenate_arrays([getattr(series, name) for series in all_series])
    for index, level in enumerate(all_series[0].levels if all_series else ()):
        columns[f"q{level}"] = concatenate_arrays([series.quantiles[:, index] for series in all_series])
    for name in ("pit", "log_likelihood"):
        columns[name] = concatenate_arrays([getattr(series, name) for series in all_series])
    if any(labeled.time_index is not None for labeled in groups.values()):
        label_arrays = [*labeled.format_row_labels().values() for labeled in groups.values()]
        columns["index"] = [*labels.tolist() for labels in label_arrays]
    return narwhals.from_dict(columns, backend=backend).to_native()
