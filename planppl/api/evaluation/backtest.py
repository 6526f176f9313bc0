"""Runs a backtest: forecasts from successive origins, and scores each against the later observations."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

import numpy as np

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs
from planppl.api.evaluation.backtest_results import Backtest
from planppl.api.evaluation.forecast_scores import Forecast
from planppl.api.evaluation.forecasts import (
    ForecastJob,
    OriginForecast,
    iterate_separate_forecasts,
    iterate_stream_forecasts,
)
from planppl.api.evaluation.observations import find_observations, load_ordered_table
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import prepare_run
from planppl.data.cell_kinds import HAS_MISSING_CELLS
from planppl.data.table import Table, describe_column
from planppl.diagnostics import Diagnostic, Error, make_error
from planppl.inference.options import InferenceOptions
from planppl.inference.reporting.predictions import Predictions, PredictionSeries
from planppl.inference.reporting.predictive_mixtures import PredictiveMixture
from planppl.inference.reporting.scores import ForecastScore, center_angles, score_forecast
from planppl.support.files import require_distinct_from_inputs
from planppl.support.option_validation import validate_integer

HIDDEN_CELL_NOTE = (
    "a backtest makes the observed columns missing after each origin: to use a reading in a later row, write "
    "`y = observe(D, y)`, which gives a variable where it is missing"
)

type _EntryKey = tuple[int, int]  # a row, and the index of an observation among those of its name in the row


class _SkippedObservation(Error):
    """Reports that a forecast lacks an observation that the data has."""


def run_backtest(
    loaded: LoadedProgram,
    data: object,
    call: CallOptions,
    horizon: int,
    origin_count: int,
    stride: int | None,
) -> Backtest:
    """Return the backtest of `loaded` on `data`. The other parameters are as in `Model.backtest`."""
    horizon = validate_integer("horizon", horizon, 1)
    origin_count = validate_integer("origins", origin_count, 1)
    stride = horizon if stride is None else validate_integer("stride", stride, 1)
    options = call.inference_options
    loaded.reject_row_count_use(call.explicit_options.get("model"))
    prepared = prepare_run(loaded, call.explicit_options, has_data=True)
    table = load_ordered_table(loaded, data, call)
    if call.plots.path is not None:
        require_distinct_from_inputs(call.plots.path, [table.file_name])
    origins = _list_origins(len(table), horizon, origin_count, stride)

    rows = replace(table, index=None, index_column=None, warnings=())
    inputs = create_inputs(loaded, rows, call)
    # With both of these, the pass records each observed column, also through arithmetic on its cells.
    inputs.record_future(rows.copy_without_rows())
    inputs.cells.add_traits(HAS_MISSING_CELLS)
    observations = find_observations(prepared.problem, inputs, options)
    observed_columns = [
        index
        for index in range(rows.column_count)
        if describe_column(rows.column_names, index, rows.column_count) in inputs.cells.observed_columns
        or (rows.column_names and rows.column_names[index] in observations)
    ]
    keyword_options = {**call.explicit_options, "seed": options.seed, "progress": None}
    job = ForecastJob(loaded, keyword_options, rows, observed_columns, horizon)
    try:
        forecasts, warnings = _forecast_and_score(job, origins, observations, options)
    except Error as error:
        if error.diagnostics[0].code != "bad-cell":
            raise
        # The pass over the real cells has succeeded, so the cause is a cell that a forecast hides.
        raise Error(*error.diagnostics, Diagnostic("bad-cell", HIDDEN_CELL_NOTE, severity="note")) from None
    if not any(not math.isnan(item.observed) for items in forecasts.values() for item in items):
        raise make_error(
            "cannot-backtest", f"the model observes no value after the first {origins[0]:,} rows"
        )
    diagnostics = [*prepared.warnings, *table.warnings, *warnings]
    backtest = Backtest(origins, horizon, options.seed, forecasts, observations, table.index, diagnostics)
    if call.plots.path is not None:
        backtest.plot(call.plots.path)
    return backtest


def _list_origins(row_count: int, horizon: int, origin_count: int, stride: int) -> range:
    """Return the number of rows before each origin. The last is `horizon` rows before the end."""
    held_out_count = horizon + stride * (origin_count - 1)
    if held_out_count >= row_count:
        message = (
            f"{origin_count:,} origins with a horizon of {horizon:,} and a stride of {stride:,} need "
            f"more than {held_out_count:,} rows, but the data has {row_count:,}"
        )
        raise make_error("bad-option", message)
    return range(row_count - held_out_count, row_count - horizon + 1, stride)


def _forecast_and_score(
    job: ForecastJob, origins: Sequence[int], observations: Predictions, options: InferenceOptions
) -> tuple[dict[str, list[Forecast]], list[Diagnostic]]:
    """Return the scored forecasts by name, and any warnings."""
    with suppress(_SkippedObservation):  # as when the model stores its rows, and observes them after the loop
        try:
            return _score_origins(iterate_stream_forecasts(job, origins), job, origins, observations, options)
        except Error as error:
            if error.diagnostics[0].code != "not-streamable":
                raise
    try:
        forecasts = iterate_separate_forecasts(job, origins, options.threads)
        return _score_origins(forecasts, job, origins, observations, options)
    except _SkippedObservation as error:
        raise Error(*error.diagnostics) from None


def _score_origins(
    forecasts: Iterable[OriginForecast],
    job: ForecastJob,
    origins: Sequence[int],
    observations: Predictions,
    options: InferenceOptions,
) -> tuple[dict[str, list[Forecast]], list[Diagnostic]]:
    """Score `forecasts` in other threads, while this one advances to the next origin."""
    held_out = {name: _HeldOutValues(name, series) for name, series in observations.items()}
    tasks: list[tuple[str, Future[list[Forecast]]]] = []
    warnings: dict[str, Diagnostic] = {}  # the first of each code
    with ThreadPoolExecutor(max(options.threads - 1, 1)) as pool:
        for index, (origin, forecast) in enumerate(zip(origins, forecasts, strict=True)):
            for name, series in forecast.predictions.items():
                _require_no_observed_value(name, series, job.rows, origin)
            for name, values in held_out.items():
                if series_and_values := values.match_forecast(forecast.predictions, origin, job.horizon):
                    tasks.append((name, pool.submit(_score_series, origin, *series_and_values)))
            for warning in forecast.warnings:
                warnings.setdefault(warning.code, warning)
            # A longer backlog would hold the particles of many origins.
            wait(
                [
                    task
                    for _, task in tasks[
                        -options.threads - len(held_out) : max(len(tasks) + 1 - options.threads, 0)
                    ]
                ]
            )
            if options.progress:
                options.progress((index + 1) / len(origins))
    scored: dict[str, list[Forecast]] = {}
    for name, task in tasks:
        scored.setdefault(name, []).extend(task.result())
    return scored, list(warnings.values())


def _require_no_observed_value(name: str, series: PredictionSeries, rows: Table, origin: int) -> None:
    """Raise `cannot-backtest` if the forecast `series` has conditioned on a value."""
    if not np.isnan(series.observed).all():
        message = (
            f"the model observes `{name}` in a forecast row, although the cells that it observes are missing "
            "there, so the forecast would not depend on the earlier rows alone"
        )
        raise make_error("cannot-backtest", message, rows.get_row_span(origin))


def _iterate_keys(rows: Iterable[int]) -> Iterator[_EntryKey]:
    counts = Counter[int]()
    for row in rows:
        yield row, counts[row]
        counts[row] += 1


class _HeldOutValues:
    """Looks up the values of `series`, the observations of `name`."""

    def __init__(self, name: str, series: PredictionSeries) -> None:
        self._name = name
        order = np.flatnonzero(series.rows >= 0)
        order = order[series.rows[order].argsort(kind="stable")]
        self._rows, self._values = series.rows[order], series.observed[order]
        self._occurrences = np.arange(len(order)) - self._rows.searchsorted(self._rows)

    def _find_last_value(self, origin: int, occurrence: int) -> float:
        """Return the latest value before `origin` that has the index `occurrence` in its row, or NaN."""
        for index in range(self._rows.searchsorted(origin) - 1, -1, -1):
            if self._occurrences[index] == occurrence and not math.isnan(self._values[index]):
                return float(self._values[index])
        return math.nan

    def match_forecast(
        self, predictions: Predictions, origin: int, horizon: int
    ) -> tuple[PredictionSeries, list[float], list[float]] | None:
        """Return the forecast of this name, and for each entry the observed value and the naive forecast."""
        entries = slice(*self._rows.searchsorted([origin, origin + horizon]))
        keys = _iterate_keys(self._rows[entries].tolist())
        values = dict(zip(keys, self._values[entries].tolist(), strict=True))
        series = predictions.get(self._name)
        forecast_keys = [] if series is None else list(_iterate_keys(series.rows.tolist()))
        for key in sorted(values.keys() - forecast_keys):
            if not math.isnan(values[key]):
                message = (
                    f"the model observes `{self._name}` in row {key[0] + 1:,}, but not when that value is "
                    "missing, so it has no forecast: remove any test against `None`, since `observe` skips a "
                    "missing value itself"
                )
                raise _SkippedObservation(Diagnostic("cannot-backtest", message))
        if series is None or not forecast_keys:
            return None
        naive = {index: self._find_last_value(origin, index) for index in {key[1] for key in forecast_keys}}
        return (
            series,
            [values.get(key, math.nan) for key in forecast_keys],
            [naive[key[1]] for key in forecast_keys],
        )


def _score_series(
    origin: int, series: PredictionSeries, observed: Sequence[float], naive: Sequence[float]
) -> list[Forecast]:
    """Return the entries of `series`, the forecast from `origin`, scored against `observed`."""
    entries = zip(
        series.rows.tolist(), observed, series.mean.tolist(), series.sd.tolist(), naive, strict=True
    )
    return [
        _score_entry(Forecast(origin, row, value, mean, sd, *ForecastScore(), last), mixture)
        for (row, value, mean, sd, last), mixture in zip(entries, series.mixtures, strict=True)
    ]


def _score_entry(forecast: Forecast, mixture: PredictiveMixture | None) -> Forecast:
    """Return `forecast` with the scores of `mixture`. An angle is unwrapped around its mean direction."""
    if mixture is None:
        return forecast
    if (centered := center_angles(mixture)) is None:
        return forecast._replace(**score_forecast(mixture, forecast.observed)._asdict())
    center, rotated = centered
    deviation = math.remainder(forecast.observed - center, math.tau)
    lower, median, upper, crps, log_score = score_forecast(rotated, deviation)
    naive = center + deviation + math.remainder(forecast.naive - forecast.observed, math.tau)
    return Forecast(
        forecast.origin,
        forecast.row,
        center + deviation,
        center,
        math.nan,
        center + lower,
        center + median,
        center + upper,
        crps,
        log_score,
        naive,
    )
