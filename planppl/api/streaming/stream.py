"""`Stream`, the online filter of one series."""

from typing import override

import numpy as np

from planppl.api.call_options import CallOptions
from planppl.api.data_source import find_data_source
from planppl.api.loaded_program import LoadedProgram
from planppl.api.results.posterior import Posterior, summarize_warning
from planppl.api.results.types import PredictionSummary, ResultTree, WarningSummary
from planppl.api.streaming.base_stream import UNGROUPED_KEY, BaseStream, translate_stream_exceptions
from planppl.api.streaming.resident_run import ResidentRun, RunSchedule
from planppl.api.streaming.row_conversion import PlainRow
from planppl.data.conversion import DataSequence
from planppl.diagnostics import Error, make_error
from planppl.inference.reporting.covariance import list_means, read_covariance
from planppl.inference.reporting.joint_sampling import sample_last_yield
from planppl.inference.streaming.resident_filter import ResidentFilter
from planppl.inference.streaming.row_log import Rows, slice_rows
from planppl.inference.streaming.series_filter import SeriesFilter
from planppl.ir.prng import FloatArray
from planppl.support.option_validation import validate_integer
lazy from planppl.inference.reporting.snapshots import add_last_yield_covariance


class Stream(BaseStream[Posterior]):
    """A filter that consumes rows as they arrive. `Model.stream` creates one.

    Pass rows to `step` or `feed`, and call `finish` for the `Posterior`. Each yield has the form of
    `Posterior.result`. After a row has raised an `Error`, the stream accepts no more, but it can still
    save the state before that row. With `on_error="skip"`, such a row gives a warning instead.
    """

    def __init__(self, loaded: LoadedProgram, call: CallOptions) -> None:
        self._run: ResidentRun | None = None  # of the latest calls of `step`
        self._run_schedule = RunSchedule()
        super().__init__(loaded, call)

    @property
    def _series(self) -> SeriesFilter:
        return self._filters.by_group[UNGROUPED_KEY]

    @property
    def _resident_filter(self) -> ResidentFilter | None:
        """The filter of the current run, if it has filtered the latest row."""
        return self._run.resident_filter if self._run and self._run.resident_filter.is_consistent else None

    @override
    def _commit_deferred_rows(self) -> None:
        if run := self._run:
            self._run = None
            was_closed, self._is_closed = self._is_closed, True  # so that an interrupt leaves it closed
            run.commit_rows()
            self._is_closed = was_closed
            self._run_schedule.record_run(run.resident_filter.row_count)

    @property
    @override
    def rows(self) -> int:
        """The number of rows filtered so far, including those before a resumed state was saved."""
        if resident_filter := self._resident_filter:
            return resident_filter.start_row + resident_filter.row_count
        return super().rows

    @property
    def has_returned(self) -> bool:
        """Whether the model has returned, so that it ignores further rows."""
        return not self._resident_filter and self._series.online_filter.is_finished

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of the rows so far."""
        return (self._resident_filter or self._series.online_filter).log_evidence

    @property
    def last_log_likelihood(self) -> float | None:
        """The log density of the latest row given the earlier ones, or None before the first."""
        return (self._resident_filter or self._series).last_log_likelihood

    @property
    def ess(self) -> float:
        """The effective sample size after the latest row, before any resampling."""
        return 1.0 if self._resident_filter else self._series.online_filter.ess

    @property
    @translate_stream_exceptions
    def mean(self) -> FloatArray:
        """The means of the numbers in the last yield, in order. One that does not exist is NaN."""
        return np.array(list_means(self._get_last_yield()), float)

    @property
    @translate_stream_exceptions
    def covariance(self) -> FloatArray:
        """The covariance matrix of the numbers in the last yield. An entry that does not exist is NaN.

        Unless the stream has `covariance=True`, which is faster, that yield must come from `step`.
        """
        tree = self._get_last_yield()
        if (matrix := read_covariance(tree)) is None and not self._call.inference_options.covariance:
            output_buffer = self._series.online_filter.output_buffer
            outputs = output_buffer.last_yield_outputs
            if not outputs or any(output.exports is None for output in outputs):
                raise make_error("nothing-yielded", "after `feed`, `covariance` needs `covariance=True`")
            matrix = read_covariance(add_last_yield_covariance(output_buffer, tree))
        if matrix is None:
            raise make_error("nothing-yielded", "the last yield has a random structure, and so no covariance")
        return np.array(matrix, float).reshape(len(matrix), len(matrix))

    def _get_last_yield(self) -> ResultTree:
        latest_yields = self._filter_set.by_group[UNGROUPED_KEY].latest_yields  # a run keeps it up to date
        if not latest_yields:
            raise make_error("nothing-yielded", "`mean` and `covariance` need a row that has yielded")
        return latest_yields[-1]

    @property
    def warnings(self) -> list[WarningSummary]:
        """The warnings so far, in the form of `Posterior.warnings`."""
        warnings = [
            *self._prepared_run.warnings,
            *self._warnings.list_warnings(),
            *self._series.index.list_warnings(),
            *self._series.iterate_warnings(),
        ]
        return list(map(summarize_warning, warnings))

    def step(self, row: object) -> ResultTree:
        """Filter one `row`, and return the last value that the model yields for it, or None.

        A row is a number, a string, None for a missing value, or a sequence or dict of those.
        """
        run = self._run
        if run and run.try_filter_row(row):
            return run.resident_filter.last_yield
        return self._filter_single_row(row)

    @translate_stream_exceptions
    def _filter_single_row(self, row: object) -> ResultTree:
        """Do `step` in the general way, and then start a run of rows like `row` if that is possible."""
        self._require_open()
        rows: Rows = DataSequence([row])
        plain_row = None
        if type(row) is not float or self._inputs.loader.has_column_option:  # a number has no fields to align
            try:
                rows, plain_row = self._convert_row(row)
            except Error as error:
                if self._try_skip_row(error):
                    return None
                raise
        pending_yields = self._series.pending_yields
        earlier_count, earlier_row_count = len(pending_yields), self._series.row_count
        self._filter_rows(rows, keep_snapshots=True, plain_row=plain_row)
        last_yield = pending_yields[-1] if len(pending_yields) > earlier_count else None
        del pending_yields[earlier_count:]
        series, schedule = self._series, self._run_schedule
        if series.row_count > earlier_row_count and schedule.count_row():
            self._run = ResidentRun.try_start(series, self._state_guard, row, schedule.capacity)
            if self._run is None:
                schedule.record_run(0)
        return last_yield

    def _convert_row(self, row: object) -> tuple[Rows, PlainRow | None]:
        """Return `row` as a batch, which is a table only if necessary, and any `PlainRow` that it is from."""
        if not self._inputs.loader.needs_table(row):
            return self._converter.convert_single_row(row), None
        plain_row = self._converter.try_read_plain_row(row)
        if plain_row and self._is_in_order(plain_row, self._series):
            return self._converter.convert_single_row(plain_row.fields), plain_row
        return self._converter.convert_rows([row], is_live=True), None

    def _filter_rows(
        self, rows: Rows, keep_snapshots: bool = False, plain_row: PlainRow | None = None
    ) -> None:
        self._state_guard.check_rows(rows)
        self._state_guard.check_labels(self._series.index, rows)
        consumed_count, error = self._push_to_series(self._series, rows, keep_snapshots, plain_row=plain_row)
        self._state_guard.add_rows(slice_rows(rows, 0, consumed_count))
        if error:
            self.stop_at_error(error)

    def feed(self, rows: object) -> list[ResultTree]:
        """Filter `rows`, and return all the yields that have not been returned.

        `rows` is any data that `Model.run` accepts. This is much faster per row than `step`.
        """
        self.push_rows(rows)
        return self.take_yields()

    @translate_stream_exceptions
    def push_rows(self, rows: object) -> None:
        """Filter `rows` as `feed` does, but keep their yields for `take_yields` or `finish`."""
        self._require_open()
        self._filter_rows(self._converter.convert_rows(rows, self._is_live_batch(rows)))

    @translate_stream_exceptions
    def take_yields(self) -> list[ResultTree]:
        """Return the yields that have not been returned, including those before a row that failed."""
        return self._series.take_yields()

    @translate_stream_exceptions
    def take_predictions(self) -> dict[str, list[PredictionSummary]]:
        """Return the predictions that have not been returned, in the form of the JSON key `predictive`.

        The stream must have `predictive=True`. It keeps them until this call, or else until `finish`.
        """
        return self._summarize_new_predictions().get(UNGROUPED_KEY, {})

    @translate_stream_exceptions
    def draws(self, count: int) -> ResultTree:
        """Return joint draws of the last yield, with an array of shape (`count`,) for each number.

        That yield must come from `step`, or precede the first row. Drawing does not affect the filter.
        """
        output_buffer = self._series.online_filter.output_buffer
        outputs = output_buffer.last_yield_outputs
        if not outputs or any(output.exports is None for output in outputs):
            raise make_error("nothing-yielded", "`draws` needs a call of `step` that has yielded")
        return sample_last_yield(output_buffer, validate_integer("count", count, 1))

    def _load_program_data(self) -> object:
        inputs, source = find_data_source(self._loaded, self._call)
        inputs.loader = self._inputs.loader
        return inputs.load_main_source(source)

    @translate_stream_exceptions
    def _build_result(self) -> Posterior:
        posterior = self._finisher.finish_group(UNGROUPED_KEY, self._prepared_run)
        self._save_plot({UNGROUPED_KEY: posterior})
        return posterior
