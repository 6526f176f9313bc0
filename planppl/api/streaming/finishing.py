"""Ends the series of a stream: adds their forecast rows, and builds their posteriors."""

import copy
from dataclasses import replace
from functools import cached_property, partial

from planppl.api.call_options import CallOptions
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import PreparedRun
from planppl.api.results.posterior import Posterior
from planppl.api.streaming.file_runs import FileRunner
from planppl.api.streaming.row_conversion import RowConverter
from planppl.api.streaming.stream_warnings import StreamWarnings
from planppl.data.forecast import Forecast
from planppl.data.table import Table, split_future
from planppl.diagnostics import make_error
from planppl.inference.execution.degeneracy import make_alarm_warning
from planppl.inference.execution.inputs import DataSummary
from planppl.inference.result import InferenceResult
from planppl.inference.streaming.adaptive_series import AdaptiveSeries
from planppl.inference.streaming.filter_set import FilterSet
from planppl.inference.streaming.row_log import Rows
from planppl.inference.streaming.series_filter import SeriesFilter


class SeriesFinisher:
    """Finishes the series in `filters`, which run `loaded` under `call`."""

    def __init__(
        self,
        loaded: LoadedProgram,
        call: CallOptions,
        filters: FilterSet,
        converter: RowConverter,
        warnings: StreamWarnings,
    ) -> None:
        self._loaded = loaded
        self._call = call
        self._filters = filters
        self._inputs = filters.settings.inputs
        self._converter = converter
        self._warnings = warnings

    def finish_group(self, group: str, prepared: PreparedRun) -> Posterior:
        """End the data of `group`, and return its posterior, which reports the check of `prepared`."""
        series, options = self._filters.activate_series(group), self._filters.settings.options
        index_warnings = series.index.list_warnings()
        header = self._add_forecast(series, group)
        future = None if header is None else header.future
        forecast_count = options.forecast if future is None else len(future)
        row_count = series.row_count + forecast_count
        if future is None:
            series.index.add_rows(forecast_count)
        rows = None
        if isinstance(series, AdaptiveSeries) and series.needs_file_run:
            rows = series.row_log.read_all_rows()
            if isinstance(rows, Table):
                rows = copy.replace(rows, index=None, future=future)
        inference_result = (
            series.finish_series(header) if rows is None else self._run_on_rows(series, rows, row_count)
        )
        data_warnings = (*index_warnings, *self._inputs.summarize_data().warnings)
        data = DataSummary(
            row_count, forecast_count, series.index.get_latest_labels(series.index.row_count), data_warnings
        )
        yields = series.take_yields()
        if not self._inputs.reads_main_data:
            self._warnings.add_warning("ignored-option", "the model did not read the stream")
        warnings = self._warnings.list_warnings()
        posterior = Posterior(
            inference_result,
            prepared,
            options,
            data,
            warnings,
            yields,
            series.find_yield_index(len(yields)),
        )
        posterior.to_dict()  # builds the summaries, so that a failure occurs before the state is saved
        posterior.predictions, posterior.has_predictive = series.take_predictions(), self._call.has_predictive
        if rows is not None and self._call.group_column is not None:
            posterior.release_particles().rerun_inference = partial(self._file_runner.run_on_rows, rows, True)
        return posterior

    @cached_property
    def _file_runner(self) -> FileRunner:
        return FileRunner(self._loaded, self._call, self._filters.settings)

    def _run_on_rows(self, series: SeriesFilter, rows: Rows, row_count: int) -> InferenceResult:
        """Return the default run's result for `rows`, all those of `series`, which adopts its outputs.

        `row_count` includes the forecast.
        """
        result = self._file_runner.run_on_rows(rows)
        warnings = list(result.warnings)
        if series.alarms and series.has_returned_yields:
            warnings.append(make_alarm_warning(series.alarms, series.advice))
        series.adopt_yields(result.yields)
        if self._call.plots.has_plot or (self._call.has_predictive and series.first_pending_row < row_count):
            predictions, prediction_warnings = self._file_runner.predict_latest_rows(result.log_evidence)
            series.adopt_predictions(predictions)
            warnings += prediction_warnings
        return replace(result, warnings=warnings, external_yields=[])

    @cached_property
    def _futures(self) -> dict[str, Table]:
        """The rows of the option `future` for each group."""
        column = self._call.group_column
        future = self._inputs.loader.load_future(self._call.future, column)
        return split_future(future, column or "", self._filters.by_group)

    def _add_forecast(self, series: SeriesFilter, group: str) -> Table | None:
        """Return the header, with the forecast rows of `series` as its `future` if they have any cells."""
        forecast: Forecast = self._call.inference_options.forecast
        if self._call.future is not None:
            future = self._futures[group]
            forecast = self._converter.order_rows(future, is_live=False)
        elif not (forecast and series.index.has_index):
            return self._converter.header
        if self._converter.header is None:
            raise make_error("bad-data", "`future` needs data that is a table: rows with the same columns")
        template = self._inputs.cells.make_template_row(series.stream_index, self._converter.header)
        rows = series.index.add_forecast(template, forecast, self._inputs.columns is not None)
        self._inputs.record_future(rows)
        return copy.replace(self._converter.header, future=rows)
