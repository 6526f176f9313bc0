"""Builds the tables of `--predictive` in the human format: the latest predictions, and a summary of all."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from planppl.api.results.predictions import LabeledPredictions
from planppl.api.results.row_alignment import format_row_label
from planppl.api.results.series import EDGE_ITEM_COUNT, MAX_UNABRIDGED_LENGTH
from planppl.cli.output.human_tables import (
    MAX_DETAILED_SERIES_COUNT,
    MAX_SERIES_COUNT,
    abridge_range,
    format_level,
    make_gap,
)
from planppl.cli.output.rendering import TextTable, format_value
from planppl.inference.reporting.predictions import PredictionSeries

CENTRAL_PIT_RANGE = (0.05, 0.95)  # of an observation inside its 90% interval

type _Row = list[str]  # the name, the row and its label, and then the numbers


@dataclass
class _NameLog:
    """What the tables show of the predictions of one name."""

    latest_rows: list[_Row] = field(default_factory=list)
    forecast_rows: list[_Row] = field(default_factory=list)
    entry_count: int = 0  # on the data rows
    observed_count: int = 0
    covered_count: int = 0
    log_likelihood: float = 0.0
    lowest_log_likelihood: float = math.inf
    least_likely_row: str = ""


class PredictionLog:
    """Abridges the predictions of one group as they arrive, in constant memory."""

    def __init__(self) -> None:
        self._logs = defaultdict[str, _NameLog](_NameLog)
        self._levels: tuple[float, ...] = ()

    def add_predictions(self, labeled: LabeledPredictions, forecast_count: int) -> None:
        """Add `labeled`, whose last `forecast_count` rows are the forecast."""
        first_forecast_row = labeled.row_count - forecast_count if forecast_count else math.inf
        edge_count = EDGE_ITEM_COUNT if len(labeled.predictions) <= MAX_DETAILED_SERIES_COUNT else 1
        for name, series in labeled.predictions.items():
            log, self._levels = self._logs[name], series.levels
            entries = np.flatnonzero(series.rows < first_forecast_row)
            log.entry_count += len(entries)
            log.latest_rows += (
                _format_entry(labeled, name, series, i) for i in entries[-MAX_UNABRIDGED_LENGTH:].tolist()
            )
            if log.entry_count > MAX_UNABRIDGED_LENGTH or edge_count == 1:
                del log.latest_rows[:-edge_count]
            entries = np.flatnonzero(series.rows >= first_forecast_row)
            shown = abridge_range(range(len(entries)), edge_count, edge_count)
            log.forecast_rows = [_format_entry(labeled, name, series, entry)[:-2] for entry in entries[shown]]
            if len(shown) < len(entries):
                log.forecast_rows.insert(edge_count, [make_gap(len(entries) - len(shown)).name, "", "", ""])
            _add_to_summary(log, labeled, name, series)

    def build_tables(self, index_name: str) -> Iterator[TextTable]:
        """Yield the tables of the data rows, of the forecast and of the summary."""
        logs = dict(list(self._logs.items())[:MAX_SERIES_COUNT])
        statistics = ["mean", "sd", *map(format_level, self._levels)]
        rows = [row for log in logs.values() for row in log.latest_rows]
        header = ["one-step prediction", "row", index_name, "observed", *statistics, "pit", "log-likelihood"]
        yield _drop_empty_columns(header, rows)
        rows = [[*row[:3], *row[4:]] for log in logs.values() for row in log.forecast_rows]
        yield _drop_empty_columns(["observation: forecast", "row", index_name, *statistics], rows)
        rows = [
            [
                name,
                f"{log.observed_count:,}",
                format_value(log.log_likelihood),
                f"{log.covered_count / log.observed_count:.1%}",
                log.least_likely_row,
            ]
            for name, log in logs.items()
            if log.observed_count
        ]
        rows += [[make_gap(len(self._logs) - len(logs)).name]] * (len(self._logs) > len(logs))
        yield TextTable(
            ["all predictions", "observed", "log-likelihood", "in 90% interval", "least likely"], rows
        )


def _format_entry(labeled: LabeledPredictions, name: str, series: PredictionSeries, entry: int) -> _Row:
    row = int(series.rows[entry])
    numbers = [series.observed[entry], series.mean[entry], series.sd[entry], *series.quantiles[entry]]
    numbers += [series.pit[entry], series.log_likelihood[entry]]
    cells = [format_value(None if math.isnan(number) else float(number)) for number in numbers]
    label = format_row_label(labeled.time_index, labeled.row_count, row) if row >= 0 else None
    return [name, str(row) if row >= 0 else "", label or "", *cells]


def _add_to_summary(log: _NameLog, labeled: LabeledPredictions, name: str, series: PredictionSeries) -> None:
    if not (observed_count := int(np.count_nonzero(~np.isnan(series.log_likelihood)))):
        return
    log.observed_count += observed_count
    log.covered_count += int(np.count_nonzero(series.pit == np.clip(series.pit, *CENTRAL_PIT_RANGE)))
    log.log_likelihood += float(np.nansum(series.log_likelihood))
    entry = int(np.nanargmin(series.log_likelihood))
    if series.log_likelihood[entry] < log.lowest_log_likelihood:
        _, row, label, observed, *_ = _format_entry(labeled, name, series, entry)
        log.lowest_log_likelihood = float(series.log_likelihood[entry])
        log.least_likely_row = observed + (f" at {label}" if label else f" in row {row}" if row else "")


def _drop_empty_columns(header: list[str], rows: list[_Row]) -> TextTable:
    columns = [index for index in range(len(header)) if any(any(row[index : index + 1]) for row in rows)]
    return TextTable(
        [header[i] for i in columns], [[row[i] for i in columns if i < len(row)] for row in rows]
    )
