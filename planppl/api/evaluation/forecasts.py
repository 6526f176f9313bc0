"""Forecasts from each origin of a backtest: with one filter if the model can stream, else with a run each."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy import joblib

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs
from planppl.api.grouped.runner import MIN_PARALLEL_WORK_SECONDS
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import prepare_run
from planppl.api.streaming.filter_creation import create_filters
from planppl.data.forecast import build_forecast_rows
from planppl.data.table import Table, concatenate_tables
from planppl.diagnostics import Diagnostic
from planppl.inference.methods.prediction import run_predictions
from planppl.inference.reporting.predictions import Predictions
from planppl.inference.streaming.origin_forecasts import OriginForecaster


class ForecastJob(NamedTuple):
    """Everything that a process needs to forecast from an origin."""

    loaded: LoadedProgram
    keyword_options: Mapping[str, object]  # with a seed
    rows: Table  # in time order
    observed_columns: Sequence[int]
    horizon: int

    def build_future(self, origin: int) -> Table:
        """Return the `horizon` rows from `origin`, with their covariates and without their observations."""
        future = self.rows.select_rows(slice(origin, origin + self.horizon))
        values, is_text = future.values.copy(), future.is_text.copy()
        values[:, self.observed_columns], is_text[:, self.observed_columns] = np.nan, False
        future = replace(future, column_names=(), values=values, is_text=is_text).drop_unused_texts()
        return build_forecast_rows(self.rows.select_rows(slice(origin - 1, origin)), None, future, False)


class OriginForecast(NamedTuple):
    """The predictions of the rows after one origin, and the warnings so far."""

    predictions: Predictions
    warnings: Sequence[Diagnostic]


def iterate_stream_forecasts(job: ForecastJob, origins: Sequence[int]) -> Iterator[OriginForecast]:
    """Yield the forecast from each of `origins`. Raise `not-streamable` if the model needs all its rows."""
    call = CallOptions(job.keyword_options)
    prepared = prepare_run(job.loaded, call.explicit_options, has_data=True, is_stream=True)
    settings = create_filters(job.loaded, call, prepared, None).settings
    trace_settings = settings.problem.settings._replace(predictions="mixtures", omits_outputs=True)
    settings = settings._replace(problem=settings.problem._replace(settings=trace_settings), has_yields=True)
    forecaster = OriginForecaster(settings, job.rows)
    for origin in origins:
        predictions = forecaster.forecast_from(origin, job.build_future(origin))
        yield OriginForecast(predictions, forecaster.list_warnings() if origin == origins[-1] else ())


def _iterate_runs(job: ForecastJob, origins: Sequence[int]) -> Iterator[OriginForecast]:
    """Yield the forecast from each of `origins`, by runs that share their traced steps."""
    call = CallOptions(job.keyword_options)
    problem = prepare_run(job.loaded, call.explicit_options, has_data=True).problem
    inputs = create_inputs(job.loaded, None, call)
    for origin in origins:
        inputs.replace_main_data(
            concatenate_tables([job.rows.select_rows(slice(origin)), job.build_future(origin)])
        )
        predictions, warnings = run_predictions(problem, inputs, call.inference_options, detail="mixtures")
        later_predictions = {
            name: series.select_entries(np.flatnonzero(series.rows >= origin))
            for name, series in predictions.items()
        }
        yield OriginForecast(later_predictions, warnings)


def _list_runs(job: ForecastJob, origins: Sequence[int]) -> list[OriginForecast]:
    return list(_iterate_runs(job, origins))


def iterate_separate_forecasts(
    job: ForecastJob, origins: Sequence[int], core_count: int
) -> Iterator[OriginForecast]:
    """Yield the forecast from each of `origins`, by a run each. Slow runs go to a pool of processes."""
    start_time = time.perf_counter()
    for index, forecast in enumerate(_iterate_runs(job, origins)):
        run_seconds = time.perf_counter() - start_time
        yield forecast
        remaining = origins[index + 1 :]
        worker_count = min(core_count, len(remaining))
        # The time of the first run includes tracing, which the others do not repeat.
        if index and worker_count > 1 and run_seconds * len(remaining) > MIN_PARALLEL_WORK_SECONDS:
            job = job._replace(keyword_options={**job.keyword_options, "threads": core_count // worker_count})
            tasks = (joblib.delayed(_list_runs)(job, remaining[i::worker_count]) for i in range(worker_count))
            batches = joblib.Parallel(min(worker_count, joblib.cpu_count()), max_nbytes=None)(tasks)
            yield from (batches[i % worker_count][i // worker_count] for i in range(len(remaining)))
            return
        start_time = time.perf_counter()
